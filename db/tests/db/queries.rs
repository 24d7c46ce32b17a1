//! Statements, batches and streams, on both engines.

use anyhow::Result;
use selvage_db::{Arguments, Batch, Pool, Row};

use crate::support::*;

on_both_engines!(
    executes_and_fetches,
    derives_records,
    arguments_are_counted_and_stay_data,
    errors_are_classified,
    a_statement_runs_to_its_end,
    scripts_are_atomic,
    batches_return_typed_results,
    batches_are_atomic,
    batches_can_be_huge_in_both_directions,
    streams_are_lazy_and_can_be_dropped,
    streams_end_with_their_failure,
    a_changed_table_is_noticed,
);

fn executes_and_fetches(pool: &Pool, _: &str) -> Result<()> {
    assert_eq!(pool.execute(TABLE, ())?, 0);
    let insert = "INSERT INTO t VALUES ($2), ($1), (3)";
    assert_eq!(pool.execute(insert, (1, 2))?, 3);
    assert_eq!(pool.execute("CREATE INDEX i ON t (n)", ())?, 0);
    assert_eq!(pool.execute("SELECT * FROM t", ())?, 3);
    assert_eq!(pool.execute(" -- nothing", ())?, 0);
    assert_eq!(numbers(pool)?, [1, 2, 3]);
    let last: (i64, i64) = pool.fetch_one("SELECT n, -n FROM t ORDER BY n DESC", ())?;
    assert_eq!(last, (3, -3));
    let above = "SELECT n FROM t WHERE n > $1";
    assert_eq!(pool.fetch_optional::<i64>(above, (3,))?, None);
    let one = |sql| pool.fetch_one::<i64>(sql, ());
    fails(one("SELECT n FROM t WHERE n > 3"), RowNotFound, &[]);
    fails(one("SELECT 1, 2"), Decode, &["one column"]);
    fails(pool.execute("SELECT 1; SELECT 2", ()), Database, &[]);
    Ok(())
}

fn derives_records(pool: &Pool, _: &str) -> Result<()> {
    #[derive(Debug, PartialEq, sqlx::Type)]
    #[sqlx(transparent)]
    struct Sku(String);

    #[derive(Debug, PartialEq, sqlx::FromRow)]
    struct Line {
        sku: Sku,
        #[sqlx(rename = "qty")]
        quantity: u32,
        note: Option<String>,
        #[sqlx(default)]
        absent: bool,
    }

    let sql = "SELECT CAST(NULL AS TEXT) AS note, 3 AS qty, CAST($1 AS TEXT) AS sku";
    let line = Line {
        sku: Sku("tea".into()),
        quantity: 3,
        note: None,
        absent: false,
    };
    assert_eq!(pool.fetch_one::<Line>(sql, (&line.sku,))?, line);
    let row: Row = pool.fetch_one(sql, ("jam",))?;
    assert_eq!(row.names().collect::<Vec<_>>(), ["note", "qty", "sku"]);
    assert_eq!((row.get::<&str>("sku")?, row.get::<i16>(1)?), ("jam", 3));
    fails(row.get::<i64>("price"), Decode, &["price"]);
    fails(row.get::<i64>(3), Decode, &["3"]);
    Ok(())
}

fn arguments_are_counted_and_stay_data(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    for _ in 0..2 {
        fails(pool.execute(INSERT, ()), Encode, &["takes 1", "got 0"]);
        fails(pool.execute(INSERT, (1, 2)), Encode, &["takes 1", "got 2"]);
        fails(pool.execute(INSERT, (u64::MAX,)), Encode, &["too large"]);
        fails(pool.execute("SELECT 1\0", ()), Encode, &[]);
    }
    let awkward = "'); DROP TABLE t; -- $2 \\ é 🧵";
    let mut arguments = Arguments::new();
    arguments.push(awkward).push("");
    let mut batch = Batch::new();
    batch.execute("SELECT CAST($1 AS TEXT)", ("first",));
    let both = batch
        .fetch_one::<(String, String)>("SELECT CAST($1 AS TEXT), CAST($2 AS TEXT)", &arguments);
    assert_eq!(
        pool.run(batch)?.take(both)?,
        (awkward.into(), String::new())
    );
    assert!(numbers(pool)?.is_empty());
    Ok(())
}

fn errors_are_classified(pool: &Pool, _: &str) -> Result<()> {
    pool.script(
        "CREATE TABLE t (n BIGINT PRIMARY KEY); INSERT INTO t VALUES (1);
         CREATE TABLE u (n BIGINT NOT NULL REFERENCES t ON DELETE RESTRICT, CONSTRAINT small CHECK (n < 9));
         INSERT INTO u VALUES (1)",
    )?;
    for (sql, kind, sqlstate) in [
        ("INSERT INTO t VALUES (1)", UniqueViolation, "23505"),
        ("INSERT INTO u VALUES (2)", ForeignKeyViolation, "23503"),
        ("DELETE FROM t", ForeignKeyViolation, "23"),
        ("INSERT INTO u VALUES (NULL)", NotNullViolation, "23502"),
    ] {
        let error = fails(pool.execute(sql, ()), kind, &[]);
        assert!(error.sqlstate().unwrap().starts_with(sqlstate) && !error.is_transient());
    }
    let execute = |sql| pool.execute(sql, ());
    let error = fails(execute("INSERT INTO u VALUES (9)"), CheckViolation, &[]);
    assert_eq!(error.constraint(), Some("small"));
    assert_eq!(error.sqlstate(), Some("23514"));
    fails(execute("SELECT * FROM missing"), Database, &["missing"]);
    assert_eq!(pool.stats().opened, 1);
    Ok(())
}

fn a_statement_runs_to_its_end(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    pool.script("CREATE TABLE u (n BIGINT REFERENCES t DEFERRABLE INITIALLY DEFERRED)")?;
    // The row comes before the failure, which only the implicit commit finds.
    let lost = pool.fetch_one::<i64>("INSERT INTO u VALUES (1) RETURNING n", ());
    fails(lost, ForeignKeyViolation, &[]);
    pool.fetch_one::<i64>("INSERT INTO t VALUES (1), (2) RETURNING n", ())?;
    let insert = "INSERT INTO t VALUES (3), (4) RETURNING n";
    drop(pool.acquire()?.stream::<i64>(insert, ())?);
    eventually(|| numbers(pool).unwrap() == [1, 2, 3, 4]);
    Ok(())
}

fn scripts_are_atomic(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let script = "INSERT INTO t VALUES (1); INSERT INTO t VALUES (1)";
    fails(pool.script(script), UniqueViolation, &[]);
    pool.script("BEGIN; INSERT INTO t VALUES (2); COMMIT; -- done")?;
    let unfinished = pool.script("BEGIN; INSERT INTO t VALUES (3)");
    fails(unfinished, Aborted, &["transaction open"]);
    pool.script("")?;
    pool.execute(INSERT, (3,))?;
    assert_eq!(numbers(pool)?, [2, 3]);
    Ok(())
}

fn batches_return_typed_results(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let mut batch = Batch::new();
    let inserted: Vec<_> = (1..=3).map(|n| batch.execute(INSERT, (n,))).collect();
    let none = batch.fetch_optional::<i64>("SELECT n FROM t WHERE n > $1", (5,));
    let first = batch.fetch_one::<(i64, String)>("SELECT n, 'x' FROM t ORDER BY n", ());
    let missing = batch.fetch_one::<i64>("SELECT n FROM t WHERE n > $1", (5,));
    let deleted = batch.execute("DELETE FROM t WHERE n < $1", (3,));
    let all = batch.fetch_all::<i64>("SELECT n FROM t", ());
    let results = pool.run(batch)?;
    assert_eq!(results.take(all)?, [3]);
    assert_eq!(
        (results.take(none)?, results.take(first)?),
        (None, (1, "x".into()))
    );
    assert_eq!(results.take(deleted)?, 2);
    fails(results.take(missing), RowNotFound, &[]);
    for ticket in inserted {
        assert_eq!(results.take(ticket)?, 1);
    }
    pool.run(Batch::new())?;
    Ok(())
}

fn batches_are_atomic(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    for (last, kind) in [
        ("INSERT INTO t VALUES (1)", UniqueViolation),
        ("INSERT INTO missing VALUES (1)", Database),
        (INSERT, Encode),
    ] {
        let mut batch = Batch::new();
        batch.execute(INSERT, (1,));
        batch.execute(last, ());
        batch.execute(INSERT, (2,));
        fails(pool.run(batch), kind, &[]);
        assert!(numbers(pool)?.is_empty());
    }
    Ok(())
}

pub(crate) fn batches_can_be_huge_in_both_directions(pool: &Pool, _: &str) -> Result<()> {
    let text = "x".repeat(100_000);
    let mut batch = Batch::new();
    let echo = |_| batch.fetch_one::<String>("SELECT CAST($1 AS TEXT)", (&text,));
    let echoes: Vec<_> = (0..200).map(echo).collect();
    let results = pool.run(batch)?;
    for echo in echoes {
        assert!(results.take(echo)? == text);
    }
    Ok(())
}

fn streams_are_lazy_and_can_be_dropped(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let endless = format!("{ENDLESS} SELECT n FROM c");
    pool.transaction(|tx| {
        tx.execute(INSERT, (1,))?;
        let rows = tx.stream::<i64>(&endless, ())?.take(20_000);
        assert!(rows.map(Result::unwrap).eq(1..=20_000));
        Ok(tx.execute(INSERT, (2,))?)
    })?;
    assert_eq!(numbers(pool)?, [1, 2]);

    let mut connection = pool.acquire()?;
    let whole = connection.stream::<i64>(&format!("{endless} LIMIT $1"), (2 * 8192,))?;
    assert_eq!(whole.map(Result::unwrap).last(), Some(2 * 8192));
    let none = connection.stream::<i64>("SELECT n FROM t WHERE n < 0", ())?;
    assert_eq!(none.count(), 0);
    assert_eq!(connection.stream::<i64>(&endless, ())?.next().unwrap()?, 1);
    drop(connection);
    eventually(|| pool.stats().idle == 1);
    assert_eq!((pool.stats().opened, pool.stats().closed), (1, 0));
    Ok(())
}

fn streams_end_with_their_failure(pool: &Pool, _: &str) -> Result<()> {
    let overflow = "abs(-9223372036854775798 - n)";
    let sql = format!("{ENDLESS} SELECT {overflow} FROM c");
    let mut connection = pool.acquire()?;
    let mut tx = connection.begin()?;
    let mut rows: Vec<_> = tx.stream::<i64>(&sql, ())?.collect();
    fails(rows.pop().unwrap(), Database, &[]);
    assert_eq!(rows.into_iter().flatten().count(), 9);
    fails(tx.commit(), Aborted, &[]);
    assert_eq!(connection.fetch_one::<i64>("SELECT 1", ())?, 1);
    Ok(())
}

fn a_changed_table_is_noticed(pool: &Pool, url: &str) -> Result<()> {
    let other = patient().connect(url)?;
    pool.script("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1)")?;
    assert_eq!(pool.fetch_one::<i64>("SELECT n FROM t", ())?, 1);
    pool.script("DROP TABLE t; CREATE TABLE t (n TEXT); INSERT INTO t VALUES ('one')")?;
    assert_eq!(pool.fetch_one::<String>("SELECT n FROM t", ())?, "one");

    let names = || -> Result<Vec<String>> {
        let row: Row = pool.fetch_one("SELECT * FROM t", ())?;
        Ok(row.names().map(String::from).collect())
    };
    assert_eq!(names()?, ["n"]);
    other.script("ALTER TABLE t ADD COLUMN m BIGINT")?;
    assert_eq!(names()?, ["n", "m"]);
    other.script("ALTER TABLE t DROP COLUMN n")?;
    assert_eq!(names()?, ["m"]);
    pool.script("ALTER TABLE t RENAME m TO k")?;
    assert_eq!(names()?, ["k"]);
    assert_eq!(pool.stats().opened, 1);
    Ok(())
}
