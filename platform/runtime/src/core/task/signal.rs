//! The park/wake state of a thread: a count of wakes, which a park resets.
//!
//! | Word                    | Event  | Who acts   | Next     | Then                 |
//! |-------------------------|--------|------------|----------|----------------------|
//! | `PARKED`                | wake   | anyone     | one more | the waker queues it  |
//! | any other               | wake   | anyone     | one more |                      |
//! | as the thread last saw  | park   | the thread | `PARKED` | it switches out      |
//! | any other               | park   | the thread | the same | it goes on           |
//! | any                     | resume | the thread | the same | it notes the word    |
//!
//! Every write is a read-modify-write, so each acquire sees what all earlier wakers wrote.
//! A thread may be queued before it has switched out: only its own carrier can resume it, and that
//! carrier is busy running it.

use std::sync::atomic::AtomicU64 as OwnU64;

use crate::primitive::atomic::AtomicU64;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed};

const PARKED: u64 = 0;

pub(crate) struct Signal {
    word: AtomicU64,
    /// Only the thread uses it. It is never `PARKED`.
    seen: OwnU64,
}

impl Signal {
    pub(super) fn new() -> Self {
        Self {
            word: AtomicU64::new(1),
            seen: OwnU64::new(1),
        }
    }

    /// Returns true if the caller must get the thread running again.
    #[inline]
    pub(crate) fn wake(&self) -> bool {
        // Release pairs with `resume`; acquire pairs with `park`, for the thread's home.
        self.word.fetch_add(1, AcqRel) == PARKED
    }

    /// Returns true if the thread must switch out, or false if it used up an earlier wake.
    #[inline]
    pub(crate) fn park(&self) -> bool {
        let seen = self.seen.load(Relaxed);
        let parked = self.word.compare_exchange(seen, PARKED, AcqRel, Acquire);
        parked
            .map_err(|word| self.seen.store(word, Relaxed))
            .is_ok()
    }

    #[inline]
    pub(crate) fn resume(&self) {
        let word = match self.word.load(Acquire) {
            // An OS thread's wait can end with no wake.
            PARKED => self.word.fetch_add(1, Acquire) + 1,
            word => word,
        };
        self.seen.store(word, Relaxed);
    }

    pub(crate) fn is_parked(&self) -> bool {
        self.word.load(Relaxed) == PARKED
    }
}
