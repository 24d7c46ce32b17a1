//! Rows read as they arrive.

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;

use crate::backend::Cursor;
use crate::session::TransactionState;
use crate::{Record, Result};

/// The rows of [`Connection::stream`](crate::Connection::stream). `next` parks.
///
/// A failure of the statement, or a cancellation, is the last item. Dropping it early abandons
/// the remaining rows and leaves the connection and its transaction usable.
pub struct Rows<'c, T> {
    cursor: Option<Box<dyn Cursor + 'c>>,
    transaction: Option<&'c mut TransactionState>,
    record: PhantomData<fn() -> T>,
}

impl<'c, T> Rows<'c, T> {
    pub(crate) fn new(
        cursor: Box<dyn Cursor + 'c>,
        transaction: Option<&'c mut TransactionState>,
    ) -> Self {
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
        let next = self.cursor.as_mut()?.next_row();
        if let Ok(Some(row)) = next {
            return Some(row.read());
        }
        self.cursor = None;
        let error = next.err()?;
        if let Some(state) = &mut self.transaction {
            state.fail(&error);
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
