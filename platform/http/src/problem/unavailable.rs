//! The errors of Selvage's other parts that mean "try again".

use std::error::Error;
use std::io;
use std::time::Duration;

use http::StatusCode;
use selvage_runtime::batch::BatchError;
use selvage_runtime::overload::{AcquireError, Shed};
use selvage_runtime::wait::WaitError;
use selvage_structured::pool::PoolError;
use selvage_structured::{AdmitError, ScopeError};

use super::Problem;

/// The 503 for a scope's timeout, an overload or a transient database error among `error`'s
/// causes, which it also logs.
///
/// Every router applies it after its own [`map_error`](crate::Router::map_error). Call it from a
/// map that would otherwise answer every error.
///
/// ```
/// # mod selvage { pub use {selvage_http as http, selvage_structured as structured}; }
/// use selvage::{http, structured::ScopeError};
///
/// let problem = http::unavailable(&ScopeError::TimedOut.into());
/// assert_eq!(problem.unwrap().status(), 503);
/// ```
pub fn unavailable(error: &anyhow::Error) -> Option<Problem> {
    // An error that was added as context is not a link of the chain.
    let context = error.downcast_ref::<ScopeError>().map(|error| error as _);
    let mut causes = context.into_iter().chain(error.chain());
    let (kind, wait) = causes.find_map(kind_and_wait)?;
    tracing::warn!(error = format!("{error:#}"), "unavailable");
    let problem = Problem::new(StatusCode::SERVICE_UNAVAILABLE, kind);
    Some(problem.with_retry_after(wait.max(Duration::from_secs(1))))
}

fn kind_and_wait(cause: &(dyn Error + 'static)) -> Option<(&'static str, Duration)> {
    if let Some(error) = cause.downcast_ref::<io::Error>() {
        return kind_and_wait(error.get_ref()?);
    }
    let no_permit = matches!(
        cause.downcast_ref(),
        Some(AcquireError::Shed(_) | AcquireError::Wait(WaitError::TimedOut))
    );
    let no_item = matches!(
        cause.downcast_ref(),
        Some(PoolError::Closed(_) | PoolError::Overloaded { .. } | PoolError::TimedOut { .. })
    );
    if no_permit || no_item || cause.is::<Shed>() {
        return Some(("overloaded", Duration::ZERO));
    }
    #[cfg(feature = "db")]
    if cause
        .downcast_ref()
        .is_some_and(selvage_db::Error::is_transient)
    {
        return Some(("database-unavailable", Duration::ZERO));
    }
    if let Some(BatchError::Overloaded(_) | BatchError::TimedOut(_)) = cause.downcast_ref() {
        return Some(("overloaded", Duration::ZERO));
    }
    match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(ScopeError::TimedOut), _) => Some(("timed-out", Duration::ZERO)),
        (_, Some(AdmitError::Overloaded(full))) => Some(("overloaded", full.retry_after())),
        _ => None,
    }
}
