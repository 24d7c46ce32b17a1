//! The core: what it takes to run, park, wake and cancel a thread.
//!
//! Each layer uses only those on the rows below it.
//!
//! | Layer | Job |
//! |---|---|
//! | `io`, `spawn`, `interpose` | Waiting for a driver; making a thread; making std's waits park |
//! | `park` | Blocking the calling thread, under its cancellation |
//! | `carrier` | The scheduler: queues, switches, stealing, sleeping and hand-off |
//! | `driver` | io_uring and epoll, which never park |
//! | `task` | A thread's record, its children and where its wakes go |
//! | `cancel`, `stack`, `timers`, `spans` | The cancellation tree, stacks, the timing wheel, `tracing` |
//! | `tls` | Each thread's own thread-locals |
//! | `clock`, `os_thread`, `prefetch` | The time, the kernel's view of a thread, and cache hints |
//!
//! The core knows none of its clients. They reach it through [`lowlevel`](crate::lowlevel), and it
//! reaches them through three traits: [`task::Observer`], [`carrier::Hooks`] and
//! [`carrier::VirtualTime`].

#![cfg_attr(
    any(miri, all(test, selvage_loom)),
    allow(dead_code, reason = "some parts serve only `interpose`")
)]

pub(crate) mod cancel;
pub(crate) mod carrier;
pub(crate) mod clock;
pub(crate) mod driver;
#[cfg(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    not(any(miri, all(test, selvage_loom)))
))]
mod interpose;
pub(crate) mod io;
pub(crate) mod meter;
mod os_thread;
pub(crate) mod park;
mod prefetch;
pub(crate) mod spans;
pub(crate) mod spawn;
pub(crate) mod stack;
pub(crate) mod task;
mod timers;
pub(crate) mod tls;

pub use os_thread::OsThread;
pub(crate) use os_thread::{others_are_running, signal_mask};

/// Readies the process for a runtime.
pub(crate) fn prepare() {
    task::Lease::prepare();
    #[cfg(all(
        any(target_arch = "x86_64", target_arch = "aarch64"),
        not(any(miri, all(test, selvage_loom)))
    ))]
    interpose::prepare();
}

/// Says that the backtrace which the calling thread has captured since it was cancelled is for an
/// error that only passes the cancellation on. It never parks.
///
/// A kind of scope calls this from a child that is about to end. From then on, a thread that is
/// cancelled from outside captures no backtrace where this one did, which makes cancelling many
/// threads several times faster with `RUST_BACKTRACE` set. It has no effect without glibc.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{Cancelled, lowlevel, thread, time};
/// use std::time::Duration;
///
/// let child = thread::spawn(|| {
///     let error = anyhow::Error::from(time::sleep(Duration::MAX).unwrap_err());
///     lowlevel::forgo_backtrace();
///     error
/// });
/// child.cancel();
/// assert!(child.join()?.is::<Cancelled>());
/// # anyhow::Ok(())
/// ```
pub fn forgo_backtrace() {
    #[cfg(all(
        any(target_arch = "x86_64", target_arch = "aarch64"),
        not(any(miri, all(test, selvage_loom)))
    ))]
    interpose::forgo_backtrace();
}
