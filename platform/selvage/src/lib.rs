//! Virtual threads, structured concurrency and scoped values for Rust services.
#![forbid(unsafe_code)]

#[cfg(feature = "db")]
pub use selvage_db as db;
#[cfg(feature = "http")]
pub use selvage_http as http;
#[cfg(feature = "io")]
pub use selvage_io::{fs, net, process, stdio, tls};
pub use selvage_runtime::{
    Cancelled, Runtime, block_on, cancel, offload, run, runtime, sync, testing, thread, time, wait,
};
pub use selvage_scoped as scoped;
pub use selvage_scoped::ScopedValue;
#[cfg(feature = "service")]
pub use selvage_service as service;
pub use selvage_structured as structured;
pub use selvage_structured::scope;
