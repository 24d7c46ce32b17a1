//! The parts of glibc that take a block for an OS thread of its own.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use libc::{pthread_mutexattr_t, pthread_t};

use super::define;
use super::kernel::{self, Hidden};
use crate::core::task;
use crate::core::tls::{self, Blocks, register};

define!(pthread_getattr_np => on_getattr);
define!(pthread_getcpuclockid => on_getcpuclockid);
define!(pthread_mutexattr_setprotocol => on_setprotocol);

static GETATTR: Hidden = Hidden::new(c"pthread_getattr_np");
static GETCPUCLOCKID: Hidden = Hidden::new(c"pthread_getcpuclockid");
static SETPROTOCOL: Hidden = Hidden::new(c"pthread_mutexattr_setprotocol");
pub(super) static HIDDEN: [&Hidden; 3] = [&GETATTR, &GETCPUCLOCKID, &SETPROTOCOL];
/// Set once it is known that the process will have no blocks.
static NO_BLOCKS: AtomicBool = AtomicBool::new(false);

pub(super) fn prepare() {
    black_box([
        pthread_getattr_np,
        pthread_getcpuclockid,
        pthread_mutexattr_setprotocol,
    ]);
    match tls::blocks() {
        Ok(_) => wrap_setxid_handler(),
        Err(_) => NO_BLOCKS.store(true, Relaxed),
    }
}

/// `stacker` and script engines ask this for the bounds of their stack.
unsafe extern "C" fn on_getattr(thread: pthread_t, attributes: *mut c_void) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ask_about(&GETATTR, thread, attributes) }
}

unsafe extern "C" fn on_getcpuclockid(thread: pthread_t, clock: *mut c_void) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ask_about(&GETCPUCLOCKID, thread, clock) }
}

/// Calls a function that gives the thread's id to the kernel, which does not know a block's.
///
/// # Safety
///
/// The function takes these arguments.
unsafe fn ask_about(function: &Hidden, thread: pthread_t, answer: *mut c_void) -> c_int {
    // A library's constructor may call before ours has run.
    function.find();
    // SAFETY: by the caller's promise. These functions of glibc's never switch.
    unsafe {
        let Some(ask) = function.get::<unsafe extern "C" fn(pthread_t, *mut c_void) -> c_int>()
        else {
            return libc::ENOSYS;
        };
        match task::spawned().and_then(|task| task.blocks()) {
            Some(blocks) if thread == libc::pthread_self() => {
                blocks.with_real_tid(|| ask(thread, answer))
            }
            _ => ask(thread, answer),
        }
    }
}

/// To inherit priority, a waiter gives the owner's id to the kernel. For a block's id, glibc would
/// then wait for ever. A plain mutex excludes just as well.
unsafe extern "C" fn on_setprotocol(
    attributes: *mut pthread_mutexattr_t,
    protocol: c_int,
) -> c_int {
    type Set = unsafe extern "C" fn(*mut pthread_mutexattr_t, c_int) -> c_int;
    let protocol = match protocol {
        libc::PTHREAD_PRIO_INHERIT if !NO_BLOCKS.load(Relaxed) => libc::PTHREAD_PRIO_NONE,
        other => other,
    };
    SETPROTOCOL.find();
    // SAFETY: the caller's attributes are passed on.
    unsafe {
        SETPROTOCOL
            .get::<Set>()
            .map_or(libc::ENOSYS, |set| set(attributes, protocol))
    }
}

/// `setuid` and its kin signal every OS thread until each has cleared a flag in its own record. On
/// a block, glibc's handler would clear the block's instead.
fn wrap_setxid_handler() {
    const SIGSETXID: usize = 33;
    static GLIBCS: AtomicUsize = AtomicUsize::new(0);
    type Handler = unsafe extern "C" fn(c_int, *mut c_void, *mut c_void);

    unsafe extern "C" fn handler(signal: c_int, info: *mut c_void, registers: *mut c_void) {
        let own = register::get();
        let on_block = task::spawned().filter(|task| task.own.thread_pointer.get() == own);
        let pointer = on_block.map_or(own, |task| task.own.os_pointer.get());
        // SAFETY: that is glibc's handler, which does not use malloc, and this OS thread's record.
        unsafe {
            let glibcs = std::mem::transmute::<usize, Handler>(GLIBCS.load(Relaxed));
            Blocks::switch(own, pointer, || glibcs(signal, info, registers));
        }
    }

    // The kernel's `struct sigaction`, which starts with the handler. glibc's call refuses this signal.
    let mut action = [0_usize; 4];
    let place = action.as_mut_ptr();
    let address = place.expose_provenance();
    // SAFETY: the kernel reads or writes one action, and the new handler has the old one's type.
    unsafe {
        kernel::call(libc::SYS_rt_sigaction, [SIGSETXID, 0, address, 8, 0, 0]);
        if place.read() > libc::SIG_IGN {
            GLIBCS.store(place.replace(handler as Handler as usize), Relaxed);
            kernel::call(libc::SYS_rt_sigaction, [SIGSETXID, address, 0, 8, 0, 0]);
        }
    }
}
