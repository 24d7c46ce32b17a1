//! Rows fetched from a portal, a slice at a time.

use std::sync::Arc;

use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use selvage_runtime::{Cancelled, cancel};

use super::link::{Link, command, unsendable};
use super::reply;
use crate::driver::Column;
use crate::{Error, Result, Row};

/// Rows asked for at once. Memory does not depend on it, since rows are read off the socket as
/// they are used; it bounds what a dropped stream leaves to be skipped.
pub(super) const FETCH: i32 = 8192;

impl Link {
    /// Stops the statement if a cancellation struck while it started.
    pub(super) fn check_stream(&mut self) -> Result<()> {
        self.interrupted()
            .map_or(Ok(()), |cause| Err(self.stop(cause)))
    }

    fn stop(&mut self, cause: Cancelled) -> Error {
        // The Sync would commit a write whose caller is about to hear that it was cancelled.
        if self.may_commit && self.is_streaming() {
            if let Err(error) = self.queue(|output| command("ROLLBACK", output)) {
                return self.end(error);
            }
            self.may_commit = false;
        }
        self.drain().err().unwrap_or_else(|| cause.into())
    }

    pub(super) fn next_row(&mut self, columns: &Arc<[Column]>) -> Result<Option<Row>> {
        while let Some(message) = self.next()? {
            match (message, self.interrupted()) {
                (Message::CommandComplete(_) | Message::EmptyQueryResponse, _) => self.sync(),
                (_, Some(cause)) => return Err(self.stop(cause)),
                (Message::DataRow(body), None) => {
                    let row = reply::row(&body, columns);
                    return row.map(Some).map_err(|error| self.lose(&error));
                }
                (Message::PortalSuspended, None) => {
                    cancel::check().map_err(|cause| self.stop(cause))?;
                    frontend::execute("", FETCH, self.output()).map_err(unsendable)?;
                    self.flush();
                }
                _ => return Err(self.lose(&reply::out_of_turn())),
            }
        }
        Ok(None)
    }
}
