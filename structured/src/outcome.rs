//! What the children of a [`PolicyScope`](crate::PolicyScope) produced.

use std::{fmt, mem};

use crate::Failure;
use crate::error::Label;

/// How one child ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<T, E = anyhow::Error> {
    /// It returned a value.
    Succeeded(T),
    /// It returned an error of its own.
    Failed(E),
    /// The scope's cancellation stopped it or kept it from starting, or its outcome was taken.
    Unavailable,
}

impl<T, E> Outcome<T, E> {
    /// The value, if the child succeeded.
    pub fn ok(self) -> Option<T> {
        self.into_result()?.ok()
    }

    /// What the child returned, if that is available.
    pub fn into_result(self) -> Option<Result<T, E>> {
        match self {
            Self::Succeeded(value) => Some(Ok(value)),
            Self::Failed(error) => Some(Err(error)),
            Self::Unavailable => None,
        }
    }

    fn take(&mut self) -> Self {
        mem::replace(self, Self::Unavailable)
    }
}

impl<T, E> From<Result<T, E>> for Outcome<T, E> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(Self::Failed, Self::Succeeded)
    }
}

/// The outcome of every child, indexed in fork order from 0.
///
/// A [`Policy`](crate::Policy) takes what it needs for its result, and
/// [`settle`](crate::PolicyScope::settle) hands the owner the rest. Errors that nobody takes are
/// logged when this is dropped.
pub struct Outcomes<T, E: Failure = anyhow::Error> {
    pub(crate) list: Vec<Outcome<T, E>>,
    /// The errors of unavailable children that added something to the cancellation.
    pub(crate) cancelled: Vec<(usize, E)>,
    pub(crate) decisive: Option<usize>,
    pub(crate) first_error: Option<usize>,
    label: Label,
}

impl<T, E: Failure> Outcomes<T, E> {
    pub(crate) fn new(label: Label) -> Self {
        Self {
            list: Vec::new(),
            cancelled: Vec::new(),
            decisive: None,
            first_error: None,
            label,
        }
    }

    /// The outcomes, left in place.
    pub fn as_slice(&self) -> &[Outcome<T, E>] {
        &self.list
    }

    /// Takes the outcome of one child. It is unavailable if there is no such child.
    pub fn take(&mut self, index: usize) -> Outcome<T, E> {
        self.list
            .get_mut(index)
            .map_or(Outcome::Unavailable, Outcome::take)
    }

    /// Takes every outcome.
    pub fn take_all(&mut self) -> Vec<Outcome<T, E>> {
        mem::take(&mut self.list)
    }

    /// Takes the result for which the policy's completion hook cancelled the scope.
    pub fn take_decisive(&mut self) -> Option<Result<T, E>> {
        self.take(self.decisive?).into_result()
    }

    /// Takes the error of the first child to fail before the scope was cancelled.
    pub fn take_first_error(&mut self) -> Option<E> {
        self.take(self.first_error?).into_result()?.err()
    }

    /// Takes every value, with the index of its child.
    pub fn take_values(&mut self) -> Vec<(usize, T)> {
        self.take_each(|outcome| match outcome {
            Outcome::Succeeded(_) => outcome.take().ok(),
            _ => None,
        })
    }

    /// Takes every error, with the index of its child. That includes the error of a child that was
    /// cancelled, if it adds something to the cancellation.
    pub fn take_errors(&mut self) -> Vec<(usize, E)> {
        let mut errors = self.take_each(|outcome| match outcome {
            Outcome::Failed(_) => outcome.take().into_result()?.err(),
            _ => None,
        });
        errors.append(&mut self.cancelled);
        errors.sort_by_key(|&(index, _)| index);
        errors
    }

    fn take_each<U>(&mut self, take: impl Fn(&mut Outcome<T, E>) -> Option<U>) -> Vec<(usize, U)> {
        let outcomes = self.list.iter_mut().enumerate();
        outcomes
            .filter_map(|(index, outcome)| Some((index, take(outcome)?)))
            .collect()
    }
}

impl<T, E: Failure> Drop for Outcomes<T, E> {
    fn drop(&mut self) {
        for (index, outcome) in self.list.iter().enumerate() {
            if let Outcome::Failed(error) = outcome {
                self.label.log_unread(Some(index), error);
            }
        }
        for (index, error) in &self.cancelled {
            self.label.log_cancelled(Some(*index), error);
        }
    }
}

impl<T: fmt::Debug, E: Failure> fmt::Debug for Outcomes<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.list.fmt(f)
    }
}
