//! A first-in, first-out queue of parked threads, linked through their own stacks.
//!
//! Invariants:
//!
//! 1. A [`Waiter`] is linked exactly while its `home` holds the address of its [`Queue`]. Every
//!    queue sits behind the lock of an object that its waiters borrow, so it stays at that address.
//! 2. A linked waiter is alive and does not move: it is pinned, and dropping it aborts.
//! 3. A linked waiter's `Entry` belongs to whoever has `&mut Queue`; an unlinked one's belongs to
//!    the waiting thread. The `Release` store in `unlink` hands it back, pairs with the `Acquire`
//!    load in `home`, and is the queue's last touch of it.
//!
//! A waker for another carrier is taken out under the lock, and used after that is released. One for
//! this carrier is used in place, which spares its count. The waiter's `home` is `WAKING` meanwhile.

use std::cell::Cell;
use std::io::Write;
use std::marker::{PhantomData, PhantomPinned};
use std::pin::Pin;
use std::ptr::{self, NonNull};

use super::wait_mode::WaitMode;
use crate::primitive::atomic::AtomicUsize;
use crate::primitive::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::primitive::{UnsafeCell, os};
use crate::wait::{On, WaitError, Waker};

/// No queue is at this address.
const WAKING: usize = 1;

type Link<D> = Option<NonNull<Waiter<D>>>;

/// One thread's place in a queue, with `D` saying what it waits for.
pub(super) struct Waiter<D> {
    home: AtomicUsize,
    entry: UnsafeCell<Entry<D>>,
    _pinned_and_unshared: (PhantomPinned, PhantomData<Cell<()>>),
}

struct Entry<D> {
    previous: Link<D>,
    next: Link<D>,
    waker: Option<Waker>,
    data: D,
}

impl<D> Waiter<D> {
    #[inline]
    pub(super) fn new(data: D) -> Self {
        Self {
            home: AtomicUsize::new(0),
            entry: UnsafeCell::new(Entry {
                previous: None,
                next: None,
                waker: None,
                data,
            }),
            _pinned_and_unshared: (PhantomPinned, PhantomData),
        }
    }

    #[inline]
    pub(super) fn is_linked(&self) -> bool {
        self.home() != 0
    }

    #[inline]
    fn home(&self) -> usize {
        loop {
            match self.home.load(Acquire) {
                // The waker has lost its carrier, or this thread has. It is about to unlink us.
                WAKING => os::yield_now(),
                home => return home,
            }
        }
    }

    /// Parks until another thread serves this waiter. If the wait ends early, `withdraw` takes
    /// it out of its queue and returns whether it was still there; if not, it was served after all.
    #[inline(always)]
    pub(super) fn wait<'a>(
        &self,
        on: impl Fn() -> On<'a>,
        mut mode: WaitMode,
        withdraw: impl FnOnce() -> bool,
    ) -> Result<(), WaitError> {
        while self.is_linked() {
            if let Err(error) = mode.park(on()) {
                return if withdraw() { Err(error) } else { Ok(()) };
            }
        }
        Ok(())
    }

    /// Takes the data back once the waiter has left its queue.
    #[inline]
    pub(super) fn take(&self) -> D
    where
        D: Default,
    {
        assert!(!self.is_linked());
        // SAFETY: unlinked, so the entry is this thread's (3).
        self.entry
            .with_mut(|entry| std::mem::take(unsafe { &mut (*entry).data }))
    }
}

impl<D> Drop for Waiter<D> {
    #[inline]
    fn drop(&mut self) {
        if self.is_linked() {
            unwound_while_queued();
        }
    }
}

/// Loom's threads have no carrier, so CI runs the models once with each answer.
#[inline]
fn is_near(waker: &Waker) -> bool {
    match cfg!(all(test, selvage_loom)) {
        true => std::env::var_os("SELVAGE_LOOM_NEAR").is_some(),
        false => waker.is_near(),
    }
}

#[cold]
fn unwound_while_queued() -> ! {
    let _ = writeln!(
        std::io::stderr(),
        "selvage: a thread unwound while it was queued on a lock or channel"
    );
    std::process::abort();
}

/// What [`Queue::serve`] should do with a waiter.
pub(super) enum Action {
    /// Unlink it and return its waker.
    Serve,
    /// Unlink it without waking it, and look at the next.
    Discard,
    /// Leave it and look at the next.
    Skip,
    /// Leave it and serve no one.
    Stop,
}

pub(super) struct Queue<D> {
    head: Link<D>,
    tail: Link<D>,
    len: usize,
}

// SAFETY: a queue is exclusive access to its entries (3), which hold only `D` and a `Waker`.
unsafe impl<D: Send> Send for Queue<D> {}

impl<D> Queue<D> {
    pub(super) const fn new() -> Self {
        Self {
            head: None,
            tail: None,
            len: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn is_first(&self, waiter: &Waiter<D>) -> bool {
        self.head == Some(NonNull::from(waiter))
    }

    pub(super) fn contains(&self, waiter: &Waiter<D>) -> bool {
        waiter.home() == ptr::from_ref(self).addr()
    }

    /// Queues the current thread last.
    #[inline(always)]
    pub(super) fn push(&mut self, waiter: Pin<&Waiter<D>>) {
        assert!(!waiter.is_linked());
        let link = NonNull::from(&*waiter);
        waiter.home.store(ptr::from_ref(self).addr(), Relaxed);
        let previous = self.tail.replace(link);
        // SAFETY: the waiter is now linked here, as the old tail is.
        unsafe {
            let entry = self.entry(link);
            (entry.previous, entry.next, entry.waker) = (previous, None, Some(Waker::current()));
            match previous {
                Some(previous) => self.entry(previous).next = Some(link),
                None => self.head = Some(link),
            }
        }
        self.len += 1;
    }

    /// Unlinks `waiter`, and returns whether it was here.
    pub(super) fn remove(&mut self, waiter: &Waiter<D>) -> bool {
        let linked = self.contains(waiter);
        if linked {
            // SAFETY: just checked (1).
            unsafe { self.unlink(NonNull::from(waiter)) };
        }
        linked
    }

    /// Shows `decide` the waiters in order until it serves one or stops.
    #[inline(always)]
    pub(super) fn serve(&mut self, mut decide: impl FnMut(&mut D) -> Action) -> Option<Wake> {
        let mut cursor = self.head;
        while let Some(link) = cursor {
            // SAFETY: reached from the head, so linked here.
            let entry = unsafe { self.entry(link) };
            cursor = entry.next;
            let served = match decide(&mut entry.data) {
                Action::Serve => match entry.waker.as_ref().filter(|waker| is_near(waker)) {
                    Some(waker) => {
                        // SAFETY: it is linked, and so alive (2). The wake publishes this store.
                        unsafe { (*link.as_ptr()).home.store(WAKING, Relaxed) };
                        waker.wake();
                        Some(Wake::NOBODY)
                    }
                    None => Some(Wake(entry.waker.take())),
                },
                Action::Discard => None,
                Action::Skip => continue,
                Action::Stop => break,
            };
            // SAFETY: still linked here.
            unsafe { self.unlink(link) };
            if served.is_some() {
                return served;
            }
        }
        None
    }

    /// Swaps the first waiter's waker, leaving it in its place.
    pub(super) fn replace_first_waker(&mut self, waker: Option<Waker>) -> Option<Wake> {
        let head = self.head?;
        // SAFETY: the head is linked here.
        Some(Wake(std::mem::replace(
            &mut unsafe { self.entry(head) }.waker,
            waker,
        )))
    }

    /// # Safety
    ///
    /// `link` is linked in this queue.
    #[inline]
    unsafe fn entry(&mut self, link: NonNull<Waiter<D>>) -> &mut Entry<D> {
        // SAFETY: the waiter is alive (2), and `&mut self` is the right to its entry (3).
        unsafe { link.as_ref().entry.with_mut(|entry| &mut *entry) }
    }

    /// # Safety
    ///
    /// `link` is linked in this queue.
    #[inline]
    unsafe fn unlink(&mut self, link: NonNull<Waiter<D>>) {
        // SAFETY: the waiter and its neighbours are linked here until the final store.
        unsafe {
            let &mut Entry { previous, next, .. } = self.entry(link);
            match previous {
                Some(previous) => self.entry(previous).next = next,
                None => self.head = next,
            }
            match next {
                Some(next) => self.entry(next).previous = previous,
                None => self.tail = previous,
            }
            self.len -= 1;
            (*link.as_ptr()).home.store(0, Release);
        }
    }
}

/// A wake-up that is owed to a waiter, to be delivered once the queue's lock is released.
#[must_use]
pub(super) struct Wake(Option<Waker>);

impl Wake {
    pub(super) const NOBODY: Self = Self(None);

    #[inline(always)]
    pub(super) fn deliver(self) {
        if let Some(waker) = self.0 {
            waker.wake();
        }
    }
}
