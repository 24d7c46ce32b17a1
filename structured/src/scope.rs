//! The default scope: children of any types, which must all succeed.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::{fmt, mem};

use selvage_runtime::cancel::Reason;
use selvage_runtime::lowlevel::lock;
use selvage_runtime::thread::ScopedJoinHandle;

use crate::Failure;
use crate::cause::Cause;
use crate::error::Label;
use crate::frame::{Brand, Control, Frame, Outlives, OwnerOnly, run_child};

#[inline]
#[track_caller]
pub(crate) fn open<'env, R, E: Failure>(
    frame: &Frame,
    body: impl for<'scope> FnOnce(Scope<'scope, 'env, E>) -> Result<R, E>,
) -> Result<R, E> {
    let errors = Errors {
        label: &frame.label,
        recorded: Mutex::new(Recorded {
            first: None,
            late: Vec::new(),
        }),
    };
    frame.open(
        |control, _| {
            body(Scope {
                control,
                errors: &errors,
                env: PhantomData,
                owner: PhantomData,
            })
        },
        |_| lock(&errors.recorded).first.take().map(|(_, error)| error),
    )
}

/// The owner's side of an open [`scope`](crate::scope()).
///
/// Children may borrow anything that lives for `'env`, which is anything declared before the scope.
pub struct Scope<'scope, 'env: 'scope, E: Failure = anyhow::Error> {
    control: Control<'scope>,
    errors: &'scope Errors<'scope, E>,
    env: Outlives<'scope, 'env>,
    owner: OwnerOnly,
}

impl<'scope, E: Failure> Scope<'scope, '_, E> {
    /// Runs `child` on a new thread, which inherits scoped values, the deadline and the `tracing`
    /// span. Keep the handle to [take](Joined::take) the value after the join.
    ///
    /// It parks only at the scope's [limit](crate::Builder::limit). In a cancelled scope, `child` is
    /// dropped without running.
    ///
    /// # Panics
    ///
    /// If a scoped value was bound after the scope opened. Bind it around the scope, or in `child`.
    #[inline]
    #[track_caller]
    pub fn fork<T: Send + 'scope>(
        &self,
        child: impl FnOnce() -> Result<T, E> + Send + 'scope,
    ) -> Fork<'scope, T> {
        self.start(None, child)
    }

    /// As [`fork`](Self::fork), with a name for dumps and panics.
    #[track_caller]
    pub fn fork_named<T: Send + 'scope>(
        &self,
        name: impl Into<Cow<'static, str>>,
        child: impl FnOnce() -> Result<T, E> + Send + 'scope,
    ) -> Fork<'scope, T> {
        self.start(Some(name.into()), child)
    }

    /// As [`fork`](Self::fork), for a child with no value. One that loops for ever, or can only
    /// fail, then needs no type annotation.
    #[inline]
    #[track_caller]
    pub fn fork_unit(&self, child: impl FnOnce() -> Result<(), E> + Send + 'scope) {
        self.start(None, child);
    }

    /// Parks until every child has ended, and returns the first failure if there was one.
    ///
    /// A cancellation ends the wait only by ending the children. Once this returns, the owner is
    /// free of the scope's cancellation and deadline. Later errors are logged; to read them, or to
    /// undo what did succeed, use [`settle`](Self::settle).
    #[inline]
    pub fn join(self) -> Result<Joined<'scope>, E> {
        self.settle().map_err(Failed::into_error)
    }

    /// As [`join`](Self::join), with no values to take, so it can be the body's last expression.
    ///
    /// ```
    /// # use selvage_structured as selvage;
    /// let audited = selvage::scope(|scope| {
    ///     scope.fork_unit(|| anyhow::bail!("the books do not balance"));
    ///     scope.join_unit()
    /// });
    /// assert!(audited.is_err());
    /// ```
    #[inline]
    pub fn join_unit(self) -> Result<(), E> {
        self.join().map(drop)
    }

    /// As [`join`](Self::join), but a failure keeps everything that the other children produced.
    ///
    /// ```
    /// # use selvage_structured as selvage;
    /// # use anyhow::anyhow;
    /// let mut released = None;
    /// let placed = selvage::scope(|scope| {
    ///     let stock = scope.fork(|| Ok("reservation 17"));
    ///     let charge = scope.fork(|| Err::<u64, _>(anyhow!("card declined")));
    ///     match scope.settle() {
    ///         Ok(joined) => Ok((joined.take(stock), joined.take(charge))),
    ///         Err(failed) => {
    ///             released = failed.take(stock);
    ///             Err(failed.into_error())
    ///         }
    ///     }
    /// });
    /// assert_eq!(placed.unwrap_err().to_string(), "card declined");
    /// assert_eq!(released, Some("reservation 17"));
    /// ```
    #[inline]
    pub fn settle(self) -> Result<Joined<'scope>, Failed<'scope, E>> {
        let (Some(cancelled), unstarted) = self.control.join() else {
            return Ok(Joined(PhantomData));
        };
        let first = lock(&self.errors.recorded).first.take();
        let own = || unstarted.unwrap_or_else(|| self.control.error_for(cancelled));
        Err(Failed {
            error: first.map_or_else(|| own().into(), |(_, error)| error),
            errors: self.errors,
            brand: PhantomData,
        })
    }

    /// Cancels the children, and the owner until it joins. The join then fails.
    pub fn cancel(&self) {
        self.control.cancel(Reason::Explicit);
    }

    /// Whether the scope is cancelled, so that a loop can stop forking. Once this has returned
    /// `true`, the join fails.
    pub fn is_cancelled(&self) -> bool {
        self.control.observe().is_some()
    }

    #[inline]
    #[track_caller]
    fn start<T: Send + 'scope>(
        &self,
        name: Option<Cow<'static, str>>,
        child: impl FnOnce() -> Result<T, E> + Send + 'scope,
    ) -> Fork<'scope, T> {
        let (control, errors) = (self.control, self.errors);
        let index = control.forks();
        let thread = control.start(name, move |control| match run_child(child) {
            Ok(value) => {
                control.observe();
                Some(value)
            }
            Err(error) => {
                errors.record(control, index, error);
                None
            }
        });
        Fork {
            thread,
            brand: PhantomData,
        }
    }
}

/// A child of a [`Scope`]. Exchange it for the child's value with [`Joined::take`].
///
/// Dropping it discards the value; the child still runs, and its failure still counts.
pub struct Fork<'scope, T> {
    thread: Option<ScopedJoinHandle<'scope, Option<T>>>,
    brand: Brand<'scope>,
}

mod hint {
    /// Has no implementations.
    #[diagnostic::on_unimplemented(
        message = "a fork cannot be joined on its own",
        label = "join the scope instead",
        note = "write `let joined = scope.join()?;` and then `joined.take(fork)`"
    )]
    pub trait JoinTheScopeInstead {}
}

impl<T> Fork<'_, T> {
    /// A fork is not joined on its own, so a call of this does not compile. The error says what to
    /// write instead: [`Scope::join`], and then [`Joined::take`].
    ///
    /// ```compile_fail,E0277
    /// # use selvage_structured as selvage;
    /// let answer = selvage::scope(|scope| Ok(scope.fork(|| Ok(42_u8)).join()?));
    /// ```
    pub fn join(self) -> Result<T, std::convert::Infallible>
    where
        T: hint::JoinTheScopeInstead,
    {
        unreachable!("no type satisfies the bound")
    }

    /// Called only after the scope's join, so it does not park.
    #[inline]
    fn into_value(self) -> Option<T> {
        self.thread?.join().ok()?
    }
}

/// Proof that every child of a [`Scope`] succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Joined<'scope>(Brand<'scope>);

impl<'scope> Joined<'scope> {
    /// The value that `fork` returned.
    #[inline]
    pub fn take<T>(&self, fork: Fork<'scope, T>) -> T {
        fork.into_value()
            .expect("a scope joins only if every child succeeded")
    }
}

/// A [`Scope`] that failed, with all that its children left behind. See [`Scope::settle`].
#[must_use = "the scope failed: return `into_error()`"]
pub struct Failed<'scope, E: Failure = anyhow::Error> {
    error: E,
    errors: &'scope Errors<'scope, E>,
    brand: Brand<'scope>,
}

impl<'scope, E: Failure> Failed<'scope, E> {
    /// The error that [`Scope::join`] would have returned.
    pub fn error(&self) -> &E {
        &self.error
    }

    /// Gives up the rest, and keeps the error that [`Scope::join`] would have returned.
    pub fn into_error(self) -> E {
        self.error
    }

    /// The value of `fork` if it succeeded, before the failure or after it.
    pub fn take<T>(&self, fork: Fork<'scope, T>) -> Option<T> {
        fork.into_value()
    }

    /// The errors after the first, in the order that they happened, without those that add nothing
    /// to the cancellation. Errors that are not taken are logged when the scope ends.
    ///
    /// They are logged as warnings, with the scope's name and the child's index. That includes one
    /// that holds another cancellation, such as an inner timeout's. One that only adds context to
    /// this scope's cancellation is logged at debug level.
    pub fn take_late_errors(&self) -> Vec<E> {
        let late = mem::take(&mut lock(&self.errors.recorded).late);
        late.into_iter().map(|(_, _, error)| error).collect()
    }
}

/// The children's errors. Whatever is still here when the scope ends is logged.
struct Errors<'frame, E: Failure> {
    label: &'frame Label,
    recorded: Mutex<Recorded<E>>,
}

/// Each error is kept with the index of its fork.
struct Recorded<E> {
    first: Option<(usize, E)>,
    late: Vec<(usize, Cause, E)>,
}

impl<E: Failure> Errors<'_, E> {
    #[cold]
    fn record(&self, control: Control<'_>, index: usize, error: E) {
        let cancelled = control.observe();
        let cause = Cause::of_child(&error, cancelled);
        if cause == Cause::Bare {
            return;
        }
        let mut recorded = lock(&self.recorded);
        if cancelled.is_none() && recorded.first.is_none() {
            recorded.first = Some((index, error));
        } else {
            recorded.late.push((index, cause, error));
        }
        drop(recorded);
        control.cancel(Reason::SiblingFailed);
    }
}

impl<E: Failure> Drop for Errors<'_, E> {
    #[inline]
    fn drop(&mut self) {
        let recorded = self.recorded.get_mut();
        let recorded = recorded.unwrap_or_else(|poisoned| poisoned.into_inner());
        if let Some((index, error)) = &recorded.first {
            self.label.log_unread(Some(*index), error);
        }
        for (index, cause, error) in &recorded.late {
            match cause {
                Cause::Own => self.label.log_unread(Some(*index), error),
                _ => self.label.log_cancelled(Some(*index), error),
            }
        }
    }
}

impl<E: Failure> fmt::Debug for Scope<'_, '_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope")
            .field(&self.control.frame.label)
            .finish()
    }
}

impl<T> fmt::Debug for Fork<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fork").finish_non_exhaustive()
    }
}

impl<E: Failure> fmt::Debug for Failed<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed")
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}
