//! A statement whose rows are read a few at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Context, Executor};
use crate::driver::Column;
use crate::driver::arguments::check_count;
use crate::request::{Output, Request};
use crate::sqlite::convert;
use crate::sqlite::ffi::{Handle, Interrupt};
use crate::sqlite::prepared::{Kind, Prepared};
use crate::{Result, Row};

const MOST_ROWS_AHEAD: usize = 256;
const MOST_BYTES_AHEAD: usize = 256 * 1024;

pub(super) struct Reading {
    prepared: Arc<Prepared>,
    columns: Option<Arc<[Column]>>,
    /// How many rows to read next. It starts small, since the first ones may be all that is wanted.
    ahead: usize,
}

impl Executor {
    /// Starts the request's one statement, and queues its first rows.
    pub(in crate::sqlite) fn start_stream(
        &mut self,
        request: Request,
        rows: &mut VecDeque<Result<Row>>,
    ) -> Result<()> {
        let statement = &request.statements[0];
        self.atomically(request.transaction, |executor| {
            let Some(prepared) = executor.prepare(statement.sql)? else {
                return check_count(0, statement.arguments.len());
            };
            // A write runs to its end first, as SQLite itself buffers what RETURNING returns.
            if prepared.writes || prepared.kind != Kind::Other {
                let context = Context {
                    arguments: request.arguments,
                    transaction: request.transaction,
                    last: true,
                };
                let mut output = Output::default();
                let result = executor.execute(&prepared, statement, context, &mut output);
                executor.release(prepared);
                rows.extend(output.rows.into_iter().map(Ok));
                return result;
            }
            let mut reading = Reading {
                prepared,
                columns: None,
                ahead: 1,
            };
            let first = executor.while_busy(|handle| reading.start(handle, request));
            executor.stream = Some(reading);
            match first {
                Ok(Some(row)) => rows.push_back(Ok(row)),
                ended => {
                    executor.end_stream();
                    ended?;
                }
            }
            Ok(())
        })
    }

    pub(in crate::sqlite) fn is_streaming(&self) -> bool {
        self.stream.is_some()
    }

    /// Queues more rows. A failure comes after the rows before it.
    pub(in crate::sqlite) fn read_ahead(&mut self, rows: &mut VecDeque<Result<Row>>) {
        let Some(reading) = &mut self.stream else {
            return;
        };
        let mut bytes = 0;
        while rows.len() < reading.ahead && bytes < MOST_BYTES_AHEAD {
            match reading.next(&mut self.handle) {
                Ok(Some(row)) => {
                    bytes += row.data.len();
                    rows.push_back(Ok(row));
                }
                ended => {
                    rows.extend(ended.transpose());
                    return self.end_stream();
                }
            }
        }
        reading.ahead = MOST_ROWS_AHEAD.min(reading.ahead * 2);
    }

    /// Lets go of the stream's snapshot. It may run on a carrier.
    pub(in crate::sqlite) fn end_stream(&mut self) {
        if let Some(Reading { prepared, .. }) = self.stream.take() {
            self.handle.statement(&prepared.slot).reset();
            self.release(prepared);
        }
    }
}

impl Reading {
    fn start(&mut self, handle: &mut Handle, request: Request) -> Result<Option<Row>> {
        let (prepared, range) = (&self.prepared, &request.statements[0].arguments);
        check_count(prepared.arity(), range.len())?;
        let mut statement = handle.statement(&prepared.slot);
        statement.reset();
        convert::bind(&mut statement, prepared, request.arguments, range)?;
        self.next(handle)
    }

    fn next(&mut self, handle: &mut Handle) -> Result<Option<Row>> {
        let mut statement = handle.statement(&self.prepared.slot);
        match statement.step(Interrupt::OnCancel)? {
            true => convert::row(&mut statement, &mut self.columns).map(Some),
            false => Ok(None),
        }
    }
}
