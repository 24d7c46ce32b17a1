//! What one borrower leaves on a connection never reaches the next.

use anyhow::Result;

use crate::support::*;

#[test]
fn postgres_forgets_each_borrower_and_keeps_the_connection() {
    on_postgres(|admin, url| {
        admin.script(
            "CREATE FUNCTION enter(text) RETURNS text LANGUAGE sql \
             AS $$ SELECT set_config('work_mem', $1, false) $$",
        )?;
        let builder = patient().max_size(1).setup_sql("SET lock_timeout = '7s'");
        let pool = builder.connect(url)?;
        let everything = "SELECT concat_ws(' ', current_user, current_setting('work_mem'), \
            current_setting('lock_timeout'), to_regclass('pg_temp.scratch'), \
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), \
            (SELECT count(*) FROM pg_listening_channels()), \
            (SELECT count(*) FROM pg_cursors WHERE is_holdable), \
            (SELECT count(*) FROM pg_prepared_statements WHERE from_sql))";
        let fresh: String = pool.fetch_one(everything, ())?;
        assert!(fresh.contains("7s"));
        for change in [
            "SET work_mem = '77MB'",
            "-- select\nRESET lock_timeout",
            "SET ROLE pg_monitor",
            "SELECT set_config('work_mem', '77MB', false)",
            "SELECT enter('77MB')",
            "DO $$ BEGIN EXECUTE 'SET work' || '_mem = 777'; END $$",
            "CREATE TEMP TABLE scratch ()",
            "SELECT 1 INTO TEMPORARY scratch",
            "SELECT pg_advisory_lock(1)",
            "SELECT pg_try_advisory_lock_shared(1)",
            "LISTEN news",
            "DECLARE rest CURSOR WITH HOLD FOR SELECT 1",
            "PREPARE mine AS SELECT 1",
        ] {
            for way in 0..3 {
                let mut connection = pool.acquire()?;
                match way {
                    0 => connection.script(change)?,
                    1 => drop(connection.execute(change, ())?),
                    _ => drop(connection.transaction(|tx| Ok(tx.execute(change, ())?))?),
                }
                let changed: String = connection.fetch_one(everything, ())?;
                assert_ne!(changed, fresh, "{change}");
                drop(connection);
                assert_eq!(pool.fetch_one::<String>(everything, ())?, fresh, "{change}");
            }
        }
        assert_eq!(pool.stats().opened, 1);
        Ok(())
    });
}

#[test]
fn only_a_borrower_that_changed_something_costs_a_round_trip() {
    behind_proxy(|proxy, url| {
        patient().connect(url)?.script(TABLE)?;
        let builder = patient().max_size(1).check_after(PATIENT);
        let pool = builder.connect(&proxy.url)?;
        for (sql, expected) in [
            ("SELECT count(*) AS temp, now() FROM t", 1),
            ("UPDATE t SET n = abs(n)", 1),
            ("SELECT pg_advisory_xact_lock(1)", 1),
            ("SET LOCAL work_mem = '1MB'", 1),
            ("SET work_mem = '1MB'", 2),
        ] {
            let borrow = || pool.execute(sql, ()).and_then(|_| pool.acquire().map(drop));
            borrow()?;
            let (trips, result) = proxy.round_trips(borrow);
            assert_eq!((trips, result?), (expected, ()), "{sql}");
        }
        Ok(())
    });
}

fn sqlite_forgets_each_borrower(url: &str) -> Result<()> {
    let builder = patient().max_size(1).setup_sql("PRAGMA cache_size = 77");
    let pool = builder.connect(url)?;
    pool.script(TABLE)?;
    pool.execute(INSERT, (1,))?;
    let everything = "SELECT foreign_keys || ' ' || cache_size || ' ' || query_only \
        || ' ' || (SELECT count(*) FROM temp.sqlite_schema) \
        || ' ' || (SELECT count(*) FROM pragma_database_list WHERE seq > 1) \
        FROM pragma_foreign_keys, pragma_cache_size, pragma_query_only";
    for change in [
        "PRAGMA foreign_keys = OFF",
        "PRAGMA cache_size = 5",
        "PRAGMA query_only = ON",
        "CREATE TEMP TABLE t (n)",
        "CREATE VIEW temp.v AS SELECT 1",
        "CREATE TEMP TRIGGER stop BEFORE INSERT ON t BEGIN SELECT 1; END",
        "ATTACH ':memory:' AS other",
    ] {
        let mut connection = pool.acquire()?;
        connection.execute(change, ())?;
        let changed: String = connection.fetch_one(everything, ())?;
        assert_ne!(changed, "1 77 0 0 0", "{change}");
        drop(connection);
        let reset: String = pool.fetch_one(everything, ())?;
        assert_eq!(reset, "1 77 0 0 0", "{change}");
        assert_eq!(numbers(&pool)?, [1]);
    }
    Ok(())
}

#[test]
fn an_sqlite_file_forgets_each_borrower() {
    on_sqlite(|_, url| sqlite_forgets_each_borrower(url));
}

#[test]
fn a_database_in_memory_forgets_each_borrower_and_keeps_its_data() {
    run(|| {
        sqlite_forgets_each_borrower("sqlite::memory:")?;
        let attach = "ATTACH ':memory:' AS other; CREATE TABLE other.t (n)";
        for setup in [TABLE, attach] {
            let pool = patient().setup_sql(setup).connect("sqlite::memory:")?;
            pool.script("PRAGMA cache_size = 5; INSERT INTO t VALUES (1)")?;
            assert_eq!(numbers(&pool)?, [1]);
        }
        Ok(())
    });
}
