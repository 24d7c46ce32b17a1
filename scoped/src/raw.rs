//! How a scheduler carries bindings from one thread to another.
//!
//! ```
//! use selvage_scoped::{ScopedValue, raw};
//!
//! static USER: ScopedValue<u32> = ScopedValue::new();
//!
//! USER.bind(7, || {
//!     // SAFETY: an empty chain has no binding to outlive, and the other is put back in its call.
//!     unsafe {
//!         let bindings = raw::replace(raw::Chain::EMPTY);
//!         assert!(!USER.is_bound());
//!         raw::replace(bindings);
//!     }
//!     assert_eq!(USER.get(), 7);
//! });
//! ```

use std::cell::Cell;
use std::ptr;

thread_local! {
    static HEAD: Cell<Chain> = const { Cell::new(Chain::EMPTY) };
}

/// The innermost binding of a thread, which links to the outer ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chain(pub(crate) *const ());

impl Chain {
    /// No bindings.
    pub const EMPTY: Self = Self(ptr::null());
}

/// The calling thread's bindings.
#[inline]
pub fn current() -> Chain {
    HEAD.get()
}

/// Installs `chain` on the calling thread and returns the chain it had.
///
/// # Safety
///
/// Every binding in `chain` must stay alive for as long as it is installed.
#[inline]
pub unsafe fn replace(chain: Chain) -> Chain {
    HEAD.replace(chain)
}
