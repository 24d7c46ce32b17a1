//! How starting and joining a thread can fail.

use std::any::Any;
use std::sync::Mutex;
use std::{fmt, io};

use crate::core::cancel::Cancelled;

/// Why a thread was not started. Its closure has been dropped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    /// Its scope was already cancelled.
    #[error("cannot start a thread in a cancelled scope")]
    Cancelled(#[from] Cancelled),
    /// Its scope has been joined, or its runtime has stopped.
    #[error("cannot start a thread: its scope or runtime has closed")]
    Closed,
    /// A limit was reached; the message names it.
    #[error("cannot start a thread: {0}")]
    Resources(io::Error),
}

/// Why a join gave no value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JoinError {
    /// The joining thread was cancelled. The other thread goes on.
    #[error("the join was cancelled")]
    Cancelled(#[from] Cancelled),
    /// A cancellation from outside the thread ended one of its loops over a channel, so its value
    /// was dropped. Cancelling the thread by its own handle does not count.
    #[error("the thread did not finish its work")]
    Incomplete(#[source] Cancelled),
    /// The thread panicked.
    #[error("the thread panicked: {0}")]
    Panicked(Panic),
    /// The thread never ran.
    #[error(transparent)]
    NotStarted(SpawnError),
}

/// A thread's panic. It displays as the panic's message.
///
/// A scoped thread's payload goes to the scope's owner, and its handle gets a copy of the message.
pub struct Panic(Box<(String, Mutex<Box<dyn Any + Send>>)>);

impl Panic {
    pub(crate) fn new(payload: Box<dyn Any + Send>) -> Self {
        Self(Box::new((message(&*payload), Mutex::new(payload))))
    }

    pub(crate) fn summarise(payload: &(dyn Any + Send)) -> Self {
        Self::new(Box::new(message(payload)))
    }

    /// The payload, for `std::panic::resume_unwind`.
    pub fn into_payload(self) -> Box<dyn Any + Send> {
        self.0.1.into_inner().expect("it is never locked")
    }
}

fn message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("(not a string)").to_owned()
}

impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.0)
    }
}

impl fmt::Debug for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Panic").field(&self.0.0).finish()
    }
}

impl std::error::Error for Panic {}
