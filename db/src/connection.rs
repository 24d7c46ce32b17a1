//! A connection on loan from a pool.

use std::fmt;

use selvage_structured::pool::Terms;

use crate::driver::row;
use crate::lending::{Borrowed, Entry, Lender};
use crate::request::{Output, Statement};
use crate::session::Session;
use crate::{Arguments, Batch, Engine, Params, Record, Result, Results, Row, Rows};

/// A connection from [`Pool::acquire`](crate::Pool::acquire). Dropping it gives it back.
///
/// Placeholders are `$1`, `$2`, … on both engines. Every statement runs to its end, however few
/// of its rows are read. A setting, a temporary table or a lock lasts until it is given back.
///
/// PostgreSQL does not report such state, so the pool goes by the SQL. It resets a connection after
/// any statement that does more than read or write rows. It also does so after `set_config`, a
/// session's advisory lock, a volatile function that is not built in, and most scripts.
pub struct Connection {
    pub(crate) pool: Lender,
    /// Taken only by `drop`.
    borrowed: Option<Borrowed>,
}

impl Connection {
    pub(crate) fn acquire(pool: &Lender, terms: Terms) -> Result<Self> {
        let mut connection = Self {
            borrowed: Some(pool.acquire(terms)?),
            pool: pool.clone(),
        };
        // The one connection to a database in memory is never left to a thread that may not start.
        let source = pool.source();
        if source.target.is_in_memory() && connection.session().client.is_changed() {
            connection
                .session()
                .reset(&source.target, &source.settings)?;
        }
        Ok(connection)
    }

    /// The engine at the other end.
    pub fn engine(&self) -> Engine {
        self.pool.source().target.engine()
    }

    /// Runs one statement and returns the number of rows that it affected.
    pub fn execute(&mut self, sql: &str, params: impl Params) -> Result<u64> {
        self.query(sql, params, 0, |affected, _| Ok(affected))
    }

    /// Runs one statement and returns its first row, which must exist.
    pub fn fetch_one<T: Record>(&mut self, sql: &str, params: impl Params) -> Result<T> {
        self.query(sql, params, 1, |_, rows| row::one(rows))
    }

    /// Runs one statement and returns its first row, if any.
    pub fn fetch_optional<T: Record>(
        &mut self,
        sql: &str,
        params: impl Params,
    ) -> Result<Option<T>> {
        self.query(sql, params, 1, |_, rows| row::optional(rows))
    }

    /// Runs one statement and returns all of its rows.
    pub fn fetch_all<T: Record>(&mut self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.query(sql, params, usize::MAX, |_, rows| row::all(rows))
    }

    /// Runs one statement and reads its rows as they arrive, in constant memory.
    ///
    /// A statement that writes takes effect even if the stream is dropped early.
    ///
    /// ```
    /// # let pool = selvage_db::Pool::connect("sqlite::memory:")?;
    /// let mut connection = pool.acquire()?;
    /// let mut total = 0;
    /// for units in connection.stream::<i64>("VALUES (1), (2), (3)", ())? {
    ///     total += units?;
    /// }
    /// assert_eq!(total, 6);
    /// # anyhow::Ok(())
    /// ```
    pub fn stream<T: Record>(&mut self, sql: &str, params: impl Params) -> Result<Rows<'_, T>> {
        let statement = [self.statement(sql, params, usize::MAX)];
        self.call(|entry| entry.session.start_stream(&statement, &entry.arguments))?;
        Ok(Rows::new(self.session()))
    }

    /// Runs statements separated by semicolons, without parameters. Unless they control
    /// transactions themselves, they succeed or fail together.
    ///
    /// On SQLite, `VACUUM`, `DETACH` and checkpoints wait until the script's writes are committed.
    pub fn script(&mut self, sql: &str) -> Result<()> {
        self.call(|entry| entry.session.script(sql))
    }

    /// Runs a batch. If one statement fails, that is the error and none takes effect.
    ///
    /// Its statements are prepared before any runs, so use [`script`](Self::script) to create a
    /// table and fill it.
    pub fn run(&mut self, batch: Batch<'_>) -> Result<Results> {
        self.send(batch, Session::run)
    }

    pub(crate) fn send(
        &mut self,
        batch: Batch<'_>,
        how: impl Fn(&mut Session, &[Statement], &Arguments, &mut Output) -> Result<()>,
    ) -> Result<Results> {
        let (statements, arguments, batch) = (&batch.statements, &batch.arguments, batch.id);
        let mut output = Output::default();
        self.call(|entry| how(&mut entry.session, statements, arguments, &mut output))?;
        Ok(Results { batch, output })
    }

    pub(crate) fn session(&mut self) -> &mut Session {
        &mut self.entry().session
    }

    /// Runs `work`, which is repeated if it finds that SQLite has another writer. The wait in
    /// between is spent without a connection, so that readers can have it.
    fn call(&mut self, mut work: impl FnMut(&mut Entry) -> Result<()>) -> Result<()> {
        let borrowed = self.borrowed.as_mut().expect("present until dropped");
        if borrowed.entry.session.client.is_detached() {
            let refilled = self.pool.refill(borrowed, None);
            refilled.inspect_err(|error| borrowed.entry.session.fail(error))?;
        }
        match work(&mut borrowed.entry) {
            Err(error) if error.calls_for_queueing() => {
                let queued = self.pool.queue_to_write(borrowed);
                queued.inspect_err(|error| borrowed.entry.session.fail(error))?;
                let result = work(&mut borrowed.entry);
                borrowed.entry.session.client.release_turn();
                result
            }
            result => result,
        }
    }

    fn entry(&mut self) -> &mut Entry {
        &mut self.borrowed.as_mut().expect("present until dropped").entry
    }

    fn query<T>(
        &mut self,
        sql: &str,
        params: impl Params,
        keep: usize,
        read: impl FnOnce(u64, &[Row]) -> Result<T>,
    ) -> Result<T> {
        let statement = [self.statement(sql, params, keep)];
        let ran = self.call(|entry| {
            entry
                .session
                .run(&statement, &entry.arguments, &mut entry.output)
        });
        let entry = self.entry();
        let result = ran.and_then(|()| {
            let (affected, rows) = entry.output.get(0);
            read(affected, rows)
        });
        entry.clear_buffers();
        result
    }

    /// Puts `params` in the connection's own buffer.
    fn statement<'s>(&mut self, sql: &'s str, params: impl Params, keep: usize) -> Statement<'s> {
        // A panic in a user's `Encode` or `Decode` may have left something in them.
        self.entry().clear_buffers();
        Statement {
            sql,
            arguments: self.entry().arguments.append(params),
            keep,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(borrowed) = self.borrowed.take() {
            self.pool.release(borrowed);
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("engine", &self.engine())
            .finish_non_exhaustive()
    }
}
