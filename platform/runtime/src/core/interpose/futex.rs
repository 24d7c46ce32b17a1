//! `syscall`, through which std, parking_lot and most other crates wait on a futex.
//!
//! Virtual threads wait in a table of ours, and OS threads in the kernel's. A wake goes to both. As
//! in the kernel, a waiter reads the word and joins its queue under the lock that a waker takes.

use std::cell::Cell;
use std::ffi::{c_int, c_long};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use libc::{FUTEX_CLOCK_REALTIME, FUTEX_PRIVATE_FLAG};

use super::{ACTIVE, deadline, define, kernel, parkable, unnoticed, user_code};
use crate::core::carrier::{self, Woken};
use crate::core::clock::Nanos;
use crate::core::park;
use crate::core::task::{On, Task};
use crate::primitive::{SpinLock, holds_spin_lock};

/// A wake that bypasses libc, as rustix's do, never reaches the table. So a waiter reads its word
/// again after this long, and then at doubling intervals.
const FIRST_RECHECK: Duration = Duration::from_millis(100);
const LAST_RECHECK: Duration = Duration::from_secs(30);
/// Under virtual time a thread first blocks for this long, so that a brief wait for an OS thread
/// leaves the order of threads alone.
const SIMULATED_BLOCK: libc::timespec = libc::timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

const BUCKET_BITS: u32 = 10;
static TABLE: [SpinLock<Queue>; 1 << BUCKET_BITS] = [const { SpinLock::new(Queue::EMPTY) }; _];

define!(syscall => on_syscall);

/// On both processors, the variable arguments of a call arrive where fixed ones would.
unsafe extern "C" fn on_syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let arguments = [a, b, c, d, e, f];
    // SAFETY: the caller's arguments are passed on.
    kernel::report(unsafe {
        if number == libc::SYS_futex && b as c_int & FUTEX_PRIVATE_FLAG != 0 {
            futex(arguments)
        } else {
            kernel::call(number, arguments)
        }
    })
}

/// # Safety
///
/// The arguments are valid for the kernel's call.
unsafe fn futex(arguments: [usize; 6]) -> c_long {
    let [address, operation, value, _, second_address, _] = arguments;
    let woken = match operation as c_int & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
            // SAFETY: by the caller's promise.
            if let Some(result) = parkable().and_then(|current| unsafe { park(current, arguments) })
            {
                return result;
            }
            0
        }
        libc::FUTEX_WAKE => wake(address, value as u32),
        // A waiter must allow for a wake that was not meant for it, so these wake them all.
        libc::FUTEX_WAKE_BITSET | libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE => {
            wake(address, u32::MAX)
        }
        libc::FUTEX_WAKE_OP => wake(address, u32::MAX) + wake(second_address, u32::MAX),
        _ => 0,
    };
    // SAFETY: by the caller's promise.
    let result = unsafe { kernel::call(libc::SYS_futex, arguments) };
    if result < 0 { result } else { result + woken }
}

/// Waits as the kernel would, or returns `None` to leave the call to the kernel.
///
/// # Safety
///
/// The arguments are valid for a wait.
unsafe fn park(current: &Task, arguments: [usize; 6]) -> Option<c_long> {
    let [address, operation, expected, time, _, bits] = arguments;
    let (operation, expected) = (operation as c_int, expected as u32);
    let absolute = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) != libc::FUTEX_WAIT;
    // A waiter that picks its wakes by their bits could take one that was meant for another.
    if address == 0 || address % 4 != 0 || (absolute && bits as u32 != u32::MAX) {
        return None;
    }
    let clock = match operation & FUTEX_CLOCK_REALTIME {
        0 => libc::CLOCK_MONOTONIC,
        _ => libc::CLOCK_REALTIME,
    };
    // SAFETY: by the caller's promise. The word is mapped while it waits.
    let (word, time) = unsafe {
        let word = AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address));
        (
            word,
            ptr::with_exposed_provenance::<libc::timespec>(time).as_ref(),
        )
    };
    let Some(virtual_time) = &carrier::home()?.scheduler.virtual_time else {
        let until = time.map_or(Some(Nanos::NEVER), |time| {
            deadline(time, absolute.then_some(clock))
        })?;
        return Some(unnoticed(current, || {
            wait(current, word, expected, until, FIRST_RECHECK)
        }));
    };
    if time.is_some() {
        return None;
    }
    let (plain, limit) = (libc::FUTEX_WAIT | FUTEX_PRIVATE_FLAG, SIMULATED_BLOCK);
    let limit = (&raw const limit).expose_provenance();
    let briefly = [address, plain as usize, expected as usize, limit, 0, 0];
    // SAFETY: by the caller's promise, and the limit outlives the call.
    let result = unsafe { kernel::call(libc::SYS_futex, briefly) };
    if result != -c_long::from(libc::ETIMEDOUT) {
        return Some(result);
    }
    virtual_time.foreign_wait(true);
    // A recheck's timer would move the clock.
    let result = unnoticed(current, || {
        wait(current, word, expected, Nanos::NEVER, Duration::MAX)
    });
    virtual_time.foreign_wait(false);
    Some(result)
}

fn wait(
    current: &Task,
    word: &AtomicU32,
    expected: u32,
    until: Nanos,
    mut recheck: Duration,
) -> c_long {
    let waiter = Waiter {
        address: word.as_ptr().addr(),
        task: current,
        queued: Cell::new(true),
        previous: Cell::new(ptr::null()),
        next: Cell::new(ptr::null()),
    };
    let bucket = bucket(waiter.address);
    let mut queue = bucket.lock();
    if word.load(SeqCst) != expected {
        return -c_long::from(libc::EAGAIN);
    }
    // SAFETY: this neither returns nor unwinds until the waiter is out of the queue.
    unsafe { queue.push(&waiter) };
    drop(queue);
    loop {
        let next = until.min(Nanos::real().after(recheck));
        let on_time = park::block(current, &On::new("futex"), next) == Woken::OnTime;
        let mut queue = bucket.lock();
        if !waiter.queued.get() {
            return 0;
        }
        let timed_out = on_time && next == until;
        if timed_out || (on_time && word.load(SeqCst) != expected) {
            // SAFETY: it is in this queue.
            unsafe { queue.remove(&waiter) };
            return if timed_out {
                -c_long::from(libc::ETIMEDOUT)
            } else {
                0
            };
        }
        if on_time {
            recheck = LAST_RECHECK.min(recheck * 2);
        }
    }
}

/// Wakes up to `most` virtual threads, oldest first, and returns how many.
fn wake(address: usize, most: u32) -> c_long {
    // An allocator or a signal handler has called, perhaps under a lock that a wake takes. The
    // waiters' rechecks make up for it.
    if holds_spin_lock() || !ACTIVE.load(Relaxed) {
        return 0;
    }
    let from_user_code = user_code().is_some();
    let mut queue = bucket(address).lock();
    let (mut next, mut woken) = (queue.first, 0);
    // SAFETY: a waiter and its task stay until it has taken this lock and found itself removed.
    while let Some(waiter) = unsafe { next.as_ref() }.filter(|_| woken < most) {
        next = waiter.next.get();
        if waiter.address != address {
            continue;
        }
        woken += 1;
        // SAFETY: as above, and it is in this queue.
        let task = unsafe {
            queue.remove(waiter);
            &*waiter.task
        };
        if from_user_code {
            task.wake();
        } else if task.signal.wake() {
            // The caller may have interrupted a use of its own carrier's queue.
            task.schedule_elsewhere();
        }
    }
    woken.into()
}

fn bucket(address: usize) -> &'static SpinLock<Queue> {
    &TABLE[address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - BUCKET_BITS)]
}

/// It lives on its thread's stack, since an allocator may be what waits.
struct Waiter {
    address: usize,
    task: *const Task,
    queued: Cell<bool>,
    previous: Cell<*const Waiter>,
    next: Cell<*const Waiter>,
}

struct Queue {
    first: *const Waiter,
    last: *const Waiter,
}

// SAFETY: a queued waiter is used only under its queue's lock.
unsafe impl Send for Queue {}

impl Queue {
    const EMPTY: Self = Self {
        first: ptr::null(),
        last: ptr::null(),
    };

    /// # Safety
    ///
    /// The waiter stays where it is until it is removed.
    unsafe fn push(&mut self, waiter: &Waiter) {
        waiter.previous.set(self.last);
        // SAFETY: queued waiters are alive.
        match unsafe { self.last.as_ref() } {
            Some(last) => last.next.set(waiter),
            None => self.first = waiter,
        }
        self.last = waiter;
    }

    /// # Safety
    ///
    /// The waiter is in this queue.
    unsafe fn remove(&mut self, waiter: &Waiter) {
        let (previous, next) = (waiter.previous.get(), waiter.next.get());
        // SAFETY: queued waiters are alive.
        unsafe {
            match previous.as_ref() {
                Some(previous) => previous.next.set(next),
                None => self.first = next,
            }
            match next.as_ref() {
                Some(next) => next.previous.set(previous),
                None => self.last = previous,
            }
        }
        waiter.queued.set(false);
    }
}
