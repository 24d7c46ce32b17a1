//! Virtual threads for Selvage: cheap threads that run plain blocking code.
//!
//! A few *carriers*, one OS thread per core, run any number of virtual threads. A virtual thread
//! that would block *parks* instead, and its carrier runs another. Every blocking call here also
//! works on a plain OS thread, where it blocks that thread.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::{thread, time};
//! use std::time::Duration;
//!
//! let total = selvage::run(|| {
//!     let threads: Vec<_> = (1..=100)
//!         .map(|n| thread::spawn(move || time::sleep(Duration::from_millis(10)).map(|()| n)))
//!         .collect();
//!     threads.into_iter().map(|thread| Ok(thread.join()??)).sum::<anyhow::Result<u32>>()
//! })?;
//! assert_eq!(total, 5050);
//! # anyhow::Ok(())
//! ```
//!
//! Other crates work unchanged. Each virtual thread has its own thread-locals, and std's locks and
//! sleeps park it. If it blocks in any other way, or computes, its carrier moves to another OS thread.

#[forbid(unsafe_code)]
pub mod batch;
pub mod cancel;
mod core;
#[forbid(unsafe_code)]
mod future;
#[forbid(unsafe_code)]
mod inspect;
pub mod lowlevel;
#[forbid(unsafe_code)]
pub mod offload;
#[forbid(unsafe_code)]
pub mod overload;
mod primitive;
#[forbid(unsafe_code)]
pub mod runtime;
pub mod sync;
#[forbid(unsafe_code)]
pub mod testing;
pub mod thread;
#[forbid(unsafe_code)]
pub mod time;

pub use cancel::Cancelled;
pub use future::block_on;
pub use lowlevel::wait;
pub use offload::offload;
pub use runtime::{Runtime, run};
