//! Keeping an allocator's state for each OS thread, and not for each virtual one.

use std::alloc::{GlobalAlloc, Layout};

use crate::core::carrier::on_os_thread_locals;

/// A global allocator whose caches the virtual threads of an OS thread share.
///
/// mimalloc and jemalloc build a heap for each thread, and free it when the thread ends. Wrapped in
/// this, they see only OS threads. That saves memory and the cost of each thread's first allocation,
/// and adds two switches of thread-locals to every call. glibc's allocator is shared without it.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::lowlevel::SharedAllocator;
/// # use std::alloc::System as MiMalloc;
///
/// #[global_allocator]
/// static ALLOCATOR: SharedAllocator<MiMalloc> = SharedAllocator(MiMalloc);
///
/// # fn main() -> anyhow::Result<()> {
/// assert_eq!(selvage::run(|| Ok(vec![7; 100]))?.len(), 100);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Default)]
pub struct SharedAllocator<A>(pub A);

// SAFETY: each call is passed on whole. An allocator does not unwind, nor does glibc's call this.
unsafe impl<A: GlobalAlloc> GlobalAlloc for SharedAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { on_os_thread_locals(|| self.0.alloc(layout)) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { on_os_thread_locals(|| self.0.alloc_zeroed(layout)) }
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { on_os_thread_locals(|| self.0.realloc(memory, layout, size)) }
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { on_os_thread_locals(|| self.0.dealloc(memory, layout)) }
    }
}
