//! The bare scope: children borrow, share one cancellation, and are always awaited.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use selvage_scoped::raw::{self, Chain};

use super::{Builder, ScopedJoinHandle, SpawnError};
use crate::cancel::{self, Cancelled, Node, Origin, Reason};
use crate::context;
use crate::task::Members;
use crate::time::Nanos;
use crate::wait::{self, On};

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
        let state = ScopeState {
            name: self.name,
            members: Members::default(),
        };
        let scope = Scope {
            node: Node::for_scope(context::current(), self.deadline.into(), &state),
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
            (_, Some(payload), _) | (Err(payload), None, _) => resume(payload),
            (_, _, Some(error)) => {
                panic!("{error}; call `join` on the scope to get this as an error")
            }
        }
    }
}

#[cold]
fn resume(payload: Box<dyn Any + Send>) -> ! {
    context::current().own.unwinding.set(true);
    resume_unwind(payload)
}

/// What a scope's node points to.
pub(crate) struct ScopeState {
    pub(crate) name: Cow<'static, str>,
    pub(crate) members: Members,
}

/// An open [`scope`]. Its body and its children run under its cancellation and deadline.
pub struct Scope<'scope, 'env: 'scope> {
    node: Node,
    chain: Chain,
    /// `'scope` is invariant, so a child cannot borrow from the body. `'env` only bounds it.
    _lifetimes: PhantomData<(&'scope mut &'scope (), &'env ())>,
}

// SAFETY: the node is atomic, the members are locked, and the values in the chain are `Sync`.
unsafe impl Sync for Scope<'_, '_> {}

impl<'scope> Scope<'scope, '_> {
    /// Starts a child, which inherits the scope's scoped values and the caller's `tracing` span.
    ///
    /// It never parks, but yields once in every 256 children. Once this has returned `Ok`, `f` runs
    /// even if the scope is cancelled first, unless no stack can be had for it.
    ///
    /// # Panics
    ///
    /// If a scoped value was bound after the scope opened, since the child could outlive it.
    #[track_caller]
    #[inline]
    pub fn spawn<F, T>(&'scope self, f: F) -> Result<ScopedJoinHandle<'scope, T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        Builder::new().spawn_scoped(self, f)
    }

    #[track_caller]
    #[inline]
    pub(super) fn prepare_fork(&self) -> Result<(&Node, Chain), Cancelled> {
        assert!(
            raw::current() == self.chain,
            "structure violation: a scoped value was bound after this scope opened, and the child \
             could outlive it; bind it outside the scope or inside the child"
        );
        if std::thread::panicking() && context::current().is_unwinding() {
            self.cancel(Reason::Panicking);
        }
        self.cancelled().map_or(Ok((&self.node, self.chain)), Err)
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
            self.node.owner.id == wait::current_id(),
            "only the thread that opened a scope can join it"
        );
        let (panic, unstarted) = self.close();
        self.node.retire();
        if let Some(payload) = panic {
            resume(payload);
        }
        unstarted.map_or(Ok(()), Err)
    }

    /// For the owner: waits for the children, refuses new ones, and takes what went wrong.
    #[inline]
    fn close(&self) -> (Option<Box<dyn Any + Send>>, Option<SpawnError>) {
        let owner = self.node.owner;
        loop {
            let mut family = owner.family.lock();
            // SAFETY: this is the family of the scope's owner.
            let roll = unsafe { self.node.members().roll(&mut family) };
            if roll.pending == 0 {
                roll.closed = true;
                let failures = (roll.panic.take(), roll.unstarted.take());
                let incomplete = roll.incomplete.take();
                drop(family);
                if let Some(cancelled) = incomplete {
                    cancel::mark_incomplete(cancelled);
                }
                return failures;
            }
            roll.awaited = true;
            drop(family);
            wait::block(&owner, &On::new("scope join"), Nanos::NEVER);
        }
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut scope = f.debug_struct("Scope");
        scope
            .field("name", &self.node.scope_name())
            .finish_non_exhaustive()
    }
}
