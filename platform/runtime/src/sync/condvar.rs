use std::fmt;
use std::pin::pin;
use std::time::{Duration, Instant};

use super::MutexGuard;
use super::queue::{Action, Queue, Waiter};
use super::wait_mode::{WaitMode, check_cancelled, untimed};
use crate::cancel::Cancelled;
use crate::primitive::{SpinLock, const_unless_loom};
use crate::time;
use crate::wait::{On, WaitError};

/// Lets threads wait for a change to the value in a [`Mutex`](super::Mutex).
///
/// Every wait borrows the guard, releases the lock while parked, and holds it again on return,
/// whatever the result. Waiters are notified in order of arrival, and one that fails has not used
/// up a notification. The value can change before a notified thread has the lock, so wait in a loop
/// or with [`wait_while`](Self::wait_while).
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::sync::{Condvar, Mutex};
///
/// static READY: Mutex<bool> = Mutex::new(false);
/// static CHANGED: Condvar = Condvar::new();
///
/// selvage::run(|| {
///     selvage::thread::spawn(|| {
///         *READY.lock() = true;
///         CHANGED.notify_one();
///     });
///     let mut ready = READY.lock();
///     CHANGED.wait_while(&mut ready, |ready| !*ready)?;
///     assert!(*ready);
///     Ok(())
/// })?;
/// # anyhow::Ok(())
/// ```
pub struct Condvar {
    queue: SpinLock<Queue<()>>,
}

impl Condvar {
    const_unless_loom! {
        /// Creates a condition variable with no waiters.
        pub fn new() -> Self {
            Self { queue: SpinLock::new(Queue::new()) }
        }
    }

    /// Parks until notified or cancelled.
    pub fn wait<T: ?Sized>(&self, guard: &mut MutexGuard<'_, T>) -> Result<(), Cancelled> {
        self.wait_with(guard, WaitMode::Cancellable)
            .map_err(untimed)
    }

    /// Parks until notified or cancelled, or until `timeout` passes.
    pub fn wait_timeout<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        timeout: Duration,
    ) -> Result<(), WaitError> {
        self.wait_with(guard, WaitMode::For(timeout))
    }

    /// Parks until notified or cancelled, or until `deadline` passes.
    pub fn wait_until<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        deadline: Instant,
    ) -> Result<(), WaitError> {
        self.wait_with(guard, WaitMode::Until(deadline))
    }

    /// Parks for as long as `condition` holds, or until cancelled.
    pub fn wait_while<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> Result<(), Cancelled> {
        check_cancelled().map_err(untimed)?;
        while condition(guard) {
            self.wait(guard)?;
        }
        Ok(())
    }

    /// Parks for as long as `condition` holds, or until cancelled, for at most `timeout` in all.
    pub fn wait_timeout_while<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        timeout: Duration,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> Result<(), WaitError> {
        check_cancelled()?;
        let (mut deadline, mut waited) = (None, Ok(()));
        while condition(guard) {
            waited?;
            waited = self.wait_until(guard, *deadline.get_or_insert_with(|| time::after(timeout)));
        }
        Ok(())
    }

    /// Wakes the thread that has waited longest, if any.
    pub fn notify_one(&self) {
        let wake = self.queue.lock().serve(|()| Action::Serve);
        if let Some(wake) = wake {
            wake.deliver();
        }
    }

    /// Wakes every thread that is waiting now.
    pub fn notify_all(&self) {
        // A count, not "until empty": woken threads may already be waiting again.
        let waiters = self.queue.lock().len();
        (0..waiters).for_each(|_| self.notify_one());
    }

    fn wait_with<T: ?Sized>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mode: WaitMode,
    ) -> Result<(), WaitError> {
        check_cancelled()?;
        let waiter = pin!(Waiter::new(()));
        // Queued before the unlock, so whoever changes the value next finds this waiter.
        self.queue.lock().push(waiter.as_ref());
        let withdraw = || self.queue.lock().remove(&waiter);
        guard.unlocked(|| waiter.wait(|| On::new("condvar"), mode, withdraw))
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Condvar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condvar").finish_non_exhaustive()
    }
}
