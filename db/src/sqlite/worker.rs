//! One statement at a time on a connection's OS thread, interrupted when the caller is cancelled.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_core::stream::BoxStream;
use selvage_runtime::{Cancelled, block_on, cancel, thread};
use sqlx_core::Either;
use sqlx_core::connection::{ConnectOptions, Connection};
use sqlx_core::executor::Executor;
use sqlx_core::query::query_with;
use sqlx_core::sql_str::AssertSqlSafe;
use sqlx_sqlite::{
    SqliteArguments, SqliteConnectOptions, SqliteConnection, SqliteQueryResult, SqliteRow,
};

use super::convert;
use crate::driver::Column;
use crate::{Error, ErrorKind, Result, Row};

const SQLITE_INTERRUPT: i32 = 9;
/// How long an interrupted statement may take to stop. Only a stalled disk takes long.
const STOPPING: Duration = Duration::from_secs(10);

pub(super) struct Worker {
    connection: SqliteConnection,
    /// Read by the progress handler. It guards no data; the worker's channels order its changes.
    interrupt: Arc<AtomicBool>,
    /// A statement was dropped before its end.
    pub(super) unfinished: bool,
}

pub(super) enum Step {
    Row(Row),
    /// The statement ended, having changed this many rows.
    Done(u64),
}

/// A statement in progress.
pub(super) struct Running<'w> {
    steps: BoxStream<'w, sqlx_core::Result<Either<SqliteQueryResult, SqliteRow>>>,
    interrupt: &'w AtomicBool,
    unfinished: &'w mut bool,
    cancelled: Option<Cancelled>,
    columns: Option<Arc<[Column]>>,
    pub(super) rows: u64,
}

impl Worker {
    pub(super) fn open(options: &SqliteConnectOptions) -> Result<Self> {
        let interrupt = Arc::new(AtomicBool::new(false));
        let flag = interrupt.clone();
        let opened = block_on(async {
            let mut connection = options.connect().await?;
            connection
                .lock_handle()
                .await?
                .set_progress_handler(1000, move || !flag.load(Relaxed));
            Ok(connection)
        })?;
        let connection = opened.map_err(|error| convert::error(&error))?;
        Ok(Self {
            connection,
            interrupt,
            unfinished: false,
        })
    }

    pub(super) fn start(&mut self, sql: &str, arguments: SqliteArguments) -> Running<'_> {
        self.unfinished = true;
        Running {
            steps: self
                .connection
                .fetch_many(query_with(AssertSqlSafe(sql), arguments)),
            interrupt: &self.interrupt,
            unfinished: &mut self.unfinished,
            cancelled: None,
            columns: None,
            rows: 0,
        }
    }

    /// Waits until the thread has nothing left to do.
    pub(super) fn ping(&mut self) -> Result<()> {
        block_on(self.connection.ping())?.map_err(|error| convert::error(&error))?;
        self.interrupt.store(false, Relaxed);
        self.unfinished = false;
        Ok(())
    }

    pub(super) fn forget_statements(&mut self) -> Result<()> {
        block_on(self.connection.clear_cached_statements())?.map_err(|error| convert::error(&error))
    }

    pub(super) fn close(self) {
        let _ = block_on(self.connection.close());
    }
}

impl Running<'_> {
    /// The next row or the end. A cancelled statement goes on until the interrupt reaches it, so
    /// one that finishes first is complete.
    pub(super) fn step(&mut self) -> Result<Step> {
        let end = match self.wait()? {
            Some(Ok(Either::Right(row))) => {
                self.rows += 1;
                // A worker that keeps ahead would never make this thread park.
                if self.rows.is_multiple_of(256) {
                    thread::yield_now();
                    if let Err(cause) = cancel::check() {
                        self.stop(cause);
                    }
                }
                return convert::row(&row, &mut self.columns).map(Step::Row);
            }
            Some(Ok(Either::Left(done))) => Ok(done.rows_affected()),
            Some(Err(error)) => Err(error),
            None => Err(sqlx_core::Error::WorkerCrashed),
        };
        *self.unfinished = false;
        self.interrupt.store(false, Relaxed);
        end.map(Step::Done).map_err(|error| match self.cancelled {
            Some(cause) if convert::code(&error) == Some(SQLITE_INTERRUPT) => cause.into(),
            _ => convert::error(&error),
        })
    }

    fn wait(&mut self) -> Result<Option<sqlx_core::Result<Either<SqliteQueryResult, SqliteRow>>>> {
        if self.cancelled.is_none() {
            match block_on(poll_fn(|context| self.steps.as_mut().poll_next(context))) {
                Ok(step) => return Ok(step),
                Err(cause) => self.stop(cause),
            }
        }
        let next = || block_on(poll_fn(|context| self.steps.as_mut().poll_next(context)));
        cancel::shield(STOPPING, next).map_err(|_| {
            Error::new(
                ErrorKind::Disconnected,
                "SQLite did not stop when interrupted",
            )
        })
    }

    fn stop(&mut self, cause: Cancelled) {
        self.cancelled = Some(cause);
        self.interrupt.store(true, Relaxed);
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if *self.unfinished {
            self.interrupt.store(true, Relaxed);
        }
    }
}
