//! Which threads are part of a request, and whether refusing it would lose any of its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use selvage_scoped::ScopedValue;

use crate::lowlevel;

static CURRENT: ScopedValue<Bound> = ScopedValue::new();

const PROTECTED: Mark = Mark(1 << 63);
const CROWDED: Mark = Mark(1 << 62);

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
    /// `PROTECTED`, `CROWDED`, and the [`Mark`] of each queue that has served it. It guards no other memory.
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
        self.has(PROTECTED)
    }

    /// Says that a limit has turned other requests away since the last was let in.
    ///
    /// Such a limit stops the queues behind it from growing, which would hide an overload from them.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// let admission = selvage::overload::Admission::new();
    /// admission.mark_crowded();
    /// assert!(!admission.is_protected());
    /// ```
    pub fn mark_crowded(&self) {
        self.add(CROWDED);
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.has(CROWDED)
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
    PROTECTED.give_to_caller();
}

/// A queue's bit in an admission. Two queues that share one only shed less.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark(u64);

/// What the calling thread is to one queue.
pub(super) enum Standing {
    /// Part of a request that the queue has not served.
    New(Admission),
    Begun,
    Background,
}

impl Mark {
    pub(super) fn next() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self(1 << (COUNT.fetch_add(1, Relaxed) % CROWDED.0.ilog2()))
    }

    pub(super) fn give_to_caller(self) {
        let _ = CURRENT.try_with(|bound| bound.admission.add(self));
    }

    pub(super) fn standing_of_caller(self) -> Standing {
        let standing = |Bound { admission, shields }: &Bound| {
            if admission.has(self) || lowlevel::shield_depth() > *shields {
                Standing::Begun
            } else {
                Standing::New(admission.share())
            }
        };
        CURRENT.try_with(standing).unwrap_or(Standing::Background)
    }
}
