//! Safe kernel operations for Selvage's own I/O crates. Not for users, and not stable.

mod fd;
pub mod file;

pub use fd::{Fd, Interest};

pub use crate::inspect::report_panics_with;
pub use crate::offload::{Pool, offload_on};
