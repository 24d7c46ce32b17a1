//! The tree of threads. Each task lists the children of all its open scopes under one lock.
//!
//! Locks are taken from parent to child only.

use std::any::Any;
use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{Node, SpawnError, Task, TaskPtr, TaskRef};
use crate::core::cancel::{Cancelled, Reason};
use crate::primitive::atomic::Ordering::{Acquire, Relaxed, Release};

#[derive(Default)]
pub(super) struct Family {
    newest: Option<TaskPtr>,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Links {
    newer: Option<TaskPtr>,
    older: Option<TaskPtr>,
}

/// What a scope's node points to: its name, and the one record of its children.
///
/// The owner's `family` lock guards every write. The atomics may be read without it. It has cache
/// lines to itself, since children change it while their siblings read the node.
#[repr(align(64))]
pub(crate) struct ScopeState {
    pub(crate) name: Cow<'static, str>,
    /// How many children were asked for, started or not.
    pub(crate) spawned: AtomicUsize,
    pub(crate) closed: AtomicBool,
    children: UnsafeCell<Children>,
}

#[derive(Default)]
pub(crate) struct Children {
    pub(crate) pending: usize,
    /// The owner is waiting for `pending` to reach zero.
    pub(crate) awaited: bool,
    pub(crate) panic: Option<Box<dyn Any + Send>>,
    pub(crate) unstarted: Option<SpawnError>,
    /// What cut a child's work short with no error.
    pub(crate) incomplete: Option<Cancelled>,
}

impl ScopeState {
    #[inline]
    pub(crate) fn new(name: Cow<'static, str>) -> Self {
        Self {
            name,
            spawned: 0.into(),
            closed: false.into(),
            children: UnsafeCell::default(),
        }
    }

    #[inline]
    fn count_spawn(&self) {
        self.spawned.store(self.spawned.load(Relaxed) + 1, Relaxed);
    }
}

/// These are for a scope's node.
impl Node {
    #[inline]
    pub(crate) fn state(&self) -> &ScopeState {
        self.scope().expect("only scopes have children")
    }

    /// Calls `f` under the owner's lock, so it must not park or run a user's code.
    #[inline]
    pub(crate) fn with_children<T>(&self, f: impl FnOnce(&mut Children) -> T) -> T {
        self.with_family(|_, children| f(children))
    }

    /// Cancels an open scope because a child could not start. The first error is kept.
    #[cold]
    pub(crate) fn fail(&self, error: SpawnError) {
        // A spare error is dropped outside the lock.
        let mut error = Some(error);
        self.with_children(|children| {
            if children.unstarted.is_none() && !self.state().closed.load(Relaxed) {
                children.unstarted = error.take();
            }
        });
        self.cancel(Reason::SiblingFailed);
    }

    /// Counts a child that was refused before it had a record.
    #[cold]
    pub(crate) fn count_refusal(&self) {
        self.with_children(|_| self.state().count_spawn());
    }

    #[inline]
    fn with_family<T>(&self, f: impl FnOnce(&mut Family, &mut Children) -> T) -> T {
        let mut family = self.owner.family.lock();
        // SAFETY: that lock guards the record.
        f(&mut family, unsafe { &mut *self.state().children.get() })
    }
}

impl Family {
    fn children(&self) -> impl Iterator<Item = TaskPtr> + '_ {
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
        scope.with_family(|family, children| {
            scope.state().count_spawn();
            if scope.state().closed.load(Relaxed) {
                return None;
            }
            children.pending += 1;
            family.add(self.ptr());
            // A canceller sets the hint and then takes this lock, so it finds the child or we see it.
            if scope.owner.interrupted.load(Acquire) {
                self.interrupted.store(true, Release);
            }
            Some(children.pending)
        })
    }

    /// Calls `each` with every unfinished child and its scope, newest first, under the lock.
    pub(crate) fn for_each_child(&self, mut each: impl FnMut(&Task, &Node)) {
        for child in self.family.lock().children() {
            // SAFETY: a listed child cannot finish while the lock is held.
            each(
                &child,
                unsafe { child.scope() }.expect("a child has a scope"),
            );
        }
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
        // Not `with_family`: the scope may be gone as soon as the lock is free, so no reference
        // to it may be an argument then.
        let mut family = owner.family.lock();
        family.remove(self);
        // SAFETY: that lock guards the record.
        let children = unsafe { &mut *scope.state().children.get() };
        children.pending -= 1;
        // The owner needs the lock to see this, so it is alive for the wake.
        if children.pending == 0 && children.awaited {
            wake(&owner);
        }
    }

    /// Cancels the task's scope and lets `record` note why.
    ///
    /// # Safety
    ///
    /// The task must be unfinished.
    pub(super) unsafe fn fail_scope(&self, record: impl FnOnce(&mut Children)) {
        // SAFETY: by the caller's promise.
        if let Some(scope) = unsafe { self.scope() } {
            scope.with_children(record);
            scope.cancel(Reason::SiblingFailed);
        }
    }

    /// Wakes this task, and every descendant forked at node `depth` or inside it, to look at its
    /// cancellation again.
    pub(super) fn interrupt_from(&self, depth: u32) {
        // Release pairs with the acquire in `Task::check_marks`.
        self.interrupted.store(true, Release);
        self.wake();
        self.for_each_child(|child, scope| {
            if scope.depth >= depth {
                child.interrupt_subtree();
            }
        });
    }

    /// Walks without recursion, since the tree may be deeper than the canceller's stack.
    fn interrupt_subtree(&self) {
        let mut later = Vec::new();
        let visit = |task: &Task, later: &mut Vec<TaskRef>| {
            task.interrupted.store(true, Release);
            task.wake();
            task.for_each_child(|child, _| later.push(child.retain()));
        };
        visit(self, &mut later);
        while let Some(task) = later.pop() {
            visit(&task, &mut later);
        }
    }
}
