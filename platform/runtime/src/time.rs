//! The clock and sleeping.
//!
//! Read the time with [`now`], not `Instant::now`, and the same code runs on the virtual time of
//! the [test runtime](crate::testing).

mod backoff;

pub use backoff::Backoff;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::wait::{self, On, WaitError};
use crate::{Cancelled, context};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The current time on the calling thread's runtime.
#[inline]
pub fn now() -> Instant {
    match Nanos::simulated() {
        Some(now) => now.to_instant(),
        None => Instant::now(),
    }
}

/// The time `duration` from now. A duration too long to represent gives a deadline that never comes.
#[inline]
pub fn after(duration: Duration) -> Instant {
    Nanos::now().after(duration).to_instant()
}

/// Parks for at least `duration`. Fails as soon as the thread is cancelled.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::time;
/// use std::time::Duration;
///
/// let start = time::now();
/// time::sleep(Duration::from_millis(2))?;
/// assert!(time::now() - start >= Duration::from_millis(2));
/// # anyhow::Ok(())
/// ```
pub fn sleep(duration: Duration) -> Result<(), Cancelled> {
    let now = Nanos::now();
    sleep_from(now, now.after(duration))
}

/// Parks until `deadline`, or only yields if that has passed. Fails as soon as the thread is cancelled.
pub fn sleep_until(deadline: Instant) -> Result<(), Cancelled> {
    sleep_from(Nanos::now(), deadline.into())
}

fn sleep_from(now: Nanos, until: Nanos) -> Result<(), Cancelled> {
    let task = context::current();
    if until <= now || task.node().deadline() <= now {
        task.check()?;
        crate::thread::yield_now();
        return Ok(());
    }
    loop {
        match wait::park_until(task, &On::new("sleep"), until) {
            Ok(()) => {}
            Err(WaitError::TimedOut) => return Ok(()),
            Err(WaitError::Cancelled(cancelled)) => return Err(cancelled),
        }
    }
}

/// A point in time, as nanoseconds since the process first read the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nanos(pub(crate) u64);

impl Nanos {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        Self::simulated().unwrap_or_else(Self::real)
    }

    #[inline]
    pub(crate) fn real() -> Self {
        Self(0).after(EPOCH.elapsed())
    }

    #[inline]
    fn simulated() -> Option<Self> {
        Some(context::runtime()?.simulation.as_ref()?.now())
    }

    #[inline]
    pub(crate) fn after(self, duration: Duration) -> Self {
        let whole = duration.as_secs().saturating_mul(1_000_000_000);
        Self(
            self.0
                .saturating_add(whole)
                .saturating_add(duration.subsec_nanos().into()),
        )
    }

    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// How long until this time, unless it never comes.
    pub(crate) fn left(self, now: Self) -> Option<Duration> {
        (self != Self::NEVER).then(|| self.since(now))
    }

    #[inline]
    fn to_instant(self) -> Instant {
        *EPOCH + Duration::from_nanos(self.0)
    }

    #[inline]
    pub(crate) fn to_deadline(self) -> Option<Instant> {
        (self != Self::NEVER).then(|| self.to_instant())
    }
}

impl From<Instant> for Nanos {
    #[inline]
    fn from(instant: Instant) -> Self {
        Self(0).after(instant.saturating_duration_since(*EPOCH))
    }
}

impl From<Option<Instant>> for Nanos {
    #[inline]
    fn from(deadline: Option<Instant>) -> Self {
        deadline.map_or(Self::NEVER, Self::from)
    }
}
