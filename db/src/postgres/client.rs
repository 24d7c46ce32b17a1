//! Requests as pipelines: BEGIN, the statements and COMMIT share one Sync.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use postgres_protocol::message::backend::{Message, RowDescriptionBody};
use postgres_protocol::message::frontend;
use postgres_types::Type;
use selvage_runtime::{cancel, overload};

use super::config::Wanted;
use super::effects::Effects;
use super::hosts;
use super::link::{Link, command, unsendable};
use super::prepare::{Cache, Plan};
use super::state::State;
use super::succession::Succession;
use super::types::Types;
use super::{Config, cursor, encode, reply};
use crate::backend::{self, Client as _, Engine, Target};
use crate::driver::Column;
use crate::request::{Copy, Output, Request};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Isolation, Result, Row, TransactionOptions};

struct Client {
    config: Arc<Config>,
    link: Link,
    cache: Cache,
    state: State,
    /// The plans of the request in progress.
    plans: Vec<Arc<Plan>>,
    /// The columns of the stream that has just started.
    stream_columns: Arc<[Column]>,
}

/// How far the replies to a request have got.
#[derive(Default)]
struct Progress {
    /// How many of the statements that begin the transaction have yet to finish.
    beginning: u8,
    /// The current statement has been bound, so it was not its plan that failed.
    bound: bool,
    /// The server will describe the columns of the last statement afresh.
    described: bool,
    /// Fresh columns of the current statement, if it has no name.
    columns: Option<Arc<[Column]>>,
    /// Fresh columns with types that are new to this session.
    unresolved: Vec<(Arc<[Column]>, RowDescriptionBody)>,
    committed: bool,
}

impl Target for Config {
    fn engine(&self) -> Engine {
        Engine::Postgres
    }

    fn adjust(&self, settings: &mut Settings) {
        settings.pool.connect_timeout = self
            .connect_timeout
            .unwrap_or(settings.pool.connect_timeout);
    }

    fn connect(self: Arc<Self>, settings: &Settings) -> Result<Box<dyn backend::Client>> {
        let mut link = hosts::connect(&self, settings, self.refused_write.load(Relaxed))?;
        let state = State::start(&mut link, &self, settings.idle_in_transaction_timeout)
            .map_err(|error| error.into_connect("cannot start a PostgreSQL session"))?;
        link.is_direct = !state.pooled;
        if state.takes_writes {
            self.took_writes.store(true, Relaxed);
            Succession::watch(&mut link, &self, settings, &state.started);
        }
        Ok(Box::new(Client {
            link,
            cache: Cache::new(settings.statement_cache, state.pooled),
            state,
            plans: Vec::new(),
            stream_columns: Arc::default(),
            config: self,
        }))
    }
}

impl backend::Client for Client {
    fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        self.with_plans(request, 0, |client, progress| {
            if request.commit {
                command("COMMIT", client.link.output())?;
            }
            client.link.sync();
            output.clear();
            match client.read(request, progress, output) {
                Ok(()) if request.commit && !progress.committed => Err(Error::new(
                    ErrorKind::Aborted,
                    "PostgreSQL rolled the transaction back",
                )),
                // The server goes on to the COMMIT behind a COPY that was refused.
                Err(error) if request.commit && error.kind() == ErrorKind::Unsupported => {
                    Err(error.into_unknown())
                }
                result => result.map(|()| client.resolve_types(progress, output)),
            }
        })
    }

    fn start_stream(&mut self, request: Request) -> Result<()> {
        if !self.cache.named {
            // No type can be looked up in mid-stream, and nothing else would notice a new one.
            self.cache.forget(request.statements[0].sql);
        }
        self.stream_columns = self.with_plans(request, cursor::FETCH, |client, progress| {
            client.link.flush();
            // Up to the first row, a stale plan can still be replaced.
            while let Some(message) = client.link.next()? {
                match message {
                    Message::CommandComplete(_) if progress.beginning > 0 => {
                        progress.beginning -= 1
                    }
                    _ if progress.beginning > 0 => {}
                    Message::ParseComplete => {}
                    Message::BindComplete if progress.described => progress.bound = true,
                    Message::BindComplete | Message::NoData => {
                        return Ok(client.plans[0].columns.clone());
                    }
                    Message::RowDescription(body) => {
                        let columns = client.cache.types.columns(&body);
                        return columns.map_err(|error| client.link.lose(&error));
                    }
                    _ => break,
                }
            }
            Err(client.link.lose(&reply::out_of_turn()))
        })?;
        self.link.check_stream()
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        self.link.next_row(&self.stream_columns)
    }

    fn script(&mut self, sql: &str, transaction: Option<TransactionOptions>) -> Result<()> {
        let effects = Effects::of_script(sql);
        self.link.only_reads = transaction.is_some_and(|options| options.read_only);
        self.note(effects, transaction.is_some());
        match (self.begin(transaction), &self.state.after_begin) {
            (Some(begin), Some(limit)) => self.link.queue_query(&format!("{begin};{limit};{sql}")),
            (Some(begin), None) => self.link.queue_query(&format!("{begin};{sql}")),
            (None, _) => self.link.queue_query(sql),
        }
        .inspect_err(|_| self.link.pin.needless = self.in_transaction())?;
        self.link.may_commit = transaction.is_none() && effects.writes;
        self.link.drain()
    }

    fn copy(
        &mut self,
        sql: &str,
        transaction: Option<TransactionOptions>,
        data: Copy,
    ) -> Result<u64> {
        // PgBouncer loses count of Syncs over a COPY, so only a transaction keeps its session.
        if self.state.pooled && transaction.is_none() && !self.in_transaction() {
            let copied = self.copy(sql, Some(TransactionOptions::new()), data);
            if copied.is_ok() {
                self.script("COMMIT", None)?;
            } else if !self.link.is_ended() && self.in_transaction() {
                self.rollback()?;
            }
            return copied;
        }
        let begin = self.begin(transaction);
        let after_begin = begin.and(self.state.after_begin.as_deref());
        let mut statements = begin.into_iter().chain(after_begin).chain([sql]);
        (self.link).queue(move |output| statements.try_for_each(|sql| command(sql, output)))?;
        // Only a query in it can call a function.
        let effects = match sql.to_ascii_lowercase().contains("select") {
            true => Effects::of_script(sql),
            false => Effects::of_statement(sql),
        };
        self.link.only_reads = transaction.is_some_and(|options| options.read_only);
        self.note(effects, transaction.is_some());
        self.link.may_commit = transaction.is_none() && effects.writes;
        self.link.flush();
        match data {
            Copy::In(data) => self.link.copy_in(data),
            Copy::Out(data) => self.link.copy_out(data),
        }
    }

    fn control(&mut self, sql: &str) -> Result<()> {
        // As on SQLite, and as when the session has to end, no savepoint survives the stop.
        if self.link.is_stopped {
            let message = "a statement was stopped, which aborts its whole transaction";
            return Err(Error::new(ErrorKind::Aborted, message));
        }
        self.link.query(sql)
    }

    fn rollback(&mut self) -> Result<()> {
        self.link.pin.needless = false;
        self.link.query("ROLLBACK")
    }

    fn ping(&mut self) -> Result<()> {
        if self.link.is_replaced() {
            return Err(self
                .link
                .lose(&io::Error::other("another server has taken over")));
        }
        match self.in_transaction() {
            true => self.link.drain(),
            false => self.check_role(),
        }
    }

    fn is_changed(&self) -> bool {
        self.state.effects.changes_session || self.link.refused_write
    }

    fn shares_session(&self) -> bool {
        self.state.pooled && self.state.effects.changes_session
    }

    fn mark_unchanged(&mut self) {
        self.state.effects.changes_session = false;
    }

    fn reset(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.state.effects).prepares {
            self.cache.clear();
            self.link.query("DEALLOCATE ALL")?;
        }
        self.link.pin.wanted = false;
        self.link.query(&self.state.reset)?;
        let for_writing = matches!(
            self.config.wanted,
            Wanted::Any | Wanted::ReadWrite | Wanted::Primary
        );
        if std::mem::take(&mut self.link.refused_write) && for_writing {
            let writable = hosts::require(&mut self.link, Wanted::ReadWrite);
            writable.inspect_err(|_| self.config.refused_write.store(true, Relaxed))?;
        }
        Ok(true)
    }

    fn finish_pending(&mut self) -> Result<()> {
        if std::mem::take(&mut self.link.is_copying) {
            (self.link).end(Error::new(ErrorKind::Aborted, "a panic cut a COPY short"));
        }
        self.link.check()?;
        // The failure of rows that nobody wanted shows in the transaction's status.
        if !self.link.is_ready()
            && let Err(error) = self.link.drain()
            && self.link.is_ended()
        {
            return Err(error);
        }
        self.link.check()
    }

    fn in_transaction(&self) -> bool {
        self.link.in_transaction()
    }

    fn is_idle(&self) -> bool {
        self.link.is_ready() && !self.link.in_transaction() && !self.link.is_ended()
    }

    fn is_quiet(&self) -> bool {
        self.link.wire.is_quiet() && !self.link.is_replaced()
    }

    fn was_lost(&self) -> bool {
        self.link.lost
    }

    fn close(self: Box<Self>) {
        self.link.close();
    }
}

impl Client {
    /// Ends the session if its server is no longer of the kind that the pool needs.
    fn check_role(&mut self) -> Result<()> {
        // A pool that has only ever had standbys is not harmed by one mistaken write.
        let writes = [&self.config.took_writes, &self.config.refused_write];
        match self.config.wanted {
            Wanted::Any if writes.iter().all(|flag| flag.load(Relaxed)) => {
                hosts::require(&mut self.link, Wanted::ReadWrite)
            }
            // Unlike a bare Sync, an empty query goes through a pooler to the server.
            Wanted::Any | Wanted::PreferStandby => self.link.query(""),
            wanted => hosts::require(&mut self.link, wanted),
        }
    }

    /// Queues the request and lets `exchange` see it through. If a cached plan proves stale and
    /// no earlier work is lost with it, everything is prepared and run once more.
    fn with_plans<T>(
        &mut self,
        request: Request,
        max_rows: i32,
        mut exchange: impl FnMut(&mut Self, &mut Progress) -> Result<T>,
    ) -> Result<T> {
        request.statements.iter().try_for_each(encode::check_size)?;
        let from_scratch = !self.in_transaction();
        self.link.only_reads = (request.transaction).is_some_and(|options| options.read_only);
        loop {
            let (link, plans) = (&mut self.link, &mut self.plans);
            let cached = self.cache.resolve(link, request.statements, plans)?;
            if !cached || self.link.is_ended() {
                cancel::check()?;
                self.link.check()?;
            }
            let begin = self.begin(request.transaction);
            let after_begin = begin.and(self.state.after_begin.as_deref());
            let mut progress = Progress::default();
            let queued = self.link.queue(|output| {
                for sql in begin.into_iter().chain(after_begin) {
                    command(sql, output)?;
                    progress.beginning += 1;
                }
                for (statement, plan) in request.statements.iter().zip(&self.plans) {
                    progress.described = encode::bind(statement, plan, request.arguments, output)?;
                    frontend::execute("", max_rows, output).map_err(unsendable)?;
                }
                Ok(())
            });
            match queued {
                // The parameters' types may have changed since they were described.
                Err(_) if cached => {
                    for statement in request.statements {
                        self.cache.forget(statement.sql);
                    }
                    self.cache.types = Types::default();
                    continue;
                }
                queued => queued?,
            }

            let mut effects = Effects::default();
            self.plans.iter().for_each(|plan| effects |= plan.effects);
            self.note(effects, request.transaction.is_some() && !request.commit);
            self.link.may_commit =
                request.commit || request.transaction.is_none() && effects.writes;

            let error = match exchange(self, &mut progress) {
                Err(error) if !progress.bound => error,
                result => return result,
            };
            // A statement that is gone as soon as it is prepared shows a pooler that hid itself.
            let vanished = !cached && self.cache.named && error.sqlstate() == Some("26000");
            if !(vanished || cached && self.blames_plan(&error)) {
                return Err(error);
            }
            self.cache.clear();
            self.cache.named &= !vanished;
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

    /// Whether an error at Bind can come from a changed schema or a deallocated statement.
    fn blames_plan(&self, error: &Error) -> bool {
        use ErrorKind::{CheckViolation, Database};
        let mut parameters = self.plans.iter().flat_map(|plan| &plan.parameters);
        match error.sqlstate().unwrap_or_default() {
            _ if !matches!(error.kind(), Database | CheckViolation) => false,
            // An enum or a domain refused the value, but the column may have another type by now.
            "22P02" | "23514" => parameters.any(|ty| Type::from_oid(ty.oid()).is_none()),
            code => matches!(code, "0A000" | "26000" | "XX000") || code.starts_with("42"),
        }
    }

    /// Records what the next exchange may do, and whether it ends inside a transaction.
    fn note(&mut self, effects: Effects, inside: bool) {
        if effects.writes {
            overload::protect();
        }
        self.state.effects |= effects;
        self.link.hides_warnings |= effects.hides_warnings;
        self.link.pin.wanted = self.shares_session();
        self.link.pin.needless = inside;
    }

    /// Looks up the types that a changed schema brought into `output`. The work may be committed by
    /// now, so a failure shows only when such a column is read.
    fn resolve_types(&mut self, progress: &mut Progress, output: &mut Output) {
        let types = &mut self.cache.types;
        for (unresolved, description) in progress.unresolved.drain(..) {
            for oid in types.unknown(&description).unwrap_or_default() {
                let _ = types.look_up(&mut self.link, oid);
            }
            if let Ok(columns) = types.columns(&description) {
                let rows = output.rows.iter_mut();
                rows.filter(|row| Arc::ptr_eq(&row.columns, &unresolved))
                    .for_each(|row| row.columns = columns.clone());
            }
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
                    let planned = &self.plans[index].columns;
                    let columns = progress.columns.as_ref().unwrap_or(planned);
                    output.rows.push(reply::row(&body, columns)?);
                }
                return Ok(());
            }
            Message::BindComplete => {
                progress.bound = true;
                return Ok(());
            }
            Message::RowDescription(body) => {
                let columns = progress.columns.insert(self.cache.types.columns(&body)?);
                if !self.cache.types.unknown(&body)?.is_empty() {
                    progress.unresolved.push((columns.clone(), body));
                }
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
        if progress.beginning > 0 {
            progress.beginning -= 1;
        } else if statement.is_some() {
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
