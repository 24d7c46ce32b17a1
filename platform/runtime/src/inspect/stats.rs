//! Scheduler statistics.

use std::time::Duration;

use serde::Serialize;

use super::Watchdog;
use crate::lowlevel::{Carrier, Driver, Handle};
use crate::offload::Pools;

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
    /// How often the watchdog has reported a thread.
    pub pinned: u64,
    /// How often a carrier has left a thread that blocked or computed, for a spare OS thread.
    pub hand_offs: u64,
    /// OS threads that carriers have needed beyond their own: idle, or left with such a thread.
    pub spare_threads: usize,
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
    /// How long its current thread has pinned it, if it could not be handed off.
    pub pinned_for: Option<Duration>,
}

impl Stats {
    pub(super) fn of(runtime: &Handle) -> Self {
        let (watchdog, pools) = (
            runtime.local::<Watchdog>(),
            runtime.local::<Pools>().counts(),
        );
        let carriers = runtime
            .carriers()
            .enumerate()
            .map(|(index, carrier)| CarrierStats {
                threads: carrier.live(),
                queued: carrier.queued(),
                switches: carrier.switches(),
                steals: carrier.steals(),
                busy: carrier.busy(),
                pinned_for: watchdog.pinned_for(index),
            });
        Self {
            driver: runtime.driver(),
            threads: runtime.carriers().map(Carrier::load).sum(),
            spawned: runtime.carriers().map(Carrier::started).sum(),
            pinned: watchdog.total(),
            hand_offs: runtime.hand_offs(),
            spare_threads: runtime.spare_threads(),
            offload_threads: pools.threads,
            offload_queued: pools.queued,
            carriers: carriers.collect(),
        }
    }
}
