//! Events for a runtime's observers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Pinning;
use crate::task::Task;
use crate::thread::{SpawnError, Thread};

pub(crate) type Observer = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

/// Something that happened in a runtime. See [`Builder::on_event`](crate::runtime::Builder::on_event).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A virtual thread is about to run its closure.
    Started(&'a Thread),
    /// A virtual thread's closure has returned or panicked.
    Ended(&'a Thread),
    /// A thread has held its carrier past the threshold, and may hold it still.
    Pinned(&'a Pinning),
    /// A thread could not be made.
    SpawnFailed(&'a SpawnError),
}

pub(crate) struct Events(Vec<Observer>);

impl Events {
    pub(crate) fn new(observers: Vec<Observer>) -> Self {
        Self(observers)
    }

    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        !self.0.is_empty()
    }

    #[cold]
    pub(crate) fn life(&self, task: &Task, starting: bool) {
        if task.carrier().is_some() {
            let thread = Thread(task.retain());
            self.emit(if starting {
                Event::Started(&thread)
            } else {
                Event::Ended(&thread)
            });
        }
    }

    pub(crate) fn spawn_failed(&self, error: &SpawnError) {
        self.emit(Event::SpawnFailed(error));
    }

    pub(super) fn emit(&self, event: Event<'_>) {
        for observer in &self.0 {
            // The panic hook has reported it, and the runtime must go on.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(&event)));
        }
    }
}
