//! Our definitions of a few libc functions, which the linker prefers to libc's.
//!
//! With them, a virtual thread parks where std or another crate would wait on a futex or sleep. Any
//! other caller gets what libc would give. Where they are not linked, as in a shared library, those
//! calls block like any other foreign call, and the monitor hands the carrier off.

#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
mod backtrace;
mod futex;
mod kernel;
#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
mod pthread;
mod sleep;

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::clock::Nanos;
use super::stack::GUARD;
use super::task::{self, Task};
use super::tls::loader;
use super::{OsThread, carrier, signal_mask};
use crate::primitive::holds_spin_lock;

/// Defines the C function `$name` as a jump to `$target`. The optimiser cannot see through that, so
/// it can neither hide the symbol nor object that callers declare it with other types.
macro_rules! define {
    ($name:ident => $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $target);
        }
    };
}
use define;

/// Whether there may be virtual threads. The child of a `fork` has none.
static ACTIVE: AtomicBool = AtomicBool::new(false);

/// Looking a function up takes the loader's lock, which a later caller may be unable to wait for.
#[used]
#[unsafe(link_section = ".init_array")]
static FIND_HIDDEN: extern "C" fn() = {
    extern "C" fn find() {
        sleep::LIBC.find();
        #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
        {
            pthread::HIDDEN.into_iter().for_each(kernel::Hidden::find);
            backtrace::UNWINDER.find();
        }
    }
    find
};

/// Call it before a runtime starts.
pub(crate) fn prepare() {
    static ONCE: Once = Once::new();
    extern "C" fn in_child() {
        ACTIVE.store(false, Relaxed);
    }
    ONCE.call_once(|| {
        // Naming them makes the linker take them from this library.
        std::hint::black_box([futex::syscall, sleep::nanosleep, sleep::clock_nanosleep]);
        // SAFETY: the handler is safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        ACTIVE.store(true, Relaxed);
        #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
        {
            std::hint::black_box(backtrace::_Unwind_Backtrace as *const ());
            pthread::prepare();
        }
    });
}

pub(crate) fn forgo_backtrace() {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    backtrace::learn();
}

/// The caller, if it is a virtual thread that is outside the runtime.
#[inline]
fn user_code() -> Option<&'static Task> {
    let outside = task::spawned().filter(|task| !task.lease.is_inside());
    outside.filter(|_| !holds_spin_lock() && ACTIVE.load(Relaxed))
}

/// The caller, if it may park here.
fn parkable() -> Option<&'static Task> {
    let (current, home) = (user_code()?, carrier::home()?);
    // A signal handler may have interrupted malloc, and may be on a stack that others share.
    let depth = carrier::stack_depth((&raw const current).addr())?;
    let in_handler =
        depth > current.stack_size as usize + GUARD || signal_mask() != home.scheduler.signal_mask;
    let (tid, on_signal_stack) = match current.blocks() {
        // SAFETY: the caller runs on that block.
        Some(blocks) => (unsafe { blocks.tid() }, false),
        // An OS thread's signal stack may lie so near to its own that the depth does not tell.
        None => (OsThread::current().id(), is_on_signal_stack()),
    };
    (!in_handler && !on_signal_stack && !loader::is_loading(tid)).then_some(current)
}

fn is_on_signal_stack() -> bool {
    // SAFETY: zeroes are a valid value, and no stack is set.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &raw mut stack);
        stack.ss_flags & libc::SS_ONSTACK != 0
    }
}

/// Runs `wait`, which parks, so that the foreign caller cannot tell.
fn unnoticed<T>(current: &Task, wait: impl FnOnce() -> T) -> T {
    let errno = kernel::errno();
    let value = wait();
    // The caller may be between its test of a condition and a park of Selvage's own, and `wait` may
    // have used up the wake that was meant for that.
    current.signal.wake();
    kernel::set_errno(errno);
    value
}

/// When a wait ends, unless `time` is invalid. With a `clock`, `time` is a reading of that clock.
fn deadline(time: &libc::timespec, clock: Option<libc::clockid_t>) -> Option<Nanos> {
    let length = |time: &libc::timespec| {
        let nanos = u32::try_from(time.tv_nsec)
            .ok()
            .filter(|&nanos| nanos < 1_000_000_000)?;
        Some(Duration::new(time.tv_sec.try_into().ok()?, nanos))
    };
    let mut now = libc::timespec::default();
    if let Some(clock) = clock {
        // SAFETY: `now` is valid to write.
        unsafe { libc::clock_gettime(clock, &raw mut now) };
    }
    Some(Nanos::real().after(length(time)?.saturating_sub(length(&now)?)))
}
