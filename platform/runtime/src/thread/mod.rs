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
//!
//! # Scheduling
//!
//! - Forks run on their owner's carrier, newest first. An idle carrier steals unstarted ones from a
//!   queue that has not run dry for 150 µs.
//! - Once a scope has 16 started children, further forks go to the carrier with the fewest threads.
//!   A large scope's forks go in runs of up to 64.
//! - I/O that succeeds without parking yields after 32 operations. Forking yields after 256
//!   children.

mod builder;
mod executor;
mod local;
#[cfg(all(test, selvage_loom))]
mod models;

use std::time::Duration;

pub use builder::{Builder, Unstarted};
pub use executor::Executor;
pub use local::Local;

use crate::core::cancel::Cancelled;
use crate::core::clock::Nanos;
use crate::core::park::{self, WaitError};
use crate::core::task::{self, On};
#[doc(inline)]
pub use crate::lowlevel::{
    JoinError, JoinHandle, Panic, Scope, ScopeBuilder, ScopedJoinHandle, SpawnError, State, Thread,
    ThreadId, is_virtual, scope, yield_now,
};
use crate::primitive::atomic::Ordering::Acquire;
pub use crate::time::sleep;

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
    Thread(task::current().retain())
}

/// Whether the caller is `ancestor`, or was forked or offloaded by it at any depth.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread;
///
/// let me = thread::current().id();
/// assert!(!thread::spawn(move || thread::descends_from(me)).join()?);
/// assert!(thread::scope(|scope| anyhow::Ok(scope.spawn(|| thread::descends_from(me))?.join()?))?);
/// # anyhow::Ok(())
/// ```
pub fn descends_from(ancestor: ThreadId) -> bool {
    task::current()
        .root
        .ancestry()
        .any(|node| node.owner.id == ancestor)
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
    let task = task::current();
    let mut waited = task.check().map_err(WaitError::from);
    waited?;
    // Acquire pairs with the release in `Thread::unpark`.
    while !task.unparked.swap(false, Acquire) {
        waited?;
        waited = park::park_until(task, &On::new("unpark"), until);
    }
    Ok(())
}
