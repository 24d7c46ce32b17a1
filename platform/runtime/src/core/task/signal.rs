//! The park/wake state of a thread.
//!
//! | State      | Event  | Who acts   | Next       | Then                                |
//! |------------|--------|------------|------------|-------------------------------------|
//! | `RUNNING`  | wake   | anyone     | `NOTIFIED` |                                     |
//! | `RUNNING`  | park   | the thread | `PARKED`   | it switches out                     |
//! | `NOTIFIED` | wake   | anyone     | `NOTIFIED` |                                     |
//! | `NOTIFIED` | park   | the thread | `RUNNING`  | it goes on                          |
//! | `PARKED`   | wake   | anyone     | `NOTIFIED` | the waker queues it                 |
//! | any        | resume | the thread | `RUNNING`  |                                     |
//!
//! Every transition is a read-modify-write, so each acquire sees what all earlier wakers wrote.
//! A thread may be queued before it has switched out: only its own carrier can resume it, and that
//! carrier is busy running it.

use crate::primitive::atomic::AtomicU8;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const RUNNING: u8 = 0;
const NOTIFIED: u8 = 1;
const PARKED: u8 = 2;

pub(crate) struct Signal(AtomicU8);

impl Signal {
    pub(super) fn new() -> Self {
        Self(AtomicU8::new(RUNNING))
    }

    /// Returns true if the caller must get the thread running again.
    #[inline]
    pub(crate) fn wake(&self) -> bool {
        // Release pairs with `resume`; acquire pairs with `park`, for the thread's home.
        self.0.swap(NOTIFIED, AcqRel) == PARKED
    }

    /// Returns true if the thread must switch out, or false if it used up an earlier wake.
    #[inline]
    pub(crate) fn park(&self) -> bool {
        let parked = (self.0.compare_exchange(RUNNING, PARKED, Release, Relaxed)).is_ok();
        if !parked {
            self.resume();
        }
        parked
    }

    #[inline]
    pub(crate) fn resume(&self) {
        self.0.swap(RUNNING, Acquire);
    }

    pub(crate) fn is_parked(&self) -> bool {
        self.0.load(Relaxed) == PARKED
    }
}
