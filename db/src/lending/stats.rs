//! What a pool reports about itself.

use std::time::Duration;

/// A snapshot from [`Pool::stats`](crate::Pool::stats). Counters run from the pool's creation.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// The most connections that it may have.
    pub max_size: usize,
    /// Its connections, including any that are being opened, checked or closed.
    pub size: usize,
    /// Connections that are free.
    pub idle: usize,
    /// Connections on loan.
    pub in_use: usize,
    /// Threads in the queue.
    pub waiting: usize,
    /// Loans made.
    pub acquired: u64,
    /// Waits that reached the acquire timeout.
    pub timeouts: u64,
    /// Threads turned away by a full or overloaded queue.
    pub rejected: u64,
    /// Connections opened.
    pub opened: u64,
    /// Connections closed.
    pub closed: u64,
    /// Failed attempts to connect.
    pub connect_errors: u64,
    /// Loans that passed the leak threshold.
    pub leaks: u64,
    /// Transactions that were run again.
    pub retries: u64,
    /// The time spent in the queue by all threads.
    pub wait_time: Duration,
    /// The length of all finished loans.
    pub use_time: Duration,
}
