//! One connection to either engine, and the transaction rules that both share.
//!
//! | Phase | Statement | Commit | Rollback to savepoint |
//! |---|---|---|---|
//! | `Open` | runs; a failure leads to `Failed` | leads to `Over`, or `Failed` if refused | `Open` |
//! | `Failed` | refused | refused | leads to `Open` |
//! | `Over` | refused | repeats its outcome | refused |

use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::cancel;
use selvage_runtime::sync::OwnedPermit;

use crate::pool::Settings;
use crate::request::{Output, Request, Statement};
use crate::stream::Cursor;
use crate::target::Target;
use crate::{Arguments, Error, ErrorKind, Result, TransactionOptions, postgres, sqlite};

pub(crate) struct Session {
    backend: Backend,
    transaction: Option<Progress>,
    /// A transaction was dropped and must be rolled back before anything else runs.
    rollback_due: bool,
    /// The set-up SQL, if each borrower must run it. Behind a pooler, no state outlasts a loan.
    setup_for_each_loan: Option<Arc<[String]>>,
    setup_due: bool,
    /// The database has answered since the pool last looked.
    pub(crate) answered: bool,
    commit_timeout: Duration,
    rollback_timeout: Duration,
}

#[expect(
    clippy::large_enum_variant,
    reason = "sessions are boxed, and PostgreSQL is the hot path"
)]
enum Backend {
    Postgres(postgres::Client),
    Sqlite(sqlite::Client),
}

macro_rules! either {
    ($backend:expr, $client:ident => $call:expr) => {
        match $backend {
            Backend::Postgres($client) => $call,
            Backend::Sqlite($client) => $call,
        }
    };
}

/// How far a transaction has got.
pub(crate) struct Progress {
    options: TransactionOptions,
    phase: Phase,
    /// The database has been seen to have it open.
    begun: bool,
    /// It met a failure that running it again may avoid.
    conflicted: bool,
    /// How many savepoints it has made, which gives each a name of its own.
    savepoints: u64,
}

enum Phase {
    Open,
    Failed(Error),
    /// Committed, or possibly so. It must not run again.
    Over(Result<()>),
}

impl Progress {
    pub(crate) fn fail(&mut self, error: &Error) {
        if error.calls_for_queueing() {
            return;
        }
        self.conflicted |= error.calls_for_rerun();
        self.phase = Phase::Failed(error.clone());
    }

    fn check(&self) -> Result<()> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Failed(cause) if cause.is_transient() || cause.cancelled().is_some() => {
                Err(cause.clone())
            }
            Phase::Failed(cause) => Err(cause.wrap(
                ErrorKind::Aborted,
                "an earlier failure aborted the transaction",
            )),
            Phase::Over(_) => Err(Error::new(ErrorKind::Aborted, "the transaction has ended")),
        }
    }
}

impl Session {
    pub(crate) fn open(target: &Target, settings: &Settings) -> Result<Self> {
        let backend = match target {
            Target::Postgres(config) => {
                Backend::Postgres(postgres::Client::connect(config, settings)?)
            }
            Target::Sqlite(config) => Backend::Sqlite(sqlite::Client::connect(config, settings)?),
        };
        let mut session = Self {
            backend,
            transaction: None,
            rollback_due: false,
            setup_for_each_loan: None,
            setup_due: false,
            answered: false,
            commit_timeout: settings.commit_timeout,
            rollback_timeout: settings.check_timeout,
        };
        session.set_up(settings)?;
        Ok(session)
    }

    /// Clears what borrowers have left, so that the session is as it was when it opened.
    pub(crate) fn reset(&mut self, target: &Target, settings: &Settings) -> Result<()> {
        let old = match &mut self.backend {
            Backend::Postgres(client) => {
                client.reset()?;
                self.setup_due = self.setup_for_each_loan.is_some();
                return if self.setup_due {
                    Ok(())
                } else {
                    self.set_up(settings)
                };
            }
            Backend::Sqlite(client) => client,
        };
        // SQLite has no way to undo a PRAGMA, but a new connection is cheap.
        let mut fresh = Self::open(target, settings);
        if target.is_in_memory()
            && let Ok(Backend::Sqlite(new)) = fresh.as_mut().map(|fresh| &mut fresh.backend)
            && let Err(error) = new.copy_from(old)
        {
            fresh = Err(error);
        }
        match fresh {
            Ok(fresh) => std::mem::replace(self, fresh).close(),
            // Closing this connection would lose the data.
            Err(error) if target.is_in_memory() && error.kind() != ErrorKind::Cancelled => {
                tracing::warn!(%error, "cannot reset the connection to a database in memory");
                old.mark_unchanged();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn set_up(&mut self, settings: &Settings) -> Result<()> {
        for sql in &settings.setup_sql {
            self.script(sql)
                .map_err(|error| error.context("the set-up SQL failed"))?;
        }
        if !self.is_idle() {
            return Err(Error::new(
                ErrorKind::Config,
                "the set-up SQL left a transaction open",
            ));
        }
        if let Backend::Postgres(client) = &mut self.backend
            && client.shares_session()
        {
            self.setup_for_each_loan = Some(settings.setup_sql.as_slice().into());
            self.setup_due = true;
            return client.reset();
        }
        either!(&mut self.backend, client => client.mark_unchanged());
        self.end_loan();
        Ok(())
    }

    fn set_up_loan(&mut self) -> Result<()> {
        if let (true, Some(setup), Backend::Postgres(client)) =
            (self.setup_due, &self.setup_for_each_loan, &mut self.backend)
        {
            // An earlier attempt may have been cancelled half way.
            if client.is_changed() {
                client.reset()?;
            }
            for sql in setup.iter() {
                let ran = client.script(sql, None);
                ran.map_err(|error| error.context("the set-up SQL failed"))?;
            }
            self.setup_due = false;
        }
        Ok(())
    }

    pub(crate) fn run(
        &mut self,
        statements: &[Statement],
        arguments: &Arguments,
        output: &mut Output,
    ) -> Result<()> {
        let transaction = self.admit(arguments)?;
        if statements.is_empty() {
            return Ok(());
        }
        let request = Request::new(statements, arguments, transaction);
        let result = either!(&mut self.backend, client => client.run(request, output));
        self.record(result)
    }

    pub(crate) fn script(&mut self, sql: &str) -> Result<()> {
        let transaction = self.admit(&Arguments::new())?;
        let result = either!(&mut self.backend, client => client.script(sql, transaction));
        self.record(result)
    }

    pub(crate) fn start_stream(
        &mut self,
        statements: &[Statement; 1],
        arguments: &Arguments,
    ) -> Result<()> {
        let transaction = self.admit(arguments)?;
        let request = Request::new(statements, arguments, transaction);
        either!(&mut self.backend, client => client.start_stream(request))
            .inspect_err(|error| self.fail(error))
    }

    /// The rows of the stream that has just started, and its transaction.
    pub(crate) fn cursor(&mut self) -> (Cursor<'_>, Option<&mut Progress>) {
        self.note_begun();
        let cursor = match &mut self.backend {
            Backend::Postgres(client) => Cursor::Postgres(client.cursor()),
            Backend::Sqlite(client) => Cursor::Sqlite(client.cursor()),
        };
        (cursor, self.transaction.as_mut())
    }

    /// Aborts the transaction, if one is open, because of `error`.
    pub(crate) fn fail(&mut self, error: &Error) {
        if let Some(
            progress @ Progress {
                phase: Phase::Open, ..
            },
        ) = &mut self.transaction
        {
            progress.fail(error);
        }
    }

    /// Checks that a statement may run now, and says in which transaction.
    fn admit(&mut self, arguments: &Arguments) -> Result<Option<TransactionOptions>> {
        let open = self.server_in_transaction();
        if let Some(progress) = &mut self.transaction {
            progress.check()?;
            // A failure in a dropped stream's unread rows can take the transaction with it.
            if progress.begun && !open {
                progress.fail(&Error::new(
                    ErrorKind::Aborted,
                    "the database rolled it back",
                ));
                progress.check()?;
            }
        }
        let ready = cancel::check().map_err(Error::from);
        let ready = ready
            .and_then(|()| arguments.check())
            .and_then(|()| self.settle())
            .and_then(|()| self.set_up_loan());
        if let (Err(error), Some(progress)) = (&ready, &mut self.transaction) {
            progress.fail(error);
        }
        ready.map(|()| self.transaction.as_ref().map(|progress| progress.options))
    }

    fn record(&mut self, result: Result<()>) -> Result<()> {
        self.answered |= result.is_ok();
        let open = self.note_begun();
        match (&result, &mut self.transaction) {
            // Part of the transaction may be committed, so it must not run again.
            (Err(error), Some(progress)) if error.sqlstate() == Some("2D000") && !open => {
                progress.phase = Phase::Over(Err(error.clone()));
            }
            (Err(error), Some(progress)) => progress.fail(error),
            (Ok(()), Some(progress)) if !open => {
                progress.phase = Phase::Over(Err(Error::ended_early()));
                return Err(Error::ended_early());
            }
            _ => {}
        }
        result
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Starts a transaction. BEGIN goes out with its first statement.
    pub(crate) fn begin(&mut self, options: TransactionOptions) -> Result<()> {
        self.admit(&Arguments::new())?;
        if self.transaction.is_some() || self.server_in_transaction() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a transaction is already open",
            ));
        }
        self.transaction = Some(Progress {
            options,
            phase: Phase::Open,
            begun: false,
            conflicted: false,
            savepoints: 0,
        });
        Ok(())
    }

    /// Runs `statements`, then COMMIT. Cancellation is checked first and shielded after.
    pub(crate) fn commit_with(
        &mut self,
        statements: &[Statement],
        arguments: &Arguments,
        output: &mut Output,
    ) -> Result<()> {
        let transaction = self.admit(arguments)?;
        let request = Request {
            commit: true,
            ..Request::new(statements, arguments, transaction)
        };
        let result = if statements.is_empty() && !self.server_in_transaction() {
            Ok(())
        } else {
            let run = || either!(&mut self.backend, client => client.run(request, output));
            cancel::shield(self.commit_timeout, run).inspect(|()| self.answered = true)
        };
        match (&result, &mut self.transaction) {
            (Err(error), Some(progress)) if error.kind() != ErrorKind::CommitUnknown => {
                progress.fail(error);
            }
            (_, Some(progress)) => progress.phase = Phase::Over(result.clone()),
            (_, None) => {}
        }
        result
    }

    pub(crate) fn commit(&mut self) -> Result<()> {
        match &self.transaction {
            Some(Progress {
                phase: Phase::Over(outcome),
                ..
            }) => outcome.clone(),
            _ => self.commit_with(&[], &Arguments::new(), &mut Output::default()),
        }
    }

    /// Whether the transaction is certainly uncommitted and worth running again.
    pub(crate) fn should_rerun(&self) -> bool {
        let rerun =
            |progress: &Progress| progress.conflicted && !matches!(progress.phase, Phase::Over(_));
        self.transaction.as_ref().is_some_and(rerun)
    }

    /// Forgets the transaction and queues a rollback of whatever is left of it. Never parks.
    pub(crate) fn abandon(&mut self) {
        self.transaction = None;
        if let Backend::Sqlite(client) = &mut self.backend {
            // This takes no waiting, and `settle` reports a failure.
            let _ = client.rollback();
        }
        self.rollback_due = !self.is_idle();
    }

    /// Forgets the borrower. Never parks.
    pub(crate) fn end_loan(&mut self) {
        self.abandon();
        if let Backend::Sqlite(client) = &mut self.backend {
            client.end_loan();
        }
    }

    /// Moves the connection into a session of its own, and leaves this one vacant.
    pub(crate) fn vacate(&mut self) -> Self {
        let vacant = Backend::Sqlite(sqlite::Client::default());
        Self {
            backend: std::mem::replace(&mut self.backend, vacant),
            transaction: None,
            setup_for_each_loan: None,
            ..*self
        }
    }

    pub(crate) fn is_vacant(&self) -> bool {
        matches!(&self.backend, Backend::Sqlite(client) if client.is_vacant())
    }

    /// Fills a vacant session with another's connection, and with its borrower's turn to write.
    pub(crate) fn occupy(&mut self, other: Self, turn: Option<OwnedPermit>) {
        self.backend = other.backend;
        if let (Backend::Sqlite(client), Some(turn)) = (&mut self.backend, turn) {
            client.admit_writer(turn);
        }
    }

    /// Gives up a turn to write that was not used.
    pub(crate) fn release_turn(&mut self) {
        if let Backend::Sqlite(client) = &mut self.backend {
            client.release_turn();
        }
    }

    /// Rolls back now, even on a cancelled thread, so that locks are free on return.
    pub(crate) fn rollback(&mut self) -> Result<()> {
        self.abandon();
        cancel::shield(self.rollback_timeout, || self.settle())
    }

    /// A name that no other savepoint of the transaction has. One whose closure panicked is never
    /// released, and would be taken for an outer one of the same name.
    pub(crate) fn name_savepoint(&mut self) -> String {
        let number = self.transaction.as_mut().map_or(0, |progress| {
            progress.savepoints += 1;
            progress.savepoints
        });
        format!("selvage_{number}")
    }

    /// Undoes a savepoint and those inside it. If that fails, the transaction stays aborted.
    pub(crate) fn rollback_to_savepoint(&mut self, name: &str) {
        let Some(progress) = &mut self.transaction else {
            return;
        };
        if matches!(progress.phase, Phase::Over(_)) {
            return;
        }
        let undone = cancel::shield(self.rollback_timeout, || {
            either!(&mut self.backend, client => client.finish_pending())?;
            let sql = format!("ROLLBACK TO SAVEPOINT {name}; RELEASE SAVEPOINT {name}");
            match &mut self.backend {
                Backend::Postgres(client) => client.control(&sql),
                Backend::Sqlite(client) => client.script(&sql, None),
            }
        });
        match (undone, &progress.phase) {
            (Ok(()), _) => progress.phase = Phase::Open,
            (Err(error), Phase::Open) => progress.fail(&error),
            (Err(_), _) => {}
        }
    }

    /// Finishes what a dropped stream or transaction left behind.
    pub(crate) fn settle(&mut self) -> Result<()> {
        either!(&mut self.backend, client => client.finish_pending())?;
        if self.rollback_due && self.server_in_transaction() {
            either!(&mut self.backend, client => client.rollback())?;
        }
        self.rollback_due = false;
        Ok(())
    }

    pub(crate) fn ping(&mut self) -> Result<()> {
        self.settle()?;
        either!(&mut self.backend, client => client.ping()).inspect(|()| self.answered = true)
    }

    /// Whether the database's last word was that this session has nothing in progress.
    pub(crate) fn is_idle(&self) -> bool {
        either!(&self.backend, client => client.is_idle())
    }

    /// Whether an idle session's socket is open and silent, as it should be. Never parks.
    pub(crate) fn is_quiet(&self) -> bool {
        match &self.backend {
            Backend::Postgres(client) => client.is_quiet(),
            Backend::Sqlite(_) => true,
        }
    }

    /// Whether the network or the server ended the session, which bodes ill for its siblings.
    pub(crate) fn was_lost(&self) -> bool {
        matches!(&self.backend, Backend::Postgres(client) if client.was_lost())
    }

    /// Whether a borrower may have left something that the next must not meet.
    pub(crate) fn is_changed(&self) -> bool {
        either!(&self.backend, client => client.is_changed())
    }

    /// Ends the session and waits until the database has let go of it.
    pub(crate) fn close(self) {
        either!(self.backend, client => client.close());
    }

    /// Returns whether the database has a transaction open, and remembers it.
    fn note_begun(&mut self) -> bool {
        let open = self.server_in_transaction();
        self.transaction
            .iter_mut()
            .for_each(|progress| progress.begun |= open);
        open
    }

    pub(crate) fn server_in_transaction(&self) -> bool {
        either!(&self.backend, client => client.in_transaction())
    }
}
