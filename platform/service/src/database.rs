//! Shows a database pool in the metrics and in readiness.

use selvage_db::Pool;

use crate::{PoolUsage, Service};

/// Adds [`database`](Self::database) to [`Service`].
pub trait WithDatabase: sealed::Sealed {
    /// Shows `pool` in `/metrics` and on the console, and makes `/readyz` fail while the database does not
    /// answer or SQLite's disk is full.
    ///
    /// A pool that is only busy stays ready: were busy replicas to turn unready, their load would fall on
    /// the rest. To be ready without the database, use [`Service::pool`] with [`pool_usage`].
    ///
    /// ```
    /// # mod selvage { pub use {selvage_db as db, selvage_http as http, selvage_service as service}; }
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
    fn database(self, name: &str, pool: &Pool) -> Self;
}

impl WithDatabase for Service<'_> {
    #[track_caller]
    fn database(self, name: &str, pool: &Pool) -> Self {
        let (watched, checked) = (pool.clone(), pool.clone());
        self.pool(name, move || pool_usage(&watched))
            .check(name, move || Ok(checked.ping()?))
    }
}

/// A database pool's statistics, in the form that [`Service::pool`] takes.
///
/// ```
/// # mod selvage { pub use {selvage_db as db, selvage_http as http, selvage_service as service}; }
/// let pool = selvage::db::Pool::builder().max_size(3).connect_lazy("postgres://shop@localhost/shop")?;
/// assert_eq!(selvage::service::pool_usage(&pool).max_size, 3);
/// # anyhow::Ok(())
/// ```
pub fn pool_usage(pool: &Pool) -> PoolUsage {
    pool.stats().into()
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Service<'_> {}
}
