//! The shell around a service: settings, logs, metrics, workers, an admin port and a clean stop.
//!
//! Start at [`run`].

#[cfg(feature = "db")]
mod database;

use std::time::Duration;

#[cfg(feature = "db")]
pub use database::{WithDatabase, pool_usage};
pub use selvage_service::{
    Bound, Counter, Gauge, Histogram, Loader, LogGuard, Metrics, PoolUsage, RequestId, Service,
    Settings, Stopper, request_id, settings,
};

use crate::{
    http::{Problem, StatusCode},
    structured::{AdmitError, ScopeError},
};

/// Runs a service until it is told to stop and has drained.
///
/// It sets up logs, signals, the descriptor limit and the admin port, then calls `main` on a new runtime.
/// `main` builds the application's state and ends with [`Service::serve`]. A stop that comes sooner
/// cancels `main`, and is not an error. A handler that fails with a scope's timeout, an overload or a
/// transient database error is answered with 503, unless a `map_error` says otherwise.
///
/// Call it from a plain OS thread, which it blocks. If threads still run `drain.grace` after they were
/// cancelled, it logs them and exits the process with status 1.
///
/// ```
/// use selvage::http::{Client, Router};
/// use selvage::service::{self, Loader};
/// use selvage::{structured, time};
/// use std::time::Duration;
///
/// let settings = Loader::new("shop").args(["--listen=127.0.0.1:0", "--admin-listen=off"]).load::<()>()?;
/// service::run(&settings, |service| {
///     let too_slow = || structured::timeout(Duration::from_millis(1), || Ok(time::sleep(Duration::MAX)?));
///     let stopper = service.stopper();
///     service
///         .on_listening(move |bound| {
///             assert_eq!(Client::new().get(bound.url()).send().unwrap().status(), 503);
///             stopper.stop(); // as SIGTERM would
///         })
///         .serve(Router::new().get("/", |_| too_slow()))
/// })?;
/// # anyhow::Ok(())
/// ```
pub fn run<A>(
    settings: &Settings<A>,
    main: impl FnOnce(Service<'static>) -> anyhow::Result<()> + Send,
) -> anyhow::Result<()> {
    selvage_service::run(settings, |service| main(service.map_error(unavailable)))
}

/// Answers a scope's timeout, an overload or a transient database error with 503.
///
/// [`run`] applies it. A router that is served another way, as in a test, can add it itself.
///
/// ```
/// use selvage::http::{Router, TestClient};
/// use selvage::structured::ScopeError;
///
/// let router = Router::new()
///     .map_error(selvage::service::unavailable)
///     .get("/", |_| -> anyhow::Result<()> { Err(ScopeError::TimedOut.into()) });
/// assert_eq!(TestClient::new(router).get("/").send()?.status(), 503);
/// # anyhow::Ok(())
/// ```
pub fn unavailable(error: &anyhow::Error) -> Option<Problem> {
    let retry = |kind: &'static str, after: Duration| {
        tracing::warn!(target: "selvage::service", error = format!("{error:#}"), "unavailable");
        Some(
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, kind)
                .with_retry_after(after.max(Duration::from_secs(1))),
        )
    };
    error.chain().find_map(|cause| {
        #[cfg(feature = "db")]
        if cause
            .downcast_ref()
            .is_some_and(crate::db::Error::is_transient)
        {
            return retry("database-unavailable", Duration::ZERO);
        }
        match (cause.downcast_ref(), cause.downcast_ref()) {
            (Some(ScopeError::TimedOut), _) => retry("timed-out", Duration::ZERO),
            (_, Some(AdmitError::Overloaded(full))) => retry("overloaded", full.retry_after()),
            _ => None,
        }
    })
}
