//! The shell around a service: settings, logs, metrics, workers, an admin port and a clean stop.
//!
//! Start at [`run`].

#[cfg(feature = "db")]
mod database;

#[cfg(feature = "db")]
pub use database::{WithDatabase, pool_usage};
pub use selvage_http::unavailable;
pub use selvage_service::{
    Bound, Counter, Gauge, Histogram, Loader, LogGuard, Metrics, PoolUsage, RequestId, Service,
    Settings, Stopper, request_id, settings,
};

/// Runs a service until it is told to stop and has drained.
///
/// It sets up logs, signals, the descriptor limit and the admin port, then calls `main` on a new runtime.
/// `main` builds the application's state and ends with [`Service::serve`]. A stop that comes sooner
/// cancels `main`, and is not an error. A handler that fails with a scope's timeout, an overload or a
/// transient database error is answered with 503, unless a `map_error` says otherwise.
///
/// Call it from a plain OS thread, which it blocks. If threads that are under no shield still run
/// `drain.grace` after they were cancelled, it logs them and exits the process with status 1.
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
    selvage_service::run(settings, main)
}
