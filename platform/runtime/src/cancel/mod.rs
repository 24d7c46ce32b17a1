//! Cancellation, deadlines and shields.
//!
//! Cancellation is a value, [`Cancelled`], that cancellable calls return. It never unwinds, and it
//! stays in force: every later cancellable call in the same scope fails too. A single operation
//! that reports it had no effect; if the operation completed first, completion wins.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::{cancel, time};
//! use std::time::Duration;
//!
//! cancel::with_timeout(Duration::from_millis(1), || {
//!     let slept = time::sleep(Duration::from_secs(60));
//!     assert_eq!(slept.unwrap_err().reason(), cancel::Reason::Deadline);
//!     // Clean-up that must still run goes under a shield.
//!     assert!(cancel::shield(Duration::from_secs(5), cancel::check).is_ok());
//! });
//! ```
//!
//! # During a panic
//!
//! While a thread unwinds, its cancellable calls fail at once. Rust keeps its panic state in the OS
//! thread, so parking then would show the panic to the carrier's other threads and poison their std
//! mutexes. A destructor that waits for a contended [`Mutex`](crate::sync::Mutex) still parks.
//! Avoid that: until it resumes, a neighbour that has caught a panic of its own also counts as
//! unwinding.

mod incomplete;
mod token;
mod watch;

use std::time::{Duration, Instant};

pub use incomplete::{complete, mark_incomplete, propagate_incomplete, take_incomplete, track};
pub use token::Token;
pub use watch::{Watch, watch};

pub use crate::core::cancel::{Cancelled, Origin, Reason};
use crate::core::clock::Nanos;
use crate::core::task;

/// Fails if the calling thread is cancelled. Call it now and then in long computations.
///
/// It never parks or yields.
#[inline]
pub fn check() -> Result<(), Cancelled> {
    task::current().check()
}

/// The earliest deadline that the calling thread is under.
#[inline]
pub fn deadline() -> Option<Instant> {
    task::current().node().deadline().to_deadline()
}

/// How long the calling thread has until its [`deadline`].
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel;
/// use std::time::Duration;
///
/// assert_eq!(cancel::remaining(), None);
/// let left = cancel::with_timeout(Duration::from_secs(2), cancel::remaining);
/// assert!(left.is_some_and(|left| left <= Duration::from_secs(2)));
/// ```
pub fn remaining() -> Option<Duration> {
    deadline().map(|deadline| deadline.saturating_duration_since(crate::time::now()))
}

/// Runs `f` on this thread, cancelling it and all that it forks at `deadline`.
///
/// An earlier deadline that is already in force still holds. The value of `f` is returned as it
/// is; to fail when the deadline ends a loop over a channel, call [`complete`] inside.
#[inline]
#[track_caller]
pub fn with_deadline<T>(deadline: Instant, f: impl FnOnce() -> T) -> T {
    task::current().node().nested(deadline.into()).run(f)
}

/// [`with_deadline`], counted from now.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, time};
/// use std::time::Duration;
///
/// let slept = cancel::with_timeout(Duration::from_millis(1), || time::sleep(Duration::MAX));
/// assert_eq!(slept.unwrap_err().reason(), cancel::Reason::Deadline);
/// ```
#[inline]
#[track_caller]
pub fn with_timeout<T>(limit: Duration, f: impl FnOnce() -> T) -> T {
    task::current()
        .node()
        .nested(Nanos::now().after(limit))
        .run(f)
}

/// Runs `f` hidden from outer cancellation and deadlines, for at most `limit`.
///
/// Use it for commit, rollback and compensation. It does not help a thread that is unwinding,
/// whose cancellable calls always fail at once.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel;
/// use std::time::Duration;
///
/// cancel::with_timeout(Duration::ZERO, || {
///     assert!(cancel::check().is_err());
///     assert!(cancel::shield(Duration::from_secs(60), cancel::check).is_ok());
/// });
/// ```
#[track_caller]
pub fn shield<T>(limit: Duration, f: impl FnOnce() -> T) -> T {
    task::current()
        .node()
        .shield(Nanos::now().after(limit))
        .run(f)
}

impl Cancelled {
    /// Whether its origin cancels the calling thread. It does not once the thread has left that
    /// timeout or joined that scope, or behind a shield.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::cancel;
    /// use std::time::Duration;
    ///
    /// let cancelled = cancel::with_timeout(Duration::ZERO, || {
    ///     let cancelled = cancel::check().unwrap_err();
    ///     assert!(cancelled.is_in_force());
    ///     cancelled
    /// });
    /// assert!(!cancelled.is_in_force());
    /// ```
    pub fn is_in_force(self) -> bool {
        task::current().node().is_cancelled_by(self)
    }
}
