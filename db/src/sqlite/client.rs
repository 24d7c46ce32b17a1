//! A connection as a virtual thread sees it: each request is one trip to an OS thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::sync::OwnedPermit;
use selvage_runtime::sys::{Pool, offload_on};
use selvage_runtime::{cancel, thread};

use super::Database;
use super::executor::Executor;
use crate::pool::Settings;
use crate::request::{Output, Request};
use crate::{Error, ErrorKind, Result, Row, TransactionOptions};

#[derive(Default)]
pub(crate) struct Client {
    /// Absent while its borrower has given it back, to queue for the write lock.
    executor: Option<Box<Executor>>,
    /// A stream's rows that have been read ahead.
    rows: VecDeque<Result<Row>>,
}

pub(crate) struct Cursor<'c>(&'c mut Client);

impl Client {
    pub(crate) fn connect(database: &Arc<Database>, settings: &Settings) -> Result<Self> {
        let opened = offload_on(Pool::Databases, || Executor::open(database, settings))?;
        let executor = opened.map_err(|error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => {
                let path = database.path().display();
                let context = format_args!("cannot open the SQLite database {path}");
                error.wrap(ErrorKind::Connect, context)
            }
        })?;
        Ok(Self {
            executor: Some(Box::new(executor)),
            rows: VecDeque::new(),
        })
    }

    pub(crate) fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        self.offload(|executor, _| executor.run(request, output))
    }

    pub(crate) fn script(
        &mut self,
        sql: &str,
        transaction: Option<TransactionOptions>,
    ) -> Result<()> {
        self.offload(|executor, _| executor.script(sql, transaction))
    }

    pub(crate) fn start_stream(&mut self, request: Request) -> Result<()> {
        self.offload(|executor, rows| executor.start_stream(request, rows))
    }

    pub(crate) fn cursor(&mut self) -> Cursor<'_> {
        Cursor(self)
    }

    /// Never parks.
    pub(crate) fn rollback(&mut self) -> Result<()> {
        self.executor.as_mut().map_or(Ok(()), |e| e.rollback())
    }

    pub(crate) fn ping(&mut self) -> Result<()> {
        self.offload(|executor, _| executor.ping())
    }

    /// Ends a stream that was not read to its end. Never parks.
    pub(crate) fn finish_pending(&mut self) -> Result<()> {
        self.rows = VecDeque::new();
        self.executor.iter_mut().for_each(|e| e.end_stream());
        Ok(())
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.executor.as_ref().is_some_and(|e| e.in_transaction())
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.in_transaction() && !self.executor.as_ref().is_some_and(|e| e.is_streaming())
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.executor.as_ref().is_some_and(|e| e.session_changed)
    }

    /// Takes the session as it now is for the state that every borrower starts from.
    pub(crate) fn mark_unchanged(&mut self) {
        self.executor
            .iter_mut()
            .for_each(|e| e.session_changed = false);
    }

    pub(crate) fn end_loan(&mut self) {
        if let Some(executor) = &mut self.executor {
            (executor.written, executor.setting_up) = (false, false);
        }
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.executor.is_none()
    }

    /// Lets the next write go ahead, since its borrower has reached the front of the queue.
    pub(crate) fn admit_writer(&mut self, place: OwnedPermit) {
        if let Some(executor) = &mut self.executor {
            executor.place_in_queue = Some(place);
        }
    }

    /// Passes that place on, unless a transaction needs it. The write may never have started.
    pub(crate) fn release_turn(&mut self) {
        if let Some(executor) = self.executor.as_mut().filter(|e| !e.in_transaction()) {
            executor.place_in_queue = None;
        }
    }

    /// Takes over the contents of another connection's database in memory.
    pub(crate) fn copy_from(&mut self, source: &mut Self) -> Result<()> {
        let source = source.executor.as_mut().ok_or_else(vacant)?;
        self.offload(|executor, _| executor.copy_from(source))
    }

    /// Closes the connection, even on a cancelled thread. The last one to close checkpoints.
    pub(crate) fn close(self) {
        finish(|| drop(self));
    }

    fn offload(
        &mut self,
        work: impl FnOnce(&mut Executor, &mut VecDeque<Result<Row>>) -> Result<()> + Send,
    ) -> Result<()> {
        let executor = self.executor.as_mut().ok_or_else(vacant)?;
        offload_on(Pool::Databases, || work(executor, &mut self.rows))?
    }
}

impl Cursor<'_> {
    pub(crate) fn next_row(&mut self) -> Result<Option<Row>> {
        let client = &mut *self.0;
        if client.rows.is_empty() && client.executor.as_ref().is_some_and(|e| e.is_streaming()) {
            client.offload(|executor, rows| {
                executor.read_ahead(rows);
                Ok(())
            })?;
        }
        client.rows.pop_front().transpose()
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        let _ = self.0.finish_pending();
    }
}

impl Database {
    /// Makes the main file hold every commit, even on a cancelled thread.
    pub(crate) fn checkpoint(self: &Arc<Self>, settings: &Settings, limit: Duration) -> Result<()> {
        let mut result = Ok(());
        finish(|| {
            if self.has_log() {
                result = Executor::open(self, settings).and_then(|mut e| e.checkpoint(limit));
            }
        });
        result
    }
}

/// Runs `work` off the carrier if this thread can park, and in place if it cannot. It may be in a
/// drop, during a panic or after its runtime has stopped.
fn finish(work: impl FnOnce() + Send) {
    /// A stalled disk is the only thing that takes this long.
    const LIMIT: Duration = Duration::from_secs(30);
    let mut work = Some(work);
    let mut run = || work.take().map_or((), |work| work());
    cancel::shield(LIMIT, || {
        if !thread::is_virtual()
            || std::thread::panicking()
            || offload_on(Pool::Databases, &mut run).is_err()
        {
            run();
        }
    });
}

fn vacant() -> Error {
    Error::new(
        ErrorKind::Disconnected,
        "the connection went back to the pool",
    )
}
