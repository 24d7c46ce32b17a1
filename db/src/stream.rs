//! Rows read as they arrive.

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;

use crate::session::Session;
use crate::{Record, Result};

/// The rows of [`Connection::stream`](crate::Connection::stream). `next` parks.
///
/// A failure of the statement, or a cancellation, is the last item. Dropping it early abandons
/// the remaining rows and leaves the connection and its transaction usable.
pub struct Rows<'c, T> {
    /// `None` once the last item has been read.
    session: Option<&'c mut Session>,
    record: PhantomData<fn() -> T>,
}

impl<'c, T> Rows<'c, T> {
    pub(crate) fn new(session: &'c mut Session) -> Self {
        Self {
            session: Some(session),
            record: PhantomData,
        }
    }
}

impl<T: Record> Iterator for Rows<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let next = self.session.as_mut()?.client.next_row();
        if let Ok(Some(row)) = next {
            return Some(row.read());
        }
        let session = self.session.take()?;
        session.client.drop_stream();
        next.err().inspect(|error| session.fail(error)).map(Err)
    }
}

impl<T> Drop for Rows<'_, T> {
    fn drop(&mut self) {
        if let Some(session) = &mut self.session {
            session.client.drop_stream();
        }
    }
}

impl<T: Record> FusedIterator for Rows<'_, T> {}

impl<T> fmt::Debug for Rows<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}
