//! A task that runs on an OS thread of someone else's, and on no carrier.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{fmt, ptr};

use selvage_scoped::raw;

use super::Scheduler;
use crate::core::task::{self, Home, SpawnError, Task, TaskPtr, ThreadId};
use crate::core::{clock, meter};

thread_local! {
    static ENTERED: Cell<*const Arc<Scheduler>> = const { Cell::new(ptr::null()) };
}

/// The runtime of the [`Runnable`] that this OS thread is running.
pub(crate) fn entered() -> Option<&'static Arc<Scheduler>> {
    // SAFETY: `run` clears the pointer before its borrow ends.
    unsafe { ENTERED.get().as_ref() }
}

/// A scope's child that waits for an OS thread to run it. It comes from
/// [`Scope::prepare`](crate::lowlevel::Scope::prepare).
///
/// The scope stays open until this is run or dropped. Dropping it drops the child's closure.
#[must_use = "the child does not run unless this does"]
pub struct Runnable {
    /// Taken when it runs or is abandoned.
    task: Option<TaskPtr>,
    scheduler: Arc<Scheduler>,
    /// Set if the closure is only to be dropped.
    refusal: Option<SpawnError>,
}

impl Runnable {
    /// # Safety
    ///
    /// The task is `scheduler`'s, has not started and is in no queue.
    pub(crate) unsafe fn new(
        task: TaskPtr,
        scheduler: &Arc<Scheduler>,
        refusal: Option<SpawnError>,
    ) -> Self {
        Self {
            task: Some(task),
            scheduler: scheduler.clone(),
            refusal,
        }
    }

    /// The child's id.
    pub fn id(&self) -> ThreadId {
        self.task().id
    }

    /// Whether another `Runnable` is waiting for this one, at any depth. A bounded pool of OS
    /// threads that made this one wait in turn could deadlock.
    pub fn is_nested(&self) -> bool {
        let task = self.task();
        task.root
            .ancestry()
            .any(|node| node.owner.is_on_os_thread())
    }

    /// Runs the child on the calling OS thread, which blocks wherever the child would park.
    ///
    /// # Panics
    ///
    /// On a carrier, or inside another `Runnable`.
    pub fn run(mut self) {
        let plain = super::scheduler().is_none();
        let (true, Home::Os(parker)) = (plain, task::current().home()) else {
            panic!("only a plain OS thread can run a Runnable");
        };
        let (task, refusal) = (self.task.take().expect("it runs once"), self.refusal.take());
        // Not on the carrier, where an observer that waited for a thread would wait for ever.
        (refusal.iter()).for_each(|error| self.scheduler.registry.observer.spawn_failed(error));
        let running = self
            .scheduler
            .virtual_time
            .as_ref()
            .map(|time| time.runnables());
        running.map(|count| count.fetch_add(1, SeqCst));
        ENTERED.set(&raw const self.scheduler);
        // SAFETY: this holds the task's one place in a queue. Its bindings are those of its scope,
        // which outlives it (task invariant 4). `run` never unwinds.
        unsafe {
            clock::with_virtual(self.scheduler.clock(), || {
                task.settle(Home::Os(parker.clone()), None);
                task::replace(Some(task));
                let outer = raw::replace(task.own.chain);
                meter::inherit(&task, || task.run(refusal));
                raw::replace(outer);
                task::replace(None);
                task.finish(Task::wake);
            });
        }
        ENTERED.set(ptr::null());
        running.map(|count| count.fetch_sub(1, SeqCst));
    }

    /// Drops the child's closure here. Its handle reports `why`.
    pub fn abandon(mut self, why: SpawnError) {
        self.refusal = Some(why);
    }

    fn task(&self) -> TaskPtr {
        self.task.expect("it has not run")
    }
}

impl Drop for Runnable {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            // SAFETY: this holds the task's one place in a queue.
            unsafe { task.abandon(self.refusal.take().unwrap_or(SpawnError::Closed)) };
        }
    }
}

impl fmt::Debug for Runnable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runnable").field(&self.id()).finish()
    }
}
