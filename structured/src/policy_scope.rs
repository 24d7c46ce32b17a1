//! A scope whose children return one type, and whose [`Policy`] makes the result.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use selvage_runtime::cancel::Reason;
use selvage_runtime::sync::Mutex;

use crate::cause::Cause;
use crate::frame::{Control, Frame, Outlives, OwnerOnly, run_child};
use crate::{Failure, Flow, OnTimeout, Outcome, Outcomes, Policy, ScopeError};

#[track_caller]
pub(crate) fn open<'env, P, T, R, E>(
    frame: &Frame,
    policy: P,
    body: impl for<'scope> FnOnce(PolicyScope<'scope, 'env, P, T, E>) -> Result<R, E>,
) -> Result<R, E>
where
    P: Policy<T, E> + 'env,
    T: Send + 'env,
    E: Failure,
{
    let state = Mutex::new(Some(PolicyState {
        policy,
        outcomes: Outcomes::new(frame.label.clone()),
        decided: false,
    }));
    frame.open(
        |control, _| {
            body(PolicyScope {
                control,
                state: &state,
                env: PhantomData,
                owner: PhantomData,
            })
        },
        |owner_was_cancelled| {
            let mut state = state.lock().take()?;
            let failure = state.outcomes.take_decisive().and_then(Result::err);
            let unclaimed = state.decided && owner_was_cancelled;
            failure.or_else(|| unclaimed.then(|| ScopeError::NotJoined.into()))
        },
    )
}

/// The owner's side of a scope opened by [`scope_with`](crate::scope_with), whose children each return a `T`.
pub struct PolicyScope<'scope, 'env: 'scope, P, T, E: Failure = anyhow::Error> {
    control: Control<'scope>,
    /// The lock parks, since hooks are user code. The join takes the state out.
    state: &'scope Mutex<Option<PolicyState<P, T, E>>>,
    env: Outlives<'scope, 'env>,
    owner: OwnerOnly,
}

const UNTIL_JOIN: &str = "the state stays until every child has ended";

impl<'scope, P: Policy<T, E>, T: Send, E: Failure> PolicyScope<'scope, '_, P, T, E> {
    /// Runs `child` on a new thread, as [`Scope::fork`](crate::Scope::fork) does. Children are
    /// numbered from 0 in the order of these calls.
    #[track_caller]
    pub fn fork(&self, child: impl FnOnce() -> Result<T, E> + Send + 'scope) {
        self.start(None, child);
    }

    /// As [`fork`](Self::fork), with a name for dumps and panics.
    #[track_caller]
    pub fn fork_named(
        &self,
        name: impl Into<Cow<'static, str>>,
        child: impl FnOnce() -> Result<T, E> + Send + 'scope,
    ) {
        self.start(Some(name.into()), child);
    }

    /// Parks until every child has ended, and returns the policy's result.
    ///
    /// Errors that the policy did not use are logged, and such values are dropped. To have them,
    /// use [`settle`](Self::settle).
    pub fn join(self) -> Result<P::Output, E> {
        self.settle().0
    }

    /// As [`join`](Self::join), and also returns the outcomes that the policy did not use.
    ///
    /// ```
    /// # mod selvage { pub use selvage_structured as structured; }
    /// use selvage::structured::{FirstSuccess, scope_with};
    ///
    /// let seat = scope_with(FirstSuccess, |scope| {
    ///     scope.fork(|| Ok("12A"));
    ///     scope.fork(|| Ok("30C"));
    ///     let (winner, mut rest) = scope.settle();
    ///     for (_, spare) in rest.take_values() {
    ///         println!("releasing {spare}");
    ///     }
    ///     winner
    /// })?;
    /// assert!(["12A", "30C"].contains(&seat));
    /// # anyhow::Ok(())
    /// ```
    pub fn settle(self) -> (Result<P::Output, E>, Outcomes<T, E>) {
        let (interrupted, unstarted) = self.control.join();
        let mut state = self.state.lock().take().expect(UNTIL_JOIN);
        let error = interrupted.and_then(|cancelled| {
            unstarted.or_else(|| {
                let finish = state.decided
                    || cancelled.reason() == Reason::Deadline
                        && state.policy.on_timeout() == OnTimeout::Finish;
                (!finish).then(|| self.control.error_for(cancelled))
            })
        });
        let result = match error {
            Some(error) => Err(error.into()),
            None => state.policy.finish(&mut state.outcomes),
        };
        (result, state.outcomes)
    }

    /// Cancels the children, and the owner until it joins. The join then fails, unless the policy
    /// had already decided.
    pub fn cancel(&self) {
        self.control.cancel(Reason::Explicit);
    }

    /// Whether the scope is cancelled, by its policy or otherwise, so that a loop can stop forking.
    /// Once this has returned `true`, the join treats the scope as cut short.
    pub fn is_cancelled(&self) -> bool {
        self.control.observe().is_some()
    }

    #[track_caller]
    fn start(
        &self,
        name: Option<Cow<'static, str>>,
        child: impl FnOnce() -> Result<T, E> + Send + 'scope,
    ) {
        let (control, state) = (self.control, self.state);
        let index = state.lock().as_mut().expect(UNTIL_JOIN).fork(control);
        control.start(name, move |control| {
            let result = run_child(child);
            let cause = match &result {
                Ok(_) => Cause::Own,
                Err(error) => Cause::of_child(error, control.observe()),
            };
            // Siblings that only pass the cancellation on need not queue for the lock.
            if cause == Cause::Bare {
                return;
            }
            let mut state = state.lock();
            let state = state.as_mut().expect(UNTIL_JOIN);
            match (result, cause) {
                (Err(error), Cause::Wrapped) => state.outcomes.cancelled.push((index, error)),
                (result, _) => state.complete(control, index, result),
            }
        });
    }
}

struct PolicyState<P, T, E: Failure> {
    policy: P,
    outcomes: Outcomes<T, E>,
    /// The policy cancelled the scope, before anything else did.
    decided: bool,
}

impl<P: Policy<T, E>, T, E: Failure> PolicyState<P, T, E> {
    /// Returns the new child's index.
    fn fork(&mut self, control: Control<'_>) -> usize {
        let index = self.outcomes.list.len();
        self.outcomes.list.push(Outcome::Unavailable);
        if control.observe().is_none() && self.policy.on_fork(index) == Flow::Cancel {
            self.decided = true;
            control.cancel(Reason::Explicit);
        }
        index
    }

    fn complete(&mut self, control: Control<'_>, index: usize, result: Result<T, E>) {
        if control.observe().is_none() {
            if result.is_err() {
                self.outcomes.first_error.get_or_insert(index);
            }
            if self.policy.on_complete(index, &result) == Flow::Cancel {
                self.decided = true;
                self.outcomes.decisive = Some(index);
                control.cancel(match result {
                    Ok(_) => Reason::Explicit,
                    Err(_) => Reason::SiblingFailed,
                });
            }
        }
        self.outcomes.list[index] = result.into();
    }
}

impl<P, T, E: Failure> fmt::Debug for PolicyScope<'_, '_, P, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PolicyScope")
            .field(&self.control.frame.label)
            .finish()
    }
}
