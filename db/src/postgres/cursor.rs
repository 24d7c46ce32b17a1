//! Rows fetched from a portal, a slice at a time.

use std::sync::Arc;

use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use selvage_runtime::{Cancelled, cancel};

use super::link::{Link, command, unsendable};
use super::reply;
use crate::driver::Column;
use crate::{Error, Result, Row, backend};

/// Rows asked for at once. Memory does not depend on it, since rows are read off the socket as
/// they are used; it bounds what a dropped stream leaves to be skipped.
pub(super) const FETCH: i32 = 8192;

pub(super) struct Cursor<'c> {
    link: &'c mut Link,
    columns: Arc<[Column]>,
}

impl<'c> Cursor<'c> {
    pub(super) fn new(link: &'c mut Link, columns: Arc<[Column]>) -> Self {
        Self { link, columns }
    }

    /// Stops the statement if a cancellation struck while it started.
    pub(super) fn check(&mut self) -> Result<()> {
        self.link
            .interrupted()
            .map_or(Ok(()), |cause| Err(self.stop(cause)))
    }

    fn stop(&mut self, cause: Cancelled) -> Error {
        // The Sync would commit a write whose caller is about to hear that it was cancelled.
        if self.link.may_commit && self.link.is_streaming() {
            if let Err(error) = self.link.queue(|output| command("ROLLBACK", output)) {
                return self.link.end(error);
            }
            self.link.may_commit = false;
        }
        self.link.drain().err().unwrap_or_else(|| cause.into())
    }
}

impl backend::Cursor for Cursor<'_> {
    fn next_row(&mut self) -> Result<Option<Row>> {
        while let Some(message) = self.link.next()? {
            match (message, self.link.interrupted()) {
                (Message::CommandComplete(_) | Message::EmptyQueryResponse, _) => self.link.sync(),
                (_, Some(cause)) => return Err(self.stop(cause)),
                (Message::DataRow(body), None) => {
                    let row = reply::row(&body, &self.columns);
                    return row.map(Some).map_err(|error| self.link.lose(&error));
                }
                (Message::PortalSuspended, None) => {
                    cancel::check().map_err(|cause| self.stop(cause))?;
                    frontend::execute("", FETCH, self.link.output()).map_err(unsendable)?;
                    self.link.flush();
                }
                _ => return Err(self.link.lose(&reply::out_of_turn())),
            }
        }
        Ok(None)
    }
}
