//! Transactions, on both engines.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, bail};
use selvage_db::{Batch, Error, Isolation, Pool, TransactionOptions};
use selvage_runtime::cancel::{self, Reason, Token};

use crate::support::*;

on_both_engines!(
    commit_on_ok_and_roll_back_otherwise,
    a_swallowed_failure_is_not_a_commit,
    a_refused_commit_is_an_error,
    sql_that_ends_the_transaction_is_caught,
    savepoints_nest,
    a_savepoint_is_undone_though_one_inside_it_panicked,
    a_last_batch_commits,
    read_only_sees_one_snapshot,
    cancellation_before_commit_rolls_back,
    cancellation_stops_a_running_write,
    concurrent_increments_all_count,
);

fn commit_on_ok_and_roll_back_otherwise(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    assert_eq!(pool.transaction(|tx| Ok(tx.execute(INSERT, (1,))?))?, 1);
    pool.transaction(|_| Ok(()))?;
    let failed = pool.transaction::<()>(|tx| {
        tx.execute(INSERT, (2,))?;
        bail!("changed my mind")
    });
    assert_eq!(failed.unwrap_err().to_string(), "changed my mind");
    let panicking = || {
        pool.transaction::<()>(|tx| {
            tx.execute(INSERT, (3,))?;
            panic!("on purpose")
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());

    let mut connection = pool.acquire()?;
    connection.begin()?.execute(INSERT, (4,))?;
    connection.execute(INSERT, (5,))?;
    let mut forgotten = connection.begin()?;
    forgotten.execute(INSERT, (6,))?;
    std::mem::forget(forgotten);
    drop(connection);
    pool.execute(INSERT, (6,))?;
    assert_eq!(numbers(pool)?, [1, 5, 6]);
    assert_eq!(pool.stats().closed, 0);
    Ok(())
}

fn a_swallowed_failure_is_not_a_commit(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let result = transact(pool, |tx| {
        tx.execute(INSERT, (1,))?;
        fails(tx.execute(INSERT, (1,)), UniqueViolation, &[]);
        fails(tx.execute(INSERT, (2,)), Aborted, &[]);
        Ok(())
    });
    let error = fails(result, Aborted, &["earlier"]);
    assert_eq!(error.sqlstate(), Some("23505"));
    assert!(numbers(pool)?.is_empty());
    Ok(())
}

fn a_refused_commit_is_an_error(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    pool.script("CREATE TABLE u (n BIGINT REFERENCES t DEFERRABLE INITIALLY DEFERRED)")?;
    let result = transact(pool, |tx| {
        tx.execute(INSERT, (1,))?;
        tx.execute("INSERT INTO u VALUES (2)", ())
    });
    fails(result, ForeignKeyViolation, &[]);
    assert!(numbers(pool)?.is_empty());
    Ok(())
}

fn sql_that_ends_the_transaction_is_caught(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let mut connection = pool.acquire()?;
    let mut tx = connection.begin()?;
    tx.execute(INSERT, (1,))?;
    fails(tx.execute("ROLLBACK", ()), Aborted, &["ended"]);
    fails(tx.execute(INSERT, (2,)), Aborted, &[]);
    fails(tx.commit(), Aborted, &[]);
    drop(connection);
    assert!(numbers(pool)?.is_empty());
    Ok(())
}

fn savepoints_nest(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    pool.transaction(|tx| {
        tx.savepoint(|tx| {
            tx.execute(INSERT, (1,))?;
            let inner = tx.savepoint(|tx| {
                tx.savepoint(|tx| tx.execute(INSERT, (2,)))?;
                tx.execute(INSERT, (1,))
            });
            fails(inner, UniqueViolation, &[]);
            fails(tx.commit_with(Batch::new()), Unsupported, &["savepoint"]);
            tx.execute(INSERT, (3,))
        })?;
        let nested = tx.transaction::<()>(|tx| {
            tx.execute(INSERT, (4,))?;
            bail!("not this one")
        });
        assert!(nested.is_err());
        Ok(tx.execute(INSERT, (5,))?)
    })?;
    assert_eq!(numbers(pool)?, [1, 3, 5]);

    let half_done = transact(pool, |tx| {
        let panicking = || tx.savepoint::<(), Error>(|tx| panic!("{:?}", tx.execute(INSERT, (6,))));
        assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
        Ok(())
    });
    fails(half_done, Aborted, &["panicked"]);
    assert_eq!(numbers(pool)?, [1, 3, 5]);
    Ok(())
}

fn a_savepoint_is_undone_though_one_inside_it_panicked(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    pool.transaction(|tx| {
        tx.execute(INSERT, (1,))?;
        let outer = tx.savepoint::<(), _>(|tx| {
            tx.execute(INSERT, (2,))?;
            let inner = || tx.savepoint::<(), Error>(|_| panic!("on purpose"));
            assert!(catch_unwind(AssertUnwindSafe(inner)).is_err());
            bail!("undo it")
        });
        assert!(outer.is_err());
        Ok(())
    })?;
    assert_eq!(numbers(pool)?, [1]);
    Ok(())
}

fn a_last_batch_commits(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let place = |first: i64, second: i64| {
        transact(pool, |tx| {
            tx.execute(INSERT, (first,))?;
            let mut batch = Batch::new();
            let added = batch.execute(INSERT, (second,));
            let added = tx.commit_with(batch)?.take(added);
            fails(tx.execute(INSERT, (9,)), Aborted, &["ended"]);
            added
        })
    };
    assert_eq!(place(1, 2)?, 1);
    fails(place(3, 2), UniqueViolation, &[]);
    assert_eq!(numbers(pool)?, [1, 2]);
    Ok(())
}

fn read_only_sees_one_snapshot(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let mut reader = pool.acquire()?;
    let options = TransactionOptions::new()
        .isolation(Isolation::RepeatableRead)
        .read_only();
    let mut tx = reader.begin_with(options)?;
    assert_eq!(tx.stream::<i64>("SELECT n FROM t", ())?.count(), 0);
    pool.acquire_nested()?.execute(INSERT, (1,))?;
    assert_eq!(tx.fetch_one::<i64>("SELECT count(*) FROM t", ())?, 0);
    let error = fails(tx.execute(INSERT, (2,)), Database, &[]);
    assert_eq!(error.sqlstate(), Some("25006"));
    Ok(())
}

fn cancellation_before_commit_rolls_back(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let token = Token::new();
    let result = token.run(|| {
        transact(pool, |tx| {
            tx.execute(INSERT, (1,))
                .inspect(|_| token.cancel(Reason::Explicit))
        })
    });
    let error = fails(result, Cancelled, &[]);
    let cause = cancel::Cancelled::find(&error).unwrap();
    assert_eq!(cause.reason(), Reason::Explicit);
    assert!(numbers(pool)?.is_empty());
    assert_eq!(pool.stats().closed, 0);
    Ok(())
}

fn cancellation_stops_a_running_write(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let endless = format!("{ENDLESS} INSERT INTO t SELECT n FROM c WHERE n < 0");
    let result = transact(pool, |tx| {
        tx.execute(INSERT, (1,))?;
        let stopped = tx.savepoint(|tx| cancel::with_timeout(ms(50), || tx.execute(&endless, ())));
        let cause = fails(stopped, Cancelled, &[]).cancelled().unwrap();
        assert_eq!(cause.reason(), Reason::Deadline);
        // The whole transaction went with it, so this must not commit by itself.
        assert!(tx.execute(INSERT, (2,)).is_err());
        Ok(())
    });
    assert!(result.is_err());
    times_out(50, || pool.execute(&endless, ()));
    let count = format!("{ENDLESS} SELECT n FROM c");
    times_out(50, || {
        pool.acquire()?.stream::<i64>(&count, ())?.last().unwrap()
    });
    pool.execute(INSERT, (1,))?;
    assert_eq!(numbers(pool)?, [1]);
    Ok(())
}

/// Two pools stand in for two processes.
fn concurrent_increments_all_count(pool: &Pool, url: &str) -> Result<()> {
    pool.script("CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (0)")?;
    let pools = [pool.clone(), patient().max_size(3).connect(url)?];
    let options = TransactionOptions::new()
        .isolation(Isolation::Serializable)
        .attempts(1000);
    let increments = together(100, |buyer| {
        pools[buyer % 2].transaction_with(options, |tx| {
            let n: i64 = tx.fetch_one("SELECT n FROM t", ())?;
            tx.execute("UPDATE t SET n = $1", (n + 1,))
        })
    });
    increments.into_iter().collect::<Result<Vec<_>, _>>()?;
    assert_eq!(numbers(pool)?, [100]);
    Ok(())
}
