//! Transactions and savepoints.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use selvage_runtime::time::{self, Backoff};

use crate::session::Session;
use crate::{Batch, Connection, Error, ErrorKind, Result, Results, TransactionOptions};

/// Wholly random, so that the transactions which collided do not collide again.
const RERUN: Backoff =
    Backoff::new(Duration::from_millis(4), Duration::from_millis(128)).jitter(1.0);

/// An open transaction, with all the query methods of its [`Connection`].
///
/// On both engines a failed statement aborts it: later statements and the commit are refused.
/// Use a [`savepoint`](Self::savepoint) to carry on past a failure. Dropping it queues a
/// rollback, which finishes before the connection is used again.
#[derive(Debug)]
#[must_use = "dropping a transaction rolls it back"]
pub struct Transaction<'c> {
    connection: &'c mut Connection,
    level: Level,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    Outermost,
    Savepoint,
    /// A savepoint that has been released or rolled back.
    Left,
}

impl Connection {
    /// Runs `body` in a transaction, which commits on `Ok` and rolls back on `Err` or a panic.
    ///
    /// After a serialization failure, a deadlock or a schema change, `body` runs again, up to
    /// five times in all, so keep other side effects out of it. Inside another transaction this
    /// is a savepoint, and only the outermost closure runs again.
    pub fn transaction<T>(
        &mut self,
        body: impl FnMut(&mut Transaction<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.transaction_with(TransactionOptions::new(), body)
    }

    /// Like [`transaction`](Self::transaction), with options and your own error type.
    ///
    /// ```
    /// # use selvage_db::{Error, Isolation, Pool, TransactionOptions};
    /// # let pool = Pool::connect("sqlite::memory:")?;
    /// let snapshot = TransactionOptions::new().isolation(Isolation::RepeatableRead).read_only();
    /// let answer: Result<i64, Error> =
    ///     pool.acquire()?.transaction_with(snapshot, |tx| tx.fetch_one("SELECT 42", ()));
    /// assert_eq!(answer?, 42);
    /// # anyhow::Ok(())
    /// ```
    pub fn transaction_with<T, E: From<Error>>(
        &mut self,
        options: TransactionOptions,
        mut body: impl FnMut(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        if self.session().in_transaction() {
            if options.isolation.is_some() || options.read_only {
                let message = "a nested transaction cannot set isolation or be read-only";
                return Err(Error::new(ErrorKind::Unsupported, message).into());
            }
            return savepoint(self, body);
        }
        let mut attempt = 1;
        loop {
            let mut transaction = self.begin_with(options)?;
            let error = match body(&mut transaction) {
                Ok(value) => match transaction.session().commit() {
                    Ok(()) => return Ok(value),
                    Err(error) => error.into(),
                },
                Err(error) => error,
            };
            let rerun = attempt < options.attempts && transaction.session().should_rerun();
            if transaction.rollback().is_err() || !rerun {
                return Err(error);
            }
            self.pool.source().retries.fetch_add(1, Relaxed);
            time::sleep(RERUN.delay(attempt)).map_err(Error::from)?;
            attempt += 1;
        }
    }

    /// Opens a transaction that you end yourself. Nothing is retried.
    ///
    /// ```
    /// # let pool = selvage_db::Pool::connect("sqlite::memory:")?;
    /// let mut connection = pool.acquire()?;
    /// let mut tx = connection.begin()?;
    /// tx.script("CREATE TABLE notes (body TEXT)")?;
    /// tx.commit()?;
    /// assert_eq!(connection.fetch_one::<i64>("SELECT count(*) FROM notes", ())?, 0);
    /// # anyhow::Ok(())
    /// ```
    pub fn begin(&mut self) -> Result<Transaction<'_>> {
        self.begin_with(TransactionOptions::new())
    }

    /// Like [`begin`](Self::begin), with an isolation level or read-only.
    pub fn begin_with(&mut self, options: TransactionOptions) -> Result<Transaction<'_>> {
        self.session().begin(options)?;
        Ok(Transaction {
            connection: self,
            level: Level::Outermost,
        })
    }
}

impl Transaction<'_> {
    /// Runs `body` so that an `Err` undoes only its own work and the transaction can go on.
    ///
    /// ```
    /// # let pool = selvage_db::Pool::connect("sqlite::memory:")?;
    /// # pool.script("CREATE TABLE tags (name TEXT UNIQUE)")?;
    /// let added = pool.transaction(|tx| {
    ///     let mut added = 0;
    ///     for name in ["red", "red", "blue"] {
    ///         let insert = tx.savepoint(|tx| tx.execute("INSERT INTO tags VALUES ($1)", (name,)));
    ///         added += insert.unwrap_or(0);
    ///     }
    ///     Ok(added)
    /// })?;
    /// assert_eq!(added, 2);
    /// # anyhow::Ok(())
    /// ```
    pub fn savepoint<T, E: From<Error>>(
        &mut self,
        body: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        savepoint(self.connection, body)
    }

    /// Runs a last batch and commits, in one round trip.
    ///
    /// Like any commit it is shielded from cancellation. Once it succeeds the work is committed,
    /// whatever the closure returns.
    pub fn commit_with(&mut self, batch: Batch<'_>) -> Result<Results> {
        if self.level != Level::Outermost {
            let message = "cannot commit inside a savepoint";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.send(batch, Session::commit_with)
    }

    /// Commits. [`ErrorKind::CommitUnknown`] means that the server did not confirm it; after any
    /// other error the transaction is rolled back.
    pub fn commit(mut self) -> Result<()> {
        self.session().commit()
    }

    /// Rolls back and waits for it, even on a cancelled thread.
    pub fn rollback(mut self) -> Result<()> {
        self.session().rollback()
    }
}

fn savepoint<T, E: From<Error>>(
    connection: &mut Connection,
    body: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
) -> Result<T, E> {
    let name = connection.session().name_savepoint();
    connection.script(&format!("SAVEPOINT {name}"))?;
    let mut inner = Transaction {
        connection,
        level: Level::Savepoint,
    };
    let result = body(&mut inner).and_then(|value| {
        inner.script(&format!("RELEASE SAVEPOINT {name}"))?;
        Ok(value)
    });
    if result.is_err() {
        inner.session().rollback_to_savepoint(&name);
    }
    inner.level = Level::Left;
    result
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

impl DerefMut for Transaction<'_> {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        match self.level {
            Level::Outermost => self.session().abandon(),
            Level::Savepoint => {
                let error = Error::new(ErrorKind::Aborted, "a savepoint's closure panicked");
                self.session().fail(&error);
            }
            Level::Left => {}
        }
    }
}
