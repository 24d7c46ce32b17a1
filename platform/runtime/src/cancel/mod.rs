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

mod node;
mod token;

use std::error::Error;
use std::time::{Duration, Instant};
use std::{fmt, io};

pub(crate) use node::Node;
pub use token::Token;

use crate::context;
use crate::time::Nanos;

/// Why a thread was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Another child of the scope failed.
    SiblingFailed = 1,
    /// A deadline passed.
    Deadline,
    /// The runtime or service is stopping.
    Shutdown,
    /// Someone called `cancel`.
    Explicit,
    /// The thread, or the owner of its scope, is unwinding from a panic.
    Panicking,
}

/// The error of a cancellable call in a cancelled scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cancelled(Reason);

impl Cancelled {
    /// A cancellation for `reason`.
    pub const fn new(reason: Reason) -> Self {
        Self(reason)
    }

    /// Why the call was cancelled.
    pub const fn reason(self) -> Reason {
        self.0
    }

    /// Finds a cancellation in `error` or its causes, also inside an [`io::Error`].
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::cancel::{Cancelled, Reason};
    ///
    /// let error = std::io::Error::from(Cancelled::new(Reason::Shutdown));
    /// assert_eq!(Cancelled::find(&error).map(Cancelled::reason), Some(Reason::Shutdown));
    /// ```
    pub fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| {
            match error.downcast_ref::<io::Error>() {
                Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
                None => error.source(),
            }
        })
        .find_map(|error| error.downcast_ref().copied())
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Reason::SiblingFailed => "cancelled: a sibling failed",
            Reason::Deadline => "cancelled: the deadline passed",
            Reason::Shutdown => "cancelled: shutting down",
            Reason::Explicit => "cancelled",
            Reason::Panicking => "cancelled: unwinding from a panic",
        })
    }
}

impl Error for Cancelled {}

/// The kind is `Other`. It is never `Interrupted`, which `read_exact` and `write_all` would retry.
impl From<Cancelled> for io::Error {
    fn from(cancelled: Cancelled) -> Self {
        Self::other(cancelled)
    }
}

/// Fails if the calling thread is cancelled. Call it now and then in long computations.
///
/// It never parks or yields.
#[inline]
pub fn check() -> Result<(), Cancelled> {
    context::current().check()
}

/// The earliest deadline that the calling thread is under.
#[inline]
pub fn deadline() -> Option<Instant> {
    context::current().node().deadline().to_deadline()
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
/// An earlier deadline that is already in force still holds.
#[inline]
pub fn with_deadline<T>(deadline: Instant, f: impl FnOnce() -> T) -> T {
    Node::nested(context::current(), deadline.into()).run(f)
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
pub fn with_timeout<T>(limit: Duration, f: impl FnOnce() -> T) -> T {
    Node::nested(context::current(), Nanos::now().after(limit)).run(f)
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
pub fn shield<T>(limit: Duration, f: impl FnOnce() -> T) -> T {
    Node::shield(context::current(), Nanos::now().after(limit)).run(f)
}
