//! How other OS threads reach a carrier.
//!
//! No wake is lost, because one lock covers both the inbox and the note that its carrier sleeps.
//! Either the sender comes first, and the carrier finds the mail and stays up; or the carrier comes
//! first, and the sender finds the note and rings. The bell stays rung until the carrier hears it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use crossbeam::utils::CachePadded;

use super::{Bell, TaskPtr};
use crate::primitive::SpinLock;
use crate::primitive::atomic::AtomicBool;
use crate::primitive::atomic::Ordering::Relaxed;

pub(crate) type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Mailbox {
    pub(crate) inbox: CachePadded<Inbox<TaskPtr>>,
    pub(crate) bell: Arc<Bell>,
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            inbox: CachePadded::default(),
            bell: Arc::new(Bell::new()?),
        })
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

    /// Has the carrier call `job` between threads.
    pub(crate) fn ask(&self, job: Job) {
        let mut mail = self.inbox.mail.lock();
        if mail.closed {
            return drop((mail, job));
        }
        mail.jobs.push(job);
        self.inbox.full.store(true, Relaxed);
        drop(mail);
        self.bell.ring();
    }

    /// Drops present and future jobs, for a carrier that has stopped.
    pub(crate) fn close(&self) {
        let mut mail = self.inbox.mail.lock();
        mail.closed = true;
        let jobs = std::mem::take(&mut mail.jobs);
        drop((mail, jobs));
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
    closed: bool,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self {
            mail: SpinLock::new(Mail {
                tasks: Vec::new(),
                jobs: Vec::new(),
                closed: false,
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
    pub(crate) fn has_mail(&self) -> bool {
        self.full.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed)
    }

    /// Moves the tasks to `ready`, and returns the jobs.
    pub(crate) fn take(&self, ready: &mut VecDeque<T>) -> Vec<Job> {
        if !self.has_mail() {
            return Vec::new();
        }
        let mut mail = self.mail.lock();
        self.full.store(false, Relaxed);
        ready.extend(mail.tasks.drain(..));
        std::mem::take(&mut mail.jobs)
    }

    /// Notes that the carrier will sleep, or returns false if it has mail.
    pub(crate) fn fall_asleep(&self) -> bool {
        let _mail = self.mail.lock();
        self.asleep.store(!self.has_mail(), Relaxed);
        self.is_asleep()
    }

    pub(crate) fn wake_up(&self) {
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
