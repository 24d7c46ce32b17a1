//! Requests as pipelines: BEGIN, the statements and COMMIT share one Sync.

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use selvage_runtime::cancel;

use super::cursor::{self, Cursor};
use super::link::{Link, unsendable};
use super::prepare::{Cache, Plan};
use super::{Config, encode, reply};
use crate::driver::Column;
use crate::request::{Output, Request};
use crate::{Error, ErrorKind, Isolation, Result, TransactionOptions};

pub(crate) struct Client {
    link: Link,
    cache: Cache,
    /// The plans of the request in progress.
    plans: Vec<Arc<Plan>>,
}

/// How far the replies to a request have got.
#[derive(Default)]
struct Progress {
    /// BEGIN's replies are still to come.
    beginning: bool,
    /// The current statement has been bound, so it was not its plan that failed.
    bound: bool,
    /// Fresh columns of the current statement, if it has no name.
    columns: Option<Arc<[Column]>>,
    committed: bool,
}

impl Client {
    pub(crate) fn connect(config: &Config, statement_cache: usize) -> Result<Self> {
        Ok(Self {
            link: Link::connect(config)?,
            cache: Cache::new(statement_cache),
            plans: Vec::new(),
        })
    }

    pub(crate) fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        self.with_plans(request, 0, |client, progress| {
            if request.commit {
                command("COMMIT", client.link.output())?;
            }
            client.link.sync();
            output.clear();
            let result = client.read(request, progress, output);
            match result {
                _ if !request.commit => result,
                Ok(()) if !progress.committed => Err(Error::new(
                    ErrorKind::Aborted,
                    "PostgreSQL rolled the transaction back",
                )),
                Err(error) if !client.link.is_ready() || leaves_commit_open(&error) => Err(error
                    .wrap(
                        ErrorKind::CommitUnknown,
                        "the commit may or may not have happened",
                    )),
                _ => result,
            }
        })
    }

    pub(crate) fn stream(&mut self, request: Request) -> Result<Cursor<'_>> {
        let columns = self.with_plans(request, cursor::FETCH, |client, progress| {
            client.link.flush();
            let described = !client.plans[0].name.is_empty();
            // Up to the first row, a stale plan can still be replaced.
            while let Some(message) = client.link.next()? {
                match message {
                    Message::CommandComplete(_) => progress.beginning = false,
                    _ if progress.beginning => {}
                    Message::ParseComplete => {}
                    Message::BindComplete if !described => progress.bound = true,
                    Message::BindComplete | Message::NoData => {
                        return Ok(client.plans[0].columns.clone());
                    }
                    Message::RowDescription(body) => {
                        return client
                            .cache
                            .columns(&body)
                            .map_err(|error| client.link.lose(&error));
                    }
                    _ => break,
                }
            }
            Err(client.link.lose(&reply::out_of_turn()))
        })?;
        Cursor::new(&mut self.link, columns)
    }

    pub(crate) fn script(
        &mut self,
        sql: &str,
        transaction: Option<TransactionOptions>,
    ) -> Result<()> {
        match self.begin(transaction) {
            Some(begin) => self.link.query(&format!("{begin};{sql}"), |_| Ok(())),
            None => self.link.query(sql, |_| Ok(())),
        }
    }

    pub(crate) fn rollback(&mut self) -> Result<()> {
        self.script("ROLLBACK", None)
    }

    pub(crate) fn ping(&mut self) -> Result<()> {
        // Unlike a bare Sync, an empty query goes through a pooler to the server.
        match self.in_transaction() {
            true => self.link.drain(),
            false => self.script("", None),
        }
    }

    /// Reads past the rest of a dropped stream.
    pub(crate) fn finish_pending(&mut self) -> Result<()> {
        self.link.check()?;
        if !self.link.is_ready() {
            // The failure of rows that nobody wanted shows in the transaction's status.
            if let Err(error) = self.link.drain()
                && self.link.is_ended()
            {
                return Err(error);
            }
        }
        self.link.check()
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.link.in_transaction()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.link.is_ready() && !self.link.in_transaction() && !self.link.is_ended()
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.link.wire.is_quiet()
    }

    pub(crate) fn was_lost(&self) -> bool {
        self.link.lost
    }

    pub(crate) fn condemn(&mut self) {
        self.link
            .end(Error::new(ErrorKind::Disconnected, "its state is in doubt"));
    }

    pub(crate) fn close(self) {
        self.link.close();
    }

    /// Queues the request and lets `exchange` see it through. If a cached plan proves stale and
    /// no earlier work is lost with it, everything is prepared and run once more.
    fn with_plans<T>(
        &mut self,
        request: Request,
        max_rows: i32,
        mut exchange: impl FnMut(&mut Self, &mut Progress) -> Result<T>,
    ) -> Result<T> {
        let from_scratch = !self.in_transaction();
        loop {
            let cached = self
                .cache
                .resolve(&mut self.link, request.statements, &mut self.plans)?;
            if !cached || self.link.is_ended() {
                cancel::check()?;
                self.link.check()?;
            }
            let begin = self.begin(request.transaction);
            let queued = self.link.queue(|output| {
                begin.map_or(Ok(()), |begin| command(begin, output))?;
                request
                    .statements
                    .iter()
                    .zip(&self.plans)
                    .try_for_each(|(statement, plan)| {
                        encode::bind(statement, plan, request.arguments, output)?;
                        frontend::execute("", max_rows, output).map_err(unsendable)
                    })
            });
            match queued {
                // The parameters' types may have changed since they were described.
                Err(_) if cached => {
                    request
                        .statements
                        .iter()
                        .for_each(|statement| self.cache.forget(statement.sql));
                    continue;
                }
                queued => queued?,
            }

            let mut progress = Progress {
                beginning: begin.is_some(),
                ..Progress::default()
            };
            let error = match exchange(self, &mut progress) {
                Err(error) if cached && !progress.bound && blames_plan(&error) => error,
                result => return result,
            };
            self.cache.clear();
            if progress.committed || self.link.is_ended() {
                return Err(error);
            }
            if !from_scratch {
                return Err(error.into_stale());
            }
            if self.in_transaction() {
                self.rollback()?;
            }
            self.link.check()?;
        }
    }

    fn read(
        &mut self,
        request: Request,
        progress: &mut Progress,
        output: &mut Output,
    ) -> Result<()> {
        while let Some(message) = self.link.next()? {
            self.take(message, request, progress, output)
                .map_err(|error| self.link.lose(&error))?;
        }
        if output.finished() != request.statements.len() {
            return Err(self.link.lose(&reply::out_of_turn()));
        }
        Ok(())
    }

    fn take(
        &self,
        message: Message,
        request: Request,
        progress: &mut Progress,
        output: &mut Output,
    ) -> io::Result<()> {
        let index = output.finished();
        let statement = request.statements.get(index);
        let affected = match message {
            Message::DataRow(body) => {
                if output.wants_row(statement.ok_or_else(reply::out_of_turn)?.keep) {
                    let columns = progress
                        .columns
                        .as_ref()
                        .unwrap_or(&self.plans[index].columns);
                    output.rows.push(reply::row(&body, columns)?);
                }
                return Ok(());
            }
            Message::BindComplete => {
                progress.bound = true;
                return Ok(());
            }
            Message::RowDescription(body) => {
                progress.columns = Some(self.cache.columns(&body)?);
                return Ok(());
            }
            Message::ParseComplete | Message::NoData => return Ok(()),
            Message::EmptyQueryResponse => 0,
            Message::CommandComplete(body) => {
                let tag = body.tag()?;
                progress.committed |= tag == "COMMIT";
                reply::affected(tag)
            }
            _ => return Err(reply::out_of_turn()),
        };
        (progress.bound, progress.columns) = (false, None);
        if !std::mem::take(&mut progress.beginning) && statement.is_some() {
            output.finish(affected);
        }
        Ok(())
    }

    /// The statement that starts `transaction`, unless it has started.
    fn begin(&self, transaction: Option<TransactionOptions>) -> Option<&'static str> {
        let options = transaction.filter(|_| !self.in_transaction())?;
        let read_only = match options.isolation {
            None => "BEGIN READ ONLY",
            Some(Isolation::ReadCommitted) => "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY",
            Some(Isolation::RepeatableRead) => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Some(Isolation::Serializable) => "BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY",
        };
        if options.read_only {
            Some(read_only)
        } else {
            read_only.strip_suffix(" READ ONLY")
        }
    }
}

/// Writes a statement that has no parameters and returns no rows.
fn command(sql: &str, output: &mut BytesMut) -> Result<()> {
    frontend::parse("", sql, [], output).map_err(unsendable)?;
    let no_value = |(), _: &mut BytesMut| Ok(IsNull::Yes);
    frontend::bind("", "", [], [], no_value, [], output)
        .map_err(|_| unsendable(io::ErrorKind::InvalidInput.into()))?;
    frontend::execute("", 0, output).map_err(unsendable)
}

/// Whether an error at Bind can come from a changed schema or a deallocated statement.
fn blames_plan(error: &Error) -> bool {
    let code = error.sqlstate().unwrap_or_default();
    error.kind() == ErrorKind::Database
        && (matches!(code, "0A000" | "26000") || code.starts_with("42"))
}

/// The codes with which a proxy or a distributed server says that it does not know either.
fn leaves_commit_open(error: &Error) -> bool {
    error
        .sqlstate()
        .is_some_and(|code| code == "40003" || code.starts_with("08"))
}
