//! Rows read as they arrive.

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;

use crate::session::Progress;
use crate::{Record, Result, postgres, sqlite};

/// The rows of [`Connection::stream`](crate::Connection::stream). `next` parks.
///
/// A failure of the statement, or a cancellation, is the last item. Dropping it early abandons
/// the remaining rows and leaves the connection and its transaction usable.
pub struct Rows<'c, T> {
    cursor: Option<Cursor<'c>>,
    transaction: Option<&'c mut Progress>,
    record: PhantomData<fn() -> T>,
}

pub(crate) enum Cursor<'c> {
    Postgres(postgres::Cursor<'c>),
    Sqlite(sqlite::Cursor<'c>),
}

impl<'c, T> Rows<'c, T> {
    pub(crate) fn new(cursor: Cursor<'c>, transaction: Option<&'c mut Progress>) -> Self {
        Self {
            cursor: Some(cursor),
            transaction,
            record: PhantomData,
        }
    }
}

impl<T: Record> Iterator for Rows<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let next = match self.cursor.as_mut()? {
            Cursor::Postgres(cursor) => cursor.next_row(),
            Cursor::Sqlite(cursor) => cursor.next_row(),
        };
        if let Ok(Some(row)) = next {
            return Some(row.read());
        }
        self.cursor = None;
        let error = next.err()?;
        if let Some(progress) = &mut self.transaction {
            progress.fail(&error);
        }
        Some(Err(error))
    }
}

impl<T: Record> FusedIterator for Rows<'_, T> {}

impl<T> fmt::Debug for Rows<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}
