//! One mapping that holds many stacks.
//!
//! ```text
//! low ┌───────┬──────────────────┬───────┬──────────────────┬─   high
//!     │ guard │ ◄── stack 0 grows│ guard │ ◄── stack 1 grows│ …
//!     └───────┴──────────────────┴───────┴──────────────────┴─
//! ```
//!
//! `MADV_GUARD_INSTALL` marks a guard in the page tables, so a slab stays one mapping. Kernels
//! before 6.13 lack it. There `mprotect` splits each stack into two mappings, and
//! `vm.max_map_count` caps the number of stacks.

use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use rustix::process::{PidfdFlags, getpid, pidfd_open};

/// A whole number of pages on every supported kernel, and wide enough for C frames that skip one.
pub(crate) const GUARD: usize = if cfg!(target_arch = "x86_64") {
    16 << 10
} else {
    64 << 10
};
pub(super) const PER_SLAB: usize = 64;

const MADV_GUARD_INSTALL: libc::c_int = 102;
/// Mappings left for the allocator, libraries and OS threads.
const HEADROOM: usize = 4096;

static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// The most stacks that this process can have, if guards must be made with `mprotect`.
pub(crate) fn mapping_cap() -> Option<usize> {
    static CAP: LazyLock<Option<usize>> = LazyLock::new(|| {
        let forced = std::env::var_os("SELVAGE_STACK_GUARD").is_some_and(|how| how == "mprotect");
        if !forced && guard_regions_work() {
            return None;
        }
        let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
        let limit: usize = limit
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(65530);
        Some(limit.saturating_sub(HEADROOM) / 2)
    });
    *CAP
}

/// Tries a real guard, since an emulator may accept advice that it ignores.
fn guard_regions_work() -> bool {
    let Ok(page) = map(GUARD) else { return false };
    // SAFETY: the mapping is ours. The kernel reports a guarded path as a fault, not a signal.
    unsafe {
        let works = libc::madvise(page, GUARD, MADV_GUARD_INSTALL) == 0
            && libc::access(page.cast(), libc::F_OK) != 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
        libc::munmap(page, GUARD);
        works
    }
}

pub(super) fn map(length: usize) -> io::Result<*mut libc::c_void> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
    // SAFETY: a new anonymous mapping overlaps nothing.
    let start = unsafe {
        libc::mmap(
            ptr::null_mut(),
            length,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    if start == libc::MAP_FAILED {
        Err(failure("map"))
    } else {
        Ok(start)
    }
}

fn failure(step: &str) -> io::Error {
    let cause = io::Error::last_os_error();
    let policy = std::fs::read_to_string("/proc/sys/vm/overcommit_memory");
    let hint = match policy.as_deref().map(str::trim) {
        Ok("2") => {
            "vm.overcommit_memory is 2, so every stack counts in full against the commit limit; \
             use smaller stacks, or raise vm.overcommit_ratio"
        }
        _ => "check the memory limit, `ulimit -v` and vm.max_map_count",
    };
    io::Error::new(
        cause.kind(),
        format!("cannot {step} thread stacks: {cause}; {hint}"),
    )
}

pub(super) struct Slab {
    start: *mut libc::c_void,
    stride: usize,
    /// One bit for each stack that is not handed out.
    free: u64,
}

impl Slab {
    /// `prefault` bytes at the top of each stack get their memory now, which is cheaper than faults.
    pub(super) fn map(stride: usize, prefault: usize) -> io::Result<Self> {
        let slab = Self {
            start: map(stride * PER_SLAB)?,
            stride,
            free: u64::MAX,
        };
        let mapped = MAPPED.fetch_add(PER_SLAB, Relaxed) + PER_SLAB;
        // SAFETY: the mapping is ours. A huge page would make a 4 KiB stack cost 2 MiB.
        unsafe { libc::madvise(slab.start, stride * PER_SLAB, libc::MADV_NOHUGEPAGE) };
        let guards = slab.ranges(0, GUARD);
        let guarded = match mapping_cap() {
            Some(cap) if mapped > cap => {
                let message = format!("vm.max_map_count allows only {cap} thread stacks");
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
            }
            Some(_) => guards.iter().all(|guard| {
                // SAFETY: the range is ours and not yet in use.
                unsafe { libc::mprotect(guard.iov_base, GUARD, libc::PROT_NONE) == 0 }
            }),
            // SAFETY: the ranges are ours and not yet in use.
            None => unsafe { advise(&guards, MADV_GUARD_INSTALL) },
        };
        if !guarded {
            return Err(failure("guard"));
        }
        if prefault > 0 {
            let tops = slab.ranges(stride - prefault, prefault);
            // SAFETY: as above. If this fails, the pages come by fault instead.
            unsafe { advise(&tops, libc::MADV_POPULATE_WRITE) };
        }
        Ok(slab)
    }

    /// The same part of every stack.
    fn ranges(&self, offset: usize, length: usize) -> [libc::iovec; PER_SLAB] {
        std::array::from_fn(|index| libc::iovec {
            iov_base: self.start.wrapping_byte_add(index * self.stride + offset),
            iov_len: length,
        })
    }

    pub(super) fn start(&self) -> usize {
        self.start.expose_provenance()
    }

    pub(super) fn is_all_taken(&self) -> bool {
        self.free == 0
    }

    pub(super) fn take(&mut self) -> usize {
        let index = self.free.trailing_zeros() as usize;
        self.free &= self.free - 1;
        self.start() + index * self.stride
    }

    /// Takes stacks back and frees their memory. Returns true if the caller should drop the slab.
    ///
    /// # Safety
    ///
    /// The stacks are this slab's, and nothing uses them.
    pub(super) unsafe fn give(&mut self, stacks: &[usize]) -> bool {
        let all = self.ranges(GUARD, self.stride - GUARD);
        let mut ranges = Vec::with_capacity(stacks.len());
        for stack in stacks {
            let index = (stack - self.start()) / self.stride;
            self.free |= 1 << index;
            ranges.push(all[index]);
        }
        if self.free != u64::MAX {
            // SAFETY: by the caller's promise.
            unsafe { advise(&ranges, libc::MADV_DONTNEED) };
        }
        self.free == u64::MAX
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        MAPPED.fetch_sub(PER_SLAB, Relaxed);
        // SAFETY: a slab goes when its stacks are all back, or when its carrier has no threads.
        unsafe { libc::munmap(self.start, self.stride * PER_SLAB) };
    }
}

/// Gives `advice` on every range: in one call where the kernel and sandbox allow, or one by one.
///
/// # Safety
///
/// The ranges are the caller's, and what they hold may be lost.
unsafe fn advise(ranges: &[libc::iovec], advice: libc::c_int) -> bool {
    let total: usize = ranges.iter().map(|range| range.iov_len).sum();
    // SAFETY: by the caller's promise.
    unsafe {
        pidfd_open(getpid(), PidfdFlags::empty()).is_ok_and(|process| {
            let (fd, list) = (process.as_raw_fd(), ranges.as_ptr());
            libc::syscall(libc::SYS_process_madvise, fd, list, ranges.len(), advice, 0)
                == total as _
        }) || ranges
            .iter()
            .all(|range| libc::madvise(range.iov_base, range.iov_len, advice) == 0)
    }
}
