//! Events for a runtime's observers.

use super::Pinning;
use crate::lowlevel::{SpawnError, Thread};

/// Something that happened in a runtime. See [`Builder::on_event`](crate::runtime::Builder::on_event).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A virtual thread is about to run its closure.
    Started(&'a Thread),
    /// A virtual thread's closure has returned or panicked.
    Ended(&'a Thread),
    /// A thread has kept an OS thread past the threshold, and may keep it still.
    Pinned(&'a Pinning),
    /// A thread could not be made.
    SpawnFailed(&'a SpawnError),
}
