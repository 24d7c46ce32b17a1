//! Setting a pool up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use selvage_structured::pool;

use super::{Owner, Pool};
use crate::lending::{Lender, Source, Start};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result, url};

/// Settings for a [`Pool`]. `Duration::MAX` turns any limit off.
///
/// ```
/// # use selvage_db::Pool;
/// # use std::time::Duration;
/// let pool = Pool::builder()
///     .acquire_timeout(Duration::from_secs(1))
///     .setup_sql("PRAGMA cache_size = 500")
///     .connect("sqlite::memory:")?;
/// assert_eq!(pool.fetch_one::<i64>("PRAGMA cache_size", ())?, 500);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct PoolBuilder(Settings);

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident($value:ident: $ty:ty) $(in $part:ident)?;)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $value: $ty) -> Self {
            self.0$(.$part)?.$name = $value;
            self
        }
    )+};
}

impl PoolBuilder {
    setters! {
        /// The most connections that the server ever sees from this pool. The default is 10.
        max_size(connections: usize) in pool;
        /// How many connections stay open when idle. The default is 0.
        min_size(connections: usize) in pool;
        /// The longest queue. Beyond it, acquiring fails at once. The default is 16,384.
        max_waiters(threads: usize) in pool;
        /// The longest wait for a connection, and for SQLite's write lock. The default is 5 s.
        acquire_timeout(limit: Duration) in pool;
        /// The limit on one attempt to connect, unless the URL sets it. The default is 10 s.
        connect_timeout(limit: Duration) in pool;
        /// When to close an unused connection above the minimum. The default is 10 minutes.
        idle_timeout(limit: Duration) in pool;
        /// When to replace a connection, less up to a tenth so that they do not all go at once.
        /// One in use is never taken away. The default is 30 minutes.
        max_lifetime(limit: Duration) in pool;
        /// How often to ping an idle connection. The default is 2 minutes.
        keepalive(interval: Duration) in pool;
        /// How long a connection may be silent and still be lent without a ping. The default is
        /// 500 ms.
        check_after(silence: Duration) in pool;
        /// The limit on a ping, a rollback or a close. The default is 2 s.
        check_timeout(limit: Duration) in pool;
        /// How long a commit is shielded from cancellation. The default is 30 s.
        commit_timeout(limit: Duration);
        /// How long PostgreSQL's host may be out of reach before a call fails. A slow statement is
        /// not affected. The default is 30 s.
        network_timeout(limit: Duration);
        /// How long PostgreSQL waits for this client, in a transaction or with rows to send, before
        /// it ends the session and frees its locks. The default is 1 minute.
        ///
        /// Each session sets this limit and TCP keepalives for itself, unless the server's are
        /// tighter or the URL, the role or the database sets its own.
        idle_in_transaction_timeout(limit: Duration);
        /// When to log a warning that names a connection's holder. The default is 1 minute.
        leak_threshold(limit: Duration) in pool;
        /// How many prepared statements each connection keeps. The default is 256.
        statement_cache(statements: usize);
    }

    /// Adds a script to run on each new connection, and again whenever one is reset.
    pub fn setup_sql(mut self, sql: impl Into<String>) -> Self {
        self.0.setup_sql.push(sql.into());
        self
    }

    /// Asks `password` for PostgreSQL's password whenever a new connection needs one, and passes it
    /// the host and port. Use it for credentials that rotate. It may park, within `connect_timeout`.
    ///
    /// ```
    /// let from_file = |_: &str, _| Ok(std::fs::read_to_string("/run/secrets/password")?);
    /// let builder = selvage_db::Pool::builder().password(from_file);
    /// assert!(builder.connect_lazy("postgres://shop@localhost/shop").is_ok());
    /// # anyhow::Ok(())
    /// ```
    pub fn password(
        mut self,
        password: impl Fn(&str, u16) -> anyhow::Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.0.password = Some(Arc::new(password));
        self
    }

    /// Creates the pool and parks while its first connection opens, so that a wrong URL or
    /// password fails here.
    ///
    /// `url` is `postgres://user:password@host:port/database?parameters`, `sqlite://path` or
    /// `sqlite::memory:`. A database in memory has exactly one connection.
    pub fn connect(self, url: &str) -> Result<Pool> {
        self.build(url, pool::Pool::new)
    }

    /// Creates the pool without waiting for the database, which may be down for now.
    pub fn connect_lazy(self, url: &str) -> Result<Pool> {
        self.build(url, pool::Pool::lazy)
    }

    fn build(self, url: &str, start: Start) -> Result<Pool> {
        let (mut settings, target) = (self.0, url::parse(url)?);
        (settings.pool.check()).map_err(|cause| Error::new(ErrorKind::Config, cause))?;
        target.adjust(&mut settings);
        let lender = Lender::new(Source::new(target, settings), start)?;
        Ok(Pool(Arc::new(Owner(lender))))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("max_size", &self.0.pool.max_size)
            .finish_non_exhaustive()
    }
}
