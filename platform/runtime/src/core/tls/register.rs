//! The thread pointer: the register through which all thread-locals are found.

pub(crate) use arch::get;
pub(super) use arch::{prepare, set};

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    /// Whether the kernel allows `wrfsbase`, as it does from Linux 5.9.
    static DIRECT: AtomicBool = AtomicBool::new(false);

    pub(crate) fn prepare() -> Result<(), String> {
        const HWCAP2_FSGSBASE: usize = 2;
        let allowed = rustix::param::linux_hwcap().1 & HWCAP2_FSGSBASE != 0;
        DIRECT.store(allowed, Relaxed);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn get() -> usize {
        let pointer;
        // SAFETY: the ABI keeps the thread pointer in the first word that it points to.
        unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags)) };
        pointer
    }

    /// # Safety
    ///
    /// `pointer` is a thread's, and the calling frame uses no thread-local until its own is back.
    #[inline(always)]
    pub(crate) unsafe fn set(pointer: usize) {
        const ARCH_SET_FS: usize = 0x1002;
        // SAFETY: by the caller's promise.
        unsafe {
            if DIRECT.load(Relaxed) {
                asm!("wrfsbase {}", in(reg) pointer, options(nostack, preserves_flags));
            } else {
                asm!(
                    "syscall",
                    inout("rax") libc::SYS_arch_prctl => _,
                    in("rdi") ARCH_SET_FS,
                    in("rsi") pointer,
                    out("rcx") _,
                    out("r11") _,
                    options(nostack),
                );
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    pub(crate) fn prepare() -> Result<(), String> {
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn get() -> usize {
        let pointer;
        // SAFETY: this only reads a register.
        unsafe { asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags)) };
        pointer
    }

    /// # Safety
    ///
    /// `pointer` is a thread's, and the calling frame uses no thread-local until its own is back.
    #[inline(always)]
    pub(crate) unsafe fn set(pointer: usize) {
        // SAFETY: by the caller's promise.
        unsafe { asm!("msr tpidr_el0, {}", in(reg) pointer, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    pub(crate) fn prepare() -> Result<(), String> {
        Err("the processor is neither x86-64 nor AArch64".to_owned())
    }

    pub(crate) fn get() -> usize {
        0
    }

    pub(crate) unsafe fn set(_: usize) {
        unreachable!("there are no blocks on this processor")
    }
}
