//! The lock behind `Mutex` and `Once`.
//!
//! A running thread may take a free lock ahead of the queue, because handing over on every unlock
//! would cost a switch for each one. The first waiter is woken to compete instead, and keeps its
//! place. Once it has lost [`LOSSES`] times, or been overtaken `STARVED / OVERTAKE` times, the next
//! unlock hands it the lock directly. Both bounds are counts, so no path reads a clock.
//!
//! | State | Event | Who | Next |
//! |---|---|---|---|
//! | not `LOCKED` | lock | anyone | `LOCKED` |
//! | `LOCKED` | wait | a waiter, under the queue's lock | adds `QUEUED` |
//! | `LOCKED` alone | unlock | the holder | 0 |
//! | `QUEUED` | unlock | the holder, under the queue's lock | not `LOCKED`, `WOKEN`; wakes the first waiter |
//! | `WOKEN` | unlock | the holder | not `LOCKED`, plus one `OVERTAKE` |
//! | `WOKEN`, `LOCKED` | parks again | the first waiter, under the queue's lock | not `WOKEN`, perhaps `STARVED` |
//! | `STARVED` | unlock | the holder, under the queue's lock | still `LOCKED`, now by the first waiter |
//!
//! No wake-up is lost: a waiter parks or gives up only in an exchange that saw `LOCKED` and left
//! `WOKEN` clear or some other waiter's, so either that holder's unlock or that waiter acts next.
//! Every `Acquire` that sets `LOCKED` pairs with the `Release` that cleared it; a hand-off is ordered
//! by the queue's lock.

use std::pin::{Pin, pin};
use std::sync::atomic::AtomicU64;

use super::queue::{Action, Queue, Waiter};
use super::wait_mode::{WaitMode, spin};
use crate::lowlevel::current_id;
use crate::primitive::atomic::AtomicU32;
use crate::primitive::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::primitive::{SpinLock, const_unless_loom};
use crate::wait::{On, WaitError, Waker};

const LOCKED: u32 = 1;
const QUEUED: u32 = 2;
/// The first waiter has been woken and has yet to try.
const WOKEN: u32 = 4;
/// One unit of the count that carries into `STARVED`.
const OVERTAKE: u32 = 8;
const STARVED: u32 = OVERTAKE << if cfg!(all(test, selvage_loom)) { 0 } else { 14 };
const LOSSES: u32 = if cfg!(all(test, selvage_loom)) { 1 } else { 2 };

pub(super) struct RawMutex {
    state: AtomicU32,
    /// For dumps only.
    holder: AtomicU64,
    queue: SpinLock<Queue<()>>,
}

/// What a waiter means to do if the lock is taken.
#[derive(Clone, Copy, PartialEq)]
enum Intent {
    Join,
    Stay,
    Leave,
    /// It is the one that took it.
    Won,
}

impl RawMutex {
    const_unless_loom! {
        pub(super) fn new() -> Self {
            Self {
                state: AtomicU32::new(0),
                holder: AtomicU64::new(0),
                queue: SpinLock::new(Queue::new()),
            }
        }
    }

    #[inline]
    pub(super) fn try_lock(&self) -> bool {
        let won = self.state.fetch_or(LOCKED, Acquire) & LOCKED == 0;
        if won {
            self.record_holder();
        }
        won
    }

    #[inline]
    pub(super) fn lock(&self, label: &'static str) {
        if !self.try_lock() {
            let locked = self.lock_contended(label, WaitMode::Uncancellable);
            locked.expect("an uncancellable wait cannot fail");
        }
    }

    #[inline]
    fn record_holder(&self) {
        self.holder.store(current_id().as_u64(), Relaxed);
    }

    #[cold]
    pub(super) fn lock_contended(
        &self,
        label: &'static str,
        mut mode: WaitMode,
    ) -> Result<(), WaitError> {
        let grab = || self.state.load(Relaxed) & LOCKED == 0 && self.try_lock();
        // A queue shows that spinning has already failed for someone.
        if self.state.load(Relaxed) & QUEUED == 0 && spin(grab) {
            return Ok(());
        }
        let waiter = pin!(Waiter::new(()));
        let (mut intent, mut losses, mut parked) = (Intent::Join, 0, Ok(()));
        while !self.lock_or(waiter.as_ref(), intent, &mut losses) {
            parked?;
            parked = mode.park(On::new(label).held_by(&self.holder));
            intent = match parked {
                Err(_) => Intent::Leave,
                Ok(()) if waiter.is_linked() && (grab() || spin(grab)) => Intent::Won,
                Ok(()) => Intent::Stay,
            };
        }
        self.record_holder();
        Ok(())
    }

    /// Takes the lock if it is free, or else carries out `intent`. Returns whether the caller now
    /// holds it, in which case it has left the queue.
    fn lock_or(&self, waiter: Pin<&Waiter<()>>, intent: Intent, losses: &mut u32) -> bool {
        let mut queue = self.queue.lock();
        let queued = queue.contains(&waiter);
        if !queued && intent != Intent::Join {
            return true; // Handed off.
        }
        let first = queue.is_first(&waiter);
        let others = if queue.len() > usize::from(queued) {
            QUEUED
        } else {
            0
        };
        let wins = |state| intent == Intent::Won || state & LOCKED == 0;
        let leaves = |state| intent == Intent::Leave || wins(state);
        let lost = |state| first && state & WOKEN != 0;
        let next = |state: u32| match (leaves(state), lost(state)) {
            (true, _) if first => LOCKED | others,
            (true, _) => state | LOCKED,
            (false, true) if *losses + 1 >= LOSSES => state & !WOKEN | STARVED,
            (false, true) => state & !WOKEN,
            (false, false) => state | QUEUED,
        };
        let (Ok(state) | Err(state)) = self.state.fetch_update(Acquire, Relaxed, |s| Some(next(s)));
        if leaves(state) {
            queue.remove(&waiter);
        } else if lost(state) {
            *losses += 1;
            let _spent = queue.replace_first_waker(Some(Waker::current()));
        } else if !queued {
            queue.push(waiter);
        }
        wins(state)
    }

    /// The caller holds the lock, and gives up its access to what the lock protects.
    #[inline]
    pub(super) fn unlock(&self) {
        self.holder.store(0, Relaxed);
        let state = self.state.load(Relaxed);
        let next = if state & (WOKEN | STARVED) == WOKEN {
            state - LOCKED + OVERTAKE
        } else if state == LOCKED {
            0
        } else {
            return self.unlock_queued();
        };
        if self
            .state
            .compare_exchange(state, next, Release, Relaxed)
            .is_err()
        {
            self.unlock_queued();
        }
    }

    #[cold]
    fn unlock_queued(&self) {
        let mut queue = self.queue.lock();
        // With both locks held, no one else can change the state.
        let state = self.state.load(Relaxed);
        let (next, wake) = if queue.is_empty() {
            (0, None)
        } else if state & STARVED != 0 {
            let wake = queue.serve(|()| Action::Serve);
            (
                if queue.is_empty() {
                    LOCKED
                } else {
                    LOCKED | QUEUED
                },
                wake,
            )
        } else {
            (state & !LOCKED | WOKEN, queue.replace_first_waker(None))
        };
        self.state.swap(next, Release);
        drop(queue);
        if let Some(wake) = wake {
            wake.deliver();
        }
    }
}
