//! How threads, and what they wait on, are named.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

/// A number that no other thread of this process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ThreadId(NonZeroU64);

impl ThreadId {
    /// The number, which is never 0.
    #[inline]
    pub fn as_u64(self) -> u64 {
        self.0.get()
    }

    pub(crate) fn from_u64(id: u64) -> Option<Self> {
        NonZeroU64::new(id).map(Self)
    }

    /// Each carrier draws a block of ids at a time into `drawn`, so that forks share no counter.
    #[inline]
    pub(super) fn next(drawn: Option<&Cell<(u64, u64)>>) -> Self {
        const BLOCK: u64 = 1024;
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let next = drawn.map_or_else(
            || NEXT.fetch_add(1, Relaxed),
            |drawn| {
                let (mut next, mut end) = drawn.get();
                if next == end {
                    next = NEXT.fetch_add(BLOCK, Relaxed);
                    end = next + BLOCK;
                }
                drawn.set((next + 1, end));
                next
            },
        );
        Self(NonZeroU64::MIN.saturating_add(next))
    }
}

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a thread waits on, for dumps and deadlock reports.
#[derive(Clone, Copy, Debug)]
pub struct On<'a> {
    pub(crate) what: &'static str,
    holder: Option<&'a AtomicU64>,
}

impl<'a> On<'a> {
    /// A wait on `what`, such as "mutex".
    #[inline]
    pub const fn new(what: &'static str) -> Self {
        Self { what, holder: None }
    }

    /// Names the thread in the way: `holder` has its [`ThreadId::as_u64`], or 0 for none.
    ///
    /// It is read only when someone asks, so a lock can go on updating it.
    #[inline]
    #[must_use]
    pub const fn held_by(mut self, holder: &'a AtomicU64) -> Self {
        self.holder = Some(holder);
        self
    }

    pub(crate) fn holder(&self) -> Option<ThreadId> {
        ThreadId::from_u64(self.holder?.load(Relaxed))
    }
}
