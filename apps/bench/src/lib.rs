//! What the two benchmark programs share.
//!
//! They are two because `selvage-bench` reports its own peak memory, which would grow if it also
//! linked the database and the service shell that `selvage-measure` needs.
#![forbid(unsafe_code)]

pub mod figures;
pub mod process;
