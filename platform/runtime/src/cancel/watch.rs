//! Seeing another thread's cancellation before that thread has woken to it.

use std::fmt;
use std::sync::Arc;

use super::Cancelled;
use super::token::Region;
use crate::core::clock::Nanos;
use crate::core::task;
use crate::primitive::SpinLock;

/// Runs `f` with a [`Watch`] on the calling thread's cancellation and deadline.
///
/// A queue keeps one with each waiter, so that it starts no work for a waiter that is cancelled.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel::{self, Reason, Token};
///
/// let token = Token::new();
/// let watch = token.run(|| {
///     cancel::watch(|watch| {
///         token.cancel(Reason::Explicit);
///         assert!(std::thread::scope(|os| os.spawn(|| watch.cancelled()).join()).unwrap().is_some());
///         watch
///     })
/// });
/// assert_eq!(watch.cancelled(), None);
/// ```
#[track_caller]
pub fn watch<T>(f: impl FnOnce(Watch) -> T) -> T {
    struct Ends(Watch);
    impl Drop for Ends {
        fn drop(&mut self) {
            *self.0.0.lock() = None;
        }
    }
    // The innermost node may be a joined scope's, which remembers only how that scope ended.
    let node = task::current().node().nested(Nanos::NEVER);
    let ends = Ends(Watch(Arc::new(SpinLock::new(Some(Region(&node))))));
    node.run(|| f(ends.0.clone()))
}

/// Tells any thread whether the caller of [`watch`] is cancelled.
#[derive(Clone)]
pub struct Watch(Arc<SpinLock<Option<Region>>>);

impl Watch {
    /// The cancellation in force where `watch` was called. Once that has returned there is none.
    /// Never parks.
    pub fn cancelled(&self) -> Option<Cancelled> {
        let region = self.0.lock();
        // SAFETY: `watch` clears the region, under this lock, before its node goes.
        unsafe { &*region.as_ref()?.0 }.cancelled()
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.cancelled()).finish()
    }
}
