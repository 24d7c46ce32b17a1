//! Which tasks belong to a runtime: admitting them, and stopping when the last has finished.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{Bell, SpawnError, Task, TaskPtr, TaskRef};
use crate::core::cancel::Reason;
use crate::primitive::SpinLock;

/// Hears what becomes of a runtime's tasks.
pub(crate) trait Observer: Send + Sync {
    /// A task is about to run its closure, or has just done so. This runs on that task.
    fn life(&self, task: &Task, starting: bool);
    fn spawn_failed(&self, error: &SpawnError);
    /// The runtime has closed, and its last task has finished.
    fn stopped(&self);
}

pub(crate) struct Registry {
    pub(crate) observer: Arc<dyn Observer>,
    /// Whether [`Observer::life`] is worth calling.
    pub(crate) reports_threads: bool,
    /// Set once the runtime has closed and its last thread has finished.
    pub(crate) stopped: AtomicBool,
    /// The carriers', which are rung then.
    bells: Vec<Arc<Bell>>,
    limit: Option<Limit>,
    /// Carriers take it between threads, so its holder must not park.
    roots: SpinLock<Roots>,
}

/// A cap on live threads.
pub(crate) struct Limit {
    pub(crate) most: usize,
    pub(crate) setting: &'static str,
    pub(crate) live: AtomicUsize,
}

/// The tasks with no parent on this runtime. Every other task descends from one of them.
#[derive(Default)]
struct Roots {
    tasks: Vec<TaskPtr>,
    closed: bool,
    awaiting_stop: Option<TaskRef>,
}

impl Registry {
    pub(crate) fn new(
        observer: Arc<dyn Observer>,
        reports_threads: bool,
        bells: Vec<Arc<Bell>>,
        limit: Option<Limit>,
    ) -> Self {
        Self {
            observer,
            reports_threads,
            stopped: false.into(),
            bells,
            limit,
            roots: SpinLock::default(),
        }
    }

    /// Counts a task that is about to be made against the cap. [`Self::retire`] undoes it. One
    /// that needs no stack is never refused.
    #[inline]
    pub(crate) fn admit(&self, needs_stack: bool) -> Result<(), SpawnError> {
        match &self.limit {
            None => Ok(()),
            Some(limit) => self.admit_within(limit, needs_stack),
        }
    }

    #[cold]
    fn admit_within(&self, limit: &Limit, needs_stack: bool) -> Result<(), SpawnError> {
        if limit.live.fetch_add(1, Relaxed) < limit.most || !needs_stack {
            return Ok(());
        }
        limit.live.fetch_sub(1, Relaxed);
        let message = format!("{} allows only {} threads", limit.setting, limit.most);
        let error = SpawnError::Resources(io::Error::new(io::ErrorKind::OutOfMemory, message));
        self.observer.spawn_failed(&error);
        Err(error)
    }

    /// Lists a task that has no parent here. Returns false if the runtime has stopped.
    pub(crate) fn adopt(&self, task: TaskPtr) -> bool {
        let mut roots = self.roots.lock();
        if self.stopped.load(Relaxed) {
            return false;
        }
        // A thread that is still winding up may start another, which begins cancelled.
        if roots.closed {
            task.root.cancel_as(Reason::Shutdown);
        }
        task.root_slot.store(roots.tasks.len() as u32, Relaxed);
        roots.tasks.push(task);
        true
    }

    /// Forgets a task that is finishing.
    #[inline]
    pub(crate) fn retire(&self, task: &Task) {
        if let Some(limit) = &self.limit {
            limit.live.fetch_sub(1, Relaxed);
        }
        if task.root_slot.load(Relaxed) != u32::MAX {
            self.remove_root(task);
        }
    }

    fn remove_root(&self, task: &Task) {
        let mut roots = self.roots.lock();
        let slot = task.root_slot.load(Relaxed);
        roots.tasks.swap_remove(slot as usize);
        if let Some(moved) = roots.tasks.get(slot as usize) {
            moved.root_slot.store(slot, Relaxed);
        }
        self.stop_if_done(&mut roots);
    }

    pub(crate) fn roots(&self) -> Vec<TaskRef> {
        self.roots
            .lock()
            .tasks
            .iter()
            .map(|task| task.retain())
            .collect()
    }

    /// Cancels every thread. The runtime stops when the last one finishes.
    pub(crate) fn close(&self) {
        let mut roots = self.roots.lock();
        roots.closed = true;
        for task in &roots.tasks {
            task.root.cancel(Reason::Shutdown);
        }
        self.stop_if_done(&mut roots);
    }

    fn stop_if_done(&self, roots: &mut Roots) {
        if roots.closed && roots.tasks.is_empty() && !self.stopped.swap(true, Release) {
            self.bells.iter().for_each(|bell| bell.ring());
            self.observer.stopped();
            roots.awaiting_stop.take().inspect(|task| task.wake());
        }
    }

    /// Has `task` woken when the runtime stops.
    pub(crate) fn wake_when_stopped(&self, task: &Task) {
        self.roots.lock().awaiting_stop = Some(task.retain());
    }
}
