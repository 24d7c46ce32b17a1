//! The cancellation tree.
//!
//! Each scope, deadline, shield and token region is a node on its owner's stack, linked to the
//! node around it. A task's root node links to the scope that forked it.
//!
//! Cancelling marks one node and wakes the threads below it. Each of them finds the mark by walking
//! up, as far as the nearest shield. Deadlines need no mark and no timer of their own: a node holds
//! the earliest one above it, and a thread that parks waits no longer than that.

use std::borrow::Cow;
use std::ptr;

use super::{Cancelled, Reason};
use crate::context;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::primitive::atomic::{AtomicU8, AtomicU64};
use crate::task::{Members, Task, TaskPtr};
use crate::thread::ScopeState;
use crate::time::Nanos;

const LIVE: u8 = 0;
/// A joined scope: it no longer cancels or limits its owner.
const RETIRED: u8 = 0x80;

pub(crate) struct Node {
    parent: *const Node,
    pub(crate) owner: TaskPtr,
    /// Set if this node is a scope's.
    scope: *const ScopeState,
    deadline: AtomicU64,
    /// How many of the owner's nodes are around this one.
    pub(crate) depth: u32,
    /// `LIVE` or a `Reason`, and perhaps `RETIRED`.
    state: AtomicU8,
    shield: bool,
}

impl Node {
    /// # Safety
    ///
    /// `scope` is null, or outlives the task.
    #[inline]
    pub(crate) unsafe fn root(owner: TaskPtr, scope: *const Node) -> Self {
        // SAFETY: by the caller's promise.
        let deadline = unsafe { scope.as_ref() }.map_or(Nanos::NEVER, Node::deadline);
        Self::new(owner, scope, 0, deadline)
    }

    /// A node inside the calling thread's innermost one.
    #[inline]
    pub(crate) fn nested(current: &Task, deadline: Nanos) -> Self {
        let outer = current.node();
        let deadline = deadline.min(outer.deadline());
        Self::new(current.ptr(), outer, outer.depth + 1, deadline)
    }

    pub(crate) fn shield(current: &Task, deadline: Nanos) -> Self {
        Self {
            deadline: AtomicU64::new(deadline.0),
            shield: true,
            ..Self::nested(current, deadline)
        }
    }

    /// The node of a scope. `state` must outlive it.
    #[inline]
    pub(crate) fn for_scope(current: &Task, deadline: Nanos, state: &ScopeState) -> Self {
        Self {
            scope: state,
            ..Self::nested(current, deadline)
        }
    }

    #[inline]
    fn new(owner: TaskPtr, parent: *const Node, depth: u32, deadline: Nanos) -> Self {
        Self {
            parent,
            owner,
            scope: ptr::null(),
            deadline: AtomicU64::new(deadline.0),
            depth,
            state: AtomicU8::new(LIVE),
            shield: false,
        }
    }

    /// Cuts a new task's root off from a scope that it never joined.
    pub(crate) fn orphan(&mut self) {
        self.parent = ptr::null();
    }

    /// Runs `f` with this as the innermost node of its owner, which is the calling thread.
    #[inline]
    pub(crate) fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        let _entered = self.enter();
        f()
    }

    /// As [`Self::run`], until the guard is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Entered<'_> {
        self.owner.own.node.set(self);
        Entered(self)
    }

    /// # Safety
    ///
    /// The owner must stay unfinished while the result is used (task invariant 4).
    #[inline]
    pub(crate) unsafe fn parent(&self) -> Option<&Node> {
        // SAFETY: by the caller's promise.
        unsafe { self.parent.as_ref() }
    }

    /// This node and those above it. Not for the root of a task that may have finished.
    #[inline]
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &Node> {
        // SAFETY: any other node is on the stack of a running owner.
        std::iter::successors(Some(self), |node| unsafe { node.parent() })
    }

    #[inline]
    fn scope(&self) -> Option<&ScopeState> {
        // SAFETY: `for_scope` asks that the state outlives the node.
        unsafe { self.scope.as_ref() }
    }

    pub(crate) fn scope_name(&self) -> Option<&Cow<'static, str>> {
        self.scope().map(|scope| &scope.name)
    }

    #[inline]
    pub(crate) fn members(&self) -> &Members {
        &self.scope().expect("only scopes have members").members
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Nanos {
        Nanos(self.deadline.load(Relaxed))
    }

    /// Cancels everything under this node, unless it is cancelled already.
    pub(crate) fn cancel(&self, reason: Reason) {
        // An earlier cause, from above or from the clock, stays the reason.
        let earlier = self.marked().or_else(|| self.overdue());
        self.cancel_as(earlier.unwrap_or(reason));
    }

    /// As [`Self::cancel`], looking no further than this node, so its task may have finished.
    pub(crate) fn cancel_as(&self, reason: Reason) {
        // Release pairs with the acquire in `marked`.
        if (self
            .state
            .compare_exchange(LIVE, reason as u8, AcqRel, Relaxed))
        .is_ok()
        {
            self.owner.interrupt(self.depth);
        }
    }

    /// The reason of the nearest cancelled node, up to a shield.
    fn marked(&self) -> Option<Reason> {
        for node in self.ancestry() {
            let state = node.state.load(Acquire);
            if state != LIVE && state & RETIRED == 0 {
                return decode(state);
            }
            if node.shield {
                break;
            }
        }
        None
    }

    #[inline]
    fn overdue(&self) -> Option<Reason> {
        let deadline = self.deadline();
        (deadline != Nanos::NEVER && deadline <= Nanos::now()).then_some(Reason::Deadline)
    }

    /// Whether threads under this node are cancelled or, for a joined scope, were at the join.
    #[inline]
    pub(crate) fn cancelled(&self) -> Option<Cancelled> {
        let state = self.state.load(Acquire);
        let reason = if state != LIVE {
            decode(state)
        } else if self.owner.interrupted.load(Acquire) {
            self.marked().or_else(|| self.overdue())
        } else {
            self.overdue()
        };
        reason.map(Cancelled::new)
    }

    /// Lifts a joined scope's own cancellation and deadline from its owner.
    #[inline]
    pub(crate) fn retire(&self) {
        let reason = self
            .cancelled()
            .map_or(LIVE, |cancelled| cancelled.reason() as u8);
        self.state.store(RETIRED | reason, Relaxed);
        // SAFETY: the owner is the caller.
        let outer = unsafe { self.parent() }.map_or(Nanos::NEVER, Node::deadline);
        self.deadline.store(outer.0, Relaxed);
    }
}

fn decode(state: u8) -> Option<Reason> {
    use Reason::{Deadline, Explicit, Panicking, Shutdown, SiblingFailed};
    [SiblingFailed, Deadline, Shutdown, Explicit, Panicking]
        .into_iter()
        .find(|&reason| reason as u8 == state & !RETIRED)
}

pub(crate) struct Entered<'a>(&'a Node);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.owner.own.node.set(self.0.parent);
    }
}

/// These are for the task's own thread.
impl Task {
    #[inline]
    pub(crate) fn node(&self) -> &Node {
        // SAFETY: `Entered` takes a node out before it goes.
        unsafe { &*self.own.node.get() }
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.check_marks()?;
        if self.node().deadline() == Nanos::NEVER {
            return Ok(());
        }
        self.check_deadline()
    }

    fn check_deadline(&self) -> Result<(), Cancelled> {
        self.node()
            .overdue()
            .map_or(Ok(()), |_| Err(self.time_out()))
    }

    /// As [`Self::check`], without reading the clock.
    #[inline]
    pub(crate) fn check_marks(&self) -> Result<(), Cancelled> {
        // Acquire pairs with the release in `Task::interrupt`.
        if self.interrupted.load(Acquire) || std::thread::panicking() {
            return self
                .cancelled()
                .map_or(Ok(()), |reason| Err(Cancelled::new(reason)));
        }
        Ok(())
    }

    #[inline(never)]
    fn cancelled(&self) -> Option<Reason> {
        let unwinding = || self.is_unwinding().then_some(Reason::Panicking);
        self.node().marked().or_else(unwinding)
    }

    /// Notes that the deadline has passed, so that a later cancellation does not replace it.
    #[cold]
    pub(crate) fn time_out(&self) -> Cancelled {
        let state = &self.node().state;
        let _ = state.compare_exchange(LIVE, Reason::Deadline as u8, Relaxed, Relaxed);
        Cancelled::new(Reason::Deadline)
    }

    /// Rust's panic state belongs to the OS thread, so it may be that of a parked neighbour.
    pub(crate) fn is_unwinding(&self) -> bool {
        let neighbour = context::carrier().is_some_and(|carrier| carrier.unwinding.get() > 0);
        std::thread::panicking() && (self.own.unwinding.get() || !neighbour)
    }
}
