//! Scheduler statistics.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use crate::offload::Pool;
use crate::runtime::{Driver, Shared};
use crate::time::Nanos;

/// A runtime's counters, from [`Handle::stats`](crate::runtime::Handle::stats).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The driver in use; never `Auto`.
    pub driver: Driver,
    /// Virtual threads that are alive, started or not.
    pub threads: usize,
    /// Virtual threads that have ever started.
    pub spawned: u64,
    /// How often the watchdog has reported a pinned carrier.
    pub pinned: u64,
    /// OS threads in the offload, file and DNS pools.
    pub offload_threads: usize,
    /// Calls that wait for one of those.
    pub offload_queued: usize,
    /// One for each carrier.
    pub carriers: Vec<CarrierStats>,
}

/// One carrier's counters.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CarrierStats {
    /// Threads that have started here and not ended.
    pub threads: usize,
    /// Threads that wait for a turn.
    pub queued: usize,
    /// How often it has switched to a thread.
    pub switches: u64,
    /// Unstarted threads that it has taken from other carriers.
    pub steals: u64,
    /// The total time that it has been awake.
    pub busy: Duration,
    /// How long its current thread has pinned it, if it does.
    pub pinned_for: Option<Duration>,
}

impl Stats {
    pub(crate) fn of(runtime: &Shared) -> Self {
        let now = Nanos::real();
        let carriers = runtime.carriers.iter().enumerate().map(|(index, carrier)| {
            let (total, since) = *carrier.busy.lock();
            let awake = if since == 0 {
                Duration::ZERO
            } else {
                now.since(Nanos(since))
            };
            let ready = if carrier.inbox.is_asleep() {
                0
            } else {
                carrier.ready.load(Relaxed)
            };
            CarrierStats {
                threads: carrier.live(),
                queued: ready.max(carrier.incoming()) + carrier.fresh.len(),
                switches: carrier.switches.load(Relaxed),
                steals: carrier.steals.load(Relaxed),
                busy: Duration::from_nanos(total) + awake,
                pinned_for: runtime.watchdog.pinned_for(index),
            }
        });
        let pools = Pool::ALL.map(|pool| runtime.workers(pool).counts());
        Self {
            driver: runtime.driver,
            threads: runtime.carriers.iter().map(|carrier| carrier.load()).sum(),
            spawned: runtime
                .carriers
                .iter()
                .map(|carrier| carrier.started.load(Relaxed))
                .sum(),
            pinned: runtime.watchdog.total(),
            offload_threads: pools.iter().map(|&(threads, ..)| threads).sum(),
            offload_queued: pools.iter().map(|&(.., queued)| queued).sum(),
            carriers: carriers.collect(),
        }
    }
}
