//! Cancellation from outside the thread tree.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Cancelled, Reason};
use crate::core::clock::Nanos;
use crate::core::task::{self, Node};
use crate::primitive::SpinLock;

/// A switch that any thread can throw to cancel the code running under it.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel::{Reason, Token};
/// use selvage::{thread, time};
///
/// let stop = Token::new();
/// let worker = thread::spawn({
///     let stop = stop.clone();
///     move || stop.run(|| time::sleep(std::time::Duration::MAX))
/// });
/// stop.cancel(Reason::Shutdown);
/// assert_eq!(worker.join()?.unwrap_err().reason(), Reason::Shutdown);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct Token(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Lets `cancelled` skip the lock.
    thrown: AtomicBool,
    state: SpinLock<State>,
}

#[derive(Default)]
struct State {
    reason: Option<Reason>,
    regions: Vec<Option<Region>>,
    vacant: Vec<usize>,
}

pub(super) struct Region(pub(super) *const Node);

// SAFETY: any thread may cancel or read a node, and a region is listed only while it lives.
unsafe impl Send for Region {}

impl Token {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels every current and future [`run`](Self::run). The first reason stays. Never parks.
    pub fn cancel(&self, reason: Reason) {
        let mut state = self.0.state.lock();
        let reason = *state.reason.get_or_insert(reason);
        self.0.thrown.store(true, Release);
        for region in state.regions.iter().flatten() {
            // SAFETY: a region leaves the list, under this lock, before its node goes.
            unsafe { &*region.0 }.cancel(reason);
        }
    }

    /// The token's cancellation, if it has been cancelled.
    pub fn cancelled(&self) -> Option<Cancelled> {
        let thrown = self.0.thrown.load(Acquire);
        thrown
            .then(|| self.0.state.lock().reason)?
            .map(Cancelled::new)
    }

    /// Runs `f` on this thread, cancelling it and all that it forks when the token is cancelled.
    ///
    /// The value of `f` is returned as it is; to fail when the token ends a loop over a channel,
    /// call [`complete`](super::complete) inside.
    #[track_caller]
    pub fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        let node = task::current().node().nested(Nanos::NEVER);
        let _listed = self.list(&node);
        node.run(f)
    }

    fn list<'a>(&'a self, node: &'a Node) -> Listed<'a> {
        let mut state = self.0.state.lock();
        if let Some(reason) = state.reason {
            node.cancel(reason);
        }
        let slot = state.vacant.pop().unwrap_or_else(|| {
            state.regions.push(None);
            state.regions.len() - 1
        });
        state.regions[slot] = Some(Region(node));
        Listed(self, slot)
    }
}

struct Listed<'a>(&'a Token, usize);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.state.lock();
        state.regions[self.1] = None;
        state.vacant.push(self.1);
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Token").field(&self.cancelled()).finish()
    }
}
