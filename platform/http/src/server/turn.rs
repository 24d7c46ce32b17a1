//! Makes requests that queue on a carrier count as in flight.
//!
//! Handlers that never park never overlap on a carrier, so the cap would see one of them however
//! many were waiting. While such handlers are slow, an admitted request yields before its handler
//! runs, and those behind it are counted or shed first. A yield brings the next poll for I/O
//! forward, so handlers that are quick or that overlap do without.

use std::cell::Cell;
use std::time::{Duration, Instant};

use selvage_runtime::thread;

const SLOW: Duration = Duration::from_micros(100);

thread_local! {
    /// Counts the starts and ends of handlers on this carrier.
    static STEPS: Cell<u64> = const { Cell::new(0) };
    /// Whether the last handler to end was slow and had the carrier to itself.
    static WAS_HOGGED: Cell<bool> = const { Cell::new(false) };
}

/// One handler's run on this carrier.
pub(super) struct Turn(u64);

impl Turn {
    #[inline]
    pub(super) fn take() -> Self {
        if WAS_HOGGED.get() {
            thread::yield_now();
        }
        STEPS.set(STEPS.get() + 1);
        Self(STEPS.get())
    }

    #[inline]
    pub(super) fn end(self, admitted: Instant, now: Instant) {
        let ran_alone = STEPS.replace(STEPS.get() + 1) == self.0;
        WAS_HOGGED.set(ran_alone && now >= admitted + SLOW);
    }
}
