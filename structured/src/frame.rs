//! What both kinds of scope share: opening, starting children, waiting, and leaving early.
//!
//! A scope's state lives on its owner's stack, outside the runtime's bare scope, so children
//! borrow it and nothing depends on a destructor of ours being run.
//!
//! A child is *in time* if the scope was not cancelled when it returned. Only children that are in
//! time decide the result; the values and errors of the others are kept as late ones.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use selvage_runtime::cancel::{self, Cancelled, Reason};
use selvage_runtime::sync::Semaphore;
use selvage_runtime::thread::{self, ScopeBuilder, ScopedJoinHandle, SpawnError};

use crate::error::{Label, echoes};
use crate::{Failure, ScopeError};

pub(crate) struct Frame {
    pub(crate) label: Label,
    /// Set only if it is earlier than the inherited deadline.
    deadline: Option<Instant>,
    slots: Option<Semaphore>,
    /// Set once a cancellation has cost the scope something: a child was late, or never ran.
    interrupted: OnceLock<Cancelled>,
    // Only the owner touches the rest. They are `Sync` so that children can borrow the frame.
    forks: AtomicUsize,
    joined: AtomicBool,
    spawn_error: Mutex<Option<SpawnError>>,
}

impl Frame {
    #[inline]
    pub(crate) fn new(label: Label, deadline: Option<Instant>, limit: Option<usize>) -> Self {
        Self {
            label,
            deadline: deadline.filter(|&own| is_earliest(own)),
            slots: limit.map(Semaphore::new),
            interrupted: OnceLock::new(),
            forks: AtomicUsize::new(0),
            joined: AtomicBool::new(false),
            spawn_error: Mutex::new(None),
        }
    }

    /// Runs `body` in a bare scope. If the body fails without joining, `cause` may give a better
    /// error, such as a child's. It is told whether the body only passed the cancellation on.
    #[inline]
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
            let result = body(control, PhantomData);
            if self.joined.load(Relaxed) {
                result
            } else {
                control.abandon(result, cause)
            }
        })
    }

    /// The error for a scope that `cancelled` cut short.
    pub(crate) fn error_for(&self, cancelled: Cancelled) -> ScopeError {
        match (self.take_spawn_error(), cancelled.reason(), self.deadline) {
            (Some(error), ..) => error,
            (None, Reason::Deadline, Some(_)) => ScopeError::TimedOut,
            (None, ..) => ScopeError::Cancelled(cancelled),
        }
    }

    pub(crate) fn take_spawn_error(&self) -> Option<ScopeError> {
        lock(&self.spawn_error).take().map(ScopeError::Spawn)
    }
}

/// Whether `deadline` comes before the one that the calling thread already has.
pub(crate) fn is_earliest(deadline: Instant) -> bool {
    cancel::deadline().is_none_or(|inherited| deadline < inherited)
}

/// Locks a mutex that is never held across a park or user code.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    /// Counts a fork, and returns its index.
    #[inline]
    pub(crate) fn next_index(self) -> usize {
        let index = self.forks();
        self.frame.forks.store(index + 1, Relaxed);
        index
    }

    #[inline]
    pub(crate) fn forks(self) -> usize {
        self.frame.forks.load(Relaxed)
    }

    /// Starts `child`, or drops it if the scope is cancelled or has just failed for want of a thread.
    #[inline]
    #[track_caller]
    pub(crate) fn start<T: Send + 'scope>(
        self,
        name: Option<Cow<'static, str>>,
        child: impl FnOnce(Self) -> T + Send + 'scope,
    ) -> Option<ScopedJoinHandle<'scope, T>> {
        let slot = match self
            .frame
            .slots
            .as_ref()
            .map(Semaphore::acquire)
            .transpose()
        {
            Ok(slot) => slot,
            Err(cancelled) => {
                self.cancel(cancelled.reason());
                return None;
            }
        };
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
            lock(&self.frame.spawn_error).get_or_insert(error);
            self.cancel(Reason::SiblingFailed);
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

    /// Waits for every child and resumes a child's panic. Returns what interrupted the scope.
    #[inline]
    pub(crate) fn join(self) -> Option<Cancelled> {
        if self.forks() == 0 {
            self.observe();
        }
        self.frame.joined.store(true, Relaxed);
        if let Err(error) = self.bare.join() {
            lock(&self.frame.spawn_error).get_or_insert(error);
            self.frame
                .interrupted
                .get_or_init(|| Cancelled::new(Reason::SiblingFailed));
        }
        self.frame.interrupted.get().copied()
    }

    /// Closes a scope whose body returned `result` without joining.
    #[cold]
    fn abandon<R, E: Failure>(
        self,
        result: Result<R, E>,
        cause: impl FnOnce(bool) -> Option<E>,
    ) -> Result<R, E> {
        let cancelled = self.observe();
        self.cancel(Reason::Explicit);
        self.join();
        let label = &self.frame.label;
        let error = match result {
            Ok(value) if self.forks() == 0 => return Ok(value),
            Ok(_) => panic!(
                "{label} returned Ok without joining its children, which were cancelled: \
                 call `scope.join()?` before returning"
            ),
            Err(error) => error,
        };
        // The owner is cancelled with its children, so its error may be a symptom, not the cause.
        let echo = cancelled.filter(|&cancelled| echoes(&error, cancelled));
        match (cause(echo.is_some()), echo) {
            (Some(first), Some(_)) => Err(first),
            (Some(first), None) => {
                label.log_unread(None, &error);
                Err(first)
            }
            (None, Some(cancelled)) => match self.frame.error_for(cancelled) {
                ScopeError::Cancelled(_) => Err(error),
                own => Err(own.into()),
            },
            (None, None) => Err(error),
        }
    }
}

struct CancelOnDrop<'scope>(Control<'scope>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel(Reason::SiblingFailed);
    }
}
