//! Fetches the next threads' memory while this one runs. With thousands of threads, each one's
//! record, stack and page-table entry have left the cache by the time that it wakes.

pub(super) const LINE: usize = 64;
/// How much of a stack, from its innermost frame up, a thread is likely to read as it wakes.
pub(super) const FRAMES: usize = 8 * LINE;
/// How much of a stack the frames that start and end a thread take.
const OUTERMOST: usize = 14 * LINE;

/// Fetches the part of a stack that a thread writes first and reads last.
#[inline]
pub(super) fn below(base: usize) {
    range(base - OUTERMOST, OUTERMOST);
}

#[inline]
pub(super) fn range(start: usize, length: usize) {
    if start == 0 {
        return;
    }
    for address in (start..start + length).step_by(LINE) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is only a hint, and never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
        }
        let _ = address;
    }
}
