//! Which thread is inside `dlopen`. Until that ends, no OS thread can start, so it must not park.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::{glibc, read};

static OWNER: OnceLock<&AtomicI32> = OnceLock::new();

/// Fails except on a shared glibc.
pub(super) fn prepare() -> Result<(), String> {
    // SAFETY: it is that symbol.
    let owner = unsafe { lock_owner(glibc::symbol(c"_rtld_global")?) }?;
    OWNER.get_or_init(|| owner);
    Ok(())
}

/// Whether the thread that libc knows by `tid` is inside `dlopen`.
pub(crate) fn is_loading(tid: i32) -> bool {
    OWNER.get().is_some_and(|owner| owner.load(Relaxed) == tid)
}

/// Finds the field in the loader's data that names the owner of its lock. The lock that
/// `dl_iterate_phdr` holds comes straight after that one.
///
/// # Safety
///
/// `data` is `_rtld_global`.
unsafe fn lock_owner(data: usize) -> Result<&'static AtomicI32, String> {
    /// The locks follow the table of namespaces, which is smaller than this.
    const REACH: usize = 3072;
    unsafe extern "C" fn search(_: *mut libc::dl_phdr_info, _: usize, at: *mut c_void) -> c_int {
        let (at, me) = (at.cast::<usize>(), rustix::thread::gettid().as_raw_pid());
        // SAFETY: `at` is the caller's, and the loader's data is longer than the reach. In a mutex,
        // the owner follows the count of how often it has locked it.
        unsafe {
            let mut places = (*at + 4..*at + REACH).step_by(4);
            let is_mine = |&place: &usize| read::<[i32; 2]>(place - 4) == [1, me];
            *at = places.find(is_mine).unwrap_or(0);
        }
        1
    }
    let mut at = data;
    // SAFETY: `search` takes an address. The loader's data is never freed.
    unsafe {
        libc::dl_iterate_phdr(Some(search), (&raw mut at).cast());
        let owner = at.checked_sub(size_of::<libc::pthread_mutex_t>());
        let owner = owner.ok_or("the loader's lock is not where it was")?;
        Ok(AtomicI32::from_ptr(std::ptr::with_exposed_provenance_mut(
            owner,
        )))
    }
}
