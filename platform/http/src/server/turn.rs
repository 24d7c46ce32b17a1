//! Makes requests that queue on a carrier count as in flight.
//!
//! Handlers that never park never overlap on a carrier, so the cap would see one of them however
//! many were waiting. While such handlers are slow, an admitted request yields before its handler
//! runs, and those behind it are counted or shed first. A yield brings the next poll for I/O
//! forward, so handlers that are quick or that overlap do without.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use selvage_runtime::{lowlevel, thread};

const SLOW: Duration = Duration::from_micros(100);

/// One carrier's record. It is only a hint, so a lost update or a shared record does no harm.
#[repr(align(128))]
struct Handlers {
    /// Counts their starts and ends.
    steps: AtomicU64,
    /// Whether the last to end was slow and had the carrier to itself.
    was_hogged: AtomicBool,
}

static CARRIERS: [Handlers; 256] = [const {
    Handlers {
        steps: AtomicU64::new(0),
        was_hogged: AtomicBool::new(false),
    }
}; _];

impl Handlers {
    #[inline]
    fn step(&self) -> u64 {
        let step = self.steps.load(Relaxed) + 1;
        self.steps.store(step, Relaxed);
        step
    }
}

/// One handler's run on this carrier.
pub(super) struct Turn(&'static Handlers, u64);

impl Turn {
    #[inline]
    pub(super) fn take() -> Self {
        let handlers = &CARRIERS[lowlevel::carrier_index().unwrap_or(0) % CARRIERS.len()];
        if handlers.was_hogged.load(Relaxed) {
            thread::yield_now();
        }
        Self(handlers, handlers.step())
    }

    #[inline]
    pub(super) fn end(self, admitted: Instant, now: Instant) {
        let ran_alone = self.0.step() == self.1 + 1;
        (self.0.was_hogged).store(ran_alone && now >= admitted + SLOW, Relaxed);
    }
}
