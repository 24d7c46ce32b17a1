//! Running statements, under the transaction rules that both engines share.
//!
//! | Phase | Statement | Commit | Rollback to savepoint |
//! |---|---|---|---|
//! | `Open` | runs; a failure leads to `Failed` | leads to `Over`, or `Failed` if refused | `Open` |
//! | `Failed` | refused | refused | leads to `Open` |
//! | `Over` | refused | repeats its outcome | refused |

use selvage_runtime::cancel;

use super::Session;
use crate::request::{Copy, Output, Request, Statement};
use crate::{Arguments, Error, ErrorKind, Result, TransactionOptions};

/// How far a transaction has got.
pub(super) struct TransactionState {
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

impl TransactionState {
    fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over(_))
    }
    fn fail(&mut self, error: &Error) {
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
    pub(crate) fn run(
        &mut self,
        statements: &[Statement],
        arguments: &Arguments,
        output: &mut Output,
    ) -> Result<()> {
        let request = self.request(statements, arguments)?;
        if statements.is_empty() {
            return Ok(());
        }
        let result = self.client.run(request, output);
        self.record(result)
    }

    pub(crate) fn script(&mut self, sql: &str) -> Result<()> {
        let transaction = self.admit(&Arguments::new())?;
        let result = self.client.script(sql, transaction);
        self.record(result)
    }

    pub(crate) fn copy(&mut self, sql: &str, data: Copy) -> Result<u64> {
        let transaction = self.admit(&Arguments::new())?;
        let copied = self.client.copy(sql, transaction, data);
        self.record(copied.as_ref().map(drop).map_err(Error::clone))?;
        copied
    }

    pub(crate) fn start_stream(
        &mut self,
        statements: &[Statement; 1],
        arguments: &Arguments,
    ) -> Result<()> {
        let request = self.request(statements, arguments)?;
        let started = self.client.start_stream(request);
        started.inspect_err(|error| self.fail(error))?;
        self.note_begun();
        Ok(())
    }

    /// Aborts the transaction, if one is open, because of `error`.
    pub(crate) fn fail(&mut self, error: &Error) {
        if let Some(state) = &mut self.transaction
            && matches!(state.phase, Phase::Open)
        {
            state.fail(error);
        }
    }

    fn request<'a>(
        &mut self,
        statements: &'a [Statement],
        arguments: &'a Arguments,
    ) -> Result<Request<'a>> {
        Ok(Request {
            statements,
            arguments,
            transaction: self.admit(arguments)?,
            commit: false,
        })
    }

    /// Checks that a statement may run now, and says in which transaction.
    fn admit(&mut self, arguments: &Arguments) -> Result<Option<TransactionOptions>> {
        let open = self.client.in_transaction();
        if let Some(state) = &mut self.transaction {
            state.check()?;
            // A failure in a dropped stream's unread rows can take the transaction with it.
            if state.begun && !open {
                let message = "the database rolled it back";
                state.fail(&Error::new(ErrorKind::Aborted, message));
                state.check()?;
            }
        }
        let ready = cancel::check().map_err(Error::from);
        let ready = ready
            .and_then(|()| arguments.check())
            .and_then(|()| self.settle())
            .and_then(|()| self.set_up_loan());
        ready.inspect_err(|error| self.fail(error))?;
        Ok(self.transaction.as_ref().map(|state| state.options))
    }

    fn record(&mut self, result: Result<()>) -> Result<()> {
        self.answered |= result.is_ok();
        let open = self.note_begun();
        match (&result, &mut self.transaction) {
            // Part of the transaction may be committed, so it must not run again.
            (Err(error), Some(state)) if error.sqlstate() == Some("2D000") && !open => {
                state.phase = Phase::Over(Err(error.clone()));
            }
            (Err(error), Some(state)) => state.fail(error),
            (Ok(()), Some(state)) if !open => {
                state.phase = Phase::Over(Err(Error::ended_early()));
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
        if self.transaction.is_some() || self.client.in_transaction() {
            let message = "a transaction is already open";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.transaction = Some(TransactionState {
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
        let mut request = self.request(statements, arguments)?;
        request.commit = true;
        let result = if statements.is_empty() && !self.client.in_transaction() {
            Ok(())
        } else {
            let run = || self.client.run(request, output);
            cancel::shield(self.commit_timeout, run).inspect(|()| self.answered = true)
        };
        match (&result, &mut self.transaction) {
            (Err(error), Some(state)) if error.kind() != ErrorKind::CommitUnknown => {
                state.fail(error);
            }
            (_, Some(state)) => state.phase = Phase::Over(result.clone()),
            (_, None) => {}
        }
        result
    }

    pub(crate) fn commit(&mut self) -> Result<()> {
        match self.transaction.as_ref().map(|state| &state.phase) {
            Some(Phase::Over(outcome)) => outcome.clone(),
            _ => self.commit_with(&[], &Arguments::new(), &mut Output::default()),
        }
    }

    /// Whether the transaction has committed, or may have.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(&self.transaction, Some(state) if state.is_over())
    }

    /// Whether the transaction is certainly uncommitted and worth running again.
    pub(crate) fn should_rerun(&self) -> bool {
        matches!(&self.transaction, Some(state) if state.conflicted && !state.is_over())
    }

    /// Forgets the transaction and queues a rollback of whatever is left of it. Never parks.
    pub(crate) fn abandon(&mut self) {
        self.transaction = None;
        self.client.try_rollback();
        self.rollback_due = !self.client.is_idle();
    }

    /// Rolls back now, even on a cancelled thread, so that locks are free on return.
    pub(crate) fn rollback(&mut self) -> Result<()> {
        self.abandon();
        cancel::shield(self.rollback_timeout, || self.settle())
    }

    /// A name that no other savepoint of the transaction has. One whose closure panicked is never
    /// released, and would be taken for an outer one of the same name.
    pub(crate) fn name_savepoint(&mut self) -> String {
        let number = self.transaction.as_mut().map_or(0, |state| {
            state.savepoints += 1;
            state.savepoints
        });
        format!("selvage_{number}")
    }

    /// Undoes a savepoint and those inside it. If that fails, the transaction stays aborted.
    pub(crate) fn rollback_to_savepoint(&mut self, name: &str) {
        let Some(state) = self.transaction.as_mut().filter(|state| !state.is_over()) else {
            return;
        };
        let undone = cancel::shield(self.rollback_timeout, || {
            self.client.finish_pending()?;
            let sql = format!("ROLLBACK TO SAVEPOINT {name}; RELEASE SAVEPOINT {name}");
            self.client.control(&sql)
        });
        match (undone, &state.phase) {
            (Ok(()), _) => state.phase = Phase::Open,
            (Err(error), Phase::Open) => state.fail(&error),
            (Err(_), _) => {}
        }
    }

    /// Finishes what a dropped stream or transaction left behind.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.client.finish_pending()?;
        if self.rollback_due && self.client.in_transaction() {
            self.client.rollback()?;
        }
        self.rollback_due = false;
        Ok(())
    }

    /// Returns whether the database has a transaction open, and remembers it.
    fn note_begun(&mut self) -> bool {
        let open = self.client.in_transaction();
        if let Some(state) = &mut self.transaction {
            state.begun |= open;
        }
        open
    }
}
