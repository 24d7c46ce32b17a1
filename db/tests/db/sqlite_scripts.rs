//! On SQLite, a script or a migration does all that it says, or nothing.

use anyhow::Result;
use selvage_db::{Migrations, Pool, TransactionOptions};

use crate::support::*;

const FAMILY: (&str, &str) = (
    "1_family.sql",
    "CREATE TABLE parent (id INTEGER PRIMARY KEY);
     CREATE TABLE t (n REFERENCES parent ON DELETE CASCADE);
     INSERT INTO parent VALUES (1), (2); INSERT INTO t VALUES (1), (2)",
);
const REBUILD: (&str, &str) = (
    "2_rebuild.sql",
    "PRAGMA foreign_keys = OFF;
     CREATE TABLE wider (id INTEGER PRIMARY KEY, name TEXT);
     INSERT INTO wider (id) SELECT id FROM parent;
     DROP TABLE parent;
     ALTER TABLE wider RENAME TO parent;
     PRAGMA foreign_keys = ON;",
);

fn user_version(pool: &Pool) -> Result<i64> {
    Ok(pool.fetch_one("PRAGMA user_version", ())?)
}

#[test]
fn statements_end_where_sqlite_says() {
    on_sqlite(|pool, _| {
        let migrations = Migrations::new().sqlite(&[(
            "1_odd.sql",
            "CREATE TABLE trigger (\"a;b\" TEXT DEFAULT 'END;');;
             CREATE TABLE t AS WITH RECURSIVE c (n) AS
                 (SELECT 1 UNION ALL SELECT n + 1 FROM c LIMIT 100000) SELECT max(n) AS n FROM c;
             CREATE TRIGGER echo AFTER INSERT ON trigger BEGIN
                 INSERT INTO t VALUES (CASE 1 WHEN 1 THEN 7 END); END;
             INSERT INTO trigger DEFAULT VALUES; /* done; */",
        )]);
        assert_eq!(pool.migrate(&migrations)?, 1);
        assert_eq!(numbers(pool)?, [7, 100_000]);

        let mut connection = pool.acquire()?;
        assert_eq!(connection.fetch_one::<i64>("; SELECT 1; ; -- end", ())?, 1);
        let second = connection.execute("SELECT 1; PRAGMA foreign_keys = OFF", ());
        fails(second, Database, &["several"]);
        assert!(connection.fetch_one::<bool>("PRAGMA foreign_keys", ())?);
        Ok(())
    });
}

#[test]
fn a_migration_can_rebuild_a_table_with_foreign_keys_off() {
    on_sqlite(|pool, url| {
        let after = ("3_delete.sql", "DELETE FROM parent WHERE id = 2");
        let migrations = Migrations::new().sqlite(Vec::leak(vec![FAMILY, REBUILD, after]));
        let applied = together(4, |_| patient().connect(url)?.migrate(&migrations));
        assert_eq!(applied.into_iter().sum::<Result<usize, _>>()?, 3);
        assert_eq!(numbers(pool)?, [1], "only the later migration cascades");
        Ok(())
    });
}

#[test]
fn a_migration_that_breaks_a_key_is_rolled_back() {
    on_sqlite(|pool, _| {
        const ORPHAN: &str = "PRAGMA foreign_keys = 0; DELETE FROM parent";
        let careless = Migrations::new().sqlite(&[FAMILY, ("2_orphan.sql", ORPHAN)]);
        let words = ["migration 2", "a row of t", "parent"];
        fails(pool.migrate(&careless), ForeignKeyViolation, &words);
        assert_eq!(pool.fetch_one::<i64>("SELECT count(*) FROM parent", ())?, 2);
        fails(pool.execute(INSERT, (9,)), ForeignKeyViolation, &[]);
        Ok(())
    });
}

#[test]
fn foreign_keys_are_turned_off_or_the_statement_is_refused() {
    on_sqlite(|pool, _| {
        let mut connection = pool.acquire()?;
        connection.script(FAMILY.1)?;
        let inside =
            connection.transaction_with(TransactionOptions::new(), |tx| tx.script(REBUILD.1));
        fails(inside, Database, &["foreign_keys"]);
        connection.script(REBUILD.1)?;
        assert!(connection.fetch_one::<bool>("PRAGMA foreign_keys", ())?);

        let late = format!("{} INSERT INTO t VALUES (9)", REBUILD.1);
        fails(connection.script(&late), ForeignKeyViolation, &[]);
        drop(connection);
        assert_eq!(numbers(pool)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_pragma_leaves_a_script_atomic() {
    on_sqlite(|pool, _| {
        pool.script(TABLE)?;
        for script in [
            "INSERT INTO t VALUES (1); PRAGMA user_version = 5; INSERT INTO t VALUES (1)",
            "PRAGMA user_version = 5; INSERT INTO t VALUES (1), (1)",
            "PRAGMA cache_size = 9; INSERT INTO t VALUES (1); INSERT INTO t VALUES (1)",
        ] {
            fails(pool.script(script), UniqueViolation, &[]);
            let left = (numbers(pool)?, user_version(pool)?);
            assert_eq!(left, (vec![], 0), "{script}");
        }
        pool.script("PRAGMA wal_checkpoint(TRUNCATE); VACUUM; INSERT INTO t VALUES (2)")?;
        pool.script(
            "ATTACH ':memory:' AS other; CREATE TABLE other.u AS SELECT 3; VACUUM;
             INSERT INTO t SELECT * FROM u; DETACH other; PRAGMA wal_checkpoint(TRUNCATE)",
        )?;
        assert!(pool.script("DELETE FROM t; VACUUM; SELEKT").is_err());
        assert_eq!(numbers(pool)?, [2, 3]);
        Ok(())
    });
}

#[test]
fn a_read_only_transaction_reads_pragmas_and_writes_nothing() {
    on_sqlite(|pool, _| {
        let read_only = TransactionOptions::new().read_only();
        for write in ["PRAGMA user_version = 5", "COMMIT; PRAGMA user_version = 5"] {
            let written = pool.transaction_with(read_only, |tx| tx.script(write));
            assert!(written.is_err());
            assert_eq!(user_version(pool)?, 0);
        }
        let mode = pool.transaction_with(read_only, |tx| {
            tx.fetch_one::<String>("PRAGMA journal_mode", ())
        });
        assert_eq!(mode?, "wal");
        Ok(())
    });
}

#[test]
fn a_failed_script_leaves_no_transaction_and_no_pragma() {
    on_sqlite(|pool, _| {
        pool.script(TABLE)?;
        let mut connection = pool.acquire()?;
        let conflicting = "BEGIN; INSERT INTO t VALUES (1), (1); COMMIT";
        assert!(connection.script(conflicting).is_err());
        connection.execute(INSERT, (2,))?;
        connection.script("ROLLBACK")?;
        let malformed = "PRAGMA foreign_keys = OFF SELECT 1";
        assert!(connection.script(malformed).is_err());
        drop(connection);
        assert!(pool.fetch_one::<bool>("PRAGMA foreign_keys", ())?);
        assert_eq!(numbers(pool)?, [2]);
        Ok(())
    });
}

#[test]
fn set_up_sql_does_not_wait_for_a_writer() {
    on_sqlite(|_, url| {
        let setup =
            "PRAGMA journal_mode = WAL; CREATE TEMP VIEW v AS SELECT 1; PRAGMA synchronous = 3";
        let pool = patient().setup_sql(setup).connect(url)?;
        pool.transaction(|tx| {
            tx.script(TABLE)?;
            let mut reader = pool.acquire_nested()?;
            assert_eq!(reader.fetch_one::<i64>("SELECT * FROM v", ())?, 1);
            Ok(())
        })
    });
}
