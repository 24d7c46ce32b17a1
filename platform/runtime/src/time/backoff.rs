//! Exponential backoff.

use std::time::Duration;

/// The delays between attempts at something that keeps failing. Each is twice the one before, up
/// to a limit.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::time::Backoff;
/// use std::time::Duration;
///
/// let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
/// let delays = [1, 2, 3, 4].map(|failures| backoff.delay(failures).as_secs());
/// assert_eq!(delays, [1, 2, 4, 5]);
///
/// let jittered = backoff.jitter(0.5).delay(3);
/// assert!((2.0..=4.0).contains(&jittered.as_secs_f64()));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    jitter: f64,
}

impl Backoff {
    /// Delays that start at `first` and stop growing at `longest`, with no jitter.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            jitter: 0.0,
        }
    }

    /// Shortens each delay by a random part of it, up to `fraction`, so that callers who failed
    /// together do not come back together.
    ///
    /// # Panics
    ///
    /// If `fraction` is not between 0 and 1.
    #[track_caller]
    pub const fn jitter(mut self, fraction: f64) -> Self {
        assert!(
            0.0 <= fraction && fraction <= 1.0,
            "jitter is a fraction between 0 and 1"
        );
        self.jitter = fraction;
        self
    }

    /// How long to wait after this many failures in a row. None counts as one. Never parks.
    pub fn delay(&self, failures: u32) -> Duration {
        // So many doublings take even a nanosecond past `Duration::MAX`.
        let doublings = 1..failures.min(96);
        let doubled = doublings.fold(self.first, |delay, _| delay.saturating_mul(2));
        let delay = doubled.min(self.longest);
        delay.saturating_sub(delay.mul_f64(self.jitter * fastrand::f64()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_less_their_jitter() {
        let backoff = Backoff::new(Duration::from_secs(4), Duration::from_mins(1)).jitter(0.25);
        for (failures, most) in [(0, 4.0), (1, 4.0), (4, 32.0), (5, 60.0), (u32::MAX, 60.0)] {
            let delay = backoff.delay(failures).as_secs_f64();
            assert!((most * 0.75..=most).contains(&delay), "{failures}: {delay}");
        }
        let unlimited = Backoff::new(Duration::from_nanos(1), Duration::MAX);
        assert_eq!(unlimited.delay(u32::MAX), Duration::MAX);
    }
}
