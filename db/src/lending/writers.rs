//! SQLite's writers give their connections back while they queue, so that readers can have them.
//!
//! The borrower keeps its `Entry`, with its arguments and its transaction's progress. Only the
//! connection inside is exchanged, and only before the borrower has left anything on it.

use std::sync::Arc;

use selvage_runtime::overload::Permit;

use super::{Entry, Loan, Priority, Shared};
use crate::request::Output;
use crate::{Arguments, ErrorKind, Result};

impl Shared {
    /// Parks until it is the borrower's turn to write. After a failure, `entry` may be detached.
    pub(crate) fn queue_to_write(self: &Arc<Self>, entry: &mut Entry) -> Result<()> {
        let room = self.check_room(&mut self.lock(), self.target.queued_writers());
        room.inspect_err(|_| self.target.turn_writer_away())?;
        self.release(Box::new(Entry {
            session: entry.session.detach(),
            arguments: Arguments::new(),
            output: Output::default(),
            ..*entry
        }));
        let turn = self.target.queue_to_write(self.settings.acquire_timeout);
        let turn = turn.inspect_err(|error| self.count_refusal(error))?;
        self.refill(entry, Some(turn))
    }

    /// Parks until a detached `entry` has a connection again.
    pub(crate) fn refill(self: &Arc<Self>, entry: &mut Entry, turn: Option<Permit>) -> Result<()> {
        let priority = match turn {
            Some(_) => Priority::First,
            None => Priority::InOrder,
        };
        let loan = Loan::new(entry.purpose, entry.place);
        let other = *match self.borrow(self.lock(), loan.clone(), priority) {
            // It was in use when the pool closed, so it goes on working.
            Err(error) if error.kind() == ErrorKind::Closed => {
                let opened = self.open_counted()?;
                self.lend(self.lock(), opened, loan)
            }
            borrowed => borrowed?,
        };
        (entry.loan, entry.expires_at) = (other.loan, other.expires_at);
        entry.session.client = other.session.client;
        if let Some(turn) = turn {
            entry.session.client.admit_writer(turn);
        }
        Ok(())
    }
}
