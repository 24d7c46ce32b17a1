//! Requests on one connection. Every call blocks on the disk, so `client` keeps them off carriers.
//!
//! Every write runs in a transaction, which is begun here if the caller has none. That makes
//! scripts and batches atomic. It also keeps a cancellation from passing a commit off as undone:
//! SQLite can report an interrupt after a lone statement has committed by itself.

mod foreign_keys;
mod script;
mod storage;
mod stream;

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hashlink::LruCache;
use libsqlite3_sys::SQLITE_IOERR_FSYNC;
use selvage_runtime::overload::{self, Permit};
use selvage_runtime::sync::OwnedPermit;
use selvage_runtime::{cancel, time};

use super::convert;
use super::database::{Database, no_turn};
use super::ffi::{Handle, Interrupt};
use super::prepared::{Kind, Prepared, c_string};
use crate::driver::arguments::check_count;
use crate::request::{Output, Request, Statement};
use crate::settings::Settings;
use crate::types::Json;
use crate::{Arguments, Error, ErrorKind, Result, Row, TransactionOptions};

pub(super) struct Executor {
    handle: Handle,
    database: Arc<Database>,
    cache: LruCache<Box<str>, Arc<Prepared>>,
    lock_timeout: Duration,
    /// The permits of `write_lock` and `write_queue`, held until the transaction ends.
    lock: Option<OwnedPermit>,
    pub(super) place_in_queue: Option<Permit>,
    /// The open transaction is one that the caller did not ask for.
    implicit: bool,
    pub(super) session_changed: bool,
    /// The borrower has written, and may count on `last_insert_rowid()` or `changes()`.
    pub(super) written: bool,
    /// The set-up SQL is running. It needs no transaction, since a failure closes the connection,
    /// and it must not wait behind writers, since a reader may be waiting for it.
    pub(super) setting_up: bool,
    foreign_keys: foreign_keys::Pending,
    stream: Option<stream::Reading>,
}

/// A statement's surroundings.
#[derive(Clone, Copy)]
struct Context<'a> {
    arguments: &'a Arguments,
    transaction: Option<TransactionOptions>,
    /// Nothing follows it in its request.
    last: bool,
}

impl Executor {
    pub(super) fn open(database: &Arc<Database>, settings: &Settings) -> Result<Self> {
        let mut executor = Self {
            handle: database.open()?,
            database: database.clone(),
            cache: LruCache::new(settings.statement_cache),
            lock_timeout: settings.pool.acquire_timeout,
            lock: None,
            place_in_queue: None,
            implicit: false,
            session_changed: false,
            written: false,
            setting_up: true,
            foreign_keys: foreign_keys::Pending::default(),
            stream: None,
        };
        if database.is_writable() {
            executor.command(c"PRAGMA journal_mode = WAL")?;
            // A new file's log is joined only by a read. Until then another connection can lock the
            // whole file as it closes, and SQLite then says that a new table does not exist.
            executor.command(c"PRAGMA schema_version")?;
        }
        executor.command(c"PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
        Ok(executor)
    }

    pub(super) fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        output.clear();
        self.atomically(request.transaction, |executor| {
            if request.statements.len() > 1 && !executor.in_transaction() {
                let writes = executor.any_writes(request.statements)?;
                executor.begin(writes)?;
                executor.implicit = true;
            }
            for (number, statement) in (1..).zip(request.statements) {
                let context = Context {
                    arguments: request.arguments,
                    transaction: request.transaction,
                    last: number == request.statements.len(),
                };
                let Some(prepared) = executor.prepare(statement.sql)? else {
                    check_count(0, statement.arguments.len())?;
                    output.finish(0);
                    continue;
                };
                let result = executor.execute(&prepared, statement, context, output);
                executor.release(prepared);
                result?;
            }
            match request.commit && executor.in_transaction() {
                // `PRAGMA optimize` can write though SQLite calls it read-only.
                true if is_read_only(request.transaction) => executor.rollback(),
                true => executor.commit(),
                false => Ok(()),
            }
        })
    }

    /// It only forgets pages and frees locks, so it may run on a carrier.
    pub(super) fn rollback(&mut self) -> Result<()> {
        self.end_stream();
        // After some failures SQLite has rolled back by itself.
        if self.in_transaction() {
            self.handle.execute(c"ROLLBACK")?;
        }
        self.settle()
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.handle.in_transaction()
    }

    /// Takes over the contents of each database in memory that the set-up SQL left attached.
    pub(super) fn copy_from(&mut self, source: &mut Self) -> Result<()> {
        let list = c"SELECT json_group_array(name) FROM pragma_database_list \
                     WHERE file = '' AND name <> 'temp'";
        let Json::<Vec<String>>(names) = self.query(list)?.expect("it is an aggregate").read()?;
        for name in names {
            self.handle
                .copy_from(&mut source.handle, &c_string(&name)?)?;
        }
        Ok(())
    }

    /// Runs `work` in `transaction`. Without one, ends the transaction that `work` had to begin.
    fn atomically<T>(
        &mut self,
        transaction: Option<TransactionOptions>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let own_transaction = transaction.is_none() && !self.in_transaction();
        let run = || {
            if let Some(options) = transaction.filter(|_| !self.in_transaction()) {
                self.begin(!options.read_only)?;
            }
            let value = work(self)?;
            if self.implicit && self.in_transaction() {
                self.commit()?;
            }
            Ok(value)
        };
        let result: Result<T> = { run }();
        if result.as_ref().is_err_and(|e| e.kind() == ErrorKind::Full) {
            self.database.full.store(true, Relaxed);
        }
        // After a failed `BEGIN; …; COMMIT`, later writes would join a transaction that never ends.
        let settled = match self.implicit || own_transaction && result.is_err() {
            true => self.rollback(),
            false => self.settle(),
        };
        result.and_then(|value| settled.map(|()| value))
    }

    /// Lets the next writer go, if the transaction has ended.
    fn settle(&mut self) -> Result<()> {
        self.implicit = false;
        if self.in_transaction() {
            return Ok(());
        }
        (self.lock, self.place_in_queue) = (None, None);
        self.restore_foreign_keys()
    }

    fn begin(&mut self, to_write: bool) -> Result<()> {
        if !to_write {
            return self.command(c"BEGIN");
        }
        self.take_lock()?;
        // After a plain BEGIN and a read, a write fails if another process has committed since.
        self.command(c"BEGIN IMMEDIATE")
    }

    fn commit(&mut self) -> Result<()> {
        self.check_foreign_keys()?;
        self.while_busy(|handle| {
            let committed = handle.execute(c"COMMIT");
            committed.map_err(|failure| match failure.code {
                // The commit is in the log, where recovery after a crash may find it.
                SQLITE_IOERR_FSYNC => Error::from(failure).into_unknown(),
                _ => failure.into(),
            })
        })
    }

    fn take_lock(&mut self) -> Result<()> {
        if self.lock.is_some() {
            return Ok(());
        }
        if self.place_in_queue.is_none() {
            self.place_in_queue = self.database.write_queue.try_acquire();
        }
        let tied = self.written || self.session_changed || self.in_transaction();
        if self.place_in_queue.is_none() && !tied {
            return Err(Error::must_queue());
        }
        let lock = (self.database.write_lock).acquire_owned_timeout(self.lock_timeout);
        self.lock = Some(lock.map_err(|why| no_turn(why, self.lock_timeout))?);
        overload::protect();
        self.written = true;
        Ok(())
    }

    /// It stops at the first write, which may make the tables that later statements use.
    fn any_writes(&mut self, statements: &[Statement]) -> Result<bool> {
        for statement in statements {
            if let Some(prepared) = self.prepare(statement.sql)? {
                let writes = prepared.writes;
                self.release(prepared);
                if writes {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Finds the one statement of `sql` in the cache, or prepares it. Pass it on to `release`.
    fn prepare(&mut self, sql: &str) -> Result<Option<Arc<Prepared>>> {
        if let Some(prepared) = self.cache.get(sql) {
            return Ok(Some(prepared.clone()));
        }
        let text = c_string(sql)?;
        let mut rest = text.as_c_str();
        let Some(prepared) = self.prepare_next(&mut rest)?.map(Arc::new) else {
            return Ok(None);
        };
        if !self.handle.is_blank(rest) {
            self.release(prepared);
            let message = "this is several statements; run it as a script";
            return Err(Error::new(ErrorKind::Database, message));
        }
        if prepared.reusable && self.cache.capacity() > 0 {
            if self.cache.len() == self.cache.capacity()
                && let Some((_, oldest)) = self.cache.remove_lru()
            {
                self.release(oldest);
            }
            self.cache.insert(sql.into(), prepared.clone());
        }
        Ok(Some(prepared))
    }

    fn prepare_next(&mut self, sql: &mut &CStr) -> Result<Option<Prepared>> {
        let mut changed = self.session_changed;
        let prepared = self.while_busy(|handle| Prepared::next(handle, sql, &mut changed));
        self.session_changed = changed;
        prepared
    }

    /// Finalizes a statement that nothing else holds.
    fn release(&mut self, prepared: Arc<Prepared>) {
        if let Some(prepared) = Arc::into_inner(prepared) {
            self.handle.finalize(prepared.slot);
        }
    }

    /// Runs one statement to its end, under the lock and in the transaction that it needs.
    fn execute(
        &mut self,
        prepared: &Prepared,
        statement: &Statement,
        context: Context,
        output: &mut Output,
    ) -> Result<()> {
        cancel::check()?;
        check_count(prepared.arity(), statement.arguments.len())?;
        if context.transaction.is_some() && !self.in_transaction() {
            return Err(Error::ended_early());
        }
        match prepared.kind {
            Kind::Begin if self.implicit => {
                self.commit()?;
                self.implicit = false;
            }
            // As on PostgreSQL, it may follow a failure that has already rolled back.
            Kind::Rollback if !self.in_transaction() => {
                output.finish(0);
                return Ok(());
            }
            Kind::ForeignKeys(on) if self.in_transaction() => self.defer_foreign_keys(on)?,
            _ => {}
        }
        let mut began = false;
        if prepared.writes && !self.setting_up {
            if is_read_only(context.transaction) {
                let message = "cannot write in a read-only transaction";
                return Err(Error::coded(ErrorKind::Database, message, "25006"));
            }
            self.take_lock()?;
            self.foreign_keys.note_write();
            if !self.in_transaction() && !matches!(prepared.kind, Kind::Begin | Kind::Maintenance) {
                // A lone statement takes just the locks it needs: none, for a temporary table.
                self.begin(!context.last)?;
                (self.implicit, began) = (true, true);
            }
        }
        self.session_changed |= prepared.changes_session;

        let mut result = self.step_to_end(prepared, statement, context.arguments, output);
        if began && result.as_ref().is_err_and(is_refused_vacuum) {
            // It takes its own locks. `VACUUM INTO` only reads, and must not hold up writers.
            self.rollback()?;
            result = self.step_to_end(prepared, statement, context.arguments, output);
        }
        self.implicit &= self.in_transaction();
        result
    }

    fn step_to_end(
        &mut self,
        prepared: &Prepared,
        request: &Statement,
        arguments: &Arguments,
        output: &mut Output,
    ) -> Result<()> {
        let interrupt = match prepared.kind {
            Kind::Begin | Kind::Rollback | Kind::Control => Interrupt::Never,
            _ => Interrupt::OnCancel,
        };
        let rows = self.while_busy(|handle| {
            let mut statement = handle.statement(&prepared.slot);
            let mut step = || {
                output.restart();
                convert::bind(&mut statement, prepared, arguments, &request.arguments)?;
                let (mut rows, mut columns) = (0, None);
                while statement.step(interrupt)? {
                    rows += 1;
                    if output.wants_row(request.keep) {
                        let row = convert::row(&mut statement, &mut columns)?;
                        output.rows.push(row);
                    }
                }
                Ok(rows)
            };
            let rows = step();
            statement.reset();
            rows
        })?;
        // After other statements, SQLite's count is still that of the last change.
        output.finish(match prepared.kind {
            Kind::ChangesRows => self.handle.changes(),
            _ => rows,
        });
        Ok(())
    }

    fn command(&mut self, sql: &CStr) -> Result<()> {
        self.while_busy(|handle| Ok(handle.execute(sql)?))
    }

    /// Runs a statement of the driver's own, and returns its first row if it has one.
    fn query(&mut self, mut sql: &CStr) -> Result<Option<Row>> {
        let prepared = self.prepare_next(&mut sql)?.expect("it is a statement");
        let statement = Statement::prepared(1);
        let mut output = Output::default();
        let result = self.step_to_end(&prepared, &statement, &Arguments::new(), &mut output);
        self.handle.finalize(prepared.slot);
        result.map(|()| output.rows.pop())
    }

    /// Repeats `attempt` while another process holds a lock. SQLite's own wait cannot be
    /// cancelled, and it is skipped for some locks.
    fn while_busy<T>(&mut self, mut attempt: impl FnMut(&mut Handle) -> Result<T>) -> Result<T> {
        let mut give_up = None;
        loop {
            match attempt(&mut self.handle) {
                Err(error) if error.kind() == ErrorKind::Busy => {
                    let by = *give_up.get_or_insert_with(|| time::after(self.lock_timeout));
                    if time::now() >= by {
                        return Err(error);
                    }
                    time::sleep(Duration::from_micros(fastrand::u64(..2000)))?;
                }
                result => return result,
            }
        }
    }
}

/// SQLite does not say that a statement is VACUUM until it refuses it.
fn is_refused_vacuum(error: &Error) -> bool {
    error.to_string().starts_with("cannot VACUUM from within")
}

fn is_read_only(transaction: Option<TransactionOptions>) -> bool {
    transaction.is_some_and(|options| options.read_only)
}
