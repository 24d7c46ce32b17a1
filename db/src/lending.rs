//! Sessions as the items of a pool.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use selvage_runtime::cancel;
use selvage_runtime::overload::Permit;
use selvage_structured::pool::{self, Condition, Manager, PoolError, PoolStats, Receipt, Terms};

use crate::backend::{Engine, Target, connect_within};
use crate::request::Output;
use crate::session::Session;
use crate::settings::Settings;
use crate::{Arguments, Error, ErrorKind, Result};

/// A session, with its buffers.
pub(crate) struct Entry {
    pub(crate) session: Session,
    pub(crate) arguments: Arguments,
    pub(crate) output: Output,
}

/// Opens and checks the sessions of one database.
pub(crate) struct Source {
    pub(crate) target: Arc<dyn Target>,
    pub(crate) settings: Settings,
    /// Loans in which the database answered. This and the other counts guard no data.
    pub(crate) answers: AtomicU64,
    pub(crate) retries: AtomicU64,
    /// Refusals by the queues in front of the pool: those of groups and of SQLite's writers.
    refusals: AtomicU64,
    /// The callers of groups, less those whose batches are running.
    pub(crate) in_groups: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct Lender(pool::Pool<Source>);

/// A borrowed session. An SQLite writer gives its connection back while it queues for its turn, so
/// that readers can have it, and keeps the rest: its arguments and its transaction's progress.
pub(crate) struct Borrowed {
    pub(crate) entry: Box<Entry>,
    /// Absent without a connection, and for one that was opened after the pool closed.
    receipt: Option<Receipt<Source>>,
    terms: Terms,
}

impl Entry {
    fn new(session: Session) -> Box<Self> {
        Box::new(Self {
            session,
            arguments: Arguments::new(),
            output: Output::default(),
        })
    }

    pub(crate) fn clear_buffers(&mut self) {
        self.arguments.clear();
        self.output.clear();
    }
}

impl Source {
    pub(crate) fn new(target: Arc<dyn Target>, settings: Settings) -> Self {
        Self {
            target,
            settings,
            answers: AtomicU64::new(0),
            retries: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
            in_groups: AtomicUsize::new(0),
        }
    }

    fn connect(&self) -> Result<Box<Entry>> {
        let open = || Session::open(&self.target, &self.settings);
        connect_within(self.settings.pool.connect_timeout, open).map(Entry::new)
    }

    /// Counts `error` if it is a refusal by a queue in front of the pool.
    pub(crate) fn count_refusal(&self, error: &Error) {
        (self.refusals).fetch_add((error.kind() == ErrorKind::Overloaded).into(), Relaxed);
    }
}

impl Manager for Source {
    type Item = Box<Entry>;

    fn open(&self) -> anyhow::Result<Box<Entry>> {
        Ok(self.connect()?)
    }

    fn check(&self, entry: &mut Box<Entry>) -> anyhow::Result<()> {
        let session = &mut entry.session;
        match session.client.is_idle() && !session.client.is_changed() {
            true => session.ping()?,
            false => session.settle()?,
        }
        if session.client.is_changed() {
            session.reset(&self.target, &self.settings)?;
        }
        session.answered = false;
        anyhow::ensure!(session.client.is_idle(), "it is not idle");
        Ok(())
    }

    fn inspect(&self, entry: &mut Box<Entry>) -> Condition {
        let session = &mut entry.session;
        let answered = std::mem::take(&mut session.answered);
        self.answers.fetch_add(answered.into(), Relaxed);
        session.end_loan();
        if !session.client.is_idle() {
            Condition::Unfinished
        } else if session.client.is_changed() && !self.target.is_in_memory() {
            Condition::Dirty
        } else if answered {
            Condition::Working
        } else {
            Condition::Unused
        }
    }

    fn seems_fine(&self, entry: &Box<Entry>) -> bool {
        entry.session.client.is_quiet()
    }

    fn was_lost(&self, entry: &Box<Entry>) -> bool {
        entry.session.client.was_lost()
    }

    fn close(&self, entry: Box<Entry>) {
        entry.session.client.close();
    }
}

/// How a pool is made: with its first connection, or without.
pub(crate) type Start =
    fn(&'static str, Source, pool::Limits) -> anyhow::Result<pool::Pool<Source>>;

impl Lender {
    pub(crate) fn new(source: Source, start: Start) -> Result<Self> {
        let mut limits = source.settings.pool.clone();
        // `Source` applies it, and says so in the database's words.
        limits.connect_timeout = Duration::MAX;
        let pool = start("database connection", source, limits).map(Self);
        pool.map_err(|error| {
            (error.downcast()).unwrap_or_else(|e| Error::new(ErrorKind::Config, e))
        })
    }

    pub(crate) fn source(&self) -> &Source {
        self.0.manager()
    }

    pub(crate) fn acquire(&self, terms: Terms) -> Result<Borrowed> {
        let (entry, receipt) = self.0.acquire_with(terms).map_err(not_lent)?.into_parts();
        Ok(Borrowed {
            entry,
            terms: receipt.terms(),
            receipt: Some(receipt),
        })
    }

    pub(crate) fn refuse_nesting(&self) -> Result<()> {
        self.0.refuse_nesting().map_err(not_lent)
    }

    /// Ends a loan. It parks only to close a connection of a closed SQLite pool.
    pub(crate) fn release(&self, borrowed: Borrowed) {
        if !borrowed.entry.session.client.is_detached() {
            self.give_back(borrowed.entry, borrowed.receipt);
        }
    }

    fn give_back(&self, entry: Box<Entry>, receipt: Option<Receipt<Source>>) {
        let unwanted = match receipt {
            Some(receipt) => receipt.give_back(entry),
            None => Some(entry),
        };
        if let Some(entry) = unwanted {
            self.let_go(vec![entry]);
        }
    }

    /// Parks until it is the borrower's turn to write. After a failure, it may have no connection.
    pub(crate) fn queue_to_write(&self, borrowed: &mut Borrowed) -> Result<()> {
        let (source, limits) = (self.source(), &self.source().settings.pool);
        let waiting = source.target.queued_writers();
        let turn = if waiting < limits.max_waiters {
            let connection = Entry::new(borrowed.entry.session.detach());
            self.give_back(connection, borrowed.receipt.take());
            source.target.queue_to_write(limits.acquire_timeout)
        } else {
            source.target.turn_writer_away();
            let message = format!("{waiting} threads already wait to write");
            Err(Error::new(ErrorKind::Overloaded, message))
        };
        let turn = turn.inspect_err(|error| source.count_refusal(error))?;
        self.refill(borrowed, Some(turn))
    }

    /// Parks until a borrower that gave its connection back has one again.
    pub(crate) fn refill(&self, borrowed: &mut Borrowed, turn: Option<Permit>) -> Result<()> {
        let terms = match turn {
            Some(_) => borrowed.terms.first(),
            None => borrowed.terms,
        };
        let (other, receipt) = match self.acquire(terms) {
            // It was in use when the pool closed, so it goes on working.
            Err(error) if error.kind() == ErrorKind::Closed => (self.source().connect()?, None),
            other => other.map(|other| (other.entry, other.receipt))?,
        };
        (borrowed.entry.session.client, borrowed.receipt) = (other.session.client, receipt);
        if let Some(turn) = turn {
            borrowed.entry.session.client.admit_writer(turn);
        }
        Ok(())
    }

    /// Parks while the idle connections close.
    pub(crate) fn close(&self) {
        self.0.close();
        self.checkpoint();
    }

    /// As `close`, but it parks only for SQLite.
    pub(crate) fn abandon(&self) {
        self.let_go(self.0.shut());
    }

    /// Ends connections of a closed pool. The program may exit as soon as this returns.
    fn let_go(&self, entries: impl IntoIterator<Item = Box<Entry>>) {
        let source = self.source();
        // PostgreSQL needs no goodbye: it sees its sockets close.
        if source.target.engine() == Engine::Sqlite {
            let close = || entries.into_iter().for_each(|entry| source.close(entry));
            cancel::with_timeout(source.settings.pool.check_timeout, close);
            self.checkpoint();
        }
    }

    /// On return, an SQLite file holds every commit.
    fn checkpoint(&self) {
        let Source {
            target, settings, ..
        } = self.source();
        // A borrower's snapshot is not waited for, since its return leads here again.
        let last = self.0.stats().in_use == 0;
        let limit = match last {
            true => settings.pool.check_timeout,
            false => Duration::ZERO,
        };
        if let Err(error) = target.clone().checkpoint(settings, limit)
            && last
        {
            tracing::warn!(%error, "the latest commits are still in the database's -wal file");
        }
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let (mut stats, source) = (self.0.stats(), self.source());
        stats.waiting += source.target.queued_writers() + source.in_groups.load(Relaxed);
        stats.rejected += source.refusals.load(Relaxed);
        stats.retries = source.retries.load(Relaxed);
        stats
    }
}

fn not_lent(error: PoolError) -> Error {
    let (kind, summary, cause) = match &error {
        PoolError::Cancelled(cause) => return (*cause).into(),
        PoolError::Nested(why) => {
            let advice = "Use that connection, or opt in with acquire_nested";
            return Error::new(ErrorKind::NestedAcquire, format_args!("{why}. {advice}"));
        }
        PoolError::Overloaded { summary, cause } => (ErrorKind::Overloaded, summary, cause),
        PoolError::TimedOut { summary, cause } => (ErrorKind::PoolTimeout, summary, cause),
        _ => return Error::new(ErrorKind::Closed, error),
    };
    match cause
        .as_ref()
        .and_then(|cause| cause.downcast_ref::<Error>())
    {
        Some(cause) => cause.wrap(kind, summary),
        None => Error::new(kind, error),
    }
}
