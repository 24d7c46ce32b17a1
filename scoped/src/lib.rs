//! Scoped values for Selvage.

#[doc(hidden)]
pub mod raw;
