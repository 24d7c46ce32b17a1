//! A pool's sizes and times.

use std::time::Duration;

use anyhow::ensure;

/// The sizes and times of a [`Pool`](super::Pool). `Duration::MAX` turns any time off.
///
/// ```
/// # mod selvage { pub use selvage_structured::pool; }
/// let mut limits = selvage::pool::Limits::default();
/// limits.max_size *= 2;
/// assert_eq!(limits.max_size, 20);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The most items, counting those that are opening or closing. The default is 10.
    pub max_size: usize,
    /// How many stay open when idle. The default is 0.
    pub min_size: usize,
    /// The longest queue. The default is 16,384.
    pub max_waiters: usize,
    /// The longest wait for an item. The default is 5 s.
    pub acquire_timeout: Duration,
    /// The limit on one attempt to open an item. The default is 10 s.
    pub connect_timeout: Duration,
    /// When to close an unused item above the minimum. The default is 10 minutes.
    pub idle_timeout: Duration,
    /// When to replace an item, less up to a tenth. The default is 30 minutes.
    pub max_lifetime: Duration,
    /// How often to check an idle item. The default is 2 minutes.
    pub keepalive: Duration,
    /// How long an item may go unused and still be lent without a check. The default is 500 ms.
    pub check_after: Duration,
    /// The limit on checking or closing an item. The default is 2 s.
    pub check_timeout: Duration,
    /// When to log a warning that names an item's holder. The default is 1 minute.
    pub leak_threshold: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_size: 10,
            min_size: 0,
            max_waiters: 16_384,
            acquire_timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_mins(10),
            max_lifetime: Duration::from_mins(30),
            keepalive: Duration::from_mins(2),
            check_after: Duration::from_millis(500),
            check_timeout: Duration::from_secs(2),
            leak_threshold: Duration::from_mins(1),
        }
    }
}

impl Limits {
    /// Fails if they make no sense, as making a pool would.
    pub fn check(&self) -> anyhow::Result<()> {
        let (min_size, max_size) = (self.min_size, self.max_size);
        ensure!(
            max_size >= min_size.max(1),
            "max_size ({max_size}) must be at least 1 and at least min_size ({min_size})"
        );
        ensure!(
            !self.keepalive.is_zero() && !self.max_lifetime.is_zero(),
            "keepalive and max_lifetime cannot be zero; Duration::MAX turns them off"
        );
        Ok(())
    }
}
