//! One connection to either engine, and the transaction rules that both share.
//!
//! | Phase | Statement | Commit | Rollback to savepoint |
//! |---|---|---|---|
//! | `Open` | runs; a failure leads to `Failed` | leads to `Over`, or `Failed` if refused | `Open` |
//! | `Failed` | refused | refused | leads to `Open` |
//! | `Over` | refused | repeats its outcome | refused |

use std::time::Duration;

use selvage_runtime::cancel;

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
    /// It met a failure that running it again may avoid.
    conflicted: bool,
}

enum Phase {
    Open,
    Failed(Error),
    /// Committed, or possibly so. It must not run again.
    Over(Result<()>),
}

impl Progress {
    pub(crate) fn fail(&mut self, error: &Error) {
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
                Backend::Postgres(postgres::Client::connect(config, settings.statement_cache)?)
            }
            Target::Sqlite(config) => Backend::Sqlite(sqlite::Client::connect(config, settings)?),
        };
        let mut session = Self {
            backend,
            transaction: None,
            rollback_due: false,
            answered: false,
            commit_timeout: settings.commit_timeout,
            rollback_timeout: settings.check_timeout,
        };
        for sql in &settings.setup_sql {
            session
                .script(sql)
                .map_err(|error| error.context("the set-up SQL failed"))?;
        }
        if !session.is_idle() {
            return Err(Error::new(
                ErrorKind::Config,
                "the set-up SQL left a transaction open",
            ));
        }
        Ok(session)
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

    pub(crate) fn stream(
        &mut self,
        statement: Statement,
        arguments: &Arguments,
    ) -> Result<(Cursor<'_>, Option<&mut Progress>)> {
        let transaction = self.admit(arguments)?;
        let statements = [statement];
        let request = Request::new(&statements, arguments, transaction);
        let cursor = match &mut self.backend {
            Backend::Postgres(client) => client.stream(request).map(Cursor::Postgres),
            Backend::Sqlite(client) => client.stream(request).map(Cursor::Sqlite),
        };
        if let (Err(error), Some(progress)) = (&cursor, &mut self.transaction) {
            progress.fail(error);
        }
        Ok((cursor?, self.transaction.as_mut()))
    }

    /// Checks that a statement may run now, and says in which transaction.
    fn admit(&mut self, arguments: &Arguments) -> Result<Option<TransactionOptions>> {
        if let Some(progress) = &self.transaction {
            progress.check()?;
        }
        let ready = cancel::check().map_err(Error::from);
        let ready = ready
            .and_then(|()| arguments.check())
            .and_then(|()| self.settle());
        if let (Err(error), Some(progress)) = (&ready, &mut self.transaction) {
            progress.fail(error);
        }
        ready.map(|()| self.transaction.as_ref().map(|progress| progress.options))
    }

    fn record(&mut self, result: Result<()>) -> Result<()> {
        self.answered |= result.is_ok();
        let open = self.server_in_transaction();
        match (&result, &mut self.transaction) {
            (Err(error), Some(progress)) => progress.fail(error),
            (Ok(()), Some(progress)) if !open => {
                let message = "a COMMIT or ROLLBACK in the SQL ended the transaction early";
                let error = Error::new(ErrorKind::Aborted, message);
                progress.phase = Phase::Over(Err(error.clone()));
                return Err(error);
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
            conflicted: false,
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
        self.rollback_due = !self.is_idle();
    }

    /// Rolls back now, even on a cancelled thread, so that locks are free on return.
    pub(crate) fn rollback(&mut self) -> Result<()> {
        self.abandon();
        cancel::shield(self.rollback_timeout, || self.settle())
    }

    /// Undoes the innermost savepoint. If that fails, the transaction stays aborted.
    pub(crate) fn rollback_to_savepoint(&mut self) {
        let Some(progress) = &mut self.transaction else {
            return;
        };
        if matches!(progress.phase, Phase::Over(_)) {
            return;
        }
        let undone = cancel::shield(self.rollback_timeout, || {
            either!(&mut self.backend, client => {
                client.finish_pending()?;
                client.script("ROLLBACK TO SAVEPOINT selvage; RELEASE SAVEPOINT selvage", None)
            })
        });
        match (undone, &progress.phase) {
            (Ok(()), _) => progress.phase = Phase::Open,
            (Err(error), Phase::Open) => progress.fail(&error),
            (Err(_), _) => {}
        }
    }

    /// Aborts the transaction without parking.
    pub(crate) fn poison(&mut self, reason: &str) {
        if let Some(
            progress @ Progress {
                phase: Phase::Open, ..
            },
        ) = &mut self.transaction
        {
            progress.fail(&Error::new(ErrorKind::Aborted, reason));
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

    /// Makes the pool close this session rather than reuse it.
    pub(crate) fn condemn(&mut self) {
        either!(&mut self.backend, client => client.condemn());
    }

    /// Ends the session and waits until the database has let go of it.
    pub(crate) fn close(self) {
        either!(self.backend, client => client.close());
    }

    fn server_in_transaction(&self) -> bool {
        either!(&self.backend, client => client.in_transaction())
    }
}
