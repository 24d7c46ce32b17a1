//! How a select that waits on several channels completes on exactly one.
//!
//! Each arm queues with a [`Ticket`] for the select's one [`Choice`], and an operation happens only
//! after its ticket is redeemed. A plain send or receive has no ticket and is always willing.
//!
//! Choices are locked inside a channel's lock, never the other way round, and two choices are locked
//! in address order, so there is no cycle.

use std::sync::Arc;

use crate::primitive::SpinLock;
use crate::sync::queue::Verdict;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Open,
    Chosen(usize),
    Abandoned,
}

pub(super) struct Choice(SpinLock<Outcome>);

impl Choice {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self(SpinLock::new(Outcome::Open)))
    }

    pub(super) fn is_open(&self) -> bool {
        *self.0.lock() == Outcome::Open
    }

    /// Refuses any further ticket, and returns the arm that was chosen, if any.
    pub(super) fn close(&self) -> Option<usize> {
        match std::mem::replace(&mut *self.0.lock(), Outcome::Abandoned) {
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
        let mut outcome = ticket.choice.0.lock();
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
    match Arc::as_ptr(&caller.choice).cmp(&Arc::as_ptr(&peer.choice)) {
        // Another arm of the same select.
        std::cmp::Ordering::Equal => return Verdict::Skip,
        std::cmp::Ordering::Less => (ours, theirs) = (caller.choice.0.lock(), peer.choice.0.lock()),
        std::cmp::Ordering::Greater => {
            (theirs, ours) = (peer.choice.0.lock(), caller.choice.0.lock());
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
