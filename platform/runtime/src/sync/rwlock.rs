use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::raw_semaphore::{MAX_PERMITS, RawSemaphore};
use super::wait_mode::{WaitMode, check_cancelled, spin, untimed};
use crate::cancel::{self, Cancelled};
use crate::lowlevel::current_id;
use crate::primitive::{UnsafeCell, const_unless_loom};
use crate::wait::{On, WaitError};

/// A reader takes one permit and a writer takes them all.
const READ: usize = 1;
const WRITE: usize = MAX_PERMITS;

/// A lock for many readers or one writer, which may be held across any park.
///
/// Waiters are served in order of arrival, so neither side starves. A new reader waits behind a
/// waiting writer, so taking a second read guard on one thread can deadlock. A panic releases the
/// lock and does not poison it.
///
/// ```
/// # use selvage_runtime as selvage;
/// let prices = selvage::sync::RwLock::new(vec![499]);
/// prices.write().push(1200);
/// let (first, second) = (prices.read(), prices.try_read().unwrap());
/// assert_eq!((first[0], second[1]), (499, 1200));
/// assert!(prices.try_write().is_none());
/// ```
pub struct RwLock<T: ?Sized> {
    raw: RawSemaphore,
    /// For dumps only.
    writer: AtomicU64,
    value: UnsafeCell<T>,
}

// SAFETY: readers share the value across threads, and a writer on any thread may move it.
unsafe impl<T: ?Sized + Send + Sync> Sync for RwLock<T> {}

impl<T> RwLock<T> {
    const_unless_loom! {
        /// Creates an unlocked lock.
        pub fn new(value: T) -> Self {
            Self {
                raw: RawSemaphore::new(WRITE),
                writer: AtomicU64::new(0),
                value: UnsafeCell::new(value),
            }
        }
    }

    /// Returns the value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> RwLock<T> {
    /// Parks until it may read, even in a cancelled scope.
    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.read_with(WaitMode::Uncancellable)
            .expect("an uncancellable wait cannot fail")
    }

    /// Starts reading if no one writes or waits.
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.raw.try_acquire(READ).then(|| RwLockReadGuard(self))
    }

    /// Parks until it may read or the thread is cancelled.
    pub fn read_cancellable(&self) -> Result<RwLockReadGuard<'_, T>, Cancelled> {
        cancel::check()?;
        self.read_with(WaitMode::Cancellable).map_err(untimed)
    }

    /// Parks until it may read, `timeout` passes or the thread is cancelled.
    pub fn read_timeout(&self, timeout: Duration) -> Result<RwLockReadGuard<'_, T>, WaitError> {
        check_cancelled()?;
        self.read_with(WaitMode::For(timeout))
    }

    /// Parks until it may write, even in a cancelled scope.
    #[inline]
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.write_with(WaitMode::Uncancellable)
            .expect("an uncancellable wait cannot fail")
    }

    /// Starts writing if the lock is free.
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, T>> {
        self.raw.try_acquire(WRITE).then(|| self.write_guard())
    }

    /// Parks until it may write or the thread is cancelled.
    pub fn write_cancellable(&self) -> Result<RwLockWriteGuard<'_, T>, Cancelled> {
        cancel::check()?;
        self.write_with(WaitMode::Cancellable).map_err(untimed)
    }

    /// Parks until it may write, `timeout` passes or the thread is cancelled.
    pub fn write_timeout(&self, timeout: Duration) -> Result<RwLockWriteGuard<'_, T>, WaitError> {
        check_cancelled()?;
        self.write_with(WaitMode::For(timeout))
    }

    /// Reaches the value without locking, which `&mut self` makes unnecessary.
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: `&mut self` excludes every guard.
        self.value.with_mut(|value| unsafe { &mut *value })
    }

    #[inline]
    fn read_with(&self, mode: WaitMode) -> Result<RwLockReadGuard<'_, T>, WaitError> {
        self.acquire(READ, "read lock", mode)
            .map(|()| RwLockReadGuard(self))
    }

    #[inline]
    fn write_with(&self, mode: WaitMode) -> Result<RwLockWriteGuard<'_, T>, WaitError> {
        self.acquire(WRITE, "write lock", mode)
            .map(|()| self.write_guard())
    }

    #[inline]
    fn acquire(
        &self,
        permits: usize,
        label: &'static str,
        mode: WaitMode,
    ) -> Result<(), WaitError> {
        let attempt = || self.raw.try_acquire(permits);
        if attempt() || (!self.raw.has_waiters() && spin(attempt)) {
            return Ok(());
        }
        self.raw
            .acquire_contended(permits, || On::new(label).held_by(&self.writer), mode)
    }

    /// The caller has just taken every permit.
    fn write_guard(&self) -> RwLockWriteGuard<'_, T> {
        self.writer.store(current_id().as_u64(), Relaxed);
        RwLockWriteGuard(self)
    }
}

impl<T: Default> Default for RwLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> From<T> for RwLock<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.try_read() {
            Some(guard) => f.debug_tuple("RwLock").field(&guard).finish(),
            None => f.write_str("RwLock(<locked>)"),
        }
    }
}

/// Shared access to the value of an [`RwLock`], until it is dropped.
#[must_use = "the lock is released when the guard is dropped"]
#[clippy::has_significant_drop]
pub struct RwLockReadGuard<'a, T: ?Sized>(&'a RwLock<T>);

impl<T: ?Sized> Deref for RwLockReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard has a permit, so no writer has them all.
        self.0.value.with(|value| unsafe { &*value })
    }
}

impl<T: ?Sized> Drop for RwLockReadGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.raw.release(READ);
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLockReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// Sole access to the value of an [`RwLock`], until it is dropped.
#[must_use = "the lock is released when the guard is dropped"]
#[clippy::has_significant_drop]
pub struct RwLockWriteGuard<'a, T: ?Sized>(&'a RwLock<T>);

impl<T: ?Sized> Deref for RwLockWriteGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard has every permit.
        self.0.value.with(|value| unsafe { &*value })
    }
}

impl<T: ?Sized> DerefMut for RwLockWriteGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `&mut self` excludes other borrows through this guard.
        self.0.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T: ?Sized> Drop for RwLockWriteGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.writer.store(0, Relaxed);
        self.0.raw.release(WRITE);
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLockWriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
