//! Requests on SQLite: the writers' queue, waiting out other processes, and transactions.

use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::sync::{OwnedPermit, Semaphore, WaitError};
use selvage_runtime::{cancel, time};
use sqlx_sqlite::SqliteArguments;

use super::syntax::{self, Effect, Parsed};
use super::worker::{Running, Step, Worker};
use super::{Config, convert};
use crate::arguments::check_count;
use crate::error::Report;
use crate::pool::Settings;
use crate::request::{Output, Request, Statement};
use crate::{Arguments, Error, ErrorKind, Result, Row, TransactionOptions};

pub(crate) struct Client {
    worker: Worker,
    writer: Arc<Semaphore>,
    /// Held from the first write until the connection is out of its transaction.
    turn: Option<OwnedPermit>,
    in_transaction: bool,
    condemned: bool,
    /// The schema that the cached statements were prepared under.
    schema_version: Option<i64>,
    lock_timeout: Duration,
    commit_timeout: Duration,
}

/// A statement that is ready to run.
struct Bound<'a> {
    parsed: Parsed<'a>,
    arguments: SqliteArguments,
    keep: usize,
}

pub(crate) struct Cursor<'c>(Source<'c>);

enum Source<'c> {
    Reading(Running<'c>),
    /// A write runs to its end first, as SQLite itself buffers what RETURNING returns.
    Written(std::vec::IntoIter<Row>),
}

impl Client {
    pub(crate) fn connect(config: &Config, settings: &Settings) -> Result<Self> {
        let options = config
            .options
            .clone()
            .statement_cache_capacity(settings.statement_cache);
        let open = || {
            let mut client = Self {
                worker: Worker::open(&options)?,
                writer: config.writer.clone(),
                turn: None,
                in_transaction: false,
                condemned: false,
                schema_version: None,
                lock_timeout: settings.acquire_timeout,
                commit_timeout: settings.commit_timeout,
            };
            if config.writable {
                client.command("PRAGMA journal_mode = WAL")?;
            }
            client.command("PRAGMA synchronous = FULL")?;
            Ok(client)
        };
        open().map_err(|error: Error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => {
                let path = options.get_filename().display();
                error.wrap(
                    ErrorKind::Connect,
                    format_args!("cannot open the SQLite database {path}"),
                )
            }
        })
    }

    pub(crate) fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        let bind = |statement| bind(statement, request.arguments);
        let statements = request
            .statements
            .iter()
            .map(bind)
            .collect::<Result<Vec<_>>>()?;
        self.run_bound(statements, request.transaction, request.commit, output)
    }

    pub(crate) fn script(
        &mut self,
        sql: &str,
        transaction: Option<TransactionOptions>,
    ) -> Result<()> {
        let mut statements = Vec::new();
        for parsed in syntax::split(sql)? {
            check_count(parsed.parameters, 0)?;
            statements.push(Bound {
                parsed,
                arguments: SqliteArguments::default(),
                keep: 0,
            });
        }
        self.run_bound(statements, transaction, false, &mut Output::default())
    }

    pub(crate) fn stream(&mut self, request: Request) -> Result<Cursor<'_>> {
        let bound = bind(&request.statements[0], request.arguments)?;
        if bound.parsed.effect != Effect::Reads || bound.parsed.sql.is_empty() {
            let mut output = Output::default();
            self.run_bound(vec![bound], request.transaction, false, &mut output)?;
            return Ok(Cursor(Source::Written(output.rows.into_iter())));
        }
        self.run_bound(
            Vec::new(),
            request.transaction,
            false,
            &mut Output::default(),
        )?;
        self.refresh_columns(&bound.parsed)?;
        Ok(Cursor(Source::Reading(
            self.worker.start(bound.parsed.sql, bound.arguments),
        )))
    }

    pub(crate) fn rollback(&mut self) -> Result<()> {
        // After some failures SQLite has rolled back by itself, and ROLLBACK is an error.
        if let Err(error) = self.command("ROLLBACK")
            && self.probe()?
        {
            return Err(error);
        }
        (self.in_transaction, self.turn) = (false, None);
        Ok(())
    }

    pub(crate) fn ping(&mut self) -> Result<()> {
        self.worker.ping()
    }

    /// Waits for a dropped stream to stop.
    pub(crate) fn finish_pending(&mut self) -> Result<()> {
        match (self.condemned, self.worker.unfinished) {
            (true, _) => Err(Error::new(
                ErrorKind::Disconnected,
                "this connection was closed",
            )),
            (false, true) => self.worker.ping(),
            (false, false) => Ok(()),
        }
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub(crate) fn is_idle(&self) -> bool {
        !(self.in_transaction || self.condemned || self.worker.unfinished)
    }

    pub(crate) fn condemn(&mut self) {
        self.condemned = true;
    }

    pub(crate) fn close(self) {
        self.worker.close();
    }

    fn run_bound(
        &mut self,
        statements: Vec<Bound>,
        transaction: Option<TransactionOptions>,
        commit: bool,
        output: &mut Output,
    ) -> Result<()> {
        let effects = || statements.iter().map(|bound| bound.parsed.effect);
        let writes = effects().any(Effect::writes);
        if writes && transaction.is_some_and(|options| options.read_only) {
            let report = Report {
                sqlstate: Some("25006".into()),
                ..Report::default()
            };
            let message = "cannot write in a read-only transaction";
            return Err(Error::reported(ErrorKind::Database, message, report));
        }
        // As on PostgreSQL, statements that are sent together form a transaction.
        let implicit = transaction.is_none()
            && !self.in_transaction
            && statements.len() > 1
            && effects().all(|effect| !matches!(effect, Effect::Controls | Effect::Administers));
        let exclusive = transaction.map_or(writes, |options| !options.read_only);

        let run = || {
            if exclusive {
                self.take_turn()?;
            }
            if (implicit || transaction.is_some()) && !self.in_transaction {
                // A plain BEGIN fails at its first write if another writer has committed since.
                self.command(if exclusive {
                    "BEGIN IMMEDIATE"
                } else {
                    "BEGIN"
                })?;
                self.in_transaction = true;
            }
            for bound in statements {
                cancel::check()?;
                self.refresh_columns(&bound.parsed)?;
                let result = self.execute(&bound, output);
                if bound.parsed.effect == Effect::Controls {
                    self.in_transaction = self.probe()?;
                }
                result?;
            }
            if (implicit || commit) && self.in_transaction {
                self.commit()
            } else {
                Ok(())
            }
        };
        let result = run();
        if result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::Disconnected)
        {
            self.condemned = true;
        } else if implicit && self.in_transaction {
            self.condemned |= cancel::shield(self.commit_timeout, || self.rollback()).is_err();
        }
        if !self.in_transaction {
            self.turn = None;
        }
        result
    }

    fn take_turn(&mut self) -> Result<()> {
        if self.turn.is_none() {
            let turn = self
                .writer
                .acquire_owned_timeout(self.lock_timeout)
                .map_err(|error| match error {
                    WaitError::Cancelled(cause) => cause.into(),
                    WaitError::TimedOut => {
                        let message =
                            format!("no turn to write to SQLite came in {:?}", self.lock_timeout);
                        Error::new(ErrorKind::Busy, message)
                    }
                })?;
            self.turn = Some(turn);
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        match cancel::shield(self.commit_timeout, || self.command("COMMIT")) {
            Ok(_) => {
                self.in_transaction = false;
                Ok(())
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Cancelled) =>
            {
                self.condemned = true;
                Err(error.wrap(
                    ErrorKind::CommitUnknown,
                    "the commit may or may not have happened",
                ))
            }
            Err(error) => Err(error),
        }
    }

    /// Asks SQLite whether a transaction is open, by trying to begin one.
    fn probe(&mut self) -> Result<bool> {
        let open = cancel::shield(self.commit_timeout, || match self.command("BEGIN") {
            Ok(_) => self.command("ROLLBACK").map(|_| false),
            Err(error) if error.kind() == ErrorKind::Database => Ok(true),
            Err(error) => Err(error),
        });
        open.inspect_err(|_| self.condemned = true)
    }

    /// `sqlx-sqlite` reads a statement's columns once, though SQLite recompiles it for a new schema.
    fn refresh_columns(&mut self, parsed: &Parsed) -> Result<()> {
        if parsed.effect == Effect::ChangesSchema {
            self.schema_version = None;
        } else if parsed.wildcard {
            // Touching sqlite_schema makes this connection load what others have changed.
            let sql =
                "SELECT schema_version, (SELECT 1 FROM sqlite_schema) FROM pragma_schema_version";
            let version = self
                .command(sql)?
                .first()
                .map(|row| row.get(0))
                .transpose()?;
            if version != self.schema_version {
                self.worker.forget_statements()?;
                self.schema_version = version;
            }
        }
        Ok(())
    }

    fn command(&mut self, sql: &str) -> Result<Vec<Row>> {
        let parsed = Parsed {
            sql,
            ..Parsed::default()
        };
        let bound = Bound {
            parsed,
            arguments: SqliteArguments::default(),
            keep: 1,
        };
        let mut output = Output::default();
        self.execute(&bound, &mut output).map(|()| output.rows)
    }

    /// Runs a statement, again and again while another process holds the lock.
    fn execute(&mut self, bound: &Bound, output: &mut Output) -> Result<()> {
        let mut give_up = None;
        loop {
            match self.execute_once(bound, output) {
                Err(error) if error.kind() == ErrorKind::Busy => {
                    if time::now() >= *give_up.get_or_insert_with(|| time::after(self.lock_timeout))
                    {
                        return Err(error);
                    }
                    output.restart();
                    time::sleep(Duration::from_micros(fastrand::u64(..1000)))?;
                }
                result => return result,
            }
        }
    }

    fn execute_once(&mut self, bound: &Bound, output: &mut Output) -> Result<()> {
        if bound.parsed.sql.is_empty() {
            output.finish(0);
            return Ok(());
        }
        let mut running = self.worker.start(bound.parsed.sql, bound.arguments.clone());
        loop {
            match running.step()? {
                Step::Row(row) if output.wants_row(bound.keep) => output.rows.push(row),
                Step::Row(_) => {}
                // After other statements, SQLite's count is still that of the last change.
                Step::Done(changed) => {
                    let changes_rows = bound.parsed.effect == Effect::ChangesRows;
                    output.finish(if changes_rows { changed } else { running.rows });
                    return Ok(());
                }
            }
        }
    }
}

fn bind<'a>(statement: &Statement<'a>, arguments: &Arguments) -> Result<Bound<'a>> {
    let mut statements = syntax::split(statement.sql)?;
    if statements.len() > 1 {
        return Err(Error::new(
            ErrorKind::Database,
            "this is several statements; run it as a script",
        ));
    }
    let parsed = statements.pop().unwrap_or_default();
    check_count(parsed.parameters, statement.arguments.len())?;
    Ok(Bound {
        parsed,
        arguments: convert::arguments(statement, arguments)?,
        keep: statement.keep,
    })
}

impl Cursor<'_> {
    pub(crate) fn next_row(&mut self) -> Result<Option<Row>> {
        match &mut self.0 {
            Source::Reading(running) => match running.step()? {
                Step::Row(row) => Ok(Some(row)),
                Step::Done(_) => Ok(None),
            },
            Source::Written(rows) => Ok(rows.next()),
        }
    }
}
