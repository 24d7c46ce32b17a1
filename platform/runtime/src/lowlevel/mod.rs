//! What locks, sockets, pools and dumps are built from. It is all safe.
//!
//! Selvage's own locks, channels, `offload`, dumps, sockets and scopes use nothing else of the
//! runtime, so yours can do all that they do.
//!
//! | To build | Use |
//! |---|---|
//! | A lock, a queue or a pool | [`wait`], and [`lock`] for the list of waiters |
//! | A socket, a pipe or a device | [`Fd`], and [`file`](mod@file) for what cannot be polled |
//! | A kind of scope | [`Scope`] |
//! | A pool of OS threads | [`Scope::prepare`] and [`Runnable`] |
//! | A profiler or a dump | [`Handle`], [`Carrier`], [`Snapshot`], [`Stall`] and [`meter`] |
//!
//! A call that can be cancelled should start with [`cancel::check`](crate::cancel::check). This gate
//! parks like any of Selvage's locks, and shows in dumps by its name:
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::lowlevel::wait::{self, On, WaitError, Waker};
//! use selvage::lowlevel::lock;
//! use std::sync::Mutex;
//!
//! /// The threads that wait, or `None` once it is open.
//! static GATE: Mutex<Option<Vec<Waker>>> = Mutex::new(Some(Vec::new()));
//!
//! fn pass() -> Result<(), WaitError> {
//!     selvage::cancel::check()?;
//!     lock(&GATE).iter_mut().for_each(|waiters| waiters.push(Waker::current()));
//!     while lock(&GATE).is_some() {
//!         wait::park(On::new("gate"), None)?;
//!     }
//!     Ok(())
//! }
//!
//! let waiting = selvage::thread::spawn(pass);
//! lock(&GATE).take().iter().flatten().for_each(Waker::wake);
//! assert_eq!(waiting.join()?, Ok(()));
//! # anyhow::Ok(())
//! ```

mod allocator;
mod carrier;
mod fd;
pub mod file;
mod handle;
mod join;
mod scope;
pub(crate) mod signals;
mod snapshot;
mod stall;
mod thread;
mod unwind;
pub mod wait;

pub use allocator::SharedAllocator;
pub use carrier::Carrier;
pub use fd::Fd;
pub use handle::Handle;
pub use join::{JoinHandle, ScopedJoinHandle};
pub use scope::{Scope, ScopeBuilder, scope};
pub use signals::report_panics_with;
pub use snapshot::Snapshot;
pub use stall::Stall;
pub use thread::{State, Thread, carrier_index, current_id, is_virtual, shield_depth};

pub use crate::core::OsThread;
pub(crate) use crate::core::carrier::scheduler as current_scheduler;
pub use crate::core::carrier::{Runnable, spend_budget};
pub use crate::core::driver::{Driver, Interest};
pub use crate::core::forgo_backtrace;
pub use crate::core::meter::meter;
pub use crate::core::park::yield_now;
pub use crate::core::spans::set_global_subscriber;
pub use crate::core::task::{JoinError, Panic, SpawnError, ThreadId};
pub use crate::primitive::lock;
