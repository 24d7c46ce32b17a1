//! What a runtime's carriers and handles share: admission, placement and shutdown.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::builder::Policy;
use super::{Driver, Placement};
use crate::cancel::Reason;
use crate::carrier::{Remote, Watch};
use crate::inspect::{Events, Watchdog};
use crate::offload::{Pool, Workers};
use crate::primitive::lock;
use crate::task::{Task, TaskPtr, TaskRef};
use crate::testing::Simulation;
use crate::thread::{Destination, SpawnError};
use crate::time::{self, Nanos};
use crate::wait::{self, On, Waker};

pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) driver: Driver,
    pub(crate) stack_size: usize,
    pub(crate) offload_threads: usize,
    pub(crate) carriers: Vec<Arc<Remote>>,
    pub(crate) watch: Watch,
    pub(crate) watchdog: Watchdog,
    pub(crate) events: Events,
    pub(crate) simulation: Option<Simulation>,
    /// Set once the runtime has closed and its last thread has finished.
    pub(crate) stopped: AtomicBool,
    pub(super) policy: Option<Policy>,
    pub(super) limit: Option<Limit>,
    pub(super) roots: Mutex<Roots>,
    pub(super) workers: [Workers; Pool::ALL.len()],
}

/// A cap on live threads.
pub(super) struct Limit {
    pub(super) most: usize,
    pub(super) setting: &'static str,
    pub(super) live: AtomicUsize,
}

/// The tasks with no parent on this runtime. Every other task descends from one of them.
#[derive(Default)]
pub(super) struct Roots {
    tasks: Vec<TaskPtr>,
    closed: bool,
    awaiting_stop: Option<Waker>,
}

impl Shared {
    pub(crate) fn now(&self) -> Nanos {
        self.simulation
            .as_ref()
            .map_or_else(Nanos::real, Simulation::now)
    }

    pub(crate) fn workers(&self, pool: Pool) -> &Workers {
        &self.workers[pool as usize]
    }

    /// How many offloaded calls have a thread, or are about to.
    pub(crate) fn offloaded_calls(&self) -> usize {
        let counts = self.workers.iter().map(Workers::counts);
        counts
            .map(|(threads, busy, queued)| threads.min(busy + queued))
            .sum()
    }

    /// Counts a thread that is about to be made against the cap. [`Self::retire`] undoes it.
    #[inline]
    pub(crate) fn admit(&self, destination: Destination) -> Result<(), SpawnError> {
        match &self.limit {
            None => Ok(()),
            Some(limit) => self.admit_within(limit, destination),
        }
    }

    #[cold]
    fn admit_within(&self, limit: &Limit, destination: Destination) -> Result<(), SpawnError> {
        // An offloaded call needs no stack of ours, and has no way to report a refusal.
        if limit.live.fetch_add(1, Relaxed) < limit.most
            || matches!(destination, Destination::Offload(_))
        {
            return Ok(());
        }
        limit.live.fetch_sub(1, Relaxed);
        let message = format!("{} allows only {} threads", limit.setting, limit.most);
        let error = SpawnError::Resources(io::Error::new(io::ErrorKind::OutOfMemory, message));
        self.events.spawn_failed(&error);
        Err(error)
    }

    /// Lists a task that has no parent here. Returns false if the runtime has stopped.
    pub(crate) fn adopt(&self, task: TaskPtr) -> bool {
        let mut roots = lock(&self.roots);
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
        let mut roots = lock(&self.roots);
        let slot = task.root_slot.load(Relaxed);
        roots.tasks.swap_remove(slot as usize);
        if let Some(moved) = roots.tasks.get(slot as usize) {
            moved.root_slot.store(slot, Relaxed);
        }
        self.stop_if_done(&mut roots);
    }

    pub(crate) fn roots(&self) -> Vec<TaskRef> {
        lock(&self.roots)
            .tasks
            .iter()
            .map(|task| task.retain())
            .collect()
    }

    /// Cancels every thread. The runtime stops when the last one finishes.
    pub(crate) fn close(&self) {
        let mut roots = lock(&self.roots);
        roots.closed = true;
        for task in &roots.tasks {
            task.root.cancel(Reason::Shutdown);
        }
        self.stop_if_done(&mut roots);
    }

    fn stop_if_done(&self, roots: &mut Roots) {
        if roots.closed && roots.tasks.is_empty() && !self.stopped.swap(true, Release) {
            self.carriers.iter().for_each(|carrier| carrier.bell.ring());
            self.workers.iter().for_each(Workers::dismiss);
            self.watchdog.dismiss();
            roots.awaiting_stop.take().inspect(Waker::wake);
        }
    }

    /// Returns whether the runtime stopped within `limit`.
    pub(super) fn await_stop(&self, limit: Duration) -> bool {
        let deadline = Some(time::after(limit));
        lock(&self.roots).awaiting_stop = Some(Waker::current());
        while !self.stopped.load(Acquire) {
            if wait::park_uncancellable(On::new("shutdown"), deadline).is_err() {
                return self.stopped.load(Acquire);
            }
        }
        true
    }

    /// The carrier with the fewest threads, preferring `here` in a tie.
    pub(crate) fn least_loaded(&self, here: Option<usize>) -> usize {
        let key = |&index: &usize| (self.carriers[index].load(), Some(index) != here);
        (0..self.carriers.len())
            .min_by_key(key)
            .expect("a runtime has a carrier")
    }

    /// The carrier that the user's policy picks, if there is one and it does.
    #[inline]
    pub(crate) fn consult_policy(&self, task: &Task, here: Option<usize>) -> Option<usize> {
        let policy = self.policy.as_ref()?;
        let placement = Placement {
            runtime: self,
            task,
            here,
        };
        // The task is already in its scope, so a panic here must not keep it out of a queue.
        let chosen = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| policy(&placement)));
        Some(chosen.ok()?? % self.carriers.len())
    }
}
