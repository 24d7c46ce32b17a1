//! A task's place in the cancellation tree.

use super::{Node, ScopeState, Task, TaskPtr};
use crate::core::cancel::{Cancelled, Owner, Reason};
use crate::core::clock::Nanos;
use crate::primitive::atomic::Ordering::Acquire;

impl Owner for TaskPtr {
    type Scope = ScopeState;

    fn interrupt(self, depth: u32) {
        self.interrupt_from(depth);
    }

    #[inline]
    fn is_interrupted(self) -> bool {
        // Acquire pairs with the release in `Task::interrupt_from`.
        self.interrupted.load(Acquire)
    }

    #[inline]
    fn set_innermost(self, node: *const Node) {
        self.own.node.set(node);
    }
}

/// These are for the task's own thread.
impl Task {
    #[inline]
    pub(crate) fn node(&self) -> &Node {
        // SAFETY: a node is taken out before it goes.
        unsafe { &*self.own.node.get() }
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.check_marks()?;
        if self.node().deadline() == Nanos::NEVER {
            return Ok(());
        }
        self.node().check_deadline()
    }

    /// As [`Self::check`], without reading the clock.
    #[inline]
    pub(crate) fn check_marks(&self) -> Result<(), Cancelled> {
        // Acquire pairs with the release in `Task::interrupt_from`.
        if self.interrupted.load(Acquire) || std::thread::panicking() {
            return self.cancelled().map_or(Ok(()), Err);
        }
        Ok(())
    }

    #[inline(never)]
    fn cancelled(&self) -> Option<Cancelled> {
        let unwinding =
            || std::thread::panicking().then(|| self.root.cancellation(Reason::Panicking));
        self.node().marked_cancellation().or_else(unwinding)
    }

    /// Notes that `cancelled` cut the task's work short with no error.
    #[cold]
    pub(crate) fn mark_incomplete(&self, cancelled: Cancelled) {
        let mark = self.node().widest(self.take_incomplete(), cancelled);
        self.own.incomplete.set(Some(Box::new(mark)));
    }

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
            scope.with_children(|children| {
                children.incomplete = Some(scope.widest(children.incomplete, mark))
            });
        }
        self.root.is_cancelled_by(mark)
    }
}
