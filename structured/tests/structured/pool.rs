//! A pool of something other than database connections, in virtual time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use selvage_runtime::{cancel, testing, time};
use selvage_structured::parallel_map;
use selvage_structured::pool::{Limits, Manager, Pool, PoolError};

const SECOND: Duration = Duration::from_secs(1);

/// Numbers its items. Opening one takes a second.
#[derive(Default)]
struct Server {
    opened: AtomicU32,
    closed: AtomicU32,
    down: AtomicBool,
    confused: AtomicBool,
}

impl Manager for Server {
    type Item = u32;

    fn open(&self) -> Result<u32> {
        time::sleep(SECOND)?;
        ensure!(!self.down.load(Relaxed), "it is down");
        Ok(self.opened.fetch_add(1, Relaxed))
    }

    fn check(&self, _: &mut u32) -> Result<()> {
        assert!(!self.down.load(Relaxed), "a panic must not cost a place");
        Ok(())
    }

    fn seems_fine(&self, _: &u32) -> bool {
        assert!(!self.confused.load(Relaxed));
        true
    }

    fn was_lost(&self, item: &u32) -> bool {
        !self.seems_fine(item)
    }

    fn close(&self, _: u32) {
        self.closed.fetch_add(1, Relaxed);
    }
}

fn with_pool(max_size: usize, test: impl Fn(&Pool<Server>) -> Result<()> + Sync) {
    for seed in 0..4 {
        let mut limits = Limits::default();
        limits.max_size = max_size;
        let run = || test(&Pool::new("socket", Server::default(), limits)?);
        testing::run_seeded(seed, run).unwrap();
    }
}

#[test]
fn waiters_are_served_in_order_within_the_limit() {
    with_pool(2, |pool| {
        let start = time::now();
        let served = parallel_map(0..6, 6, |n| {
            time::sleep(SECOND / 1000 * n)?;
            pool.run(|_| Ok(time::sleep(SECOND)?))?;
            Ok(time::now() - start)
        })?;
        assert!(served.is_sorted() && served[5] < 5 * SECOND, "{served:?}");
        let stats = pool.stats();
        assert_eq!((stats.opened, stats.acquired, stats.idle), (2, 6, 2));
        Ok(())
    });
}

#[test]
fn an_item_that_may_be_in_the_middle_of_a_request_is_not_lent_again() {
    with_pool(1, |pool| {
        assert!(pool.run::<()>(|_| bail!("half an answer")).is_err());
        assert_eq!(*pool.acquire()?, 1);
        cancel::with_timeout(SECOND, || {
            let _item = pool.acquire().unwrap();
            assert!(time::sleep(Duration::MAX).is_err());
        });
        assert_eq!(*pool.acquire()?, 2);
        drop(pool.acquire()?.into_parts());
        assert_eq!(*pool.acquire()?, 3);
        assert_eq!(pool.manager().closed.load(Relaxed), 2);
        Ok(())
    });
}

#[test]
fn a_manager_that_panics_when_asked_about_an_item_costs_no_place() {
    with_pool(1, |pool| {
        drop(pool.acquire()?);
        pool.manager().confused.store(true, Relaxed);
        time::sleep(SECOND / 10)?;
        assert_eq!(*pool.acquire()?, 0);
        assert!(pool.run::<()>(|_| bail!("half an answer")).is_err());
        assert_eq!(*pool.acquire()?, 1);
        Ok(())
    });
}

#[test]
fn a_wait_says_why_nothing_opens_and_the_pool_recovers() {
    with_pool(1, |pool| {
        pool.manager().down.store(true, Relaxed);
        time::sleep(SECOND)?;
        let error = pool.acquire().unwrap_err();
        assert!(matches!(error, PoolError::TimedOut { .. }));
        let message = error.to_string();
        assert!(message.starts_with("no socket came free") && message.ends_with("it is down"));

        pool.manager().down.store(false, Relaxed);
        let held = pool.acquire()?;
        assert!(matches!(pool.acquire(), Err(PoolError::Nested(_))));
        pool.close();
        drop(held);
        assert!(matches!(pool.acquire(), Err(PoolError::Closed("socket"))));
        assert_eq!(pool.stats().size, 0);
        Ok(())
    });
}
