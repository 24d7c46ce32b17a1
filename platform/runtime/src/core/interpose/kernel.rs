//! Reaching the kernel and libc past our own definitions.

use std::arch::asm;
use std::ffi::{CStr, c_int, c_long};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Returns what the kernel does: a failure is its error number, negated.
///
/// # Safety
///
/// The arguments are valid for that call.
#[inline]
pub(super) unsafe fn call(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    let result;
    // SAFETY: by the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

/// Turns the kernel's result into libc's.
#[inline]
pub(super) fn report(result: c_long) -> c_long {
    if (-4095..0).contains(&result) {
        set_errno(-result as c_int);
        return -1;
    }
    result
}

pub(super) fn errno() -> c_int {
    // SAFETY: it is the calling thread's own.
    unsafe { *libc::__errno_location() }
}

pub(super) fn set_errno(code: c_int) {
    // SAFETY: it is the calling thread's own.
    unsafe { *libc::__errno_location() = code }
}

/// The definition that one of ours hides.
pub(super) struct Hidden(&'static CStr, AtomicUsize);

impl Hidden {
    pub(super) const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicUsize::new(0))
    }

    /// A static executable has none.
    pub(super) fn find(&self) {
        if self.1.load(Relaxed) == 0 && !cfg!(target_feature = "crt-static") {
            // SAFETY: the name ends in NUL.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) };
            self.1.store(found.expose_provenance(), Relaxed);
        }
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    pub(super) unsafe fn get<F: Copy>(&self) -> Option<F> {
        let address = self.1.load(Relaxed);
        // SAFETY: by the caller's promise.
        (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
    }
}
