//! Signal handlers and the panic hook: they put the virtual thread's name on a crash.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::panic::PanicHookInfo;
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use crate::core::stack::GUARD;
use crate::core::{carrier, task};

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const FAULTS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
static PREVIOUS: OnceLock<[libc::sigaction; 2]> = OnceLock::new();

pub(crate) fn install_handlers() {
    static HOOK: Once = Once::new();
    PREVIOUS.get_or_init(|| FAULTS.map(|signal| install(signal, on_fault)));
    if !std::thread::panicking() {
        HOOK.call_once(name_panics);
    }
}

pub(super) fn install(signal: c_int, handler: Handler) -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and the handlers here are safe in a signal.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(signal, &raw const action, &raw mut previous);
        previous
    }
}

static REPORTER: OnceLock<fn(&PanicHookInfo<'_>) -> bool> = OnceLock::new();

/// Offers each virtual thread's panic to `report`. If that returns true, nothing is printed.
///
/// Only the first call in a process has an effect.
///
/// ```
/// # use selvage_runtime as selvage;
/// selvage::lowlevel::report_panics_with(|panic| panic.payload_as_str() == Some("expected"));
/// assert!(selvage::thread::spawn(|| panic!("expected")).join().is_err());
/// ```
pub fn report_panics_with(report: fn(&PanicHookInfo<'_>) -> bool) {
    let _ = REPORTER.set(report);
}

fn name_panics() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        if let Some(task) = carrier::home().and(task::spawned()) {
            if REPORTER.get().is_some_and(|report| report(info)) {
                return;
            }
            // `eprint!` panics on a closed pipe, and a panic here would abort.
            let _ = write!(
                io::stderr(),
                "\nvirtual thread {:?} #{}, spawned at {}, panicked:",
                task.label(),
                task.id,
                task.spawned_at()
            );
        }
        previous(info);
    }));
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, registers: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and these signals fill in the address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    if let Some(task) = carrier::home().and(task::spawned()) {
        // No address within the stack faults. It may be larger than asked for, by under a guard.
        let reach = task.stack_size as usize + 2 * GUARD;
        let in_guard = carrier::stack_depth(address).is_some_and(|depth| depth < reach);
        // The kernel raises `SI_KERNEL` when another signal's frame does not fit on the stack.
        // Chained to std's handler, that one would let execution go on.
        if in_guard || code == libc::SI_KERNEL {
            let what = if in_guard {
                "has overflowed"
            } else {
                "has faulted, or has no room left on"
            };
            let mut text = [0; 1024];
            let mut cursor = io::Cursor::new(&mut text[..]);
            let (name, size) = (task.label(), task.stack_size >> 10);
            let _ = writeln!(
                cursor,
                "\nvirtual thread {name:?} #{}, spawned at {}, {what} its stack of {size} KiB; \
                 see `stack_size` on the thread and runtime builders",
                task.id,
                task.spawned_at()
            );
            let length = cursor.position() as usize;
            // SAFETY: the buffer holds `length` bytes.
            unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), length) };
            std::process::abort();
        }
    }
    let previous = PREVIOUS
        .get()
        .map(|previous| previous[usize::from(signal != FAULTS[0])]);
    // SAFETY: a handler installed with `SA_SIGINFO` has this signature. Any other disposition is
    // put back, and takes effect when the faulting instruction runs again.
    unsafe {
        let previous = previous.unwrap_or(mem::zeroed());
        if previous.sa_flags & libc::SA_SIGINFO != 0 && previous.sa_sigaction > libc::SIG_IGN {
            mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, registers);
        } else {
            libc::sigaction(signal, &raw const previous, ptr::null_mut());
        }
    }
}
