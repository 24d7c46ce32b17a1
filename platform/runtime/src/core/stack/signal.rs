//! An OS thread's stack for signal handlers. Std's is too small for the unwinder.

use std::{io, ptr};

use super::slab::{GUARD, map};

const SIZE: usize = 256 << 10;

pub(crate) struct SignalStack {
    previous: libc::stack_t,
    start: *mut libc::c_void,
}

impl SignalStack {
    pub(crate) fn install() -> io::Result<Self> {
        let start = map(GUARD + SIZE)?;
        let ours = libc::stack_t {
            ss_sp: start.wrapping_byte_add(GUARD),
            ss_flags: 0,
            ss_size: SIZE,
        };
        let mut previous = ours;
        // SAFETY: the mapping is ours, and stays until `drop` has put the previous stack back.
        unsafe {
            if libc::mprotect(start, GUARD, libc::PROT_NONE) != 0
                || libc::sigaltstack(&raw const ours, &raw mut previous) != 0
            {
                let error = io::Error::last_os_error();
                libc::munmap(start, GUARD + SIZE);
                return Err(error);
            }
        }
        Ok(Self { previous, start })
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: std frees its own stack only after the thread's closure has returned.
        unsafe {
            libc::sigaltstack(&raw const self.previous, ptr::null_mut());
            libc::munmap(self.start, GUARD + SIZE);
        }
    }
}
