//! What ties the core to a runtime's other parts: its observers, watchdog and pools of OS threads.

use std::fmt;
use std::sync::Arc;

use crate::core::carrier::{Hooks, Scheduler};
use crate::core::task::{Observer, Task};
use crate::inspect::{Event, Watchdog};
use crate::lowlevel::{Runnable, SpawnError, Thread};
use crate::offload::{Pool, Pools};
use crate::primitive::contain;

pub(super) type OnEvent = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

pub(super) struct Parts {
    pub(super) observers: Vec<OnEvent>,
    pub(super) watchdog: Arc<Watchdog>,
    pub(super) pools: Arc<Pools>,
}

impl Parts {
    pub(super) fn emit(&self, event: Event<'_>) {
        for observer in &self.observers {
            contain(|| observer(&event));
        }
    }
}

impl Observer for Parts {
    fn life(&self, task: &Task, starting: bool) {
        if task.carrier().is_some() {
            let event = if starting {
                Event::Started
            } else {
                Event::Ended
            };
            self.emit(event(&Thread(task.retain())));
        }
    }

    fn spawn_failed(&self, error: &SpawnError) {
        self.emit(Event::SpawnFailed(error));
    }

    fn stopped(&self) {
        self.pools.stop();
        self.watchdog.wake();
    }
}

impl Hooks for Parts {
    fn stalled(&self) {
        self.watchdog.wake();
    }

    fn discard(&self, runnable: Runnable) {
        self.pools.submit(Pool::Files, runnable);
    }
}

/// What a [placement policy](super::Builder::placement) knows about a new thread.
pub struct Placement<'a> {
    pub(super) runtime: &'a Scheduler,
    pub(super) task: &'a Task,
    pub(super) here: Option<usize>,
}

impl Placement<'_> {
    /// The thread's name.
    pub fn name(&self) -> Option<&str> {
        self.task.name.as_deref()
    }

    /// The carrier that is spawning it, if that is one of this runtime's.
    pub fn current_carrier(&self) -> Option<usize> {
        self.here
    }

    /// How many threads each carrier has, started or not.
    pub fn loads(&self) -> impl ExactSizeIterator<Item = usize> {
        self.runtime.carriers.iter().map(|carrier| carrier.load())
    }
}

impl fmt::Debug for Placement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placement")
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}
