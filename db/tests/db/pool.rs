//! The pool's queue, limits and recovery.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use selvage_db::Pool;
use selvage_runtime::runtime::Handle;
use selvage_runtime::{cancel, offload, thread, time};
use selvage_testkit::Cluster;

use crate::support::*;

on_both_engines!(
    a_second_connection_needs_opting_in,
    parent_and_children_can_query_at_once,
    the_queue_is_bounded_in_length_and_time,
    closing_refuses_waiters_and_spares_loans,
    setup_sql_runs_on_each_connection,
    it_grows_shrinks_and_renews,
);

fn exactly(connections: usize) -> selvage_db::PoolBuilder {
    patient().min_size(connections).max_size(connections)
}

fn a_second_connection_needs_opting_in(pool: &Pool, _: &str) -> Result<()> {
    let (held, line) = (pool.acquire()?, line!());
    fails(pool.ping(), NestedAcquire, &[&format!("pool.rs:{line}")]);
    let mut grandchild = together(1, |_| together(1, |_| pool.ping()).remove(0));
    fails(grandchild.remove(0), NestedAcquire, &[]);
    pool.acquire_nested()?.execute("SELECT 1", ())?;
    let stranger = pool.clone();
    thread::spawn(move || stranger.ping()).join()??;
    drop(held);
    Ok(pool.ping()?)
}

fn parent_and_children_can_query_at_once(pool: &Pool, _: &str) -> Result<()> {
    let query = || (0..50).try_for_each(|_| pool.execute("SELECT 1", ()).map(drop));
    thread::scope(|scope| {
        let child = scope.spawn(query)?;
        query()?;
        Ok(child.join()??)
    })
}

fn the_queue_is_bounded_in_length_and_time(_: &Pool, url: &str) -> Result<()> {
    let pool = patient().max_size(1).max_waiters(2).connect(url)?;
    let held = pool.acquire()?;
    thread::scope(|scope| {
        let wait = || pool.acquire_nested().map(drop);
        let (first, second) = (scope.spawn(wait)?, scope.spawn(wait)?);
        eventually(|| pool.stats().waiting == 2);
        fails(wait(), Overloaded, &[]);
        first.cancel();
        fails(first.join()?, Cancelled, &[]);
        drop(held);
        anyhow::Ok(second.join()??)
    })?;
    let stats = pool.stats();
    assert_eq!(
        (stats.acquired, stats.rejected, stats.waiting, stats.idle),
        (2, 1, 0, 1)
    );
    assert!(!stats.wait_time.is_zero() && !stats.use_time.is_zero());

    let builder = patient().max_size(1).check_after(PATIENT);
    let pool = builder.acquire_timeout(ms(20)).connect(url)?;
    let _held = pool.acquire()?;
    let words = ["1 of 1 in use", "pool.rs"];
    fails(pool.acquire_nested(), PoolTimeout, &words);
    assert_eq!(pool.stats().timeouts, 1);
    Ok(())
}

fn closing_refuses_waiters_and_spares_loans(_: &Pool, url: &str) -> Result<()> {
    let pool = patient().max_size(1).connect(url)?;
    let mut held = pool.acquire()?;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.acquire_nested()).unwrap();
        eventually(|| pool.stats().waiting == 1);
        pool.close();
        fails(waiter.join().unwrap(), Closed, &[]);
    });
    held.execute("SELECT 1", ())?;
    drop(held);
    fails(pool.ping(), Closed, &[]);
    eventually(|| pool.stats().size == 0);
    Ok(())
}

fn setup_sql_runs_on_each_connection(_: &Pool, url: &str) -> Result<()> {
    let pool = patient()
        .setup_sql("CREATE TEMP TABLE t (n BIGINT)")
        .setup_sql("INSERT INTO t VALUES (7)");
    let pool = pool.connect(url)?;
    for mut connection in [pool.acquire()?, pool.acquire_nested()?] {
        assert_eq!(connection.fetch_all::<i64>("SELECT n FROM t", ())?, [7]);
    }
    let connect_with = |sql| patient().setup_sql(sql).connect(url);
    fails(connect_with("SELEKT"), Database, &["set-up SQL"]);
    fails(connect_with("BEGIN"), Config, &["transaction open"]);
    Ok(())
}

fn it_grows_shrinks_and_renews(_: &Pool, url: &str) -> Result<()> {
    let pool = patient()
        .min_size(2)
        .max_size(4)
        .idle_timeout(ms(50))
        .keepalive(ms(10))
        .connect(url)?;
    eventually(|| pool.stats().opened == 2);
    let held: Vec<_> = (0..4).map(|_| pool.acquire_nested().unwrap()).collect();
    assert_eq!(pool.stats().in_use, 4);
    drop(held);
    eventually(|| pool.stats().size == 2);

    let pool = exactly(1).max_lifetime(ms(50)).connect(url)?;
    eventually(|| pool.stats().opened >= 3);
    let mut held = pool.acquire()?;
    time::sleep(ms(100))?;
    held.execute("SELECT 1", ())?;
    let closed = pool.stats().closed;
    drop(held);
    eventually(|| pool.stats().closed > closed);
    Ok(())
}

#[test]
fn a_leak_is_logged_with_its_holder() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let sink = Arc::new(log.reopen().unwrap());
    let subscriber = tracing_subscriber::fmt().with_writer(sink).finish();
    tracing::subscriber::set_global_default(subscriber).unwrap();
    run(|| {
        let pool = patient()
            .leak_threshold(ms(20))
            .connect("sqlite::memory:")?;
        let hoarder = pool.clone();
        let (hoard, line) = (move || hoarder.acquire(), line!());
        let _held = thread::Builder::new()
            .name("hoarder")
            .spawn(hoard)?
            .join()??;
        let expected = format!("(hoarder), which acquired it at {}:{line}", file!());
        eventually(|| std::fs::read_to_string(&log).unwrap().contains(&expected));
        assert_eq!(pool.stats().leaks, 1);
        Ok(())
    });
}

#[test]
fn it_serves_plain_os_threads() {
    let database = selvage_testkit::Database::new();
    let pool = patient().max_size(2).connect(database.url()).unwrap();
    std::thread::scope(|scope| {
        for n in 0..6 {
            let pool = &pool;
            scope.spawn(move || {
                assert_eq!(pool.fetch_one::<i32>("SELECT $1::int4", (n,)).unwrap(), n)
            });
        }
    });
    run(|| Ok(pool.ping()?));
    pool.ping().unwrap();
}

#[test]
fn five_thousand_borrowers_are_served_in_order_without_spinning() {
    const BORROWERS: usize = 5000;
    let database = selvage_testkit::Database::new();
    run_on(1, || {
        let pool = patient().max_size(2).connect(database.url())?;
        let switches = || Handle::current().stats().carriers[0].switches;
        let (arrivals, served) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let mut beats = 0;
        let held = [pool.acquire()?, pool.acquire_nested()?];
        thread::scope(|scope| {
            for _ in 0..BORROWERS {
                scope.spawn(|| {
                    let arrival = arrivals.fetch_add(1, Relaxed);
                    let mut connection = pool.acquire_nested().unwrap();
                    served.lock().unwrap().push(arrival);
                    connection.execute("SELECT 1", ()).unwrap();
                })?;
            }
            eventually(|| pool.stats().waiting == BORROWERS);
            let before = switches();
            time::sleep(ms(50))?;
            assert!(switches() - before < 100, "waiters spin");
            drop(held);
            while served.lock().unwrap().len() < BORROWERS {
                time::sleep(ms(1))?;
                beats += 1;
            }
            anyhow::Ok(())
        })?;
        // Two connections are handed over in order, but their borrowers may wake in either.
        let served = served.into_inner()?;
        let jump = |(turn, arrival): (usize, usize)| arrival.saturating_sub(turn);
        let worst = served.into_iter().enumerate().map(jump).max();
        assert!(worst <= Some(1), "a borrower jumped {worst:?} places");
        assert!(beats > 5, "the heartbeat starved");
        Ok(())
    });
}

#[test]
fn ten_thousand_threads_share_ten_connections() {
    // The server itself refuses an eleventh.
    let (url, _) = local_database(10);
    run(|| {
        let pool = patient().max_size(10).max_lifetime(ms(500)).connect(&url)?;
        let echoes = together(10_000, |n| {
            pool.fetch_one::<usize>("SELECT $1::int8", (n,)).unwrap()
        });
        assert!(echoes.into_iter().eq(0..10_000));
        let stats = pool.stats();
        assert_eq!((stats.acquired, stats.connect_errors), (10_000, 0));
        Ok(())
    });
}

#[test]
fn overload_does_not_churn_connections() {
    on_postgres(|_, url| {
        let pool = patient().max_size(4).acquire_timeout(ms(10)).connect(url)?;
        together(200, |_| {
            for _ in 0..10 {
                if let Err(error) = pool.execute("SELECT pg_sleep(0.005)", ()) {
                    assert_eq!(error.kind(), PoolTimeout);
                }
            }
        });
        let stats = pool.stats();
        assert!(
            stats.timeouts > 0 && stats.opened <= 4 && stats.closed == 0,
            "{stats:?}"
        );
        Ok(())
    });
}

#[test]
fn connecting_outlives_the_waiter_that_caused_it() {
    behind_proxy(|proxy, _| {
        proxy.with(|state| state.allowance = Some(0));
        let pool = patient().connect_lazy(&proxy.url)?;
        for _ in 0..3 {
            times_out(10, || pool.ping());
        }
        eventually(|| {
            cancel::with_timeout(ms(10), || pool.ping()).is_err() && pool.stats().size == 1
        });
        proxy.with(|state| state.allowance = None);
        eventually(|| pool.stats().idle == 1);
        assert_eq!(proxy.with(|state| state.connections), 1);
        Ok(())
    });
}

#[test]
fn an_idle_connection_is_used_while_new_ones_are_refused() {
    let (url, _) = local_database(1);
    run(|| {
        let pool = patient().min_size(3).check_after(ms(0)).connect(&url)?;
        eventually(|| pool.stats().connect_errors > 0);
        Ok(pool.ping()?)
    });
}

#[test]
fn full_capacity_returns_after_the_network_goes_silent() {
    behind_proxy(|proxy, _| {
        let builder = patient().max_size(4).check_after(ms(0));
        let builder = builder.check_timeout(ms(1000)).connect_timeout(ms(1000));
        let pool = builder.connect_lazy(&proxy.url)?;
        let all = || [(); 4].map(|()| pool.acquire_nested().unwrap());
        let mut held = all();
        // Each connection is caught in another state: in a transaction, in a query, or idle.
        held[0].begin()?.execute("SELECT 1", ())?;
        proxy.with(|state| state.silent_below = usize::MAX);
        times_out(20, || held[1].execute("SELECT 1", ()));
        drop(held);
        eventually(|| {
            cancel::with_timeout(ms(50), || pool.ping()).is_err() && pool.stats().closed > 0
        });

        // The old connections stay silent for good.
        proxy.with(|state| state.silent_below = state.connections);
        for mut connection in all() {
            connection.execute("SELECT 1", ())?;
        }
        Ok(())
    });
}

#[test]
fn it_recovers_by_itself_when_the_server_restarts() {
    let cluster = Cluster::start();
    run(|| {
        let pool = exactly(3).check_after(PATIENT).connect(&cluster.url())?;
        pool.script(TABLE)?;
        eventually(|| pool.stats().idle == 3);
        offload(|| cluster.restart())?;
        assert!(
            numbers(&pool)?.is_empty(),
            "a closed socket is seen before it is lent"
        );

        let stop = AtomicBool::new(false);
        let (next, acknowledged) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let progress = || {
            let before = acknowledged.lock().unwrap().len();
            eventually(|| acknowledged.lock().unwrap().len() > before + 50);
        };
        together(9, |role| {
            while role > 0 && !stop.load(Relaxed) {
                let n = next.fetch_add(1, Relaxed) as i64;
                match transact(&pool, |tx| tx.execute(INSERT, (n,))) {
                    Ok(_) => acknowledged.lock().unwrap().push(n),
                    Err(error) => assert!(error.is_transient(), "{error:?}"),
                }
            }
            if role == 0 {
                progress();
                offload(|| cluster.crash()).unwrap();
                let hasty = patient().acquire_timeout(ms(20));
                let hasty = hasty.connect_lazy(&cluster.url()).unwrap();
                eventually(|| hasty.ping().unwrap_err().to_string().contains("refused"));
                offload(|| cluster.resume()).unwrap();
                progress();
                stop.store(true, Relaxed);
            }
        });
        let stored = numbers(&pool)?;
        let acknowledged = acknowledged.into_inner()?;
        assert!(acknowledged.iter().all(|n| stored.binary_search(n).is_ok()));
        Ok(())
    });
}

#[test]
fn keepalive_replaces_a_dead_idle_connection() {
    on_postgres(|admin, url| {
        let pool = exactly(1).keepalive(ms(20)).connect(url)?;
        let pid: i32 = pool.fetch_one("SELECT pg_backend_pid()", ())?;
        admin.execute("SELECT pg_terminate_backend($1)", (pid,))?;
        eventually(|| pool.stats().opened == 2);
        Ok(())
    });
}

#[test]
fn a_scratch_database_is_empty_and_goes_even_if_its_test_panics() {
    let server = selvage_testkit::Database::new();
    for url in [server.url(), "sqlite://never-opened.db"] {
        let scratch = selvage_db::Scratch::beside(url).unwrap();
        let own = scratch.url().to_owned();
        scratch.pool().script(TABLE).unwrap();
        assert!(numbers(selvage_db::Scratch::beside(url).unwrap().pool()).is_err());
        assert!(numbers(&Pool::connect(&own).unwrap()).is_ok());
        let failing = std::thread::spawn(move || panic!("{scratch:?} is dropped"));
        assert!(failing.join().is_err());
        fails(Pool::connect(&own), Connect, &["scratch_"]);
    }
}
