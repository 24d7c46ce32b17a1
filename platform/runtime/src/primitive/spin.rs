//! The runtime's short lock.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use super::atomic::AtomicBool;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{UnsafeCell, const_unless_loom, os};

thread_local! {
    static HELD: Cell<u32> = const { Cell::new(0) };
}

/// Whether the caller must not park, although it may be in an allocator that wants to.
#[inline]
pub(crate) fn holds_spin_lock() -> bool {
    HELD.get() != 0
}

/// Calls `f`, which does not unwind, as if the caller held a lock whenever `held` says so.
#[inline]
pub(crate) fn as_if_held(held: bool, f: impl FnOnce()) {
    let before = HELD.replace(held.into());
    f();
    HELD.set(before);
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
        HELD.set(HELD.get() + 1);
        // These fences keep the count true for a signal handler.
        compiler_fence(SeqCst);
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
    /// It is counted on the thread that took it.
    _value: std::marker::PhantomData<(&'a mut T, *const ())>,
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
        compiler_fence(SeqCst);
        HELD.set(HELD.get() - 1);
    }
}

#[cfg(all(test, selvage_loom))]
#[test]
fn loom_the_spin_lock_excludes_and_publishes() {
    loom::model(|| {
        let count = loom::sync::Arc::new(SpinLock::<u8>::default());
        let shared = count.clone();
        let other = loom::thread::spawn(move || *shared.lock() += 1);
        *count.lock() += 1;
        other.join().unwrap();
        assert_eq!(*count.lock(), 2);
    });
}
