//! What both kinds of scope share: opening, starting children, waiting, and leaving early.
//!
//! A scope's state lives on its owner's stack, outside the runtime's bare scope, so children
//! borrow it and nothing depends on a destructor of ours being run.
//!
//! A child is *in time* if the scope was not cancelled when it returned. Only children that are in
//! time decide the result; the values and errors of the others are kept as late ones.
//!
//! An `Ok` does not count if the scope's cancellation, or one from outside, ended a loop that made
//! it. A timeout or token inside the work is the work's own affair, and its mark is passed up.

use std::any::Any;
use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::time::Instant;

use selvage_runtime::cancel::{self, Cancelled, Reason};
use selvage_runtime::sync::Semaphore;
use selvage_runtime::thread::{self, ScopeBuilder, ScopedJoinHandle, SpawnError};
use selvage_runtime::time;

use crate::cause::Cause;
use crate::error::Label;
use crate::{Failure, ScopeError};

pub(crate) struct Frame {
    pub(crate) label: Label,
    deadline: Option<Instant>,
    slots: Option<Semaphore>,
    /// Set once a cancellation has cost the scope something: a child was late, or never ran.
    interrupted: OnceLock<Cancelled>,
}

impl Frame {
    #[inline]
    pub(crate) fn new(label: Label, deadline: Option<Instant>, limit: Option<usize>) -> Self {
        Self {
            label,
            deadline,
            slots: limit.map(Semaphore::new),
            interrupted: OnceLock::new(),
        }
    }

    /// Runs `body` in a bare scope. If the body fails without joining, `cause` may give a better
    /// error, such as a child's. It is told whether the cancellation caused the body's.
    #[inline]
    #[track_caller]
    pub(crate) fn open<'frame, R, E: Failure>(
        &'frame self,
        body: impl for<'scope> FnOnce(Control<'scope>, Outlives<'scope, 'frame>) -> Result<R, E>,
        cause: impl FnOnce(bool) -> Option<E>,
    ) -> Result<R, E> {
        let mut builder = ScopeBuilder::new();
        if let Some(name) = &self.label.name {
            builder = builder.name(name.clone());
        }
        if let Some(deadline) = self.deadline {
            builder = builder.deadline(deadline);
        }
        builder.run(|bare: &thread::Scope<'_, 'frame>| {
            let control = Control { bare, frame: self };
            let (result, cut_short) = cancel::track(|| body(control, PhantomData));
            let joined = bare.is_joined();
            match (result, cut_short) {
                (Ok(value), None) if joined || control.forks() == 0 => Ok(value),
                (Ok(_), _) if !joined && control.forks() > 0 => control.forgot_to_join(),
                (Ok(value), cut_short) => match cut_short.and_then(|mark| control.claim(mark)) {
                    Some(cancelled) => Err(control.error_for(cancelled).into()),
                    None => Ok(value),
                },
                (Err(error), _) if joined => Err(error),
                (Err(error), _) => Err(control.abandon(error, cause)),
            }
        })
    }

    /// Makes `own` the error, keeping `error` as its cause where the type allows that.
    fn replace<E: Failure>(&self, mut error: E, own: ScopeError) -> E {
        let Some(slot) = (&mut error as &mut dyn Any).downcast_mut::<anyhow::Error>() else {
            self.label.log_unread(None, &error);
            return own.into();
        };
        let placeholder = ScopeError::TimedOut.into();
        *slot = std::mem::replace(slot, placeholder).context(own);
        error
    }
}

/// Runs a child's closure, which fails if a cancellation from outside it cut a loop short.
#[inline]
pub(crate) fn run_child<T, E: Failure>(child: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let (result, cut_short) = cancel::track(child);
    let value = result?;
    cancel::propagate_incomplete(cut_short).map_err(ScopeError::Cancelled)?;
    Ok(value)
}

/// Tells the compiler that `'env` outlives `'scope`.
pub(crate) type Outlives<'scope, 'env> = PhantomData<&'scope &'env ()>;

/// Ties a value to exactly one scope, by making `'scope` invariant.
pub(crate) type Brand<'scope> = PhantomData<fn(&'scope ()) -> &'scope ()>;

/// Neither `Send` nor `Sync`. The compiler quotes the trait's name to whoever tries.
pub(crate) type OwnerOnly = PhantomData<dyn OnlyTheOwnerThreadCanForkOrJoin>;

pub(crate) trait OnlyTheOwnerThreadCanForkOrJoin {}

/// An open scope, as its owner and children hold it.
#[derive(Clone, Copy)]
pub(crate) struct Control<'scope> {
    bare: &'scope thread::Scope<'scope, 'scope>,
    pub(crate) frame: &'scope Frame,
}

impl<'scope> Control<'scope> {
    /// How many forks there have been, which is also the index of the next.
    #[inline]
    pub(crate) fn forks(self) -> usize {
        self.bare.spawned()
    }

    /// Starts `child`, or drops it if the scope is cancelled or has just failed for want of a thread.
    #[inline]
    #[track_caller]
    pub(crate) fn start<T: Send + 'scope>(
        self,
        name: Option<Cow<'static, str>>,
        child: impl FnOnce(Self) -> T + Send + 'scope,
    ) -> Option<ScopedJoinHandle<'scope, T>> {
        // With no slot the scope is cancelled, so it counts the child and refuses it.
        let slot = self.frame.slots.as_ref().map(Semaphore::acquire);
        let slot = slot.and_then(|slot| slot.map_err(|why| self.cancel(why.reason())).ok());
        let child = move || {
            // A child that fails or panics cancels the scope before the owner can reuse its slot.
            let _slot = slot;
            let unwinding = CancelOnDrop(self);
            let value = child(self);
            std::mem::forget(unwinding);
            value
        };
        let started = match name {
            Some(name) => thread::Builder::new()
                .name(name)
                .spawn_scoped(self.bare, child),
            None => self.bare.spawn(child),
        };
        started.map_err(|error| self.not_started(error)).ok()
    }

    #[cold]
    fn not_started(self, error: SpawnError) {
        if let SpawnError::Cancelled(cancelled) = error {
            self.cancel(cancelled.reason());
        } else {
            self.bare.fail(error);
            self.observe();
        }
    }

    /// Cancels the scope and marks it interrupted. An earlier reason stays.
    pub(crate) fn cancel(self, reason: Reason) {
        self.bare.cancel(reason);
        self.observe();
    }

    /// The scope's cancellation. Whoever sees it acts on it, so seeing it interrupts the scope.
    #[inline]
    pub(crate) fn observe(self) -> Option<Cancelled> {
        let cancelled = self.bare.cancelled()?;
        Some(*self.frame.interrupted.get_or_init(|| cancelled))
    }

    /// Waits for every child and resumes a child's panic. Returns what interrupted the scope, and
    /// the error of a child that could not start.
    #[inline]
    pub(crate) fn join(self) -> (Option<Cancelled>, Option<ScopeError>) {
        if let Some(cancelled) = cancel::take_incomplete().and_then(|mark| self.claim(mark)) {
            self.cancel(cancelled.reason());
        }
        if self.forks() == 0 {
            self.observe();
        }
        let unstarted = self.bare.join().err().map(ScopeError::Spawn);
        if unstarted.is_some() {
            let failed = Cancelled::new(Reason::SiblingFailed);
            let _ = self.frame.interrupted.set(failed);
        }
        (self.frame.interrupted.get().copied(), unstarted)
    }

    /// The error for a scope that `cancelled` cut short.
    pub(crate) fn error_for(self, cancelled: Cancelled) -> ScopeError {
        // A fork that gives up waiting for a slot cancels the scope for its own deadline.
        let due = self.frame.deadline.is_some_and(|at| at <= time::now());
        match due && cancelled.reason() == Reason::Deadline && self.caused(cancelled) {
            true => ScopeError::TimedOut,
            false => ScopeError::Cancelled(cancelled),
        }
    }

    fn caused(self, cancelled: Cancelled) -> bool {
        cancelled.origin() == Some(self.bare.origin())
    }

    /// Returns the owner's mark of incomplete work if it fails this scope, or else puts it back.
    #[cold]
    fn claim(self, mark: Cancelled) -> Option<Cancelled> {
        match self.caused(mark) {
            true => Some(mark),
            false => cancel::propagate_incomplete(Some(mark)).err(),
        }
    }

    #[cold]
    fn forgot_to_join(self) -> ! {
        self.cancel(Reason::Explicit);
        self.join();
        panic!(
            "{} returned Ok without joining its children, which were cancelled: \
             call `scope.join()?` before returning",
            self.frame.label
        )
    }

    /// Closes a scope whose body returned `error` without joining, and returns the scope's error.
    #[cold]
    fn abandon<E: Failure>(self, error: E, cause: impl FnOnce(bool) -> Option<E>) -> E {
        let cancelled = self.observe();
        // The owner is cancelled with its children, so its error may be a symptom, not the cause.
        let owners = Cause::of(&error, cancelled);
        let mut unstarted = None;
        if self.forks() > 0 {
            self.cancel(Reason::Explicit);
            unstarted = self.join().1;
        }
        let label = &self.frame.label;
        if let Some(first) = cause(owners != Cause::Own) {
            match owners {
                Cause::Own => label.log_unread(None, &error),
                Cause::Wrapped => label.log_cancelled(None, &error),
                Cause::Bare => {}
            }
            return first;
        }
        let own = cancelled.map(|cancelled| unstarted.unwrap_or_else(|| self.error_for(cancelled)));
        match (own, owners) {
            (None | Some(ScopeError::Cancelled(_)), _) | (_, Cause::Own) => error,
            (Some(own), Cause::Bare) => own.into(),
            (Some(own), Cause::Wrapped) => self.frame.replace(error, own),
        }
    }
}

struct CancelOnDrop<'scope>(Control<'scope>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel(Reason::SiblingFailed);
    }
}
