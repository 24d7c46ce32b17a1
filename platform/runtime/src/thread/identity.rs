//! Who a thread is, and what any other thread may ask of it.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroU64;
use std::panic::Location;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use serde::Serialize;

use crate::cancel::Reason;
use crate::task::{Task, TaskRef};

/// A number that no other thread of this process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ThreadId(NonZeroU64);

impl ThreadId {
    /// The number, which is never 0.
    #[inline]
    pub fn as_u64(self) -> u64 {
        self.0.get()
    }

    pub(crate) fn from_u64(id: u64) -> Option<Self> {
        NonZeroU64::new(id).map(Self)
    }

    /// Each OS thread draws a block of ids at a time, so that forks share no counter.
    #[inline]
    pub(crate) fn next() -> Self {
        const BLOCK: u64 = 1024;
        static BLOCKS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
        let mut next = NEXT.get();
        if next.is_multiple_of(BLOCK) {
            next = BLOCKS.fetch_add(BLOCK, Relaxed);
        }
        NEXT.set(next + 1);
        Self(NonZeroU64::MIN.saturating_add(next))
    }
}

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Where a thread is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It has not started.
    New,
    /// It is running, or waiting for its turn.
    Runnable,
    /// It is on its carrier right now. Only a dump tells this from `Runnable`.
    Running,
    /// It waits for something.
    Parked,
    /// It has ended.
    Finished,
}

impl State {
    pub(crate) fn of(task: &Task) -> Self {
        if task.is_finished() {
            Self::Finished
        } else if task.signal.is_parked() {
            Self::Parked
        } else if task.is_started() {
            Self::Runnable
        } else {
            Self::New
        }
    }
}

/// A handle to a thread, virtual or not. It may outlive the thread.
#[derive(Clone)]
pub struct Thread(pub(crate) TaskRef);

impl Thread {
    /// Its id.
    pub fn id(&self) -> ThreadId {
        self.0.id
    }

    /// Its name, if it was given one.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// The call that started it.
    pub fn spawned_at(&self) -> &'static Location<'static> {
        self.0.spawned_at()
    }

    /// Its state a moment ago.
    pub fn state(&self) -> State {
        State::of(&self.0)
    }

    /// Makes its current or next [`park`](super::park) return. Never parks.
    pub fn unpark(&self) {
        self.0.unparked.store(true, Release);
        self.0.wake();
    }

    /// Cancels it and all that it has forked, for good. Never parks.
    pub fn cancel(&self) {
        self.0.root.cancel_as(Reason::Explicit);
    }
}

impl fmt::Debug for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut thread = f.debug_struct("Thread");
        thread
            .field("id", &self.id())
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}
