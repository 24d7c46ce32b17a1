use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::raw_mutex::RawMutex;
use super::wait_mode::{WaitMode, check_cancelled, untimed};
use crate::cancel::Cancelled;
use crate::primitive::{UnsafeCell, const_unless_loom};
use crate::wait::WaitError;

const LABEL: &str = "mutex";

/// A lock that may be held across any park.
///
/// A running thread can overtake a parked one, but only a bounded number of times. A panic releases
/// the lock and does not poison it. Locking it twice on one thread deadlocks.
///
/// The first waiter is handed the lock once it has woken and lost twice, or has been overtaken
/// about 16,000 times.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{sync::Mutex, thread};
///
/// let count = Mutex::new(0);
/// selvage::run(|| {
///     thread::scope(|scope| {
///         for _ in 0..10 {
///             scope.spawn(|| *count.lock() += 1)?;
///         }
///         Ok(())
///     })
/// })?;
/// assert_eq!(count.into_inner(), 10);
/// # anyhow::Ok(())
/// ```
pub struct Mutex<T: ?Sized> {
    raw: RawMutex,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time reach the value, which is all `Send` allows.
unsafe impl<T: ?Sized + Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    const_unless_loom! {
        /// Creates an unlocked mutex.
        pub fn new(value: T) -> Self {
            Self { raw: RawMutex::new(), value: UnsafeCell::new(value) }
        }
    }

    /// Returns the value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Parks until it has the lock, even in a cancelled scope.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.raw.lock(LABEL);
        self.guard()
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.raw.try_lock().then(|| self.guard())
    }

    /// Parks until it has the lock or the thread is cancelled.
    pub fn lock_cancellable(&self) -> Result<MutexGuard<'_, T>, Cancelled> {
        self.lock_with(WaitMode::Cancellable).map_err(untimed)
    }

    /// Parks until it has the lock, `timeout` passes or the thread is cancelled.
    pub fn lock_timeout(&self, timeout: Duration) -> Result<MutexGuard<'_, T>, WaitError> {
        self.lock_with(WaitMode::For(timeout))
    }

    /// Reaches the value without locking, which `&mut self` makes unnecessary.
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: `&mut self` excludes every guard.
        self.value.with_mut(|value| unsafe { &mut *value })
    }

    fn lock_with(&self, mode: WaitMode) -> Result<MutexGuard<'_, T>, WaitError> {
        check_cancelled()?;
        if !self.raw.try_lock() {
            self.raw.lock_contended(LABEL, mode)?;
        }
        Ok(self.guard())
    }

    /// The caller has just taken `raw`.
    fn guard(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            mutex: self,
            _access: PhantomData,
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.try_lock() {
            Some(guard) => f.debug_tuple("Mutex").field(&guard).finish(),
            None => f.write_str("Mutex(<locked>)"),
        }
    }
}

/// Access to the value of a locked [`Mutex`]. Dropping it unlocks, on whichever thread.
///
/// Sharing a guard shares the value, so that needs `T: Sync`:
///
/// ```compile_fail,E0277
/// # use selvage_runtime as selvage;
/// fn share(_: impl Sync) {}
/// share(selvage::sync::Mutex::new(std::cell::Cell::new(0)).lock());
/// ```
///
/// ```
/// # use selvage_runtime as selvage;
/// fn share(_: impl Sync) {}
/// share(selvage::sync::Mutex::new(0).lock());
/// ```
#[must_use = "the mutex is unlocked when the guard is dropped"]
#[clippy::has_significant_drop]
pub struct MutexGuard<'a, T: ?Sized> {
    mutex: &'a Mutex<T>,
    _access: PhantomData<&'a mut T>,
}

impl<T: ?Sized> MutexGuard<'_, T> {
    /// Runs `f` with the lock released, and has it again on return or unwind.
    pub(super) fn unlocked<R>(&mut self, f: impl FnOnce() -> R) -> R {
        struct Relock<'a>(&'a RawMutex);
        impl Drop for Relock<'_> {
            fn drop(&mut self) {
                self.0.lock(LABEL);
            }
        }
        self.mutex.raw.unlock();
        let _relock = Relock(&self.mutex.raw);
        f()
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock whenever it can be borrowed.
        self.mutex.value.with(|value| unsafe { &*value })
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `&mut self` excludes other borrows through this guard.
        self.mutex.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T: ?Sized> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.mutex.raw.unlock();
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
