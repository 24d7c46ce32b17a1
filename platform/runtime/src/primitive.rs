//! The building blocks that loom replaces, so that its models run the shipped code.

use std::ops::{Deref, DerefMut};

#[cfg(all(test, selvage_loom))]
pub(crate) use loom::{cell::UnsafeCell, sync::atomic, thread as os};
#[cfg(not(all(test, selvage_loom)))]
pub(crate) use std::{sync::atomic, thread as os};

use atomic::AtomicBool;
use atomic::Ordering::{Acquire, Relaxed, Release};

/// Declares a function that is `const` except under loom, whose types have no `const` constructor.
macro_rules! const_unless_loom {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => {
        #[cfg(not(all(test, selvage_loom)))]
        $(#[$meta])* $vis const fn $($rest)*
        #[cfg(all(test, selvage_loom))]
        $(#[$meta])* $vis fn $($rest)*
    };
}
pub(crate) use const_unless_loom;

/// `std::cell::UnsafeCell` behind loom's interface.
#[cfg(not(all(test, selvage_loom)))]
pub(crate) struct UnsafeCell<T: ?Sized>(std::cell::UnsafeCell<T>);

#[cfg(not(all(test, selvage_loom)))]
impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub(crate) fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

#[cfg(not(all(test, selvage_loom)))]
impl<T: ?Sized> UnsafeCell<T> {
    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(*const T) -> R) -> R {
        f(self.0.get())
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, f: impl FnOnce(*mut T) -> R) -> R {
        f(self.0.get())
    }
}

/// A lock for a few instructions' work. Its holder never parks or runs a user's code.
///
/// Unlocking is one store and the holder's last touch of the lock, so whoever locks it next may
/// free it.
pub(crate) struct SpinLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    const_unless_loom! {
        pub(crate) fn new(value: T) -> Self {
            Self { locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        if !self.try_acquire() {
            self.contend();
        }
        SpinGuard {
            lock: self,
            _value: std::marker::PhantomData,
        }
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        // Acquire pairs with the release in `SpinGuard::drop`.
        (self.locked.compare_exchange(false, true, Acquire, Relaxed)).is_ok()
    }

    #[cold]
    fn contend(&self) {
        let backoff = crossbeam::utils::Backoff::new();
        while self.locked.load(Relaxed) || !self.try_acquire() {
            if cfg!(all(test, selvage_loom)) {
                os::yield_now();
            } else {
                backoff.snooze();
            }
        }
    }
}

impl<T: Default> Default for SpinLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

pub(crate) struct SpinGuard<'a, T> {
    lock: &'a SpinLock<T>,
    _value: std::marker::PhantomData<&'a mut T>,
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        self.lock.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.locked.store(false, Release);
    }
}

/// Locks a std mutex whose data no panic can leave inconsistent.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
