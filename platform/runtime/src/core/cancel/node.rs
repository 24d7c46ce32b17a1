//! The cancellation tree.
//!
//! Each scope, deadline, shield and token region is a node on its owner's stack, linked to the
//! node around it. A task's root node links to the scope that forked it.
//!
//! Cancelling marks one node and wakes the threads below it. Each of them finds the mark by walking
//! up, as far as the nearest shield. Deadlines need no mark and no timer of their own: a node holds
//! the earliest one above it, and a thread that parks waits no longer than that.
//!
//! A node's state names its cancellation's origin by how many nodes above it that is, so one atomic
//! write settles both the reason and the origin.

use std::panic::Location;
use std::ptr;

use super::{Cancelled, Origin, Reason};
use crate::core::clock::Nanos;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::primitive::atomic::{AtomicU32, AtomicU64};

const LIVE: u32 = 0;
/// A joined scope: it no longer cancels or limits its owner.
const RETIRED: u32 = 0x80;
/// The unit in which a state counts the nodes up to the origin. Below it are `RETIRED` and a reason.
const STEP: u32 = 0x100;

/// The thread that a node belongs to.
pub(crate) trait Owner: Copy {
    /// What a scope's node points to.
    type Scope;

    /// Wakes the thread, and all that it has forked at node `depth` or inside it.
    fn interrupt(self, depth: u32);
    /// A hint that some node above the thread may be cancelled. While it is false, none is.
    fn is_interrupted(self) -> bool;
    /// Only the thread itself calls this.
    fn set_innermost(self, node: *const Node<Self>);
}

pub(crate) struct Node<O: Owner> {
    parent: *const Self,
    pub(crate) owner: O,
    /// Set if this node is a scope's.
    scope: *const O::Scope,
    deadline: AtomicU64,
    /// How many of the owner's nodes are around this one.
    pub(crate) depth: u32,
    /// `LIVE`, or a `Reason` and some `STEP`s; and perhaps `RETIRED`.
    state: AtomicU32,
    /// The call that made it.
    pub(crate) site: &'static Location<'static>,
    /// 0 until it is first named as an origin. It orders nothing, so loom need not see it.
    id: std::sync::atomic::AtomicU32,
    shield: bool,
}

impl<O: Owner> Node<O> {
    /// # Safety
    ///
    /// `scope` is null, or outlives the task.
    #[inline]
    pub(crate) unsafe fn root(
        owner: O,
        scope: *const Self,
        site: &'static Location<'static>,
    ) -> Self {
        // SAFETY: by the caller's promise.
        let deadline = unsafe { scope.as_ref() }.map_or(Nanos::NEVER, Node::deadline);
        Self::new(owner, scope, 0, deadline, site)
    }

    /// A node inside this one, which is the calling thread's innermost.
    #[inline]
    #[track_caller]
    pub(crate) fn nested(&self, deadline: Nanos) -> Self {
        Self::new(
            self.owner,
            self,
            self.depth + 1,
            deadline.min(self.deadline()),
            Location::caller(),
        )
    }

    #[track_caller]
    pub(crate) fn shield(&self, deadline: Nanos) -> Self {
        Self {
            deadline: AtomicU64::new(deadline.0),
            shield: true,
            ..self.nested(deadline)
        }
    }

    /// The node of a scope. `state` must outlive it.
    #[inline]
    #[track_caller]
    pub(crate) fn for_scope(&self, deadline: Nanos, state: &O::Scope) -> Self {
        Self {
            scope: state,
            ..self.nested(deadline)
        }
    }

    #[inline]
    fn new(
        owner: O,
        parent: *const Self,
        depth: u32,
        deadline: Nanos,
        site: &'static Location<'static>,
    ) -> Self {
        Self {
            parent,
            owner,
            scope: ptr::null(),
            deadline: AtomicU64::new(deadline.0),
            depth,
            state: AtomicU32::new(LIVE),
            site,
            id: 0.into(),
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
    pub(crate) fn enter(&self) -> Entered<'_, O> {
        self.owner.set_innermost(self);
        Entered(self)
    }

    /// # Safety
    ///
    /// The owner must stay unfinished while the result is used (task invariant 4).
    #[inline]
    pub(crate) unsafe fn parent(&self) -> Option<&Self> {
        // SAFETY: by the caller's promise.
        unsafe { self.parent.as_ref() }
    }

    /// This node and those above it. Not for the root of a task that may have finished.
    #[inline]
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &Self> {
        // SAFETY: any other node is on the stack of a running owner.
        std::iter::successors(Some(self), |node| unsafe { node.parent() })
    }

    #[inline]
    pub(crate) fn scope(&self) -> Option<&O::Scope> {
        // SAFETY: `for_scope` asks that the state outlives the node.
        unsafe { self.scope.as_ref() }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Nanos {
        Nanos(self.deadline.load(Relaxed))
    }

    pub(crate) fn shields(&self) -> impl Iterator<Item = &Self> {
        self.ancestry().filter(|node| node.shield)
    }

    /// The latest deadline of the shields around this node, leaving out those later than `horizon`.
    pub(crate) fn shielded_until(&self, horizon: Nanos) -> Option<Nanos> {
        self.shields()
            .map(Node::deadline)
            .filter(|&end| end <= horizon)
            .max()
    }

    /// Cancels everything under this node, unless it is cancelled already.
    pub(crate) fn cancel(&self, reason: Reason) {
        // An earlier cause, from above or from the clock, stays the reason.
        let earlier = self.marked().or_else(|| self.overdue());
        self.mark(earlier.unwrap_or(reason as u32));
    }

    /// As [`Self::cancel`], looking no further than this node, so its task may have finished.
    pub(crate) fn cancel_as(&self, reason: Reason) {
        self.mark(reason as u32);
    }

    fn mark(&self, state: u32) {
        // Release pairs with the acquire in `marked`.
        if (self.state.compare_exchange(LIVE, state, AcqRel, Relaxed)).is_ok() {
            self.owner.interrupt(self.depth);
        }
    }

    /// This node and those above it, as far as the nearest shield.
    fn reach(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |node| {
            // SAFETY: as in `ancestry`.
            unsafe { node.parent() }.filter(|_| !node.shield)
        })
    }

    /// The state that the nearest cancelled node gives this one.
    fn marked(&self) -> Option<u32> {
        self.reach().zip(0..).find_map(|(node, steps)| {
            let state = node.state.load(Acquire);
            (state != LIVE && state & RETIRED == 0).then_some(state + steps * STEP)
        })
    }

    /// The state that the clock gives this node.
    #[inline]
    fn overdue(&self) -> Option<u32> {
        let deadline = self.deadline();
        (deadline != Nanos::NEVER && deadline <= Nanos::now()).then(|| self.timed_out())
    }

    /// The state for a deadline that has passed. The outermost node that has it is its origin.
    #[cold]
    fn timed_out(&self) -> u32 {
        let above = self.reach().skip(1);
        let steps = above.take_while(|node| node.deadline() == self.deadline());
        Reason::Deadline as u32 + steps.count() as u32 * STEP
    }

    /// The state that this node has, or would have if it were marked now.
    #[inline]
    fn current_state(&self) -> u32 {
        match self.state.load(Acquire) {
            LIVE if self.owner.is_interrupted() => {
                self.marked().or_else(|| self.overdue()).unwrap_or(LIVE)
            }
            LIVE => self.overdue().unwrap_or(LIVE),
            state => state,
        }
    }

    /// Whether threads under this node are cancelled or, for a joined scope, were at the join.
    #[inline]
    pub(crate) fn cancelled(&self) -> Option<Cancelled> {
        let state = self.current_state();
        (state & !RETIRED != LIVE).then(|| self.decode(state))
    }

    /// Lifts a joined scope's own cancellation and deadline from its owner.
    #[inline]
    pub(crate) fn retire(&self) {
        self.state.store(RETIRED | self.current_state(), Relaxed);
        // SAFETY: the owner is the caller.
        let outer = unsafe { self.parent() }.map_or(Nanos::NEVER, Node::deadline);
        self.deadline.store(outer.0, Relaxed);
    }

    #[cold]
    fn decode(&self, state: u32) -> Cancelled {
        use Reason::{Deadline, Explicit, Panicking, Shutdown, SiblingFailed};
        let reason = [SiblingFailed, Deadline, Shutdown, Explicit, Panicking]
            .into_iter()
            .find(|&reason| reason as u32 == state % RETIRED);
        let cause = self.ancestry().nth((state / STEP) as usize);
        let (reason, cause) = reason
            .zip(cause)
            .expect("a state has a reason and an origin");
        Cancelled::with_origin(reason, cause.origin())
    }

    /// Most nodes never cancel anything, so they draw a number only when asked.
    pub(crate) fn origin(&self) -> Origin {
        static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
        while self.id.load(Relaxed) == 0 {
            let _ = (self.id).compare_exchange(0, NEXT.fetch_add(1, Relaxed), Relaxed, Relaxed);
        }
        Origin {
            id: self.id.load(Relaxed),
            site: self.site,
        }
    }

    /// Whether this node is the origin of `cancelled`.
    pub(crate) fn caused(&self, cancelled: Cancelled) -> bool {
        let (id, site) = (self.id.load(Relaxed), self.site);
        cancelled.origin() == Some(Origin { id, site })
    }

    /// Whether the origin of `cancelled` reaches the threads under this node.
    pub(crate) fn is_cancelled_by(&self, cancelled: Cancelled) -> bool {
        self.reach()
            .any(|node| node.caused(cancelled) && node.state.load(Relaxed) & RETIRED == 0)
    }

    /// The cancellation of this node or one above it, leaving the clock aside.
    pub(crate) fn marked_cancellation(&self) -> Option<Cancelled> {
        self.marked().map(|state| self.decode(state))
    }

    /// A cancellation for `reason` whose origin is this node.
    pub(crate) fn cancellation(&self, reason: Reason) -> Cancelled {
        self.decode(reason as u32)
    }

    pub(crate) fn check_deadline(&self) -> Result<(), Cancelled> {
        self.overdue().map_or(Ok(()), |_| Err(self.time_out()))
    }

    /// Notes that the deadline has passed, so that a later cancellation does not replace it.
    #[cold]
    pub(crate) fn time_out(&self) -> Cancelled {
        let state = self.timed_out();
        let _ = self.state.compare_exchange(LIVE, state, Relaxed, Relaxed);
        self.decode(state)
    }

    /// Chooses between two marks. One whose origin is still around this node fails more calls.
    pub(crate) fn widest(&self, earlier: Option<Cancelled>, later: Cancelled) -> Cancelled {
        let encloses = |&earlier: &Cancelled| self.ancestry().any(|node| node.caused(earlier));
        earlier.filter(encloses).unwrap_or(later)
    }
}

pub(crate) struct Entered<'a, O: Owner>(&'a Node<O>);

impl<O: Owner> Drop for Entered<'_, O> {
    #[inline]
    fn drop(&mut self) {
        self.0.owner.set_innermost(self.0.parent);
    }
}
