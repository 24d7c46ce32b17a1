//! The shell around a service: settings, logs, metrics, workers, an admin port and a clean stop.
//!
//! Start at [`run`].

use std::time::Duration;

pub use selvage_service::*;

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

/// The errors that mean "try again", from the crates that the server cannot see.
fn unavailable(error: &anyhow::Error) -> Option<Problem> {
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

/// Adds [`database`](Self::database) to [`Service`].
#[cfg(feature = "db")]
pub trait WithDatabase: sealed::Sealed {
    /// Shows `pool` in `/metrics` and on the console, and makes `/readyz` fail while the database does not answer.
    ///
    /// A pool whose connections are all in use is not probed: were busy replicas to turn unready,
    /// their load would fall on the rest. To be ready without the database, use [`Service::pool`] with [`pool_usage`].
    ///
    /// ```
    /// use selvage::service::{self, Loader, WithDatabase};
    /// use selvage::{db::Pool, http::Client, http::Router};
    ///
    /// let settings = Loader::new("shop").args(["--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]).load::<()>()?;
    /// service::run(&settings, |service| {
    ///     let pool = Pool::connect("sqlite::memory:")?;
    ///     let stopper = service.stopper();
    ///     service
    ///         .database("main", &pool)
    ///         .on_listening(move |bound| {
    ///             let admin = |path| Client::new().get(format!("http://{}{path}", bound.admin_addr().unwrap())).send().unwrap();
    ///             assert!(admin("/readyz").text().contains(r#""main":{"ok":true}"#));
    ///             assert!(admin("/metrics").text().contains(r#"selvage_pool_waiting{pool="main"} 0"#));
    ///             stopper.stop();
    ///         })
    ///         .serve(Router::new())
    /// })?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Panics
    ///
    /// If another pool or check has this name.
    fn database(self, name: &str, pool: &crate::db::Pool) -> Self;
}

#[cfg(feature = "db")]
impl WithDatabase for Service<'_> {
    #[track_caller]
    fn database(self, name: &str, pool: &crate::db::Pool) -> Self {
        let (watched, checked) = (pool.clone(), pool.clone());
        self.pool(name, move || pool_usage(&watched))
            .check(name, move || {
                let stats = checked.stats();
                if stats.in_use < stats.max_size {
                    checked.ping()?;
                }
                Ok(())
            })
    }
}

/// A database pool's statistics, in the form that [`Service::pool`] takes.
///
/// ```
/// let pool = selvage::db::Pool::builder().max_size(3).connect_lazy("postgres://shop@localhost/shop")?;
/// assert_eq!(selvage::service::pool_usage(&pool).limit, 3);
/// # anyhow::Ok(())
/// ```
#[cfg(feature = "db")]
pub fn pool_usage(pool: &crate::db::Pool) -> PoolUsage {
    let stats = pool.stats();
    let mut usage = PoolUsage::default();
    usage.limit = stats.max_size;
    usage.in_use = stats.in_use;
    usage.idle = stats.idle;
    usage.waiting = stats.waiting;
    usage.acquired = stats.acquired;
    usage.timeouts = stats.timeouts;
    usage.rejected = stats.rejected;
    usage.opened = stats.opened;
    usage.wait_time = stats.wait_time;
    usage.use_time = stats.use_time;
    usage
}

#[cfg(feature = "db")]
mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Service<'_> {}
}
