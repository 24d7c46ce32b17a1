//! The side of a carrier that other threads see.
//!
//! No wake is lost, because one lock covers both the inbox and the note that its carrier sleeps.
//! Either the sender comes first, and the carrier finds the mail and stays up; or the carrier comes
//! first, and the sender finds the note and rings. The bell stays rung until the carrier hears it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};

use crossbeam::deque::Stealer;
use crossbeam::utils::CachePadded;

use super::Carrier;
use crate::driver::Bell;
use crate::primitive::SpinLock;
use crate::primitive::atomic::AtomicBool;
use crate::primitive::atomic::Ordering::{Acquire, Relaxed};
use crate::task::{Task, TaskPtr};

pub(crate) type Job = Box<dyn FnOnce(&Carrier) + Send>;

pub(crate) struct Remote {
    pub(crate) inbox: CachePadded<Inbox<TaskPtr>>,
    pub(crate) bell: Arc<Bell>,
    pub(crate) fresh: Stealer<TaskPtr>,
    /// Threads that were sent here to start.
    pub(crate) placed: CachePadded<AtomicU64>,
    /// Held to keep the `running` task from finishing while it is looked at.
    pub(crate) exit: SpinLock<()>,
    // Only the carrier writes the rest.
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
    pub(crate) os_thread: AtomicI32,
}

impl Remote {
    pub(crate) fn new(bell: Bell, fresh: Stealer<TaskPtr>) -> Self {
        Self {
            inbox: CachePadded::default(),
            bell: Arc::new(bell),
            fresh,
            placed: CachePadded::default(),
            exit: SpinLock::new(()),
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

    /// Queues a task from another OS thread.
    ///
    /// # Safety
    ///
    /// `this` must be alive until the task is queued. The runtime may end right after that.
    #[inline(never)]
    pub(crate) unsafe fn send(this: *const Self, task: TaskPtr) {
        // SAFETY: by the caller's promise; the bell is cloned before the lock is released.
        let bell = unsafe { (*this).inbox.push(task, || (*this).bell.clone()) };
        if let Some(bell) = bell {
            bell.ring();
        }
    }

    /// Has the carrier start `task`.
    pub(crate) fn place(&self, task: TaskPtr) {
        task.own.placed.set(true);
        self.placed.fetch_add(1, Relaxed);
        // SAFETY: the borrow keeps it alive.
        unsafe { Self::send(self, task) }
    }

    /// Has the carrier call `job` between threads.
    pub(crate) fn ask(&self, job: Job) {
        let mut mail = self.inbox.mail.lock();
        mail.jobs.push(job);
        self.inbox.full.store(true, Relaxed);
        drop(mail);
        self.bell.ring();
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

pub(crate) struct Inbox<T> {
    mail: SpinLock<Mail<T>>,
    /// A hint that lets a busy carrier skip the lock.
    full: AtomicBool,
    /// Changed only under the lock; others read it as a hint.
    asleep: AtomicBool,
}

struct Mail<T> {
    tasks: Vec<T>,
    jobs: Vec<Job>,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self {
            mail: SpinLock::new(Mail {
                tasks: Vec::new(),
                jobs: Vec::new(),
            }),
            full: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
        }
    }
}

impl<T> Inbox<T> {
    /// Returns what `bell` gives, if the caller must ring.
    fn push<B>(&self, task: T, bell: impl FnOnce() -> B) -> Option<B> {
        let mut mail = self.mail.lock();
        mail.tasks.push(task);
        self.full.store(true, Relaxed);
        self.is_asleep().then(|| {
            self.asleep.store(false, Relaxed);
            bell()
        })
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.full.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed)
    }

    /// Moves the tasks to `ready`, and returns the jobs.
    pub(super) fn take(&self, ready: &mut VecDeque<T>) -> Vec<Job> {
        if !self.has_mail() {
            return Vec::new();
        }
        let mut mail = self.mail.lock();
        self.full.store(false, Relaxed);
        ready.extend(mail.tasks.drain(..));
        std::mem::take(&mut mail.jobs)
    }

    /// Notes that the carrier will sleep, or returns false if it has mail.
    pub(super) fn fall_asleep(&self) -> bool {
        let _mail = self.mail.lock();
        self.asleep.store(!self.has_mail(), Relaxed);
        self.is_asleep()
    }

    pub(super) fn wake_up(&self) {
        let _mail = self.mail.lock();
        self.asleep.store(false, Relaxed);
    }
}

#[cfg(all(test, selvage_loom))]
mod tests {
    use loom::sync::{Arc, Notify};

    use super::*;

    #[test]
    fn loom_a_sleeping_carrier_misses_no_mail() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let shared = Arc::new((Inbox::default(), Notify::new()));
            for task in 0..2 {
                let shared = shared.clone();
                loom::thread::spawn(move || shared.0.push(task, || &shared.1).map(Notify::notify));
            }
            let mut ready = VecDeque::new();
            while ready.len() < 2 {
                if shared.0.fall_asleep() {
                    shared.1.wait();
                    shared.0.wake_up();
                }
                shared.0.take(&mut ready);
            }
            assert!(ready.contains(&0) && ready.contains(&1));
        });
    }
}
