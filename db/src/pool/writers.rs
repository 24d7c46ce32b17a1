//! SQLite's writers give their connections back while they queue, so that readers can have them.
//!
//! The borrower keeps its `Member`, with its arguments and its transaction's progress. Only the
//! connection inside is exchanged, and only before the borrower has left anything on it.

use std::sync::Arc;

use selvage_runtime::sync::OwnedPermit;

use super::lending::{Loan, Priority};
use super::{Member, Shared};
use crate::request::Output;
use crate::target::Target;
use crate::{Arguments, ErrorKind, Result};

impl Shared {
    /// Parks until it is the borrower's turn to write. After a failure, `member` may be vacant.
    pub(crate) fn queue_to_write(self: &Arc<Self>, member: &mut Member) -> Result<()> {
        let Target::Sqlite(database) = &self.target else {
            unreachable!("only SQLite queues its writers");
        };
        self.check_room(&mut self.lock(), database.queued_writers())?;
        self.release(Box::new(Member {
            session: member.session.vacate(),
            arguments: Arguments::new(),
            output: Output::default(),
            ..*member
        }));
        let turn = database.queue_to_write(self.settings.acquire_timeout)?;
        self.refill(member, Some(turn))
    }

    /// Parks until a vacant `member` has a connection again.
    pub(crate) fn refill(
        self: &Arc<Self>,
        member: &mut Member,
        turn: Option<OwnedPermit>,
    ) -> Result<()> {
        let priority = match turn {
            Some(_) => Priority::First,
            None => Priority::InOrder,
        };
        let loan = Loan::new(member.purpose, member.place);
        let other = *match self.borrow(self.lock(), loan.clone(), priority) {
            // It was in use when the pool closed, so it goes on working.
            Err(error) if error.kind() == ErrorKind::Closed => {
                let opened = self.open()?;
                let mut state = self.lock();
                state.size += 1;
                state.counters.opened += 1;
                self.lend(state, opened, loan)
            }
            borrowed => borrowed?,
        };
        (member.loan, member.expires_at) = (other.loan, other.expires_at);
        member.session.occupy(other.session, turn);
        Ok(())
    }

    pub(super) fn queued_writers(&self) -> usize {
        match &self.target {
            Target::Sqlite(database) => database.queued_writers(),
            Target::Postgres(_) => 0,
        }
    }
}
