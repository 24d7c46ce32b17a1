//! How a blocking call waits: whether it can be cancelled, and for how long.

use std::time::{Duration, Instant};

use crate::cancel::{self, Cancelled};
use crate::time;
use crate::wait::{self, On, WaitError};

/// What may end a wait early. A duration stays one until the first park, so that a call which
/// finds what it wants reads no clock.
#[derive(Clone, Copy)]
pub(super) enum WaitMode {
    Uncancellable,
    Cancellable,
    For(Duration),
    Until(Instant),
}

impl WaitMode {
    #[inline(always)]
    pub(super) fn park(&mut self, on: On<'_>) -> Result<(), WaitError> {
        let deadline = match *self {
            Self::Uncancellable => return wait::park_uncancellable(on, None),
            Self::Cancellable => None,
            Self::For(timeout) => Some(time::after(timeout)),
            Self::Until(deadline) => Some(deadline),
        };
        *self = deadline.map_or(*self, Self::Until);
        wait::park(on, deadline)
    }
}

/// Fails in a cancelled scope. Cancellable calls start here, or a loop that always finds its
/// channel ready would never stop.
#[inline(always)]
pub(super) fn check_cancelled() -> Result<(), WaitError> {
    cancel::check().map_err(WaitError::Cancelled)
}

/// Narrows the error of a wait that had no timeout.
pub(super) fn untimed(error: WaitError) -> Cancelled {
    match error {
        WaitError::Cancelled(cancelled) => cancelled,
        WaitError::TimedOut => unreachable!("a wait with no timeout timed out"),
    }
}

/// Tries `attempt` a few times before the caller parks, in case the holder is running on another
/// core. The pauses are long on purpose: each look takes the cache line away from the holder.
pub(super) fn spin(mut attempt: impl FnMut() -> bool) -> bool {
    const PAUSES: &[u32] = if cfg!(all(test, selvage_loom)) {
        &[0]
    } else {
        &[16, 32, 64, 128]
    };
    PAUSES.iter().any(|&pauses| {
        (0..pauses).for_each(|_| std::hint::spin_loop());
        attempt()
    })
}
