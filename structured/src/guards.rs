//! Guards for a downstream service. Threads are cheap, so nothing else limits the load on it.

mod bulkhead;
mod rate;
mod retry;
mod token_bucket;

use std::error::Error;
use std::fmt;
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
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AdmitError {
    /// The guard has no room within its longest wait.
    Overloaded(Overloaded),
    /// The caller was cancelled, or its deadline passed.
    Cancelled(Cancelled),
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

impl From<Cancelled> for AdmitError {
    fn from(cancelled: Cancelled) -> Self {
        Self::Cancelled(cancelled)
    }
}

impl fmt::Display for AdmitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overloaded(overloaded) => write!(f, "`{}` is overloaded", overloaded.name),
            Self::Cancelled(_) => f.write_str("the call was not admitted"),
        }
    }
}

impl Error for AdmitError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Overloaded(_) => None,
            Self::Cancelled(cause) => Some(cause),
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
