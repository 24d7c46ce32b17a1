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

use std::borrow::Cow;
use std::panic::Location;
use std::ptr;

use super::{Cancelled, Origin, Reason};
use crate::context;
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::primitive::atomic::{AtomicU32, AtomicU64};
use crate::task::{Members, Task, TaskPtr};
use crate::thread::ScopeState;
use crate::time::Nanos;

const LIVE: u32 = 0;
/// A joined scope: it no longer cancels or limits its owner.
const RETIRED: u32 = 0x80;
/// The unit in which a state counts the nodes up to the origin. Below it are `RETIRED` and a reason.
const STEP: u32 = 0x100;

pub(crate) struct Node {
    parent: *const Node,
    pub(crate) owner: TaskPtr,
    /// Set if this node is a scope's.
    scope: *const ScopeState,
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

impl Node {
    /// # Safety
    ///
    /// `scope` is null, or outlives the task.
    #[inline]
    pub(crate) unsafe fn root(
        owner: TaskPtr,
        scope: *const Node,
        site: &'static Location<'static>,
    ) -> Self {
        // SAFETY: by the caller's promise.
        let deadline = unsafe { scope.as_ref() }.map_or(Nanos::NEVER, Node::deadline);
        Self {
            site,
            ..Self::new(owner, scope, 0, deadline)
        }
    }

    /// A node inside the calling thread's innermost one.
    #[inline]
    #[track_caller]
    pub(crate) fn nested(current: &Task, deadline: Nanos) -> Self {
        let outer = current.node();
        let deadline = deadline.min(outer.deadline());
        Self::new(current.ptr(), outer, outer.depth + 1, deadline)
    }

    #[track_caller]
    pub(crate) fn shield(current: &Task, deadline: Nanos) -> Self {
        Self {
            deadline: AtomicU64::new(deadline.0),
            shield: true,
            ..Self::nested(current, deadline)
        }
    }

    /// The node of a scope. `state` must outlive it.
    #[inline]
    #[track_caller]
    pub(crate) fn for_scope(current: &Task, deadline: Nanos, state: &ScopeState) -> Self {
        Self {
            scope: state,
            ..Self::nested(current, deadline)
        }
    }

    #[inline]
    #[track_caller]
    fn new(owner: TaskPtr, parent: *const Node, depth: u32, deadline: Nanos) -> Self {
        Self {
            parent,
            owner,
            scope: ptr::null(),
            deadline: AtomicU64::new(deadline.0),
            depth,
            state: AtomicU32::new(LIVE),
            site: Location::caller(),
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

    /// The latest deadline of the shields around this node, leaving out those later than `horizon`.
    pub(crate) fn shielded_until(&self, horizon: Nanos) -> Option<Nanos> {
        let shields = self.ancestry().filter(|node| node.shield);
        shields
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
    fn reach(&self) -> impl Iterator<Item = &Node> {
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
            LIVE if self.owner.interrupted.load(Acquire) => {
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
            return self.cancelled().map_or(Ok(()), Err);
        }
        Ok(())
    }

    #[inline(never)]
    fn cancelled(&self) -> Option<Cancelled> {
        let unwinding = || {
            self.is_unwinding()
                .then(|| self.root.decode(Reason::Panicking as u32))
        };
        let node = self.node();
        node.marked()
            .map(|state| node.decode(state))
            .or_else(unwinding)
    }

    /// Notes that the deadline has passed, so that a later cancellation does not replace it.
    #[cold]
    pub(crate) fn time_out(&self) -> Cancelled {
        let node = self.node();
        let state = node.timed_out();
        let _ = node.state.compare_exchange(LIVE, state, Relaxed, Relaxed);
        node.decode(state)
    }

    /// Rust's panic state belongs to the OS thread, so it may be that of a parked neighbour.
    pub(crate) fn is_unwinding(&self) -> bool {
        let neighbour = context::carrier().is_some_and(|carrier| carrier.unwinding.get() > 0);
        std::thread::panicking() && (self.own.unwinding.get() || !neighbour)
    }
}
