//! A pool of connections, or of anything else that is costly to open.
//!
//! It is the pool that `selvage::db` uses. Say how to open and check an item, and the pool gives you
//! a fair queue that sheds, limits, health checks, leak reports and statistics.
//!
//! ```
//! # mod selvage { pub use selvage_structured::pool; }
//! use selvage::pool::{Limits, Manager, Pool};
//!
//! struct Buffers;
//!
//! impl Manager for Buffers {
//!     type Item = Vec<u8>;
//!
//!     fn open(&self) -> anyhow::Result<Vec<u8>> {
//!         Ok(vec![0; 1 << 20])
//!     }
//! }
//!
//! let pool = Pool::new("buffer", Buffers, Limits::default())?;
//! assert_eq!(pool.run(|buffer| Ok(buffer.len()))?, 1 << 20);
//! assert_eq!((pool.stats().opened, pool.stats().idle), (1, 1));
//! # anyhow::Ok(())
//! ```

mod error;
mod lending;
mod limits;
mod loan;
mod maintenance;
mod manager;
mod stats;
mod terms;
mod waiters;

use std::fmt;
use std::sync::Arc;

pub use self::error::PoolError;
use self::lending::Shared;
pub use self::limits::Limits;
pub use self::loan::{Loan, Receipt};
pub use self::manager::{Condition, Manager};
pub use self::stats::PoolStats;
pub use self::terms::Terms;

/// A bounded set of items that threads queue for. Clones share them, and dropping the last clone
/// drops the idle ones.
///
/// The pool's own threads open, check and close items, so a waiter that gives up wastes nothing.
/// They run on the runtime that made the pool.
pub struct Pool<M: Manager>(Arc<Owner<M>>);

/// Shuts the pool when the last `Pool` goes, though maintenance threads and loans still share it.
struct Owner<M: Manager>(Arc<Shared<M>>);

impl<M: Manager> Pool<M> {
    /// Parks while the first item opens, so that a wrong address fails here.
    ///
    /// `what` names an item in dumps, logs and errors, as "Redis connection" would.
    pub fn new(what: &'static str, manager: M, limits: Limits) -> anyhow::Result<Self> {
        limits.check()?;
        let shared = Arc::new(Shared::new(what, manager, limits));
        shared.open_first()?;
        shared.start_maintenance();
        Ok(Self(Arc::new(Owner(shared))))
    }

    /// As [`new`](Self::new), without waiting for an item. It fails only if `limits` make no sense.
    pub fn lazy(what: &'static str, manager: M, limits: Limits) -> anyhow::Result<Self> {
        limits.check()?;
        let shared = Arc::new(Shared::new(what, manager, limits));
        shared.start_maintenance();
        Ok(Self(Arc::new(Owner(shared))))
    }

    /// Parks until an item is free, and lends it to `work`. If that fails or panics, the item is
    /// closed, since it may be in the middle of a request.
    #[track_caller]
    pub fn run<T>(
        &self,
        work: impl FnOnce(&mut M::Item) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut loan = self.acquire()?;
        work(&mut loan).inspect_err(|_| loan.discard())
    }

    /// Parks until an item is free. A wait that fails has taken nothing.
    ///
    /// Threads that each hold one item and wait for another can deadlock a pool. So this fails with
    /// [`PoolError::Nested`] if this thread, or one that forked it, holds one.
    #[track_caller]
    pub fn acquire(&self) -> Result<Loan<M>, PoolError> {
        self.acquire_with(Terms::new())
    }

    /// As [`acquire`](Self::acquire), on other terms.
    pub fn acquire_with(&self, terms: Terms) -> Result<Loan<M>, PoolError> {
        let (entry, number) = self.0.0.acquire(terms)?;
        Ok(Loan::new(self.0.0.clone(), entry, number, terms))
    }

    /// Fails as [`acquire`](Self::acquire) would if the caller holds an item. Call it before you wait
    /// for another thread that needs one. Never parks.
    pub fn refuse_nesting(&self) -> Result<(), PoolError> {
        self.0.0.refuse_nesting()
    }

    /// What opens its items.
    pub fn manager(&self) -> &M {
        &self.0.0.manager
    }

    /// Its state and counters. Never parks.
    pub fn stats(&self) -> PoolStats {
        self.0.0.stats()
    }

    /// Refuses present and future waiters, and parks while the idle items close. Those in use go on
    /// working, and are dropped when they come back.
    pub fn close(&self) {
        self.shut()
            .into_iter()
            .for_each(|item| self.0.0.close(item));
    }

    /// As [`close`](Self::close), but leaves the idle items for you to close. Never parks.
    pub fn shut(&self) -> Vec<M::Item> {
        self.0.0.shut()
    }
}

impl<M: Manager> Clone for Pool<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Manager> Drop for Owner<M> {
    fn drop(&mut self) {
        self.0.shut();
    }
}

impl<M: Manager> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("what", &self.0.0.what)
            .field("stats", &self.stats())
            .finish()
    }
}
