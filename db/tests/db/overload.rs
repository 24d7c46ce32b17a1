//! Who is refused when a pool's queues only grow.

use anyhow::Result;
use selvage_db::{Error, Pool};
use selvage_runtime::overload::Admission;
use selvage_runtime::{cancel, thread, time};

use crate::support::*;

on_both_engines!(
    a_stuck_pool_sheds_only_requests_with_nothing_to_lose,
    a_write_protects_its_request_and_a_read_does_not,
);

/// While `obstacle` lasts, makes `call` from each kind of caller, and then from ever more requests.
fn overload<T>(
    pool: &Pool,
    obstacle: impl FnOnce() -> T,
    call: impl Fn() -> Result<(), Error> + Sync,
) -> Result<()> {
    let begun = Admission::new();
    begun.run(&call)?;
    thread::scope(|scope| {
        let obstacle = obstacle();
        let kept = [
            scope.spawn(&call)?,
            scope.spawn(|| begun.run(&call))?,
            scope.spawn(|| Admission::new().run(|| cancel::shield(PATIENT, &call)))?,
        ];
        let mut fresh = Vec::new();
        eventually(|| {
            fresh.push(scope.spawn(|| Admission::new().run(&call)).unwrap());
            time::sleep(ms(10)).unwrap();
            pool.stats().rejected > 0
        });
        drop(obstacle);

        for caller in kept {
            caller.join()??;
        }
        let results = fresh.into_iter().map(|caller| caller.join().unwrap());
        let refused = results.filter(Result::is_err);
        let refused = refused.map(|result| fails(result, Overloaded, &["is overloaded"]));
        assert_eq!(refused.count() as u64, pool.stats().rejected);
        assert_eq!((pool.stats().waiting, pool.stats().in_use), (0, 0));
        Ok(())
    })
}

/// Runs `hold` on a thread of its own, which no caller descends from, until the result is dropped.
fn holding(hold: impl FnOnce(&dyn Fn()) + Send + 'static) -> impl Sized {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let (held, is_held) = std::sync::mpsc::channel();
    thread::spawn(move || {
        hold(&|| {
            held.send(()).unwrap();
            released.recv().unwrap_err();
        })
    });
    is_held.recv().unwrap();
    release
}

fn a_stuck_pool_sheds_only_requests_with_nothing_to_lose(_: &Pool, url: &str) -> Result<()> {
    let pool = patient().max_size(1).connect(url)?;
    let own = pool.clone();
    let hold = move |wait: &dyn Fn()| own.acquire().map(|_connection| wait()).unwrap();
    overload(
        &pool,
        || holding(hold),
        || pool.execute("SELECT 1", ()).map(drop),
    )
}

#[test]
fn the_queue_of_sqlites_writers_sheds_too() {
    on_sqlite(|pool, _| {
        pool.script("CREATE TABLE t (n BIGINT)")?;
        let own = pool.clone();
        let hold = move |wait: &dyn Fn()| {
            transact(&own, |tx| tx.execute(INSERT, (0,)).map(|_| wait())).unwrap()
        };
        overload(
            pool,
            || holding(hold),
            || pool.execute(INSERT, (1,)).map(drop),
        )
    });
}

fn a_write_protects_its_request_and_a_read_does_not(pool: &Pool, _: &str) -> Result<()> {
    pool.script(TABLE)?;
    let request = Admission::new();
    request.run(|| numbers(pool))?;
    assert!(!request.is_protected());
    request.run(|| pool.execute(INSERT, (1,)))?;
    assert!(request.is_protected());
    Ok(())
}

#[test]
fn a_crowd_of_one_requests_forks_is_served_whole() {
    on_postgres(|pool, _| {
        let query = |n| pool.fetch_one::<usize>("SELECT $1::int8", (n,)).unwrap();
        let answers = Admission::new().run(|| together(10_000, query));
        assert!(answers.into_iter().eq(0..10_000));
        Ok(())
    });
}
