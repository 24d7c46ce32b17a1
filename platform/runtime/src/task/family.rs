//! The tree of threads. Each task lists the children of all its open scopes under one lock.
//!
//! Locks are taken from parent to child only.

use std::any::Any;
use std::cell::UnsafeCell;

use super::{Task, TaskPtr, TaskRef};
use crate::cancel::{Cancelled, Node, Reason};
use crate::primitive::atomic::Ordering::{Acquire, Release};
use crate::thread::SpawnError;

#[derive(Default)]
pub(crate) struct Family {
    newest: Option<TaskPtr>,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct Links {
    newer: Option<TaskPtr>,
    older: Option<TaskPtr>,
}

/// One scope's account of its children, guarded by its owner's `family` lock.
#[derive(Default)]
pub(crate) struct Members(UnsafeCell<Roll>);

#[derive(Default)]
pub(crate) struct Roll {
    pub(crate) pending: usize,
    /// The owner is waiting for `pending` to reach zero.
    pub(crate) awaited: bool,
    pub(crate) closed: bool,
    pub(crate) panic: Option<Box<dyn Any + Send>>,
    pub(crate) unstarted: Option<SpawnError>,
    /// What cut a child's work short with no error.
    pub(crate) incomplete: Option<Cancelled>,
}

impl Members {
    /// # Safety
    ///
    /// `family` must be that of the scope's owner.
    #[inline]
    pub(crate) unsafe fn roll<'a>(&'a self, _family: &'a mut Family) -> &'a mut Roll {
        // SAFETY: the exclusive borrow of the owner's family shows that its lock is held.
        unsafe { &mut *self.0.get() }
    }
}

impl Family {
    pub(crate) fn children(&self) -> impl Iterator<Item = TaskPtr> + '_ {
        std::iter::successors(self.newest, |child| self.links(child).older)
    }

    #[inline]
    fn links(&self, child: &Task) -> Links {
        // SAFETY: `child` is in this family, whose lock is held.
        child.links.with(|links| unsafe { *links })
    }

    #[inline]
    fn edit(&mut self, child: &Task, change: impl FnOnce(&mut Links)) {
        // SAFETY: `child` is in this family, whose lock is held.
        child.links.with_mut(|links| change(unsafe { &mut *links }));
    }

    #[inline]
    fn add(&mut self, child: TaskPtr) {
        let older = self.newest.replace(child);
        self.edit(&child, |links| links.older = older);
        if let Some(older) = older {
            self.edit(&older, |links| links.newer = Some(child));
        }
    }

    #[inline]
    fn remove(&mut self, child: &Task) {
        let Links { newer, older } = self.links(child);
        match newer {
            Some(newer) => self.edit(&newer, |links| links.older = older),
            None => self.newest = older,
        }
        if let Some(older) = older {
            self.edit(&older, |links| links.newer = newer);
        }
    }
}

impl Task {
    /// The node of the scope that forked this task.
    ///
    /// # Safety
    ///
    /// The task must stay unfinished while the result is used (invariant 4).
    #[inline]
    pub(crate) unsafe fn scope(&self) -> Option<&Node> {
        // SAFETY: by the caller's promise.
        unsafe { self.root.parent() }
    }

    /// Enters a new task in `scope`, and returns how many children that now has.
    ///
    /// Returns `None`, and leaves the task out, if the scope has closed.
    #[inline]
    pub(crate) fn join_parent(&self, scope: &Node) -> Option<usize> {
        let mut family = scope.owner.family.lock();
        // SAFETY: this is the family of the scope's owner.
        let roll = unsafe { scope.members().roll(&mut family) };
        if roll.closed {
            return None;
        }
        roll.pending += 1;
        let pending = roll.pending;
        family.add(self.ptr());
        // A canceller sets the hint and then takes this lock, so it finds the child or we see it.
        if scope.owner.interrupted.load(Acquire) {
            self.interrupted.store(true, Release);
        }
        Some(pending)
    }

    /// # Safety
    ///
    /// Called once, as the task finishes. Its scope may be gone as soon as this returns.
    #[inline]
    pub(super) unsafe fn leave_parent(&self, wake: impl FnOnce(&Task)) {
        // SAFETY: the task is still a member.
        let Some(scope) = (unsafe { self.scope() }) else {
            return;
        };
        let owner = scope.owner;
        let mut family = owner.family.lock();
        family.remove(self);
        // SAFETY: this is the family of the scope's owner.
        let roll = unsafe { scope.members().roll(&mut family) };
        roll.pending -= 1;
        // The owner needs the lock to see this, so it is alive for the wake.
        if roll.pending == 0 && roll.awaited {
            wake(&owner);
        }
    }

    /// Cancels the task's scope and lets `record` note why.
    ///
    /// # Safety
    ///
    /// The task must be unfinished.
    pub(super) unsafe fn fail_scope(&self, record: impl FnOnce(&mut Roll)) {
        // SAFETY: by the caller's promise.
        if let Some(scope) = unsafe { self.scope() } {
            let mut family = scope.owner.family.lock();
            // SAFETY: this is the family of the scope's owner.
            record(unsafe { scope.members().roll(&mut family) });
            drop(family);
            scope.cancel(Reason::SiblingFailed);
        }
    }

    /// Wakes this task, and every descendant forked at node `depth` or inside it, to look at its
    /// cancellation again.
    pub(crate) fn interrupt(&self, depth: u32) {
        // Release pairs with the acquire in `Task::cancelled`.
        self.interrupted.store(true, Release);
        self.wake();
        let family = self.family.lock();
        for child in family.children() {
            // SAFETY: a listed child cannot finish while the lock is held.
            if unsafe { child.scope() }.is_some_and(|scope| scope.depth >= depth) {
                child.interrupt_subtree();
            }
        }
    }

    /// Walks without recursion, since the tree may be deeper than the canceller's stack.
    fn interrupt_subtree(&self) {
        let mut later = Vec::new();
        let visit = |task: &Task, later: &mut Vec<TaskRef>| {
            task.interrupted.store(true, Release);
            task.wake();
            later.extend(task.family.lock().children().map(|child| child.retain()));
        };
        visit(self, &mut later);
        while let Some(task) = later.pop() {
            visit(&task, &mut later);
        }
    }
}
