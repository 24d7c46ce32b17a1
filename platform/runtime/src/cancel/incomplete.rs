//! Work that a cancellation cut short without an error.
//!
//! An iterator of plain items can only end. So it leaves a mark on its thread, and the nearest call
//! that returns a `Result` for that work takes the mark and fails. A scoped thread that ends with a
//! mark hands it to the scope's owner.

use super::{Cancelled, Node, Reason};
use crate::context;
use crate::task::Task;

/// Runs `f`, and turns its `Ok` into an error if a cancellation cut a loop in it short.
///
/// Use it where a part must never pass for the whole, as before a commit. Every cancellation
/// counts, even that of a timeout or token inside `f`. Work that finished, however late, succeeds.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, sync};
/// use std::time::Duration;
///
/// let (sender, rows) = sync::unbounded::<u32>();
/// let count = || cancel::complete(|| anyhow::Ok(rows.iter().count()));
/// assert!(cancel::with_timeout(Duration::from_millis(1), count).is_err());
/// drop(sender);
/// assert_eq!(cancel::with_timeout(Duration::ZERO, count)?, 0);
/// # anyhow::Ok(())
/// ```
#[inline]
pub fn complete<T, E: From<Cancelled>>(f: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    match track(f) {
        (Ok(_), Some(cancelled)) => Err(cancelled.into()),
        (result, _) => result,
    }
}

/// Runs `f`, and returns with its value the cancellation that cut a loop in it short, if any.
///
/// The calls around this one do not hear of it, so this is also how to accept a partial result.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, sync};
/// use std::time::Duration;
///
/// let (_sender, rows) = sync::unbounded::<u32>();
/// let gather = || cancel::with_timeout(Duration::from_millis(1), || Vec::from_iter(&rows));
/// let (batch, cut_short) = cancel::track(gather);
/// assert!(batch.is_empty() && cut_short.is_some());
/// ```
#[inline]
pub fn track<T>(f: impl FnOnce() -> T) -> (T, Option<Cancelled>) {
    /// Puts the earlier mark back, also when `f` panics.
    struct Earlier(&'static Task, Option<Box<Cancelled>>);
    impl Drop for Earlier {
        #[inline]
        fn drop(&mut self) {
            self.0.own.incomplete.set(self.1.take());
        }
    }
    let current = context::current();
    let _earlier = Earlier(current, current.own.incomplete.take());
    (f(), current.take_incomplete())
}

/// Notes that `cancelled` ended a loop early and that the caller will get no error for it.
///
/// [`Receiver::iter`](crate::sync::Receiver::iter) does this. Call it from an iterator of your own
/// that has no way to yield the error.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, time};
/// use std::time::Duration;
///
/// let tick = || time::sleep(Duration::from_secs(1)).map_err(cancel::mark_incomplete).ok();
/// let ticks = || anyhow::Ok(std::iter::from_fn(tick).take(60).count());
/// assert!(cancel::with_timeout(Duration::ZERO, || cancel::complete(ticks)).is_err());
/// ```
#[cold]
pub fn mark_incomplete(cancelled: Cancelled) {
    let current = context::current();
    let mark = current.node().widest(current.take_incomplete(), cancelled);
    current.own.incomplete.set(Some(Box::new(mark)));
}

/// Takes the mark so far, inside a [`track`]. For a scope, whose join comes before its end.
#[doc(hidden)]
#[inline]
pub fn take_incomplete() -> Option<Cancelled> {
    context::current().take_incomplete()
}

impl Node {
    /// Chooses between two marks. One whose origin is still around this node fails more calls.
    pub(crate) fn widest(&self, earlier: Option<Cancelled>, later: Cancelled) -> Cancelled {
        let encloses = |&earlier: &Cancelled| self.ancestry().any(|node| node.caused(earlier));
        earlier.filter(encloses).unwrap_or(later)
    }
}

/// These are for the task's own thread.
impl Task {
    #[inline]
    pub(crate) fn take_incomplete(&self) -> Option<Cancelled> {
        self.own.incomplete.take().map(|mark| *mark)
    }

    /// Hands the mark that the task ended with to its scope, and returns whether its join fails.
    ///
    /// # Safety
    ///
    /// The task must be unfinished.
    #[cold]
    pub(crate) unsafe fn end_incomplete(&self, mark: Cancelled) -> bool {
        // Cancelling a thread by its handle is how a loop over a queue is told to stop.
        if self.root.caused(mark) && mark.reason() == Reason::Explicit {
            return false;
        }
        // SAFETY: by the caller's promise.
        if let Some(scope) = unsafe { self.scope() } {
            let mut family = scope.owner.family.lock();
            // SAFETY: this is the family of the scope's owner.
            let roll = unsafe { scope.members().roll(&mut family) };
            roll.incomplete = Some(scope.widest(roll.incomplete, mark));
        }
        self.root.is_cancelled_by(mark)
    }
}
