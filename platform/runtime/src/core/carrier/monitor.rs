//! The monitor: an OS thread that takes a carrier away from a thread that blocks or computes.
//!
//! The carrier moves to a spare OS thread, with its queues, timers and driver. The thread goes on
//! where it was, and rejoins its carrier when it next needs it. Carriers pay nothing to be watched,
//! and while they all sleep, so does the monitor.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{Remote, Scheduler, Shared};
use crate::core::OsThread;
use crate::core::clock::Nanos;

/// After a thread has blocked, the next is likely to, so the monitor looks again this soon.
const SHORTEST_TICK: Duration = Duration::from_micros(20);
/// It looks this often while a thread keeps running, and backs off to the longest otherwise.
const TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(4);
/// A thread loses its carrier once it has been seen to compute for this long.
const SLICE: Duration = Duration::from_micros(1500);
/// Or to run for this long, whatever the kernel says of it.
const LONGEST_RUN: Duration = Duration::from_millis(10);
/// Under virtual time, only a run this long is worth upsetting the seeded order of threads for.
const SIMULATED_RUN: Duration = Duration::from_millis(250);

/// How other threads wake the monitor.
#[derive(Default)]
pub(crate) struct Monitor {
    thread: OnceLock<std::thread::Thread>,
    asleep: AtomicBool,
}

impl Monitor {
    /// Called by a carrier that has just stopped counting as a sleeper.
    #[inline]
    pub(super) fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        // Pairs with the fence in `run`.
        fence(SeqCst);
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Watches until the runtime stops.
    pub(crate) fn run(scheduler: &Arc<Scheduler>, carriers: Vec<Shared>) {
        let this = &scheduler.monitor;
        let _ = this.thread.set(std::thread::current());
        fence(SeqCst);
        let mut watches: Vec<_> = carriers.into_iter().map(Watch::new).collect();
        let mut tick = LONGEST_TICK;
        while !scheduler.is_stopped() {
            let looks = watches.iter_mut().map(|watch| watch.look(scheduler));
            let soonest = looks.flatten().min();
            tick = soonest.map_or(LONGEST_TICK, |soonest| soonest.min(tick + tick / 4));
            // Either a waking carrier sees this flag, or we see that it no longer sleeps.
            this.asleep.store(soonest.is_none(), SeqCst);
            if soonest.is_none() && scheduler.watch.sleepers() == watches.len() {
                std::thread::park();
                tick = TICK;
            } else {
                this.asleep.store(false, Relaxed);
                std::thread::park_timeout(tick);
            }
        }
        scheduler.spares.dismiss();
    }
}

struct Watch {
    carrier: Shared,
    /// The last look at a running thread, and the first at its unbroken run.
    last: Option<Sample>,
    first: Option<Sample>,
    switches: u64,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Nanos,
    os_thread: OsThread,
    used: Duration,
}

impl Watch {
    fn new(carrier: Shared) -> Self {
        Self {
            carrier,
            last: None,
            first: None,
            switches: 0,
        }
    }

    /// Returns how soon to look again, unless the carrier has done nothing.
    fn look(&mut self, scheduler: &Arc<Scheduler>) -> Option<Duration> {
        let remote = self.carrier.remote();
        let switches = remote.switches.load(Relaxed);
        let moved_on = std::mem::replace(&mut self.switches, switches) != switches;
        let running = remote.with_running(|task| task.retain());
        if (moved_on || running.is_none()) && self.first.take().is_some() {
            remote.pinned_since.store(0, Relaxed);
        }
        let Some(task) = running else {
            return moved_on.then_some(LONGEST_TICK);
        };
        let now = Sample::of(remote);
        let last = self.last.replace(now);
        let first = *self.first.get_or_insert(now);
        let (lasted, computed) = now.since(first);

        let simulated = scheduler.virtual_time.is_some();
        let was_busy = last.is_some_and(|last| {
            let (passed, used) = now.since(last);
            last.os_thread == now.os_thread && used > passed * 3 / 4
        });
        // Asking the kernel is slow, and a carrier that has had its processor is not blocked.
        let blocked =
            !simulated && !was_busy && !task.lease.is_inside() && now.os_thread.is_blocked();
        let overran = match simulated {
            true => lasted >= SIMULATED_RUN,
            false => computed >= SLICE || lasted >= LONGEST_RUN,
        };
        if (blocked || overran)
            && remote.switches.load(Relaxed) == switches
            && scheduler.spares.hand_off(&self.carrier, task, first.at)
        {
            self.first = None;
            return Some(if blocked { SHORTEST_TICK } else { TICK });
        }
        if moved_on {
            return Some(LONGEST_TICK);
        }
        if remote.pinned_since.swap(first.at.0, Relaxed) == 0 {
            scheduler.hooks.stalled();
        }
        Some(if lasted < LONGEST_RUN {
            TICK
        } else {
            LONGEST_TICK
        })
    }
}

impl Sample {
    fn of(remote: &Remote) -> Self {
        let os_thread = remote.os_thread();
        Self {
            at: Nanos::real(),
            os_thread,
            used: os_thread.processor_time(),
        }
    }

    /// The time that has passed, and the processor time that was used in it.
    fn since(self, earlier: Self) -> (Duration, Duration) {
        (
            self.at.since(earlier.at),
            self.used.saturating_sub(earlier.used),
        )
    }
}
