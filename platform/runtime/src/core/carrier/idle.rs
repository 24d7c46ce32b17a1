//! What a carrier does with nothing to run: steal, spin briefly, or sleep.
//!
//! Stealing is patient. Most forks run within microseconds where they were made, and a stolen
//! thread can never come back, so a thief takes only from a queue that has not run dry for
//! [`STEAL_AFTER`]. To notice such queues, one idle carrier at a time is the *watcher*, and sleeps
//! in short naps while threads are being forked. A fork makes a system call only to recruit a
//! watcher when there is none. Once forking stops, every carrier sleeps until it is needed.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::time::Duration;

use crossbeam::utils::CachePadded;

use super::{Carrier, Remote, bump};
use crate::core::clock::Nanos;

const STEAL_AFTER: Duration = Duration::from_micros(150);
const NAP: Duration = Duration::from_micros(500);
/// How long the watcher stays on after the last fork that it saw.
const WATCH_FOR: Duration = Duration::from_millis(3);
/// A carrier that other threads have been waking this quickly spins for as long before it sleeps.
const SPIN: Duration = Duration::from_micros(40);

const NOBODY: usize = usize::MAX;

/// Who watches the fresh queues.
pub(crate) struct Watch {
    watcher: CachePadded<AtomicUsize>,
    sleepers: CachePadded<AtomicUsize>,
}

impl Watch {
    pub(crate) fn new() -> Self {
        Self {
            watcher: CachePadded::new(NOBODY.into()),
            sleepers: CachePadded::default(),
        }
    }

    pub(crate) fn sleepers(&self) -> usize {
        self.sleepers.load(SeqCst)
    }

    /// Makes sure that, if any carrier sleeps, one of them is watching.
    #[inline]
    pub(super) fn recruit(&self, carriers: &[Arc<Remote>]) {
        if self.watcher.load(Relaxed) == NOBODY && self.sleepers.load(Relaxed) > 0 {
            self.ring_one(carriers);
        }
    }

    #[cold]
    fn ring_one(&self, carriers: &[Arc<Remote>]) {
        if let Some(index) = carriers
            .iter()
            .position(|carrier| carrier.mailbox.inbox.is_asleep())
            && self.claim(index)
        {
            carriers[index].mailbox.bell.ring();
        }
    }

    fn claim(&self, index: usize) -> bool {
        let claimed = self.watcher.compare_exchange(NOBODY, index, SeqCst, SeqCst);
        claimed.is_ok() || claimed == Err(index)
    }

    fn release(&self, index: usize) -> bool {
        self.watcher.load(Relaxed) == index
            && (self.watcher.compare_exchange(index, NOBODY, SeqCst, SeqCst)).is_ok()
    }
}

#[derive(Default)]
pub(super) struct State {
    suspect: Cell<Option<Suspect>>,
    /// The other carriers' count of forks, and until when that keeps this one watching.
    forks: Cell<(u64, u64)>,
    spin: Cell<bool>,
}

/// A queue that held forks at `since`, and has not run dry while `drains` is unchanged.
#[derive(Clone, Copy)]
struct Suspect {
    index: usize,
    drains: u64,
    since: Nanos,
}

impl Carrier {
    pub(super) fn idle(&self) {
        if let Some(time) = &self.scheduler.virtual_time {
            return time.idle(self);
        }
        // The senders are about to be ready, so there is no need to prepare for a sleep.
        if self.reactor.has_sends() {
            self.until_poll.set(self.stride.get());
            return self.poll();
        }
        let start = Nanos::real();
        if self.idle.spin.get() {
            self.spin(start);
        }
        if self.host.ready.borrow().is_empty() && !self.steal(start) {
            let timer = self.timers.borrow().next_wake();
            let trim =
                (self.stacks.borrow().next_trim()).min(self.host.blocks.borrow().next_trim());
            self.sleep(timer.min(trim).left(start));
            let mail = self.remote.mailbox.inbox.has_mail();
            self.gather();
            self.idle
                .spin
                .set(mail && self.now.get().since(start) < 2 * SPIN);
        }
        self.until_poll.set(self.stride.get());
        let has_work = !self.host.ready.borrow().is_empty() || !self.fresh.is_empty();
        if has_work && self.scheduler.watch.release(self.index) && self.backlog().is_some() {
            self.scheduler.watch.recruit(&self.scheduler.carriers);
        }
    }

    fn spin(&self, start: Nanos) {
        loop {
            self.poll();
            if !self.host.ready.borrow().is_empty() || self.now.get().since(start) >= SPIN {
                return;
            }
            for _ in 0..32 {
                if self.remote.mailbox.inbox.has_mail() {
                    break;
                }
                std::hint::spin_loop();
            }
        }
    }

    /// Blocks in the driver for at most `limit`.
    pub(crate) fn sleep(&self, limit: Option<Duration>) {
        let watch = &self.scheduler.watch;
        // A poll since the last look at `stopped` may have used up the bell that announced it.
        if self.scheduler.registry.stopped.load(SeqCst) || !self.remote.mailbox.inbox.fall_asleep()
        {
            return self.reactor.poll(Some(Duration::ZERO));
        }
        watch.sleepers.fetch_add(1, SeqCst);
        let now = Nanos::real();
        let nap = self.nap(now);
        self.account(now, false);
        self.reactor.poll(limit.into_iter().chain(nap).min());
        self.account(Nanos::real(), true);
        watch.sleepers.fetch_sub(1, SeqCst);
        self.remote.mailbox.inbox.wake_up();
        self.scheduler.monitor.wake_if_asleep();
    }

    /// How soon to look at the other carriers' queues again, if this one is to watch them.
    fn nap(&self, now: Nanos) -> Option<Duration> {
        let forks = self
            .others()
            .map(|(_, other)| other.forks.load(Relaxed))
            .sum();
        if forks != self.idle.forks.get().0 {
            self.idle.forks.set((forks, now.after(WATCH_FOR).0));
        }
        let recent = now.0 < self.idle.forks.get().1;
        if !recent {
            self.scheduler.watch.release(self.index);
        }
        // Pairs with the fence in `push_fresh`.
        fence(SeqCst);
        let backlog = self.backlog().is_some();
        let watching = (recent || backlog) && self.scheduler.watch.claim(self.index);
        watching.then_some(if backlog { STEAL_AFTER } else { NAP })
    }

    pub(super) fn account(&self, now: Nanos, awake: bool) {
        let mut busy = self.remote.busy.lock();
        let (total, since) = *busy;
        *busy = if awake {
            (total, now.0)
        } else {
            (total + now.0.saturating_sub(since), 0)
        };
    }

    fn others(&self) -> impl Iterator<Item = (usize, &Remote)> {
        let carriers = self.scheduler.carriers.iter().map(|carrier| &**carrier);
        carriers
            .enumerate()
            .filter(|&(index, _)| index != self.index)
    }

    /// The carrier with the most unstarted forks.
    fn backlog(&self) -> Option<usize> {
        let lengths = self
            .others()
            .map(|(index, other)| (other.fresh.len(), index));
        lengths
            .max()
            .filter(|&(length, _)| length > 0)
            .map(|(_, index)| index)
    }

    fn steal(&self, now: Nanos) -> bool {
        let carriers = &self.scheduler.carriers;
        let still = self.idle.suspect.get().filter(|suspect| {
            let victim = &carriers[suspect.index];
            victim.drains.load(Relaxed) == suspect.drains && !victim.fresh.is_empty()
        });
        self.idle.suspect.set(still.or_else(|| {
            let index = self.backlog()?;
            let drains = carriers[index].drains.load(Relaxed);
            Some(Suspect {
                index,
                drains,
                since: now,
            })
        }));
        let Some(suspect) = still.filter(|suspect| now.since(suspect.since) >= STEAL_AFTER) else {
            return false;
        };
        // Half of a long queue, but one of a short one: the oldest forks tend to be the largest.
        let victim = &carriers[suspect.index].fresh;
        if victim.len() > 64 {
            let _ = victim.steal_batch(&self.fresh);
        } else if let Some(task) = victim.steal().success() {
            self.fresh.push(task);
        }
        bump(&self.remote.steals, self.fresh.len() as u64);
        self.poll();
        // After losing a race this comes straight back to try again.
        true
    }
}
