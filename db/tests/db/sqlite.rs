//! What is particular to SQLite.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use selvage_db::Pool;
use selvage_runtime::{cancel, thread};

use crate::support::*;

#[test]
fn files_are_durable_and_enforce_keys() {
    on_sqlite(|pool, url| {
        assert_eq!(pool.fetch_one::<String>("PRAGMA journal_mode", ())?, "wal");
        assert_eq!(pool.fetch_one::<i64>("PRAGMA synchronous", ())?, 2);
        assert!(pool.fetch_one::<bool>("PRAGMA foreign_keys", ())?);
        pool.script(TABLE)?;
        let reader = patient().connect(&format!("{url}?mode=ro"))?;
        fails(reader.execute(INSERT, (1,)), Database, &["readonly"]);
        fails(pool.execute(INSERT, (f64::NAN,)), Encode, &["NaN"]);
        fails(pool.execute(INSERT, ([1],)), Encode, &["arrays"]);
        fails(pool.listen(&["a"]), Unsupported, &[]);
        Ok(())
    });
}

#[test]
fn a_waiting_writer_can_be_cancelled_or_time_out() {
    on_sqlite(|pool, url| {
        pool.script(TABLE)?;
        let other = patient().acquire_timeout(ms(50)).connect(url)?;
        let mut holder = pool.acquire()?;
        let mut tx = holder.begin()?;
        tx.execute(INSERT, (1,))?;

        let mut queued = pool.acquire_nested()?;
        times_out(20, || queued.execute(INSERT, (2,)));
        assert_eq!(queued.fetch_one::<i64>("SELECT count(*) FROM t", ())?, 0);
        assert!(fails(other.execute(INSERT, (3,)), Busy, &[]).is_transient());
        tx.commit()?;
        queued.execute(INSERT, (4,))?;
        assert_eq!(numbers(&other)?, [1, 4]);
        Ok(())
    });
}

#[test]
fn each_memory_pool_is_one_private_database() {
    run(|| {
        let pool = patient()
            .max_lifetime(ms(1))
            .idle_timeout(ms(1))
            .connect("sqlite::memory:")?;
        pool.script(TABLE)?;
        together(20, |n| pool.execute(INSERT, (n,)).unwrap());
        assert_eq!((numbers(&pool)?.len(), pool.stats().opened), (20, 1));
        assert!(numbers(&Pool::connect("sqlite::memory:")?).is_err());
        Ok(())
    });
}

#[test]
fn bad_files_and_urls_name_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notes.txt");
    std::fs::write(&path, "These notes are not a database.\n".repeat(40)).unwrap();
    let open = |path: &std::path::Path| Pool::connect(&format!("sqlite://{}", path.display()));
    fails(open(&path), Connect, &["notes.txt", "not a database"]);
    let nowhere = directory.path().join("no/such.db");
    fails(open(&nowhere), Connect, &["no/such.db"]);
    fails(Pool::connect("sqlite://"), Config, &["PATH"]);
    fails(Pool::connect("sqlite://a.db?mood=ro"), Config, &["mood"]);
    fails(Pool::connect("shop.db"), Config, &["sqlite:"]);
    let empty = Pool::builder().max_size(0);
    fails(empty.connect("sqlite::memory:"), Config, &["max_size"]);
}

#[test]
fn waiting_writers_leave_their_connections_to_readers() {
    on_sqlite(|_, url| {
        let pool = patient().max_size(2).connect(url)?;
        pool.script(TABLE)?;
        let write = |n: i64| match n % 4 {
            0 => Ok(pool.execute(INSERT, (n,)).map(drop)?),
            1 => Ok(pool.script(&format!("SELECT 1; INSERT INTO t VALUES ({n})"))?),
            2 => pool.transaction(|tx| Ok(tx.execute(INSERT, (n,)).map(drop)?)),
            _ => pool
                .acquire()?
                .transaction(|tx| Ok(tx.execute(INSERT, (n,)).map(drop)?)),
        };
        let (locked, read) = (AtomicBool::new(false), AtomicBool::new(false));
        let results = together(22, |role| match role {
            0 => pool.transaction(|tx| {
                tx.execute(INSERT, (0,))?;
                locked.store(true, Relaxed);
                eventually(|| read.load(Relaxed));
                Ok(())
            }),
            21 => {
                eventually(|| locked.load(Relaxed) && pool.stats().waiting >= 19);
                let seen = cancel::with_timeout(PATIENT / 4, || numbers(&pool));
                read.store(true, Relaxed);
                seen.map(|seen| assert!(seen.is_empty()))
            }
            n => {
                eventually(|| locked.load(Relaxed));
                write(n as i64)
            }
        });
        results.into_iter().collect::<anyhow::Result<()>>()?;
        assert!(numbers(&pool)?.into_iter().eq(0..=20));
        Ok(())
    });
}

#[test]
fn a_writer_with_something_on_its_connection_keeps_it() {
    on_sqlite(|_, url| {
        let pool = patient().max_size(3).connect(url)?;
        pool.script("CREATE TABLE a (id INTEGER PRIMARY KEY, n); CREATE TABLE b (id, n)")?;
        let results = together(30, |n| {
            let mut connection = pool.acquire()?;
            connection.execute("INSERT INTO a (n) VALUES ($1)", (n,))?;
            connection.execute("INSERT INTO b VALUES (last_insert_rowid(), $1)", (n,))
        });
        results.into_iter().collect::<Result<Vec<_>, _>>()?;
        let pairs = "SELECT count(*) FROM a JOIN b USING (id, n)";
        assert_eq!(pool.fetch_one::<i64>(pairs, ())?, 30);
        Ok(())
    });
}

#[test]
fn a_cancelled_write_has_no_effect_whenever_the_cancellation_lands() {
    on_sqlite(|pool, _| {
        pool.script(TABLE)?;
        let insert = format!(
            "{ENDLESS} INSERT INTO t SELECT max(n) * 0 + $1 FROM (SELECT n FROM c LIMIT 500)"
        );
        let written = together(200, |n| {
            let limit = Duration::from_micros(n as u64 * 500);
            match cancel::with_timeout(limit, || pool.execute(&insert, (n,))) {
                Ok(_) => Some(n as i64),
                Err(error) => {
                    assert_eq!(error.kind(), Cancelled);
                    None
                }
            }
        });
        pool.execute(INSERT, (-1,))?;
        assert!(numbers(pool)?[1..].iter().eq(written.iter().flatten()));
        Ok(())
    });
}

#[test]
fn an_odd_placeholder_is_refused_and_a_database_in_memory_survives() {
    run(|| {
        let pool = patient().connect("sqlite::memory:")?;
        pool.script(TABLE)?;
        pool.execute(INSERT, (1,))?;
        for odd in ["#x", "?", "?1", ":name", "@name", "$0", "$1x"] {
            let refused = pool.execute(&format!("SELECT {odd}"), ());
            fails(refused, Encode, &["$1, $2", odd]);
        }
        assert_eq!(numbers(&pool)?, [1]);
        Ok(())
    });
}

#[test]
fn a_queued_writer_outlasts_the_pools_closing() {
    on_sqlite(|pool, _| {
        pool.script(TABLE)?;
        let mut first = pool.acquire()?;
        let mut second = pool.acquire_nested()?;
        let mut tx = first.begin()?;
        tx.execute(INSERT, (1,))?;
        thread::scope(|scope| {
            let queued = scope.spawn(|| second.execute(INSERT, (2,)))?;
            eventually(|| pool.stats().waiting == 1);
            pool.close();
            tx.commit()?;
            anyhow::Ok(queued.join()??)
        })?;
        assert_eq!(second.fetch_one::<i64>("SELECT sum(n) FROM t", ())?, 3);
        Ok(())
    });
}
