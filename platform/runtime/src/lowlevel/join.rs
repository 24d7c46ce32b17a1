//! Handles that wait for a thread's value.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::time::Duration;

use super::Thread;
use crate::core::clock::Nanos;
use crate::core::park::{self, WaitError};
use crate::core::task::{self, JoinError, On, TaskRef};

/// The handle of a detached thread.
pub type JoinHandle<T> = ScopedJoinHandle<'static, T>;

/// The right to a thread's value. Dropping it lets the thread go on, and drop that value itself.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{thread, time};
/// use std::time::Duration;
///
/// let sleeper = thread::spawn(|| time::sleep(Duration::from_secs(60)));
/// assert!(sleeper.wait_timeout(Duration::from_millis(1)).is_err());
/// sleeper.cancel();
/// assert!(sleeper.join()?.is_err());
/// # anyhow::Ok(())
/// ```
pub struct ScopedJoinHandle<'scope, T> {
    thread: Thread,
    _output: PhantomData<(&'scope (), T)>,
}

// SAFETY: a shared handle gives no access to the `T`.
unsafe impl<T: Send> Sync for ScopedJoinHandle<'_, T> {}

impl<T> ScopedJoinHandle<'_, T> {
    /// # Safety
    ///
    /// `task` is the reference that `task::create` returned, for an output of type `T`.
    #[inline]
    pub(crate) unsafe fn new(task: TaskRef) -> Self {
        Self {
            thread: Thread(task),
            _output: PhantomData,
        }
    }

    /// Parks until the thread ends, and returns its value.
    ///
    /// A thread that has ended gives its value even to a cancelled caller. Otherwise cancellation
    /// leaves it running, detached; call [`wait_timeout`](Self::wait_timeout) first to keep the handle.
    #[inline]
    pub fn join(self) -> Result<T, JoinError> {
        if !self.is_finished()
            && let Err(WaitError::Cancelled(cancelled)) = self.wait_until(Nanos::NEVER)
        {
            return Err(cancelled.into());
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: the thread has finished, and this handle, which is not dropped, owns its output.
        unsafe { task::take_output(&(&raw const this.thread).read().0) }
    }

    /// Parks until the thread ends, for at most `limit`. After `Ok`, `join` returns at once.
    pub fn wait_timeout(&self, limit: Duration) -> Result<(), WaitError> {
        self.wait_until(Nanos::now().after(limit))
    }

    fn wait_until(&self, until: Nanos) -> Result<(), WaitError> {
        let current = task::current();
        let holder = self.thread.id().as_u64().into();
        self.thread.0.add_joiner(current);
        let mut waited = Ok(());
        while !self.is_finished() {
            waited?;
            waited = park::park_until(current, &On::new("join").held_by(&holder), until);
        }
        Ok(())
    }

    /// Whether the thread has ended.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.thread.0.is_finished()
    }

    /// Cancels the thread and all that it has forked. Never parks.
    pub fn cancel(&self) {
        self.thread.cancel();
    }

    /// The thread, for its id, name and state.
    pub fn thread(&self) -> &Thread {
        &self.thread
    }
}

impl<T> Drop for ScopedJoinHandle<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.thread.0.detach() {
            // SAFETY: `detach` says that the output is there and is ours.
            drop(unsafe { task::take_output::<T>(&self.thread.0) });
        }
    }
}

impl<T> fmt::Debug for ScopedJoinHandle<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JoinHandle").field(&self.thread).finish()
    }
}
