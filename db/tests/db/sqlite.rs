//! What is particular to SQLite.

use selvage_db::{ErrorKind, Pool};
use selvage_runtime::cancel;

use crate::support::*;

#[test]
fn files_are_durable_and_enforce_keys() {
    on_sqlite(|pool, url| {
        assert_eq!(pool.fetch_one::<String>("PRAGMA journal_mode", ())?, "wal");
        assert_eq!(pool.fetch_one::<i64>("PRAGMA synchronous", ())?, 2);
        assert!(pool.fetch_one::<bool>("PRAGMA foreign_keys", ())?);
        pool.script(TABLE)?;
        let reader = patient().connect(&format!("{url}?mode=ro"))?;
        fails(
            reader.execute(INSERT, (1,)),
            ErrorKind::Database,
            &["readonly"],
        );
        fails(
            pool.execute(INSERT, (f64::NAN,)),
            ErrorKind::Encode,
            &["NaN"],
        );
        fails(pool.execute(INSERT, ([1],)), ErrorKind::Encode, &["arrays"]);
        fails(pool.listen(&["a"]), ErrorKind::Unsupported, &[]);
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
        fails(
            cancel::with_timeout(ms(20), || queued.execute(INSERT, (2,))),
            ErrorKind::Cancelled,
            &[],
        );
        assert_eq!(queued.fetch_one::<i64>("SELECT count(*) FROM t", ())?, 0);
        assert!(fails(other.execute(INSERT, (3,)), ErrorKind::Busy, &[]).is_transient());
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
        assert!(
            together(20, |n| pool.execute(INSERT, (n,)))
                .iter()
                .all(Result::is_ok)
        );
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
    fails(
        open(&path),
        ErrorKind::Connect,
        &["notes.txt", "not a database"],
    );
    fails(
        open(&directory.path().join("no/such.db")),
        ErrorKind::Connect,
        &["no/such.db"],
    );
    fails(Pool::connect("sqlite://"), ErrorKind::Config, &["PATH"]);
    fails(Pool::connect("shop.db"), ErrorKind::Config, &["sqlite:"]);
    fails(
        Pool::builder().max_size(0).connect("sqlite::memory:"),
        ErrorKind::Config,
        &["max_size"],
    );
}
