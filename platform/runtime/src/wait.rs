//! Parking and waking: what locks, channels and pools are built from.
//!
//! A waiter publishes its [`Waker`], then loops: test the condition, [`park`]. When `park` fails it
//! tests the condition once more, so that completion wins over cancellation.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::wait::{self, On, Waker};
//! use std::sync::atomic::{AtomicBool, Ordering};
//!
//! static DONE: AtomicBool = AtomicBool::new(false);
//!
//! let waker = Waker::current();
//! selvage::thread::spawn(move || {
//!     DONE.store(true, Ordering::Release);
//!     waker.wake();
//! });
//! while !DONE.load(Ordering::Acquire) {
//!     wait::park(On::new("the flag"), None)?;
//! }
//! # anyhow::Ok(())
//! ```

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, io};

use crate::task::{Task, TaskRef};
use crate::thread::ThreadId;
use crate::time::Nanos;
use crate::{Cancelled, context, primitive};

/// Wakes one thread. It may outlive that thread.
#[derive(Clone)]
pub struct Waker(TaskRef);

impl Waker {
    /// A waker for the calling thread.
    #[inline]
    pub fn current() -> Self {
        Self(context::current().retain())
    }

    /// Makes the thread's current or next [`park`] return. Never parks or yields.
    #[inline]
    pub fn wake(&self) {
        self.0.wake();
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Waker").field(&self.0.id).finish()
    }
}

/// What a thread waits on, for dumps and deadlock reports.
#[derive(Clone, Copy, Debug)]
pub struct On<'a> {
    pub(crate) what: &'static str,
    holder: Option<&'a AtomicU64>,
}

impl<'a> On<'a> {
    /// A wait on `what`, such as "mutex".
    #[inline]
    pub const fn new(what: &'static str) -> Self {
        Self { what, holder: None }
    }

    /// Names the thread in the way: `holder` has its [`ThreadId::as_u64`], or 0 for none.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub const fn held_by(mut self, holder: &'a AtomicU64) -> Self {
        self.holder = Some(holder);
        self
    }

    pub(crate) fn holder(&self) -> Option<ThreadId> {
        ThreadId::from_u64(self.holder?.load(Relaxed))
    }
}

/// Why a timed wait gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WaitError {
    /// The wait's own time limit passed.
    #[error("timed out")]
    TimedOut,
    /// The thread was cancelled, perhaps by its scope's deadline.
    #[error("the wait was cancelled")]
    Cancelled(#[from] Cancelled),
}

impl From<WaitError> for io::Error {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => io::ErrorKind::TimedOut.into(),
            WaitError::Cancelled(cancelled) => cancelled.into(),
        }
    }
}

/// The calling thread's id.
#[inline]
pub(crate) fn current_id() -> ThreadId {
    context::current().id
}

/// Parks until a wake, `deadline` or cancellation. It may also return `Ok` for no reason.
#[inline(always)]
pub fn park(on: On<'_>, deadline: Option<Instant>) -> Result<(), WaitError> {
    park_until(context::current(), &on, deadline.into())
}

/// As [`park`], but only a wake or `deadline` ends it.
#[inline]
pub fn park_uncancellable(on: On<'_>, deadline: Option<Instant>) -> Result<(), WaitError> {
    match block(context::current(), &on, deadline.into()) {
        Woken::Early => Ok(()),
        Woken::OnTime => Err(WaitError::TimedOut),
    }
}

#[inline(always)]
pub(crate) fn park_until(current: &Task, on: &On<'_>, until: Nanos) -> Result<(), WaitError> {
    cancellable(
        current,
        until,
        #[inline(always)]
        |until| block(current, on, until),
    )
}

/// Applies the calling thread's cancellation and deadline to a way of blocking.
#[inline(always)]
pub(crate) fn cancellable(
    current: &Task,
    until: Nanos,
    block: impl FnOnce(Nanos) -> Woken,
) -> Result<(), WaitError> {
    current.check_marks()?;
    let limit = current.node().deadline();
    match block(until.min(limit)) {
        Woken::OnTime if until <= limit => Err(WaitError::TimedOut),
        Woken::OnTime => Err(current
            .check_marks()
            .err()
            .unwrap_or_else(|| current.time_out())
            .into()),
        Woken::Early => Ok(current.check_marks()?),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Woken {
    Early,
    OnTime,
}

#[inline(always)]
pub(crate) fn block(current: &Task, on: &On<'_>, until: Nanos) -> Woken {
    match context::virtual_carrier() {
        Some(carrier) => carrier.park(current, on, until),
        None => block_os_thread(current, until, Blocked::Parked, |left| {
            #[cfg(not(all(test, selvage_loom)))]
            if let Some(left) = left {
                return std::thread::park_timeout(left);
            }
            let _ = left;
            primitive::os::park();
        }),
    }
}

/// Blocks an OS thread in `sleep`, which gets the time left and returns early on a wake.
#[inline(never)]
pub(crate) fn block_os_thread(
    current: &Task,
    until: Nanos,
    blocked: Blocked,
    sleep: impl FnOnce(Option<Duration>),
) -> Woken {
    let left = until.left(Nanos::now());
    if left != Some(Duration::ZERO) && current.signal.park() {
        match context::runtime().and_then(|runtime| runtime.simulation.as_ref()) {
            Some(simulation) => simulation.while_blocked(current, until, blocked, || sleep(None)),
            None => sleep(left),
        }
        current.signal.resume();
    }
    if left.is_some() && until <= Nanos::now() {
        Woken::OnTime
    } else {
        Woken::Early
    }
}

/// What else, besides a wake, can end an OS thread's wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blocked {
    Parked,
    InPoll,
}
