//! Starting, naming, joining and parking threads. It mirrors `std::thread`.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::thread;
//!
//! let worker = thread::Builder::new().name("worker").spawn(|| {
//!     assert!(thread::is_virtual());
//!     thread::current().name().map(str::len)
//! })?;
//! assert_eq!(worker.join()?, Some(6));
//! # anyhow::Ok(())
//! ```
//!
//! A thread started outside any runtime runs on a default one, which lasts as long as the process.

mod builder;
mod error;
mod executor;
mod handle;
mod identity;
mod local;
#[cfg(all(test, selvage_loom))]
mod models;
mod scope;

use std::time::Duration;

pub(crate) use builder::Destination;
pub use builder::{Builder, Unstarted};
pub use error::{JoinError, Panic, SpawnError};
pub use executor::Executor;
pub use handle::{JoinHandle, ScopedJoinHandle};
pub use identity::{State, Thread, ThreadId};
pub use local::Local;
pub(crate) use local::Locals;
pub(crate) use scope::ScopeState;
pub use scope::{Scope, ScopeBuilder, scope};

use crate::primitive::atomic::Ordering::Acquire;
use crate::time::Nanos;
pub use crate::time::sleep;
use crate::wait::{self, On, WaitError};
use crate::{Cancelled, context};

/// Starts a detached virtual thread on the carrier with the fewest threads. Never parks.
///
/// The thread inherits no scoped values, deadline or cancellation. Its runtime cancels and awaits
/// it on shutdown.
///
/// ```
/// # use selvage_runtime as selvage;
/// assert_eq!(selvage::thread::spawn(|| 6 * 7).join()?, 42);
/// # anyhow::Ok(())
/// ```
///
/// # Panics
///
/// If the thread cannot be made. [`Builder::spawn`] returns that as an error.
#[track_caller]
pub fn spawn<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    match Builder::new().spawn(f) {
        Ok(handle) => handle,
        Err(error) => panic!("{error}"),
    }
}

/// The calling thread, virtual or not.
pub fn current() -> Thread {
    Thread(context::current().retain())
}

/// Whether the caller is a virtual thread.
#[inline]
pub fn is_virtual() -> bool {
    context::virtual_carrier().is_some()
}

/// Whether the caller is `ancestor`, or was forked or offloaded by it at any depth.
#[doc(hidden)]
pub fn descends_from(ancestor: ThreadId) -> bool {
    context::current()
        .root
        .ancestry()
        .any(|node| node.owner.id == ancestor)
}

/// Lets the other ready threads of this carrier run. It is not a cancellation point.
pub fn yield_now() {
    match context::virtual_carrier() {
        Some(carrier) => carrier.yield_now(context::current()),
        None => crate::primitive::os::yield_now(),
    }
}

/// Parks until [`Thread::unpark`] or cancellation. An unpark that came earlier is not lost.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread;
///
/// let parked = thread::spawn(thread::park);
/// parked.thread().unpark();
/// assert_eq!(parked.join()?, Ok(()));
/// # anyhow::Ok(())
/// ```
pub fn park() -> Result<(), Cancelled> {
    match park_until(Nanos::NEVER) {
        Err(WaitError::Cancelled(cancelled)) => Err(cancelled),
        _ => Ok(()),
    }
}

/// As [`park`], for at most `limit`.
pub fn park_timeout(limit: Duration) -> Result<(), WaitError> {
    park_until(Nanos::now().after(limit))
}

fn park_until(until: Nanos) -> Result<(), WaitError> {
    let task = context::current();
    let mut waited = task.check().map_err(WaitError::from);
    waited?;
    // Acquire pairs with the release in `Thread::unpark`.
    while !task.unparked.swap(false, Acquire) {
        waited?;
        waited = wait::park_until(task, &On::new("unpark"), until);
    }
    Ok(())
}
