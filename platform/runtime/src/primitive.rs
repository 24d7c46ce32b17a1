//! The building blocks that loom replaces, so that its models run the shipped code.

mod spin;

use std::panic::{AssertUnwindSafe, catch_unwind};

#[cfg(all(test, selvage_loom))]
pub(crate) use loom::{cell::UnsafeCell, sync::atomic, thread as os};
#[cfg(not(all(test, selvage_loom)))]
pub(crate) use std::{sync::atomic, thread as os};

#[cfg(not(all(test, selvage_loom)))]
pub(crate) use spin::SpinLock;
pub(crate) use spin::{as_if_held, holds_spin_lock};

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

/// Two threads that spin can starve the holder for ever under loom. So the real lock has a model of
/// its own, and every other model blocks.
#[cfg(all(test, selvage_loom))]
#[derive(Default)]
pub(crate) struct SpinLock<T>(loom::sync::Mutex<T>);

#[cfg(all(test, selvage_loom))]
impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Runs a user's code where nothing may unwind. The panic hook reports a panic, which gives `None`.
#[inline]
pub(crate) fn contain<T>(f: impl FnOnce() -> T) -> Option<T> {
    // A payload's destructor can panic too.
    let discard = |payload| std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    catch_unwind(AssertUnwindSafe(f)).map_err(discard).ok()
}

/// Locks a std mutex whose data no panic can leave inconsistent, so poisoning is ignored.
///
/// A wait for it cannot be cancelled, so hold it only briefly.
///
/// ```
/// # use selvage_runtime as selvage;
/// let count = std::sync::Mutex::new(0);
/// *selvage::lowlevel::lock(&count) += 1;
/// assert_eq!(*selvage::lowlevel::lock(&count), 1);
/// ```
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
