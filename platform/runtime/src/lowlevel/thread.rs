//! Who a thread is, and what any other thread may ask of it.

use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::Release;

use serde::Serialize;

use crate::core::cancel::Reason;
use crate::core::carrier;
use crate::core::task::{self, Task, TaskRef, ThreadId};

/// The calling thread's id. It costs less than making a [`Thread`].
///
/// ```
/// # use selvage_runtime as selvage;
/// assert_eq!(selvage::lowlevel::current_id(), selvage::thread::current().id());
/// ```
#[inline]
pub fn current_id() -> ThreadId {
    task::current().id
}

/// Whether the caller is a virtual thread.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread;
///
/// assert!(!thread::is_virtual() && thread::spawn(thread::is_virtual).join()?);
/// # anyhow::Ok(())
/// ```
#[inline]
pub fn is_virtual() -> bool {
    carrier::home().is_some()
}

/// The index of the calling virtual thread's carrier, which never changes. It suits sharding a
/// counter or a cache, though two threads of one carrier may run at once when one has blocked.
///
/// ```
/// # use selvage_runtime as selvage;
/// let runtime = selvage::Runtime::builder().carriers(1).build()?;
/// assert_eq!(runtime.run(|| Ok(selvage::lowlevel::carrier_index()))?, Some(0));
/// # anyhow::Ok(())
/// ```
#[inline]
pub fn carrier_index() -> Option<usize> {
    carrier::home().map(|home| home.index)
}

/// How many [shields](crate::cancel::shield) are around the caller, counting those that it inherits.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, lowlevel::shield_depth};
///
/// assert_eq!(cancel::shield(std::time::Duration::MAX, shield_depth), 1);
/// ```
pub fn shield_depth() -> usize {
    task::current().node().shields().count()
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
    /// It is on an OS thread right now. Only a dump tells this from `Runnable`.
    Running,
    /// It waits for something.
    Parked,
    /// It has ended.
    Finished,
}

impl State {
    fn of(task: &Task) -> Self {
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

    /// The index of the carrier that it started on, if it has.
    pub fn carrier(&self) -> Option<usize> {
        self.0.carrier()
    }

    /// Makes its current or next [`park`](crate::thread::park) return. Never parks.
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
