//! Walking a stack: the caller's own, or by a signal that of a busy OS thread.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use super::signals;
use crate::core::{OsThread, task};
use crate::primitive;

const MAX_FRAMES: usize = 128;

/// Calls `each` with the calling thread's return addresses. It allocates nothing. Before glibc
/// 2.35 and GCC 12 it takes the loader's lock, and otherwise none.
#[inline(always)]
pub(super) fn walk(mut each: impl FnMut(usize)) {
    let mut left = MAX_FRAMES;
    // SAFETY: on Linux this is `_Unwind_Backtrace`, which is safe from several threads at once.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            each(frame.ip().addr());
            left -= 1;
            left > 0
        });
    }
}

/// The OS thread whose trace is wanted, or 0.
static WANTED: AtomicI32 = AtomicI32::new(0);
static FRAMES: [AtomicUsize; MAX_FRAMES] = [const { AtomicUsize::new(0) }; _];
/// How many of `FRAMES` the handler filled, plus one; 0 until it is done.
static FILLED: AtomicUsize = AtomicUsize::new(0);

impl OsThread {
    /// The return addresses on the stack of the thread that runs on it, innermost first. It
    /// interrupts that thread with `SIGURG`, and waits for up to 250 ms.
    pub fn backtrace(self) -> Vec<usize> {
        trace_os_thread(self.id())
    }
}

fn trace_os_thread(os_thread: i32) -> Vec<usize> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // The unwinder's first use allocates, which a handler must not.
        walk(drop);
        signals::install(libc::SIGURG, on_trace_request);
    });
    let _turn = primitive::lock(&ONE_AT_A_TIME);
    FILLED.store(0, Relaxed);
    WANTED.store(os_thread, Release);
    // SAFETY: the signal goes to a thread of this process, and has a handler.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), os_thread, libc::SIGURG) };
    let start = Instant::now();
    // Acquire pairs with the handler's release.
    while FILLED.load(Acquire) == 0 && start.elapsed() < Duration::from_millis(250) {
        std::thread::park_timeout(Duration::from_micros(100));
    }
    WANTED.store(0, Relaxed);
    let filled = FILLED.load(Acquire).saturating_sub(1);
    FRAMES[..filled]
        .iter()
        .map(|frame| frame.load(Relaxed))
        .collect()
}

extern "C" fn on_trace_request(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    let me = rustix::thread::gettid().as_raw_pid();
    if WANTED.compare_exchange(me, 0, Acquire, Relaxed).is_err() {
        return;
    }
    let mut filled = 0;
    // Inside the runtime, it may be halfway through a switch.
    let can_walk =
        task::spawned().is_some_and(|task| task.is_on_os_thread() || !task.lease.is_inside());
    // The unwinder is not re-entrant, and a panic is using it.
    if can_walk && !std::thread::panicking() {
        walk(|address| {
            FRAMES[filled].store(address, Relaxed);
            filled += 1;
        });
    }
    FILLED.store(filled + 1, Release);
}
