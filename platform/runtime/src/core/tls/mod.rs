//! Private thread-locals: a block at the top of each stack, laid out as glibc lays out a thread's.
//!
//! ```text
//!                                                      thread pointer (x86-64)
//!                                                                ▼
//! low ┌──────────┬──────────────────┬───────┬────────────────────┬──────────────┐ high
//!     │ ◄─ stack │ room for dlopen  │ libc's│ the other modules' │ libc's record│
//!     └──────────┴──────────────────┴───────┴────────────────────┴──────────────┘
//! ```
//!
//! On AArch64 the parts come in the other order. Unsafe code here cites these invariants.
//!
//! 1. A block is [installed](Blocks::install) on unused memory, and stays mapped until it is
//!    [retired](Blocks::retire). Meanwhile it is on glibc's list of threads.
//! 2. One OS thread at a time runs on a block, and only through [`Blocks::switch`].
//! 3. A thread's own frames see one thread pointer all their life, so an address that the compiler
//!    has kept stays right on whichever OS thread resumes them.
//! 4. malloc's cache belongs to the OS thread, which lends it to each block that it runs. No thread
//!    switches inside malloc: glibc does not call our definitions, and signal handlers do not park.

mod block;
mod check;
mod donor;
mod exit;
mod glibc;
pub(crate) mod loader;
pub(crate) mod modules;
pub(crate) mod register;

use std::sync::LazyLock;

pub(crate) use block::Blocks;

/// The way to make blocks, or why this process cannot have them.
pub(crate) fn blocks() -> Result<&'static Blocks, &'static str> {
    static BLOCKS: LazyLock<Result<Blocks, String>> = LazyLock::new(|| {
        // Threads without blocks need this too.
        let loader = loader::prepare();
        if std::env::var_os("SELVAGE_THREADS").is_some_and(|kind| kind == "os") {
            return Err("SELVAGE_THREADS is os".to_owned());
        }
        register::prepare()?;
        let glibc = glibc::Glibc::find()?;
        let blocks = loader.and_then(|()| Blocks::learn(glibc))?;
        check::run(&blocks).map(|()| blocks)
    });
    BLOCKS.as_ref().map_err(String::as_str)
}

/// # Safety
///
/// The address is aligned and mapped, and nothing else is writing to it.
#[inline(always)]
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: by the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<T>(address).read() }
}

/// # Safety
///
/// The address is aligned and mapped, and nothing else is using it.
#[inline(always)]
unsafe fn write<T>(address: usize, value: T) {
    // SAFETY: by the caller's promise.
    unsafe { std::ptr::with_exposed_provenance_mut::<T>(address).write(value) }
}
