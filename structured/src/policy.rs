//! Policies: when a scope stops, and what its join returns.

use std::fmt;

use crate::{Failure, Outcome, Outcomes, ScopeError};

/// Decides when a [`PolicyScope`](crate::PolicyScope) stops and what its join returns.
///
/// The hooks run one at a time, and neither `on_fork` nor `on_complete` runs once the scope is
/// cancelled. A hook's panic is treated as a panic of the thread that it ran on.
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// use selvage::structured::{Flow, Outcomes, Policy, scope_with};
///
/// /// Succeeds as soon as this many more children have.
/// struct Quorum(usize);
///
/// impl<T> Policy<T> for Quorum {
///     type Output = Vec<T>;
///
///     fn on_complete(&mut self, _index: usize, result: &anyhow::Result<T>) -> Flow {
///         self.0 -= usize::from(result.is_ok());
///         if self.0 == 0 { Flow::Cancel } else { Flow::Continue }
///     }
///
///     fn finish(self, outcomes: &mut Outcomes<T>) -> anyhow::Result<Vec<T>> {
///         anyhow::ensure!(self.0 == 0, "{} short of a quorum", self.0);
///         Ok(outcomes.take_values().into_iter().map(|(_, value)| value).collect())
///     }
/// }
///
/// let acks = scope_with(Quorum(2), |scope| {
///     for replica in ["a", "b", "c"] {
///         scope.fork(move || Ok(replica));
///     }
///     scope.join()
/// })?;
/// assert!(acks.len() >= 2);
/// # anyhow::Ok(())
/// ```
#[diagnostic::on_unimplemented(
    note = "the built-in policies are `Collect`, `FirstSuccess`, `AwaitAll` and `Until::new(..)`"
)]
pub trait Policy<T, E: Failure = anyhow::Error>: Send {
    /// What a successful join returns.
    type Output;

    /// Runs on the owner before child `index` starts. If it cancels, that child never runs.
    fn on_fork(&mut self, index: usize) -> Flow {
        let _ = index;
        Flow::Continue
    }

    /// Runs on child `index` when it has returned `result`.
    fn on_complete(&mut self, index: usize, result: &Result<T, E>) -> Flow;

    /// Runs once, on the owner, during the join of a scope that a deadline cut short.
    fn on_timeout(&mut self) -> OnTimeout {
        OnTimeout::Fail
    }

    /// Makes the join's result, on the owner, after every child has ended.
    ///
    /// It does not run if the scope failed for a reason of its own: a timeout, a cancellation that
    /// the policy did not ask for, or a thread that could not be created.
    fn finish(self, outcomes: &mut Outcomes<T, E>) -> Result<Self::Output, E>;
}

/// A hook's decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// Let the children run on.
    Continue,
    /// The policy has what it needs: cancel the remaining children.
    Cancel,
}

impl Flow {
    fn cancel_if(done: bool) -> Self {
        if done { Self::Cancel } else { Self::Continue }
    }
}

/// What a policy makes of a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnTimeout {
    /// The join fails with a [`ScopeError`].
    Fail,
    /// The join returns what [`Policy::finish`] makes of the outcomes so far.
    Finish,
}

/// Returns every value in fork order, or the first failure, which cancels the rest.
///
/// With no children the list is empty. A deadline makes the join fail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Collect;

impl<T, E: Failure> Policy<T, E> for Collect {
    type Output = Vec<T>;

    fn on_complete(&mut self, _: usize, result: &Result<T, E>) -> Flow {
        Flow::cancel_if(result.is_err())
    }

    fn finish(self, outcomes: &mut Outcomes<T, E>) -> Result<Vec<T>, E> {
        if let Some(error) = outcomes.take_first_error() {
            return Err(error);
        }
        let all = outcomes.take_all().into_iter();
        Ok(all.filter_map(Outcome::ok).collect())
    }
}

/// Returns the first value, which cancels the rest. If every child fails it returns the first
/// error, and with no children [`ScopeError::NoChildren`].
#[derive(Clone, Copy, Debug, Default)]
pub struct FirstSuccess;

impl<T, E: Failure> Policy<T, E> for FirstSuccess {
    type Output = T;

    fn on_complete(&mut self, _: usize, result: &Result<T, E>) -> Flow {
        Flow::cancel_if(result.is_ok())
    }

    fn finish(self, outcomes: &mut Outcomes<T, E>) -> Result<T, E> {
        let decisive = outcomes.take_decisive();
        let result = decisive.or_else(|| outcomes.take_first_error().map(Err));
        result.unwrap_or_else(|| Err(ScopeError::NoChildren.into()))
    }
}

/// Returns every child's result in fork order. A failure cancels nothing.
///
/// With no children the list is empty. A deadline makes the join fail.
#[derive(Clone, Copy, Debug, Default)]
pub struct AwaitAll;

impl<T, E: Failure> Policy<T, E> for AwaitAll {
    type Output = Vec<Result<T, E>>;

    fn on_complete(&mut self, _: usize, _: &Result<T, E>) -> Flow {
        Flow::Continue
    }

    fn finish(self, outcomes: &mut Outcomes<T, E>) -> Result<Self::Output, E> {
        let all = outcomes.take_all().into_iter();
        Ok(all.filter_map(Outcome::into_result).collect())
    }
}

/// Returns every child's outcome in fork order, once a result satisfies a predicate, the deadline
/// passes or all have ended.
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// use selvage::structured::{Outcome, Until, scope_with};
///
/// let cheap = Until::new(|price| matches!(price, Ok(..500)));
/// let offers = scope_with(cheap, |scope| {
///     for price in [900, 450, 700] {
///         scope.fork(move || Ok(price));
///     }
///     scope.join()
/// })?;
/// assert_eq!(offers.into_iter().filter_map(Outcome::ok).min(), Some(450));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct Until<F>(F);

impl<F> Until<F> {
    /// Cancels the remaining children when `done` returns `true` for a child's result.
    pub fn new<T, E>(done: F) -> Self
    where
        F: FnMut(&Result<T, E>) -> bool + Send,
    {
        Self(done)
    }
}

impl<T, E: Failure, F: FnMut(&Result<T, E>) -> bool + Send> Policy<T, E> for Until<F> {
    type Output = Vec<Outcome<T, E>>;

    fn on_complete(&mut self, _: usize, result: &Result<T, E>) -> Flow {
        Flow::cancel_if((self.0)(result))
    }

    fn on_timeout(&mut self) -> OnTimeout {
        OnTimeout::Finish
    }

    fn finish(self, outcomes: &mut Outcomes<T, E>) -> Result<Self::Output, E> {
        Ok(outcomes.take_all())
    }
}

impl<F> fmt::Debug for Until<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Until").finish_non_exhaustive()
    }
}
