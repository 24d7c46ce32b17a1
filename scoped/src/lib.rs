//! Scoped values: context that reaches everything a call does, and ends with that call.
//!
//! ```
//! # use selvage_scoped as selvage;
//! use selvage::ScopedValue;
//!
//! static REQUEST_ID: ScopedValue<u64> = ScopedValue::new();
//!
//! fn describe() -> String {
//!     format!("request {}", REQUEST_ID.get())
//! }
//!
//! assert_eq!(REQUEST_ID.bind(7, describe), "request 7");
//! assert!(!REQUEST_ID.is_bound());
//! ```
//!
//! Forked children and offloaded work see the bindings of the thread that started them. Detached
//! threads see none.

mod bindings;
mod chain;
pub mod raw;
mod value;

pub use bindings::{BindingList, Bindings};
pub use chain::unbound;
pub use value::{ScopedValue, Unbound};
