//! `nanosleep` and `clock_nanosleep`, which `std::thread::sleep` calls.

use std::ffi::c_int;

use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, clockid_t, timespec};

use super::kernel::{self, Hidden};
use super::{deadline, define, parkable, unnoticed};
use crate::core::carrier::Woken;
use crate::core::clock::Nanos;
use crate::core::park;
use crate::core::task::On;

define!(nanosleep => on_nanosleep);
define!(clock_nanosleep => on_clock_nanosleep);

pub(super) static LIBC: Hidden = Hidden::new(c"clock_nanosleep");

// These may unwind, as `pthread_cancel` does from libc's own.
type Sleep = unsafe extern "C-unwind" fn(clockid_t, c_int, *const timespec, *mut timespec) -> c_int;

unsafe extern "C-unwind" fn on_nanosleep(time: *const timespec, left: *mut timespec) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    let error = unsafe { on_clock_nanosleep(CLOCK_REALTIME, 0, time, left) };
    kernel::report((-error).into()) as c_int
}

unsafe extern "C-unwind" fn on_clock_nanosleep(
    clock: clockid_t,
    flags: c_int,
    time: *const timespec,
    left: *mut timespec,
) -> c_int {
    // Only the kernel can follow a clock that may be set, and callers do not read a virtual one.
    if let Some(current) = parkable()
        && (clock == CLOCK_MONOTONIC || (clock == CLOCK_REALTIME && flags == 0))
        && Nanos::simulated().is_none()
        // SAFETY: the caller passes a valid time or none.
        && let Some(time) = unsafe { time.as_ref() }
        && let Some(until) = deadline(time, (flags & libc::TIMER_ABSTIME != 0).then_some(clock))
    {
        let on = On::new("nanosleep");
        unnoticed(current, || {
            while park::block(current, &on, until) == Woken::Early {}
        });
        return 0;
    }
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        match LIBC.get::<Sleep>() {
            Some(sleep) => sleep(clock, flags, time, left),
            None => {
                let (time, left) = (time.expose_provenance(), left.expose_provenance());
                let arguments = [clock as usize, flags as usize, time, left, 0, 0];
                -kernel::call(libc::SYS_clock_nanosleep, arguments) as c_int
            }
        }
    }
}
