//! A cached PostgreSQL statement does what a fresh one would, after its types have changed.

use anyhow::Result;
use selvage_db::types::Decimal;
use selvage_db::{Pool, Row};

use crate::support::*;

/// Runs `test` with statements kept on the server and without, given the pool and another.
fn with_and_without_names(test: fn(&Pool, &Pool) -> Result<()>) {
    for capacity in [256, 0] {
        on_postgres(|admin, url| {
            let builder = patient().max_size(1).statement_cache(capacity);
            test(&builder.connect(url)?, admin)
        });
    }
}

#[test]
fn the_cache_recovers_from_schema_changes() {
    with_and_without_names(|pool, admin| {
        admin.script("CREATE TABLE t (n int4); INSERT INTO t VALUES (1)")?;
        let width = |row: Row| row.names().len();
        let all = "SELECT * FROM t";
        assert_eq!(width(pool.fetch_one(all, ())?), 1);

        admin.script("ALTER TABLE t ADD a int")?;
        assert_eq!(width(pool.acquire()?.stream(all, ())?.next().unwrap()?), 2);
        admin.script("ALTER TABLE t ADD b int")?;
        assert_eq!(width(pool.acquire()?.begin()?.fetch_one(all, ())?), 3);
        admin.script("ALTER TABLE t ADD c int")?;
        let late = pool.transaction(|tx| {
            tx.execute("INSERT INTO t (n) VALUES (2)", ())?;
            Ok(tx.fetch_one(all, ())?)
        })?;
        assert_eq!((width(late), numbers(pool)?), (4, vec![1, 2]));

        let set = "UPDATE t SET n = $1";
        pool.execute(set, (3,))?;
        admin.script("ALTER TABLE t ALTER n TYPE int8")?;
        pool.execute(set, (i64::MAX,))?;
        admin.script("ALTER TABLE t ALTER n TYPE text")?;
        pool.execute(set, ("three",))?;
        admin.script("ALTER TABLE t ALTER n TYPE inet USING NULL")?;
        pool.execute(set, ("192.0.2.1",))?;
        pool.script("DISCARD ALL")?;
        assert_eq!(pool.execute(set, ("192.0.2.2",))?, 2);
        admin.script("DROP TABLE t")?;
        fails(pool.execute(set, ("192.0.2.3",)), Database, &["42P01"]);
        Ok(())
    });
}

#[test]
fn a_widened_column_gets_the_whole_value() {
    with_and_without_names(|pool, admin| {
        admin.script(
            "CREATE DOMAIN cents AS numeric(9, 2);
             CREATE TABLE t (a float4, b float4, c float4[], d cents, e char(9), f inet);
             INSERT INTO t DEFAULT VALUES",
        )?;
        let fine: Decimal = "1.2345".parse()?;
        let write = || {
            pool.execute("UPDATE t SET a = $1", (0.1,))?;
            pool.execute("UPDATE t SET b = $1", (16_777_217,))?;
            pool.execute("UPDATE t SET c = $1", ([Some(0.1), None],))?;
            pool.execute("UPDATE t SET d = $1", (fine,))?;
            pool.execute("UPDATE t SET e = $1", ("tea ",))?;
            pool.execute("UPDATE t SET f = $1", ("192.0.2.1",))
        };
        write()?;
        let matching = "SELECT count(*) FROM t WHERE a = $1";
        assert_eq!(pool.fetch_one::<i64>(matching, (0.1,))?, 1);
        admin.script(
            "ALTER TABLE t ALTER a TYPE float8, ALTER b TYPE int8, ALTER c TYPE float8[],
                 ALTER d TYPE numeric, ALTER e TYPE text, ALTER f TYPE text",
        )?;
        write()?;
        let stored: String = admin.fetch_one("SELECT t::text FROM t", ())?;
        assert_eq!(
            stored,
            r#"(0.1,16777217,"{0.1,NULL}",1.2345,"tea ",192.0.2.1)"#
        );
        Ok(())
    });
}

#[test]
fn a_replaced_enum_is_noticed() {
    with_and_without_names(|pool, admin| {
        admin.script(
            "CREATE TYPE state AS ENUM ('v0');
             CREATE TABLE t (s state); INSERT INTO t VALUES ('v0')",
        )?;
        let (set, get) = ("UPDATE t SET s = $1", "SELECT s FROM t");
        pool.execute(set, ("v0",))?;
        for version in 1..=8 {
            let label = format!("v{version}");
            admin.script(&format!(
                "ALTER TYPE state RENAME TO old_{version};
                 CREATE TYPE state AS ENUM ('{label}');
                 ALTER TABLE t ALTER s TYPE state USING '{label}'"
            ))?;
            if version % 2 == 0 {
                admin.script(&format!("DROP TYPE old_{version}"))?;
            }
            let read = match (version - 1) / 2 {
                0 => pool
                    .execute(set, (&label,))
                    .and_then(|_| pool.fetch_one(get, ()))?,
                1 => pool.transaction(|tx| {
                    tx.execute("SELECT 1", ())?;
                    tx.execute(set, (&label,))?;
                    Ok(tx.fetch_one(get, ())?)
                })?,
                2 => pool.fetch_one::<String>(get, ())?,
                _ => pool.acquire()?.stream(get, ())?.next().unwrap()?,
            };
            assert_eq!(read, label);
        }

        let mut connection = pool.acquire()?;
        let mut tx = connection.begin()?;
        tx.execute(set, ("v8",))?;
        let error = fails(tx.execute(set, ("other",)), Database, &["22P02"]);
        assert!(!error.is_transient());
        Ok(())
    });
}
