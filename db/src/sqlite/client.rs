//! A connection as a virtual thread sees it: each request is one trip to an OS thread.

use std::any::Any;
use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::offload::Pool;
use selvage_runtime::overload::{AcquireError, Permit};
use selvage_runtime::{cancel, thread};

use super::database::{Database, Mode, no_turn};
use super::executor::Executor;
use crate::backend::{self, Engine, Target};
use crate::request::{Output, Request};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result, Row, TransactionOptions};

#[derive(Default)]
struct Client {
    /// Absent while its borrower has given it back, to queue for the write lock.
    executor: Option<Box<Executor>>,
    /// A stream's rows that have been read ahead.
    rows: VecDeque<Result<Row>>,
}

impl Target for Database {
    fn engine(&self) -> Engine {
        Engine::Sqlite
    }

    fn adjust(&self, settings: &mut Settings) {
        if self.is_in_memory() {
            (settings.pool.min_size, settings.pool.max_size) = (1, 1);
            (settings.pool.max_lifetime, settings.pool.check_timeout) =
                (Duration::MAX, Duration::MAX);
        }
        // A file does not hang up.
        (settings.pool.check_after, settings.pool.keepalive) = (Duration::MAX, Duration::MAX);
    }

    fn connect(self: Arc<Self>, settings: &Settings) -> Result<Box<dyn backend::Client>> {
        let opened = Pool::Databases.run(|| Executor::open(&self, settings))?;
        let context = format_args!("cannot open the SQLite database {}", self.path.display());
        let executor = opened.map_err(|error| error.into_connect(context))?;
        Ok(Box::new(Client {
            executor: Some(Box::new(executor)),
            rows: VecDeque::new(),
        }))
    }

    fn is_in_memory(&self) -> bool {
        self.mode == Mode::Memory
    }

    fn file(&self) -> Option<&Path> {
        (!self.is_in_memory()).then_some(&self.path)
    }

    fn checkpoint(self: Arc<Self>, settings: &Settings, limit: Duration) -> Result<()> {
        let mut result = Ok(());
        finish(|| {
            if self.has_log() {
                result = Executor::open(&self, settings).and_then(|mut e| e.checkpoint(limit));
            }
        });
        result
    }

    fn queued_writers(&self) -> usize {
        self.write_queue.waiting()
    }

    fn turn_writer_away(&self) {
        self.write_queue.turn_away();
    }

    fn queue_to_write(&self, limit: Duration) -> Result<Permit> {
        self.write_queue
            .acquire(limit)
            .map_err(|error| match error {
                AcquireError::Shed(why) => Error::new(ErrorKind::Overloaded, why),
                AcquireError::Wait(why) => no_turn(why, limit),
            })
    }
}

impl backend::Client for Client {
    fn run(&mut self, request: Request, output: &mut Output) -> Result<()> {
        self.offload(|executor, _| executor.run(request, output))
    }

    fn script(&mut self, sql: &str, transaction: Option<TransactionOptions>) -> Result<()> {
        self.offload(|executor, _| executor.script(sql, transaction))
    }

    fn control(&mut self, sql: &str) -> Result<()> {
        self.script(sql, None)
    }

    fn start_stream(&mut self, request: Request) -> Result<()> {
        self.offload(|executor, rows| executor.start_stream(request, rows))
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        if self.rows.is_empty() && self.executor.as_ref().is_some_and(|e| e.is_streaming()) {
            self.offload(|executor, rows| {
                executor.read_ahead(rows);
                Ok(())
            })?;
        }
        self.rows.pop_front().transpose()
    }

    fn drop_stream(&mut self) {
        self.rows = VecDeque::new();
        self.executor.iter_mut().for_each(|e| e.end_stream());
    }

    fn rollback(&mut self) -> Result<()> {
        self.executor.as_mut().map_or(Ok(()), |e| e.rollback())
    }

    fn try_rollback(&mut self) {
        // The session reports a failure when it tries again.
        let _ = self.rollback();
    }

    fn ping(&mut self) -> Result<()> {
        self.offload(|executor, _| executor.ping())
    }

    fn finish_pending(&mut self) -> Result<()> {
        self.drop_stream();
        Ok(())
    }

    fn in_transaction(&self) -> bool {
        self.executor.as_ref().is_some_and(|e| e.in_transaction())
    }

    fn is_idle(&self) -> bool {
        !self.in_transaction() && !self.executor.as_ref().is_some_and(|e| e.is_streaming())
    }

    fn is_changed(&self) -> bool {
        self.executor.as_ref().is_some_and(|e| e.session_changed)
    }

    fn mark_unchanged(&mut self) {
        self.executor
            .iter_mut()
            .for_each(|e| e.session_changed = false);
    }

    /// SQLite has no way to undo a PRAGMA, but a new connection is cheap.
    fn reset(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn end_loan(&mut self) {
        if let Some(executor) = &mut self.executor {
            (executor.written, executor.setting_up) = (false, false);
        }
    }

    fn detach(&mut self) -> Box<dyn backend::Client> {
        Box::new(std::mem::take(self))
    }

    fn is_detached(&self) -> bool {
        self.executor.is_none()
    }

    fn admit_writer(&mut self, place: Permit) {
        if let Some(executor) = &mut self.executor {
            executor.place_in_queue = Some(place);
        }
    }

    fn release_turn(&mut self) {
        if let Some(executor) = self.executor.as_mut().filter(|e| !e.in_transaction()) {
            executor.place_in_queue = None;
        }
    }

    fn copy_from(&mut self, source: &mut dyn backend::Client) -> Result<()> {
        let source: &mut Self = <dyn Any>::downcast_mut(source).expect("a pool has one engine");
        let source = source.executor.as_mut().ok_or_else(detached)?;
        self.offload(|executor, _| executor.copy_from(source))
    }

    fn close(self: Box<Self>) {
        finish(|| drop(self));
    }
}

impl Client {
    fn offload(
        &mut self,
        work: impl FnOnce(&mut Executor, &mut VecDeque<Result<Row>>) -> Result<()> + Send,
    ) -> Result<()> {
        let executor = self.executor.as_mut().ok_or_else(detached)?;
        Pool::Databases.run(|| work(executor, &mut self.rows))?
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
            || Pool::Databases.run(&mut run).is_err()
        {
            run();
        }
    });
}

fn detached() -> Error {
    let message = "the connection went back to the pool";
    Error::new(ErrorKind::Disconnected, message)
}
