//! The connection pool's public face. `lending` ties it to the general pool.

mod builder;
mod ping;

use std::fmt;
use std::sync::Arc;

use selvage_structured::pool::Terms;

pub use builder::PoolBuilder;

use crate::lending::{Lender, Source};
use crate::{
    Batch, Connection, Engine, Error, ErrorKind, Params, PoolStats, Record, Result, Results,
    Transaction, TransactionOptions,
};

/// A bounded set of connections that threads queue for, in order.
///
/// Under lasting overload, the queue [sheds](selvage_runtime::overload) requests.
///
/// Clones share the connections. Its query methods acquire a connection for one call, so a
/// thread and those it forked can use them at the same time.
///
/// A connection is lent again only after the server has said that it is idle. Its place is freed
/// only after the server has closed it. The pool's own threads open connections, so a waiter that
/// gives up wastes nothing.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// let pool = selvage::db::Pool::connect("sqlite::memory:")?;
/// let (sum, word): (i64, String) = pool.fetch_one("SELECT 1 + $1, upper($2)", (2, "tea"))?;
/// assert_eq!((sum, word.as_str()), (3, "TEA"));
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

/// Closes the pool when the last `Pool` goes, though maintenance threads and loans still share it.
struct Owner(Lender);

impl Pool {
    /// A pool with the default settings. See [`PoolBuilder::connect`].
    pub fn connect(url: &str) -> Result<Self> {
        Self::builder().connect(url)
    }

    /// The default settings, to change before connecting.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// Parks until a connection is free. A cancelled or timed-out wait takes nothing.
    ///
    /// Threads that each hold one connection and wait for another can deadlock a pool, so this
    /// fails with [`ErrorKind::NestedAcquire`] if this thread, or one that forked it, holds one.
    #[track_caller]
    pub fn acquire(&self) -> Result<Connection> {
        Connection::acquire(self.lender(), Terms::new())
    }

    /// Like [`acquire`](Self::acquire), for a caller that holds a connection and knows that the
    /// pool is large enough for all who do so at once.
    #[track_caller]
    pub fn acquire_nested(&self) -> Result<Connection> {
        Connection::acquire(self.lender(), Terms::new().nested())
    }

    /// See [`Connection::execute`].
    #[track_caller]
    pub fn execute(&self, sql: &str, params: impl Params) -> Result<u64> {
        self.one_call(|connection| connection.execute(sql, params))
    }

    /// See [`Connection::fetch_one`].
    #[track_caller]
    pub fn fetch_one<T: Record>(&self, sql: &str, params: impl Params) -> Result<T> {
        self.one_call(|connection| connection.fetch_one(sql, params))
    }

    /// See [`Connection::fetch_optional`].
    #[track_caller]
    pub fn fetch_optional<T: Record>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        self.one_call(|connection| connection.fetch_optional(sql, params))
    }

    /// See [`Connection::fetch_all`].
    #[track_caller]
    pub fn fetch_all<T: Record>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.one_call(|connection| connection.fetch_all(sql, params))
    }

    /// See [`Connection::script`].
    #[track_caller]
    pub fn script(&self, sql: &str) -> Result<()> {
        self.one_call(|connection| connection.script(sql))
    }

    /// See [`Connection::run`].
    #[track_caller]
    pub fn run(&self, batch: Batch<'_>) -> Result<Results> {
        self.one_call(|connection| connection.run(batch))
    }

    /// See [`Connection::transaction`].
    #[track_caller]
    pub fn transaction<T>(
        &self,
        body: impl FnMut(&mut Transaction<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.acquire()?.transaction(body)
    }

    /// See [`Connection::transaction_with`].
    #[track_caller]
    pub fn transaction_with<T, E: From<Error>>(
        &self,
        options: TransactionOptions,
        body: impl FnMut(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.acquire()?.transaction_with(options, body)
    }

    /// Listens to PostgreSQL channels, on a new connection that does not count towards the pool.
    ///
    /// ```
    /// # let database = selvage_testkit::Database::new();
    /// # let pool = selvage_db::Pool::connect(database.url())?;
    /// let mut listener = pool.listen(&["orders"])?;
    /// pool.execute("SELECT pg_notify($1, $2)", ("orders", "17"))?;
    /// assert_eq!(listener.recv()?.payload, "17");
    /// # anyhow::Ok(())
    /// ```
    #[cfg(feature = "postgres")]
    pub fn listen(&self, channels: &[&str]) -> Result<crate::Listener> {
        let pool = self.source();
        crate::Listener::new(pool.target.clone(), pool.settings.clone(), channels)
    }

    /// The engine that the URL named.
    pub fn engine(&self) -> Engine {
        self.source().target.engine()
    }

    /// The pool's state and counters. Never parks.
    pub fn stats(&self) -> PoolStats {
        self.lender().stats()
    }

    /// Refuses present and future waiters, and parks while the idle connections close. Those in
    /// use go on working, and close when they are dropped.
    ///
    /// When it returns, even on a cancelled thread, an SQLite file holds every commit without its
    /// `-wal` file. Dropping the last clone of the pool does the same. If a connection is still in
    /// use, that holds once it is dropped. Another program's reader is given `check_timeout`.
    pub fn close(&self) {
        self.lender().close();
    }

    #[track_caller]
    fn one_call<T>(&self, call: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut connection = self.for_one_call()?;
        let value = call(&mut connection)?;
        if connection.session().client.in_transaction() {
            let message =
                "the SQL left a transaction open, so it is rolled back; use Pool::transaction";
            return Err(Error::new(ErrorKind::Aborted, message));
        }
        Ok(value)
    }

    #[track_caller]
    fn for_one_call(&self) -> Result<Connection> {
        Connection::acquire(self.lender(), Terms::new().brief())
    }

    pub(crate) fn source(&self) -> &Source {
        self.lender().source()
    }

    pub(crate) fn lender(&self) -> &Lender {
        &self.0.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("engine", &self.engine())
            .field("stats", &self.stats())
            .finish()
    }
}
