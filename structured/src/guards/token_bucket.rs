//! The generic cell rate algorithm: a bucket's whole state is the time at which it will be full.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use selvage_runtime::time;

/// The count behind a rate limit, with no queue. It takes no lock and never parks.
///
/// To wait for a token, use a [`RateLimiter`](crate::RateLimiter).
///
/// ```
/// # mod selvage { pub use {selvage_runtime::time, selvage_structured as structured}; }
/// use selvage::{structured::TokenBucket, time};
/// use std::time::Duration;
///
/// let second = Duration::from_secs(1);
/// let bucket = TokenBucket::new(second, 2);
/// let now = time::now();
/// assert_eq!([(); 3].map(|()| bucket.try_take(now)), [Ok(()), Ok(()), Err(second)]);
/// assert!(bucket.is_full(now + 2 * second));
/// ```
#[derive(Debug)]
pub struct TokenBucket {
    origin: Instant,
    /// These three are nanoseconds, of which a `u64` holds 584 years.
    interval: u64,
    /// How far ahead `full_at` may be while a token is left.
    tolerance: u64,
    /// Since `origin`. It guards no other data.
    full_at: AtomicU64,
}

impl TokenBucket {
    /// A full bucket that holds `burst` tokens, and gains one in each `interval`.
    ///
    /// # Panics
    ///
    /// If `burst` is 0.
    #[track_caller]
    pub fn new(interval: Duration, burst: u32) -> Self {
        assert!(burst > 0, "a rate limiter's burst must be at least 1");
        Self {
            origin: time::now(),
            interval: nanos(interval),
            tolerance: nanos(interval.saturating_mul(burst - 1)),
            full_at: AtomicU64::new(0),
        }
    }

    /// Takes a token at the time `now`, or else returns how long it is until there is one.
    #[inline]
    pub fn try_take(&self, now: Instant) -> Result<(), Duration> {
        let now = nanos(now.saturating_duration_since(self.origin));
        let latest = now.saturating_add(self.tolerance);
        let take = |full_at: u64| {
            (full_at <= latest).then(|| full_at.max(now).saturating_add(self.interval))
        };
        match self.full_at.fetch_update(Relaxed, Relaxed, take) {
            Ok(_) => Ok(()),
            Err(full_at) => Err(Duration::from_nanos(full_at - latest)),
        }
    }

    /// Whether it has refilled by `now`, so that a new bucket would do as well.
    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at.load(Relaxed) <= nanos(now.saturating_duration_since(self.origin))
    }
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
