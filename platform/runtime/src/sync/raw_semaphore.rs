//! The first-in, first-out counter behind `Semaphore` and `RwLock`.
//!
//! The state is the number of free permits, shifted past a `QUEUED` bit. While that bit is clear
//! anyone may change the state; while it is set only the holder of the queue's lock may, so no one
//! overtakes a waiter. The bit is set and cleared under that lock, and is set whenever anyone waits.
//! Each `Acquire` that takes permits pairs with the `Release` that returned them; a served waiter is
//! ordered after the thread that served it by the queue.

use std::pin::pin;

use super::queue::{Action, Queue, Waiter};
use super::wait_mode::WaitMode;
use crate::primitive::atomic::AtomicUsize;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::primitive::{SpinLock, const_unless_loom};
use crate::wait::{On, WaitError};

const QUEUED: usize = 1;
const PERMIT: usize = 2;
pub(super) const MAX_PERMITS: usize = usize::MAX >> 2;

pub(super) struct RawSemaphore {
    state: AtomicUsize,
    /// How many permits each waiter wants.
    queue: SpinLock<Queue<usize>>,
}

/// The state after taking `permits` from `state`, if that overtakes no one.
#[inline]
fn minus(state: usize, permits: usize) -> Option<usize> {
    (state & QUEUED == 0 && state / PERMIT >= permits).then(|| state - permits * PERMIT)
}

/// The state after adding `permits` to `state`. The count saturates.
#[inline]
fn plus(state: usize, permits: usize) -> usize {
    ((state / PERMIT).saturating_add(permits).min(MAX_PERMITS) * PERMIT) | (state & QUEUED)
}

impl RawSemaphore {
    const_unless_loom! {
        pub(super) fn new(permits: usize) -> Self {
            let permits = if permits < MAX_PERMITS { permits } else { MAX_PERMITS };
            Self { state: AtomicUsize::new(permits * PERMIT), queue: SpinLock::new(Queue::new()) }
        }
    }

    pub(super) fn available(&self) -> usize {
        self.state.load(Relaxed) / PERMIT
    }

    pub(super) fn waiting(&self) -> usize {
        self.queue.lock().len()
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.state.load(Relaxed) & QUEUED != 0
    }

    #[inline]
    pub(super) fn try_acquire(&self, permits: usize) -> bool {
        self.state
            .fetch_update(Acquire, Relaxed, |state| minus(state, permits))
            .is_ok()
    }

    #[cold]
    pub(super) fn acquire_contended<'a>(
        &self,
        permits: usize,
        on: impl Fn() -> On<'a>,
        mode: WaitMode,
    ) -> Result<(), WaitError> {
        let waiter = pin!(Waiter::new(permits));
        let mut queue = self.queue.lock();
        let take_or_queue = |state| minus(state, permits).or(Some(state | QUEUED));
        let (Ok(state) | Err(state)) = self.state.fetch_update(Acquire, Relaxed, take_or_queue);
        if minus(state, permits).is_some() {
            return Ok(());
        }
        queue.push(waiter.as_ref());
        drop(queue);
        let waited = waiter.wait(on, mode, || self.queue.lock().remove(&waiter));
        if waited.is_err() {
            // Those behind may have been waiting only because this one wanted more.
            self.release_queued(0);
        }
        waited
    }

    #[inline]
    pub(super) fn release(&self, permits: usize) {
        let add = |state| (state & QUEUED == 0).then(|| plus(state, permits));
        if self.state.fetch_update(Release, Relaxed, add).is_err() {
            self.release_queued(permits);
        }
    }

    /// Adds `permits` and serves every waiter that can be, waking each outside the lock.
    #[cold]
    fn release_queued(&self, mut permits: usize) {
        loop {
            let mut queue = self.queue.lock();
            let add = |state| Some(plus(state, permits));
            let (Ok(before) | Err(before)) = self.state.fetch_update(AcqRel, Relaxed, add);
            if before & QUEUED == 0 {
                return;
            }
            let mut free = plus(before, permits) / PERMIT;
            let wake = queue.serve(|&mut wanted| match free.checked_sub(wanted) {
                Some(rest) => {
                    free = rest;
                    Action::Serve
                }
                None => Action::Stop,
            });
            let queued = !queue.is_empty();
            self.state
                .store((free * PERMIT) | usize::from(queued), Release);
            drop(queue);
            let Some(wake) = wake else { return };
            wake.deliver();
            if free == 0 || !queued {
                return;
            }
            permits = 0;
        }
    }
}
