//! How a select that waits on several channels completes on exactly one.
//!
//! Each arm queues as a [`Case`] of the select's one [`Choice`], and an operation happens only after
//! its case is selected. A plain send or receive has no case and can always go ahead.
//!
//! Choices are locked inside a channel's lock, never the other way round, and two choices are locked
//! in the order of their threads' ids, so there is no cycle.

use std::sync::Arc;

use crate::lowlevel::current_id;
use crate::primitive::SpinLock;
use crate::sync::queue::Action;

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
            thread: current_id().as_u64(),
            outcome: SpinLock::new(Outcome::Open),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        *self.outcome.lock() == Outcome::Open
    }

    /// Refuses any further case, and returns the arm that was chosen, if any.
    pub(super) fn close(&self) -> Option<usize> {
        match std::mem::replace(&mut *self.outcome.lock(), Outcome::Abandoned) {
            Outcome::Chosen(arm) => Some(arm),
            Outcome::Open | Outcome::Abandoned => None,
        }
    }
}

pub(super) struct Case {
    pub(super) choice: Arc<Choice>,
    pub(super) arm: usize,
}

/// Selects `case`, unless its select has already ended.
#[inline]
pub(super) fn try_select(case: Option<&Case>) -> bool {
    case.is_none_or(|case| {
        let mut outcome = case.choice.outcome.lock();
        let open = *outcome == Outcome::Open;
        if open {
            *outcome = Outcome::Chosen(case.arm);
        }
        open
    })
}

/// Commits the caller and a queued peer to each other, or neither of them.
#[inline]
pub(super) fn try_select_both(caller: Option<&Case>, peer: Option<&Case>) -> Action {
    match (caller, peer) {
        (Some(caller), Some(peer)) => try_select_cases(caller, peer),
        _ if !try_select(peer) => Action::Discard,
        _ if !try_select(caller) => Action::Stop,
        _ => Action::Serve,
    }
}

fn try_select_cases(caller: &Case, peer: &Case) -> Action {
    let (mut ours, mut theirs);
    match caller.choice.thread.cmp(&peer.choice.thread) {
        // Another arm of the same select.
        std::cmp::Ordering::Equal => return Action::Skip,
        std::cmp::Ordering::Less => {
            (ours, theirs) = (caller.choice.outcome.lock(), peer.choice.outcome.lock())
        }
        std::cmp::Ordering::Greater => {
            (theirs, ours) = (peer.choice.outcome.lock(), caller.choice.outcome.lock());
        }
    }
    if *ours != Outcome::Open {
        Action::Stop
    } else if *theirs != Outcome::Open {
        Action::Discard
    } else {
        (*ours, *theirs) = (Outcome::Chosen(caller.arm), Outcome::Chosen(peer.arm));
        Action::Serve
    }
}
