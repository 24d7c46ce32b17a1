//! The side of a carrier that other threads see.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};

use crossbeam::deque::Stealer;
use crossbeam::utils::CachePadded;

use crate::core::OsThread;
use crate::core::task::{Mailbox, Task, TaskPtr};
use crate::primitive::SpinLock;

pub(crate) struct Remote {
    pub(crate) mailbox: Mailbox,
    pub(crate) fresh: Stealer<TaskPtr>,
    /// Threads that were sent here to start.
    pub(crate) placed: CachePadded<AtomicU64>,
    /// Held to keep the `running` task from finishing while it is looked at.
    pub(crate) exit: SpinLock<()>,
    /// When the monitor first saw the `running` task's unbroken run, if that has lasted, or 0.
    pub(crate) pinned_since: AtomicU64,
    // Only the carrier writes the rest, or the monitor as it moves it.
    pub(crate) running: AtomicPtr<Task>,
    pub(crate) switches: AtomicU64,
    pub(crate) forks: AtomicU64,
    /// How often the fresh queue has run dry.
    pub(crate) drains: AtomicU64,
    pub(crate) started: AtomicU64,
    pub(crate) ended: AtomicU64,
    /// How many of `placed` have started.
    pub(crate) received: AtomicU64,
    pub(crate) steals: AtomicU64,
    pub(crate) ready: AtomicUsize,
    /// Nanoseconds spent awake: the total up to the last sleep, and when it last woke, or 0.
    pub(crate) busy: SpinLock<(u64, u64)>,
    os_thread: AtomicI32,
}

impl Remote {
    pub(crate) fn new(mailbox: Mailbox, fresh: Stealer<TaskPtr>) -> Self {
        Self {
            mailbox,
            fresh,
            placed: CachePadded::default(),
            exit: SpinLock::new(()),
            pinned_since: 0.into(),
            running: AtomicPtr::default(),
            switches: 0.into(),
            forks: 0.into(),
            drains: 0.into(),
            started: 0.into(),
            ended: 0.into(),
            received: 0.into(),
            steals: 0.into(),
            ready: 0.into(),
            busy: SpinLock::new((0, 0)),
            os_thread: 0.into(),
        }
    }

    /// Calls `f` with the running task, which stays unfinished meanwhile.
    pub(crate) fn with_running<T>(&self, f: impl FnOnce(&Task) -> T) -> Option<T> {
        let _still_running = self.exit.lock();
        // SAFETY: `running` is cleared, and then this lock is taken, before the task finishes.
        unsafe { self.running.load(Acquire).as_ref() }.map(f)
    }

    /// The OS thread on which it runs threads.
    pub(crate) fn os_thread(&self) -> OsThread {
        OsThread(self.os_thread.load(Relaxed))
    }

    pub(super) fn set_os_thread(&self, os_thread: OsThread) {
        self.os_thread.store(os_thread.0, Relaxed);
    }

    /// Has the carrier start `task`.
    pub(crate) fn place(&self, task: TaskPtr) {
        task.own.placed.set(true);
        self.placed.fetch_add(1, Relaxed);
        // SAFETY: the borrow keeps it alive.
        unsafe { Mailbox::send(&raw const self.mailbox, task) }
    }

    /// Threads that have started here and not ended.
    pub(crate) fn live(&self) -> usize {
        let ended = self.ended.load(Relaxed);
        self.started.load(Relaxed).saturating_sub(ended) as usize
    }

    /// Threads that were sent here and have yet to start.
    pub(crate) fn incoming(&self) -> usize {
        let received = self.received.load(Acquire);
        self.placed.load(Relaxed).saturating_sub(received) as usize
    }

    pub(crate) fn load(&self) -> usize {
        self.incoming() + self.live() + self.fresh.len()
    }
}
