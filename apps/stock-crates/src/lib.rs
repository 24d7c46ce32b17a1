//! What the tests and the `crowd` program share. It also runs two pages of the manual as tests.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mimalloc::MiMalloc;
use selvage::lowlevel::SharedAllocator;
use tikv_jemallocator::Jemalloc;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/crates.md")]
mod crates_page {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/async.md")]
mod async_page {}

/// The values of the `ALLOCATOR` variable. The first is the default.
pub const ALLOCATORS: [&str; 6] = [
    "glibc",
    "shared-glibc",
    "mimalloc",
    "shared-mimalloc",
    "jemalloc",
    "shared-jemalloc",
];

/// The global allocator that `ALLOCATOR` names, so that one binary can try them all.
pub struct ChosenAllocator;

/// An index into [`ALLOCATORS`]. It runs inside the first allocation, so it cannot use `std::env`.
#[inline]
fn choice() -> usize {
    static CHOICE: AtomicUsize = AtomicUsize::new(usize::MAX);

    #[cold]
    fn read() -> usize {
        // SAFETY: nothing here changes the environment, so the value stays a C string.
        let name = unsafe {
            let value = libc::getenv(c"ALLOCATOR".as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes())
        };
        let Some(name) = name else { return 0 };
        let index = ALLOCATORS.iter().position(|known| known.as_bytes() == name);
        index.unwrap_or_else(|| std::process::abort())
    }

    if CHOICE.load(Relaxed) == usize::MAX {
        CHOICE.store(read(), Relaxed);
    }
    CHOICE.load(Relaxed)
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        unsafe fn $method(&self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: the caller's contract is the same.
            unsafe {
                match choice() {
                    0 => System.$method($($argument),*),
                    1 => SharedAllocator(System).$method($($argument),*),
                    2 => MiMalloc.$method($($argument),*),
                    3 => SharedAllocator(MiMalloc).$method($($argument),*),
                    4 => Jemalloc.$method($($argument),*),
                    _ => SharedAllocator(Jemalloc).$method($($argument),*),
                }
            }
        }
    )*};
}

// SAFETY: the choice never changes, so every call goes to one allocator.
unsafe impl GlobalAlloc for ChosenAllocator {
    forward! {
        alloc(layout: Layout) -> *mut u8;
        alloc_zeroed(layout: Layout) -> *mut u8;
        realloc(memory: *mut u8, layout: Layout, size: usize) -> *mut u8;
        dealloc(memory: *mut u8, layout: Layout);
    }
}
