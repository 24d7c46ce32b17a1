//! What a pool reports about itself.

use std::time::Duration;

/// A snapshot from [`Pool::stats`](super::Pool::stats). Counters run from the pool's creation.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// The most items that it may have.
    pub max_size: usize,
    /// Its items, including any that are being opened, checked or closed.
    pub size: usize,
    /// Items that are free.
    pub idle: usize,
    /// Items on loan.
    pub in_use: usize,
    /// Threads in the queue.
    pub waiting: usize,
    /// Loans made.
    pub acquired: u64,
    /// Waits that reached the acquire timeout.
    pub timeouts: u64,
    /// Threads turned away by a full or overloaded queue.
    pub rejected: u64,
    /// Items opened.
    pub opened: u64,
    /// Items closed.
    pub closed: u64,
    /// Failed attempts to open an item.
    pub connect_errors: u64,
    /// Loans that passed the leak threshold.
    pub leaks: u64,
    /// Transactions that were run again. Only a database's pool has any.
    pub retries: u64,
    /// The time spent in the queue by all threads.
    pub wait_time: Duration,
    /// The length of all finished loans.
    pub use_time: Duration,
}
