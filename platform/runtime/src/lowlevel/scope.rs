//! The bare scope: children borrow, share one cancellation, and are always awaited.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use selvage_scoped::raw::{self, Chain};

use super::{Handle, ScopedJoinHandle};
use crate::core::cancel::{Cancelled, Origin, Reason};
use crate::core::carrier::{Runnable, Scheduler};
use crate::core::clock::Nanos;
use crate::core::park;
use crate::core::spawn::{self, Destination, Options};
use crate::core::task::{self, Node, On, ScopeState, SpawnError};

/// Opens a scope whose threads may borrow from the caller, and waits for them all before returning.
///
/// This is the bare form that `selvage::scope` is built on: it knows nothing of errors. If `f`
/// panics, the children are cancelled and awaited first. If a child panics, the scope is cancelled
/// and the panic resumes here. A child that gets no stack is an error from [`Scope::join`], or else
/// a panic here.
///
/// ```
/// # use selvage_runtime as selvage;
/// let mut halves = [0, 0];
/// selvage::thread::scope(|scope| {
///     halves.iter_mut().try_for_each(|half| scope.spawn(|| *half = 21).map(drop))
/// })?;
/// assert_eq!(halves, [21, 21]);
/// # anyhow::Ok(())
/// ```
#[inline]
#[track_caller]
pub fn scope<'env, T>(f: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
    ScopeBuilder::new().run(f)
}

/// Opens a [`scope`] with a name or a deadline.
#[derive(Clone, Debug)]
#[must_use]
pub struct ScopeBuilder {
    name: Cow<'static, str>,
    deadline: Option<Instant>,
}

impl Default for ScopeBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl ScopeBuilder {
    /// A scope called "scope", with no deadline of its own.
    #[inline]
    pub fn new() -> Self {
        Self {
            name: Cow::Borrowed("scope"),
            deadline: None,
        }
    }

    /// The name that dumps and pinning reports show.
    #[inline]
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = name.into();
        self
    }

    /// Cancels the body and the children at `deadline`, unless an earlier one is in force.
    #[inline]
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Opens the scope and runs `f` in it.
    #[inline]
    #[track_caller]
    pub fn run<'env, T>(self, f: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
        let state = ScopeState::new(self.name);
        let scope = Scope {
            node: task::current()
                .node()
                .for_scope(self.deadline.into(), &state),
            chain: raw::current(),
            _lifetimes: PhantomData,
        };
        let _entered = scope.node.enter();
        // Caught rather than left to a destructor, which would park while the OS thread unwinds.
        let result = catch_unwind(AssertUnwindSafe(|| f(&scope)));
        if result.is_err() {
            scope.cancel(Reason::Panicking);
        }
        let (childs_panic, unstarted) = scope.close();
        match (result, childs_panic, unstarted) {
            (Ok(value), None, None) => value,
            (_, Some(payload), _) | (Err(payload), None, _) => resume_unwind(payload),
            (_, _, Some(error)) => {
                panic!("{error}; call `join` on the scope to get this as an error")
            }
        }
    }
}

/// An open [`scope`]. Its body and its children run under its cancellation and deadline.
pub struct Scope<'scope, 'env: 'scope> {
    node: Node,
    chain: Chain,
    /// `'scope` is invariant, so a child cannot borrow from the body. `'env` only bounds it.
    _lifetimes: PhantomData<(&'scope mut &'scope (), &'env ())>,
}

// SAFETY: the node is atomic, its record of children is locked, and the values in the chain are `Sync`.
unsafe impl Sync for Scope<'_, '_> {}

impl<'scope> Scope<'scope, '_> {
    /// Makes a child of `runtime` that gets no stack and no carrier. Give the [`Runnable`] to an OS
    /// thread. The child borrows, inherits and is cancelled as any other, and dumps say that it was
    /// spawned at `site`. It panics where [`spawn`](Self::spawn) does.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::lowlevel::Handle;
    /// use selvage::thread;
    /// use std::panic::Location;
    ///
    /// let word = String::from("selvage");
    /// let length = thread::scope(|scope| {
    ///     let count = || word.len();
    ///     let (child, runnable) = scope.prepare(&Handle::current(), "count", Location::caller(), count)?;
    ///     std::thread::spawn(|| runnable.run());
    ///     anyhow::Ok(child.join()?)
    /// })?;
    /// assert_eq!(length, 7);
    /// # anyhow::Ok(())
    /// ```
    #[track_caller]
    pub fn prepare<F, T>(
        &'scope self,
        runtime: &Handle,
        name: impl Into<Cow<'static, str>>,
        site: &'static Location<'static>,
        f: F,
    ) -> Result<(ScopedJoinHandle<'scope, T>, Runnable), SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let options = Options {
            name: Some(name.into()),
            site,
            stack_size: None,
            destination: Destination::OsThread,
        };
        let child = self.admit_child()?.spawn(&runtime.0, options, f)?;
        // SAFETY: that destination leaves the task in no queue.
        let runnable = unsafe { Runnable::new(child.thread().0.ptr(), &runtime.0, None) };
        Ok((child, runnable))
    }

    #[track_caller]
    #[inline]
    pub(crate) fn admit_child(&'scope self) -> Result<Admission<'scope>, Cancelled> {
        assert!(
            raw::current() == self.chain,
            "structure violation: a scoped value was bound after this scope opened, and the child \
             could outlive it; bind it outside the scope or inside the child"
        );
        if std::thread::panicking() {
            self.cancel(Reason::Panicking);
        }
        let admission = Admission((&self.node, self.chain), PhantomData);
        match self.cancelled() {
            None => Ok(admission),
            Some(cancelled) => {
                admission.refuse();
                Err(cancelled)
            }
        }
    }

    /// How many children it has been asked to start, whether or not they started.
    #[inline]
    pub fn spawned(&self) -> usize {
        self.node.state().spawned.load(Relaxed)
    }

    /// Whether [`join`](Self::join) has closed it.
    #[inline]
    pub fn is_joined(&self) -> bool {
        self.node.state().closed.load(Relaxed)
    }

    /// Cancels the scope because a child could not start, as a child that gets no stack does.
    /// [`join`](Self::join) returns the first such error. After that, this does nothing.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::thread::{self, SpawnError};
    ///
    /// thread::scope(|scope| {
    ///     scope.fail(SpawnError::Closed);
    ///     assert!(scope.spawn(|| ()).is_err() && scope.join().is_err());
    ///     assert_eq!((scope.spawned(), scope.is_joined()), (1, true));
    /// });
    /// ```
    #[cold]
    pub fn fail(&self, error: SpawnError) {
        self.node.fail(error);
    }

    /// Cancels the children, and the body until it joins. The first reason stays. Never parks.
    #[inline]
    pub fn cancel(&self, reason: Reason) {
        self.node.cancel(reason);
    }

    /// The scope's cancellation, if any: by itself, from outside, or by a deadline.
    /// After [`join`](Self::join), the one that it had then.
    #[inline]
    pub fn cancelled(&self) -> Option<Cancelled> {
        self.node.cancelled()
    }

    /// The [origin](Cancelled::origin) of what this scope's own deadline or
    /// [`cancel`](Self::cancel) cancels.
    pub fn origin(&self) -> Origin {
        self.node.origin()
    }

    /// Parks until every child has ended, then closes the scope. Cancellation does not cut it short.
    ///
    /// The rest of the body is free of this scope's own cancellation and deadline. The error says
    /// that a child could get no stack, which cancelled the scope.
    ///
    /// # Panics
    ///
    /// With a child's panic, or if the caller is not the thread that opened the scope.
    #[track_caller]
    #[inline]
    pub fn join(&self) -> Result<(), SpawnError> {
        assert!(
            self.node.owner.id == task::current().id,
            "only the thread that opened a scope can join it"
        );
        let (panic, unstarted) = self.close();
        self.node.retire();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
        unstarted.map_or(Ok(()), Err)
    }

    /// For the owner: waits for the children, refuses new ones, and takes what went wrong.
    #[inline]
    fn close(&self) -> (Option<Box<dyn Any + Send>>, Option<SpawnError>) {
        let owner = self.node.owner;
        loop {
            let ended = self.node.with_children(|children| {
                children.awaited = children.pending > 0;
                if children.awaited {
                    return None;
                }
                self.node.state().closed.store(true, Relaxed);
                let failures = (children.panic.take(), children.unstarted.take());
                Some((failures, children.incomplete.take()))
            });
            if let Some((failures, incomplete)) = ended {
                incomplete
                    .into_iter()
                    .for_each(|mark| owner.mark_incomplete(mark));
                return failures;
            }
            park::block(&owner, &On::new("scope join"), Nanos::NEVER);
        }
    }
}

/// Leave to start one child in a scope. `'scope` is invariant, as in the scope itself.
pub(crate) struct Admission<'scope>(
    pub(crate) spawn::Parent<'scope>,
    PhantomData<&'scope mut &'scope ()>,
);

impl<'scope> Admission<'scope> {
    #[inline]
    pub(crate) fn spawn<F, T>(
        self,
        scheduler: &Arc<Scheduler>,
        options: Options,
        f: F,
    ) -> Result<ScopedJoinHandle<'scope, T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        // SAFETY: the bounds make the borrows outlive the scope, and the handle is for `f`'s output.
        unsafe {
            spawn::spawn(scheduler, options, Some(self.0), f, |task| {
                ScopedJoinHandle::new(task)
            })
        }
    }

    pub(crate) fn refuse(&self) {
        self.0.0.count_refusal();
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut scope = f.debug_struct("Scope");
        scope
            .field("name", &self.node.state().name)
            .finish_non_exhaustive()
    }
}
