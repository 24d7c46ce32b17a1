//! How a scope fails, and what it needs to know about its children's errors.

use std::any::Any;
use std::borrow::Cow;
use std::panic::Location;
use std::{fmt, io};

use selvage_runtime::Cancelled;
use selvage_runtime::thread::SpawnError;

/// Why a scope failed, when no child's error is the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ScopeError {
    /// The scope's own deadline passed. To an enclosing scope this is an ordinary failure.
    ///
    /// If the owner added context to the cancellation, that is kept as the cause.
    #[error("the scope timed out")]
    TimedOut,
    /// The scope was cancelled by its owner, or from outside, which includes an inherited deadline.
    #[error("the scope did not finish")]
    Cancelled(#[source] Cancelled),
    /// A child's thread could not be created.
    ///
    /// It fails the scope under every policy.
    #[error("the scope could not fork")]
    Spawn(#[source] SpawnError),
    /// The policy needs a child's result, and nothing was forked.
    #[error("the scope needs a result, but nothing was forked")]
    NoChildren,
    /// The policy had its result and cancelled the scope, but the owner returned that cancellation
    /// as an error instead of joining.
    #[error(
        "the scope had its result, but its owner left on the cancellation that followed: \
         after a cancelled wait, go on to `scope.join()` instead of using `?`"
    )]
    NotJoined,
}

/// The kind is `TimedOut` for a timeout, and otherwise `Other`.
impl From<ScopeError> for io::Error {
    fn from(error: ScopeError) -> Self {
        match error {
            ScopeError::TimedOut => Self::new(io::ErrorKind::TimedOut, error),
            _ => Self::other(error),
        }
    }
}

/// A type that a scope can fail with: any `Debug + Send` type that converts from [`ScopeError`].
///
/// It is implemented for every such type; you never implement it yourself.
pub trait Failure: From<ScopeError> + fmt::Debug + Send + 'static {}

impl<E: From<ScopeError> + fmt::Debug + Send + 'static> Failure for E {}

pub(crate) fn as_anyhow<E: Failure>(error: &E) -> Option<&anyhow::Error> {
    (error as &dyn Any).downcast_ref()
}

/// What identifies a scope in logs and panics.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub(crate) name: Option<Cow<'static, str>>,
    pub(crate) opened_at: &'static Location<'static>,
}

impl Label {
    /// Logs an error that is about to be dropped unseen. `fork` is `None` for the owner's.
    #[cold]
    pub(crate) fn log_unread<E: Failure>(&self, fork: Option<usize>, error: &E) {
        tracing::warn!(
            scope = self.name.as_deref(),
            opened_at = %self.opened_at,
            fork,
            error = describe(error),
            "unread error in a scope"
        );
    }

    /// As [`Self::log_unread`], for an error that the scope's own cancellation caused. Any number
    /// of siblings may end so, and the scope has reported the cause.
    #[cold]
    pub(crate) fn log_cancelled<E: Failure>(&self, fork: Option<usize>, error: &E) {
        tracing::debug!(
            scope = self.name.as_deref(),
            opened_at = %self.opened_at,
            fork,
            error = describe(error),
            "unread error of a cancelled thread"
        );
    }
}

/// The `Debug` of an anyhow error would symbolise its backtrace on the carrier.
fn describe<E: Failure>(error: &E) -> String {
    as_anyhow(error).map_or_else(|| format!("{error:?}"), |error| format!("{error:#}"))
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "the scope `{name}` opened at {}", self.opened_at),
            None => write!(f, "the scope opened at {}", self.opened_at),
        }
    }
}
