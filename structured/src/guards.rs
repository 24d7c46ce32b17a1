//! Guards for a downstream service. Threads are cheap, so nothing else limits the load on it.

mod bulkhead;
mod rate;
mod retry;
mod token_bucket;

use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::Cancelled;
use selvage_runtime::wait::WaitError;

pub use bulkhead::{Bulkhead, BulkheadPermit};
pub use rate::RateLimiter;
pub use retry::Retry;
pub use token_bucket::TokenBucket;

const DEFAULT_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a [`Bulkhead`] or a [`RateLimiter`] did not let a call through. The call took nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AdmitError {
    /// The guard has no room within its longest wait.
    #[error("`{}` is overloaded", .0.name)]
    Overloaded(Overloaded),
    /// The caller was cancelled, or its deadline passed.
    #[error("the call was not admitted")]
    Cancelled(#[from] Cancelled),
}

impl AdmitError {
    fn overloaded(name: &Arc<str>, retry_after: Duration) -> Self {
        Self::Overloaded(Overloaded {
            name: name.clone(),
            retry_after,
        })
    }

    fn after_wait(error: WaitError, name: &Arc<str>, retry_after: Duration) -> Self {
        match error {
            WaitError::Cancelled(cancelled) => Self::Cancelled(cancelled),
            WaitError::TimedOut => Self::overloaded(name, retry_after),
        }
    }
}

/// The details of [`AdmitError::Overloaded`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overloaded {
    name: Arc<str>,
    retry_after: Duration,
}

impl Overloaded {
    /// The name of the guard that refused.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// An estimate of how long to stay away, as for a `Retry-After` header.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }
}
