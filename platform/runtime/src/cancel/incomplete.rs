//! Work that a cancellation cut short without an error.
//!
//! An iterator of plain items can only end. So it leaves a mark on its thread, and the nearest call
//! that returns a `Result` for that work takes the mark and fails. A scoped thread that ends with a
//! mark hands it to the scope's owner.

use super::Cancelled;
use crate::core::task::{self, Task};

/// Runs `f`, and turns its `Ok` into an error if a cancellation cut a loop in it short.
///
/// Use it where a part must never pass for the whole, as before a commit. Every cancellation
/// counts, even that of a timeout or token inside `f`. Work that finished, however late, succeeds.
///
/// Other calls treat a loop that was cut short as follows.
///
/// | Around the loop | Result |
/// |---|---|
/// | `timeout`, `parallel_map`, a scope or a fork | Fails, if the cancellation is its own or from outside. |
/// | `offload`, a thread's `join` | Fails, if it is from outside. A thread that its handle cancelled gives its value. |
/// | [`with_timeout`](crate::cancel::with_timeout), `shield`, `Token::run`, `thread::scope` | Returns the closure's value, and leaves the mark to the calls around it. |
///
/// `incoming`, `read_dir` and `stdin().lines()` yield the cancellation as an error, and leave the
/// mark if the loop skips it.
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
    let current = task::current();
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
    task::current().mark_incomplete(cancelled);
}

/// Fails with `mark` if that cancellation is [in force](Cancelled::is_in_force). Any other came
/// from inside the work, so it is left as a mark for the calls around this one.
///
/// ```
/// # use selvage_runtime::cancel;
/// let stopped = || cancel::propagate_incomplete(cancel::check().err());
/// assert!(cancel::with_timeout(std::time::Duration::ZERO, stopped).is_err());
/// ```
#[inline]
pub fn propagate_incomplete(mark: Option<Cancelled>) -> Result<(), Cancelled> {
    match mark {
        Some(mark) if mark.is_in_force() => return Err(mark),
        Some(mark) => mark_incomplete(mark),
        None => {}
    }
    Ok(())
}

/// Takes the mark that [`mark_incomplete`] has left so far. It is for code inside a [`track`] that
/// must decide before the end, as a scope does at its join.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel::{self, Cancelled, Reason};
///
/// cancel::mark_incomplete(Cancelled::new(Reason::Explicit));
/// assert!(cancel::take_incomplete().is_some() && cancel::take_incomplete().is_none());
/// ```
#[inline]
pub fn take_incomplete() -> Option<Cancelled> {
    task::current().take_incomplete()
}
