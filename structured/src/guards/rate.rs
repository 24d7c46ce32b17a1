//! A limit on how often calls start: a token bucket behind a fair queue.

use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::sync::Semaphore;
use selvage_runtime::{cancel, time};

use super::{AdmitError, DEFAULT_ACQUIRE_TIMEOUT, TokenBucket};

/// Well within the 584 years that a bucket can count.
const LONGEST_REFILL: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// Limits how often calls start, as a token bucket does.
///
/// Callers that find it empty queue in order, for a bounded time. Share one by reference.
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// use selvage::structured::{AdmitError, RateLimiter};
/// use std::time::Duration;
///
/// let emails = RateLimiter::new("emails", 2, Duration::from_secs(3600));
/// emails.acquire()?;
/// emails.acquire()?;
/// assert!(matches!(emails.acquire(), Err(AdmitError::Overloaded(_))));
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct RateLimiter {
    name: Arc<str>,
    interval: Duration,
    acquire_timeout: Duration,
    bucket: TokenBucket,
    /// Held by the one waiter that sleeps until the next token. The others queue behind it, so a
    /// token wakes one thread and a cancelled waiter has reserved nothing.
    front: Semaphore,
}

#[track_caller]
fn full_bucket(interval: Duration, burst: u32) -> TokenBucket {
    assert!(
        interval.saturating_mul(burst) <= LONGEST_REFILL,
        "a rate limiter must refill within 100 years: shorten its period or lower its burst"
    );
    TokenBucket::new(interval, burst)
}

impl RateLimiter {
    /// Allows `calls` in each `period` on average, and a burst of as many after a quiet spell.
    /// A caller waits for up to a second.
    ///
    /// # Panics
    ///
    /// If `calls` or `period` is zero, or `period` is over 100 years.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, calls: u32, period: Duration) -> Self {
        assert!(
            calls > 0 && !period.is_zero(),
            "a rate limiter needs at least 1 call, in a period longer than zero"
        );
        // Rounded up, so that the rate is never exceeded.
        let interval = Duration::from_nanos_u128(period.as_nanos().div_ceil(calls.into()));
        Self {
            name: name.as_ref().into(),
            interval,
            acquire_timeout: DEFAULT_ACQUIRE_TIMEOUT,
            bucket: full_bucket(interval, calls),
            front: Semaphore::new(1),
        }
    }

    /// Lets this many calls start at once after a quiet spell. With 1, calls are evenly spaced.
    ///
    /// # Panics
    ///
    /// If `calls` is 0, or would take over 100 years to refill.
    #[must_use]
    #[track_caller]
    pub fn burst(mut self, calls: u32) -> Self {
        self.bucket = full_bucket(self.interval, calls);
        self
    }

    /// Refuses a caller whose turn does not come within this time.
    #[must_use]
    pub fn acquire_timeout(mut self, wait: Duration) -> Self {
        self.acquire_timeout = wait;
        self
    }

    /// Parks until a call may start. It refuses at once if the queue ahead is already longer than
    /// the longest wait. A caller that fails has used none of the allowance.
    pub fn acquire(&self) -> Result<(), AdmitError> {
        cancel::check()?;
        if self.try_acquire() {
            return Ok(());
        }
        let ahead = u32::try_from(self.front.waiting()).unwrap_or(u32::MAX);
        let backlog = self.interval.saturating_mul(ahead);
        let retry_after = backlog.saturating_add(self.interval);
        if backlog > self.acquire_timeout {
            return Err(AdmitError::overloaded(&self.name, retry_after));
        }
        let give_up = time::after(self.acquire_timeout);
        let _front = self
            .front
            .acquire_until(give_up)
            .map_err(|error| AdmitError::after_wait(error, &self.name, retry_after))?;
        loop {
            let now = time::now();
            match self.bucket.try_take(now) {
                Ok(()) => return Ok(()),
                Err(wait) if now + wait <= give_up => time::sleep_until(now + wait)?,
                Err(wait) => return Err(AdmitError::overloaded(&self.name, wait)),
            }
        }
    }

    /// Whether a call may start now, ahead of nobody. If so, it is counted.
    #[must_use]
    pub fn try_acquire(&self) -> bool {
        self.front.available_permits() == 1 && self.bucket.try_take(time::now()).is_ok()
    }
}
