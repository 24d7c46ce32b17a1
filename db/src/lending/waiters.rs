//! The borrowers that wait for a connection.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use selvage_runtime::overload::{Queue, Ticket};
use selvage_runtime::wait::Waker;

#[derive(Default)]
pub(super) struct Waiters {
    first: Option<Arc<Waiter>>,
    queue: Queue<Arc<Waiter>>,
}

pub(super) struct Waiter {
    waker: Waker,
    /// The pool's lock orders it.
    is_shed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    InOrder,
    /// For the one SQLite writer whose turn it is, and whom all the others wait for.
    First,
}

/// One borrower's place.
pub(super) struct Place {
    waiter: Arc<Waiter>,
    /// `Priority::First` has none.
    ticket: Option<Ticket>,
}

impl Waiters {
    pub(super) fn join(&mut self, now: Instant, priority: Priority) -> Place {
        let (waker, is_shed) = (Waker::current(), AtomicBool::new(false));
        let waiter = Arc::new(Waiter { waker, is_shed });
        let ticket = match priority {
            Priority::InOrder => Some(self.queue.push(now, waiter.clone())),
            Priority::First => {
                self.first = Some(waiter.clone());
                None
            }
        };
        Place { waiter, ticket }
    }

    /// Notes that the caller got a connection without waiting.
    pub(super) fn pass(&self) {
        self.queue.pass();
    }

    pub(super) fn turn_away(&mut self, now: Instant) {
        self.queue.turn_away(now);
    }

    pub(super) fn leave(&mut self, now: Instant, place: &Place) {
        match place.ticket {
            Some(ticket) => self.queue.remove(now, ticket),
            None => self.first.take(),
        };
    }

    /// Refuses those whom the queue sheds. The caller wakes them.
    pub(super) fn shed(&mut self, now: Instant) -> Vec<Arc<Waiter>> {
        let refused = std::iter::from_fn(|| self.queue.shed(now));
        let mark = |waiter: &Arc<Waiter>| waiter.is_shed.store(true, Relaxed);
        refused.inspect(mark).collect()
    }

    pub(super) fn next(&mut self, now: Instant) -> Option<Arc<Waiter>> {
        self.first.take().or_else(|| self.queue.pop(now))
    }

    pub(super) fn take_all(&mut self) -> Vec<Arc<Waiter>> {
        self.queue.drain().chain(self.first.take()).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len() + usize::from(self.first.is_some())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Place {
    pub(super) fn belongs_to(&self, waiter: &Arc<Waiter>) -> bool {
        Arc::ptr_eq(&self.waiter, waiter)
    }

    pub(super) fn is_shed(&self) -> bool {
        self.waiter.is_shed.load(Relaxed)
    }
}

pub(super) fn wake(waiters: impl IntoIterator<Item = Arc<Waiter>>) {
    waiters.into_iter().for_each(|waiter| waiter.waker.wake());
}
