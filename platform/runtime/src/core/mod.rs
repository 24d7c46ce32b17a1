//! The core: what it takes to run, park, wake and cancel a thread.
//!
//! Each layer uses only those on the rows below it.
//!
//! | Layer | Job |
//! |---|---|
//! | `io`, `spawn` | Waiting for a driver; making a thread and choosing its carrier |
//! | `park` | Blocking the calling thread, under its cancellation |
//! | `carrier` | The scheduler: queues, switches, stealing and sleeping |
//! | `driver` | io_uring and epoll, which never park |
//! | `task` | A thread's record, its children and where its wakes go |
//! | `cancel`, `stack`, `timers` | The cancellation tree, guarded stacks and the timing wheel |
//! | `clock`, `prefetch` | The time, and cache hints |
//!
//! The core knows none of its clients. They reach it through [`lowlevel`](crate::lowlevel), and it
//! reaches them through three traits: [`task::Observer`], [`carrier::Hooks`] and
//! [`carrier::VirtualTime`].

pub(crate) mod cancel;
pub(crate) mod carrier;
pub(crate) mod clock;
pub(crate) mod driver;
pub(crate) mod io;
pub(crate) mod park;
mod prefetch;
pub(crate) mod spawn;
pub(crate) mod stack;
pub(crate) mod task;
mod timers;
