//! Instruments that the service records into. The admin port reports them.

mod custom;
mod routes;

pub use custom::{Counter, Gauge, Histogram, Metrics};
pub(crate) use routes::{Latencies, Routes};

/// A pool at one moment, as [`Service::pool`](crate::Service::pool) reports it.
///
/// ```
/// # mod selvage { pub mod service { pub use selvage_service::*; } pub use selvage_runtime::sync; }
/// use selvage::service::{PoolUsage, Service};
/// use selvage::sync::Semaphore;
///
/// static RENDERERS: Semaphore = Semaphore::new(4);
///
/// fn usage() -> PoolUsage {
///     let mut usage = PoolUsage::default();
///     usage.max_size = 4;
///     usage.in_use = 4 - RENDERERS.available_permits();
///     usage.waiting = RENDERERS.waiting();
///     usage
/// }
///
/// fn watch(service: Service) -> Service {
///     service.pool("renderers", usage)
/// }
/// assert_eq!(usage().in_use, 0);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The most items that it may hold.
    pub max_size: usize,
    /// Items that are lent out.
    pub in_use: usize,
    /// Items that are ready to lend.
    pub idle: usize,
    /// Threads that are waiting for an item.
    pub waiting: usize,
    /// Loans so far.
    pub acquired: u64,
    /// Waits so far that ran out of time.
    pub timeouts: u64,
    /// Borrowers so far who found the queue full.
    pub rejected: u64,
    /// Items made so far.
    pub opened: u64,
    /// The sum of all waits so far.
    pub wait_time: std::time::Duration,
    /// The sum of all loans so far.
    pub use_time: std::time::Duration,
}

impl From<selvage_structured::pool::PoolStats> for PoolUsage {
    fn from(stats: selvage_structured::pool::PoolStats) -> Self {
        Self {
            max_size: stats.max_size,
            in_use: stats.in_use,
            idle: stats.idle,
            waiting: stats.waiting,
            acquired: stats.acquired,
            timeouts: stats.timeouts,
            rejected: stats.rejected,
            opened: stats.opened,
            wait_time: stats.wait_time,
            use_time: stats.use_time,
        }
    }
}
