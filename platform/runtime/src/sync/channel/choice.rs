//! How a select that waits on several channels completes on exactly one.
//!
//! Each arm queues with a [`Ticket`] for the select's one [`Choice`], and an operation happens only
//! after its ticket is redeemed. A plain send or receive has no ticket and is always willing.
//!
//! Choices are locked inside a channel's lock, never the other way round, and two choices are locked
//! in the order of their threads' ids, so there is no cycle.

use std::sync::Arc;

use crate::primitive::SpinLock;
use crate::sync::queue::Verdict;
use crate::wait;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Open,
    Chosen(usize),
    Abandoned,
}

pub(super) struct Choice {
    /// The selecting thread, which is in one select at a time.
    thread: u64,
    outcome: SpinLock<Outcome>,
}

impl Choice {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            thread: wait::current_id().as_u64(),
            outcome: SpinLock::new(Outcome::Open),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        *self.outcome.lock() == Outcome::Open
    }

    /// Refuses any further ticket, and returns the arm that was chosen, if any.
    pub(super) fn close(&self) -> Option<usize> {
        match std::mem::replace(&mut *self.outcome.lock(), Outcome::Abandoned) {
            Outcome::Chosen(arm) => Some(arm),
            Outcome::Open | Outcome::Abandoned => None,
        }
    }
}

pub(super) struct Ticket {
    pub(super) choice: Arc<Choice>,
    pub(super) arm: usize,
}

/// Commits the holder of `ticket` to its operation, unless its select has already ended.
#[inline]
pub(super) fn redeem(ticket: Option<&Ticket>) -> bool {
    ticket.is_none_or(|ticket| {
        let mut outcome = ticket.choice.outcome.lock();
        let open = *outcome == Outcome::Open;
        if open {
            *outcome = Outcome::Chosen(ticket.arm);
        }
        open
    })
}

/// Commits the caller and a queued peer to each other, or neither of them.
#[inline]
pub(super) fn redeem_both(caller: Option<&Ticket>, peer: Option<&Ticket>) -> Verdict {
    match (caller, peer) {
        (Some(caller), Some(peer)) => redeem_selects(caller, peer),
        _ if !redeem(peer) => Verdict::Discard,
        _ if !redeem(caller) => Verdict::Stop,
        _ => Verdict::Serve,
    }
}

fn redeem_selects(caller: &Ticket, peer: &Ticket) -> Verdict {
    let (mut ours, mut theirs);
    match caller.choice.thread.cmp(&peer.choice.thread) {
        // Another arm of the same select.
        std::cmp::Ordering::Equal => return Verdict::Skip,
        std::cmp::Ordering::Less => {
            (ours, theirs) = (caller.choice.outcome.lock(), peer.choice.outcome.lock())
        }
        std::cmp::Ordering::Greater => {
            (theirs, ours) = (peer.choice.outcome.lock(), caller.choice.outcome.lock());
        }
    }
    if *ours != Outcome::Open {
        Verdict::Stop
    } else if *theirs != Outcome::Open {
        Verdict::Discard
    } else {
        (*ours, *theirs) = (Outcome::Chosen(caller.arm), Outcome::Chosen(peer.arm));
        Verdict::Serve
    }
}
