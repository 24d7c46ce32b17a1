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

use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Instant;

use crate::core::carrier::{self, Woken};
pub use crate::core::park::WaitError;
use crate::core::park::{block, park_until};
pub use crate::core::task::On;
use crate::core::task::{self, Task, TaskRef};

/// Wakes one thread. It may outlive that thread.
#[derive(Clone)]
pub struct Waker(ManuallyDrop<TaskRef>);

impl Waker {
    /// A waker for the calling thread.
    #[inline]
    pub fn current() -> Self {
        Self(ManuallyDrop::new(Task::retain_own()))
    }

    /// Makes the thread's current or next [`park`] return. Never parks or yields.
    #[inline]
    pub fn wake(&self) {
        self.0.wake();
    }

    /// Whether the thread seems to share the caller's carrier. A wake then needs no system call, and
    /// is brief enough to make under a lock.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::wait::Waker;
    ///
    /// let outside = Waker::current();
    /// assert!(selvage::run(|| Ok(Waker::current().is_near() && !outside.is_near()))?);
    /// # anyhow::Ok(())
    /// ```
    #[inline]
    pub fn is_near(&self) -> bool {
        carrier::home().is_some_and(|home| self.0.carrier() == Some(home.index))
    }
}

impl Drop for Waker {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.recycle();
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Waker").field(&self.0.id).finish()
    }
}

/// Parks until a wake, `deadline` or cancellation. It may also return `Ok` for no reason.
#[inline(always)]
pub fn park(on: On<'_>, deadline: Option<Instant>) -> Result<(), WaitError> {
    park_until(task::current(), &on, deadline.into())
}

/// As [`park`], but only a wake or `deadline` ends it.
#[inline]
pub fn park_uncancellable(on: On<'_>, deadline: Option<Instant>) -> Result<(), WaitError> {
    match block(task::current(), &on, deadline.into()) {
        Woken::Early => Ok(()),
        Woken::OnTime => Err(WaitError::TimedOut),
    }
}
