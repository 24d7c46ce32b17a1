//! Which threads are part of a request, and whether refusing it would lose any of its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use selvage_scoped::ScopedValue;

use crate::lowlevel;

static CURRENT: ScopedValue<Bound> = ScopedValue::new();

struct Bound {
    admission: Admission,
    /// The shields around the whole request, which say nothing about its progress.
    shields: usize,
}

/// Marks work as a request, which an overloaded [`Queue`](super::Queue) may refuse.
///
/// The HTTP server does this for its handlers. Use it for requests that come in some other way.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::overload::{self, Admission};
///
/// let admission = Admission::new();
/// admission.run(overload::protect);
/// assert!(admission.is_protected());
/// admission.renew();
/// assert!(!admission.is_protected());
/// ```
#[derive(Debug, Default)]
pub struct Admission(
    /// The [`Mark`] of each queue that may not refuse it. It guards no other memory.
    Arc<AtomicU64>,
);

impl Admission {
    /// A request that has done nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs `f`, and all that it forks, as this request.
    pub fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        let (admission, shields) = (self.share(), lowlevel::shield_depth());
        CURRENT.bind(Bound { admission, shields }, f)
    }

    /// Starts afresh, so that one call of [`run`](Self::run) can cover one request after another.
    #[inline]
    pub fn renew(&self) {
        self.0.store(0, Relaxed);
    }

    /// Whether the request has called [`protect`].
    pub fn is_protected(&self) -> bool {
        self.0.load(Relaxed) == u64::MAX
    }

    /// Not `Clone`, so that the count of shares gives the number of waiters.
    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub(super) fn has(&self, mark: Mark) -> bool {
        self.0.load(Relaxed) & mark.0 != 0
    }

    pub(super) fn add(&self, mark: Mark) {
        self.0.fetch_or(mark.0, Relaxed);
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether any of the request's threads may be in a queue, besides the one that holds `self`.
    pub(super) fn has_other_waiters(&self) -> bool {
        // Its maker and its binding hold the other two.
        Arc::strong_count(&self.0) > 3
    }
}

/// Keeps the calling thread's request from being shed from now on. Never parks.
///
/// Call it once the request has done something that a refusal would leave half done. Selvage calls it
/// for a write to a database, and for an HTTP call that may change something. Outside a request it
/// does nothing.
///
/// ```
/// # use selvage_runtime as selvage;
/// let request = selvage::overload::Admission::new();
/// request.run(|| {
///     // The label is printed, so the parcel must be recorded too.
///     selvage::overload::protect();
/// });
/// assert!(request.is_protected());
/// ```
pub fn protect() {
    Mark(u64::MAX).give_to_caller();
}

/// A queue's bit in an admission. Two queues that share one only shed less.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark(u64);

/// What the calling thread is to one queue.
pub(super) enum Standing {
    Fresh(Admission),
    Begun,
    Background,
}

impl Mark {
    pub(super) fn next() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // The last bit is set only by `protect`.
        Self(1 << (COUNT.fetch_add(1, Relaxed) % (u64::BITS - 1)))
    }

    pub(super) fn give_to_caller(self) {
        let _ = CURRENT.try_with(|bound| bound.admission.add(self));
    }

    pub(super) fn standing_of_caller(self) -> Standing {
        let standing = |Bound { admission, shields }: &Bound| {
            if admission.has(self) || lowlevel::shield_depth() > *shields {
                Standing::Begun
            } else {
                Standing::Fresh(admission.share())
            }
        };
        CURRENT.try_with(standing).unwrap_or(Standing::Background)
    }
}
