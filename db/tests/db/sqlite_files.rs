//! Once a pool has ended, the SQLite file holds every commit without its `-wal` file.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::Result;
use selvage_db::{Pool, TransactionOptions};
use selvage_runtime::cancel::{self, Reason, Token};

use crate::support::*;

fn url(path: &Path) -> String {
    format!("sqlite://{}", path.display())
}

/// Writes on three connections.
fn filled(path: &Path) -> Result<Pool> {
    let pool = patient().connect(&url(path))?;
    pool.script("CREATE TABLE t (n BIGINT, padding BLOB)")?;
    let mut held: Vec<_> = (0..3).map(|_| pool.acquire_nested().unwrap()).collect();
    for (n, connection) in held.iter_mut().enumerate() {
        connection.execute("INSERT INTO t VALUES ($1, zeroblob(900000))", (n,))?;
    }
    Ok(pool)
}

fn numbers_in_a_copy(path: &Path) -> Result<Vec<i64>> {
    let copy = path.with_file_name("copy.db");
    std::fs::copy(path, &copy)?;
    numbers(&patient().connect(&url(&copy))?)
}

#[test]
fn however_the_pool_ends() {
    let ends: [fn(Pool); 6] = [
        drop,
        |pool| pool.close(),
        |pool| cancel::with_timeout(ms(0), || drop(pool)),
        |pool| {
            let shutdown = Token::new();
            shutdown.cancel(Reason::Shutdown);
            shutdown.run(|| pool.close());
            std::mem::forget(pool);
        },
        |pool| assert!(catch_unwind(AssertUnwindSafe(move || panic!("{pool:?}"))).is_err()),
        |pool| {
            // The last connection outlives the pool, and has a snapshot older than a commit.
            let mut reader = pool.acquire().unwrap();
            let read_only = TransactionOptions::new().read_only();
            let mut tx = reader.begin_with(read_only).unwrap();
            tx.execute("SELECT * FROM t", ()).unwrap();
            let mut writer = pool.acquire_nested().unwrap();
            writer.execute("UPDATE t SET padding = NULL", ()).unwrap();
            drop((writer, pool));
            std::mem::forget(tx);
        },
    ];
    run(|| {
        for (index, end) in ends.iter().enumerate() {
            for shared in [false, true] {
                let folder = tempfile::tempdir()?;
                let path = folder.path().join("shop.db");
                let pool = filled(&path)?;
                // With another program connected, SQLite does not checkpoint on closing.
                let _other = shared.then(|| patient().connect(&url(&path)).unwrap());
                end(pool);
                let copied = numbers_in_a_copy(&path).ok();
                assert_eq!(copied, Some(vec![0, 1, 2]), "{index}");
            }
        }
        Ok(())
    });
}

#[test]
fn when_the_pool_outlives_its_runtime() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("shop.db");
    let mut pool = None;
    run(|| filled(&path).map(|filled| pool = Some(filled)));
    drop(pool);
    assert_eq!(numbers_in_a_copy(&path)?, [0, 1, 2]);
    Ok(())
}

#[test]
fn a_running_database_can_be_backed_up() {
    run(|| {
        let folder = tempfile::tempdir()?;
        let pool = filled(&folder.path().join("shop.db"))?;
        let backup = folder.path().join("backup.db");
        pool.execute("VACUUM INTO $1", (backup.to_str(),))?;
        assert_eq!(numbers_in_a_copy(&backup)?, [0, 1, 2]);
        Ok(())
    });
}

#[test]
fn the_pool_that_made_a_file_is_not_locked_out_by_one_that_closes() {
    on_sqlite(|pool, url| {
        let other = patient().connect(url)?;
        other.script("CREATE TABLE t (n); INSERT INTO t VALUES (1)")?;
        other.close();
        // Only a connection that got the whole file to itself deletes the log.
        let log = format!("{}-wal", url.trim_start_matches("sqlite://"));
        assert!(std::fs::exists(log)?);
        assert_eq!(numbers(pool)?, [1]);
        Ok(())
    });
}
