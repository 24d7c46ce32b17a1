//! The channel itself: a buffer and two queues under one short lock.
//!
//! Whoever arrives second completes both operations. A sender puts its message straight into a
//! parked receiver's slot, and a receiver moves a parked sender's message into the buffer, so a woken
//! thread has nothing left to compete for and no one can overtake it. Receivers wait only while the
//! buffer is empty and senders only while it is full.
//!
//! The slot tells a served waiter the result: a sender that still has its message, or a receiver
//! that has none, found the channel closed. No message is dropped under the lock.
//!
//! Sending and receiving are inlined into the caller, since each return after a park is mispredicted.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::choice::{Case, try_select, try_select_both};
use super::error::{RecvError, SendError};
use crate::cancel;
use crate::primitive::SpinLock;
use crate::sync::queue::{Action, Queue, Waiter, Wake};
use crate::sync::wait_mode::{WaitMode, check_cancelled};
use crate::wait::{On, WaitError};

pub(super) const UNBOUNDED: usize = usize::MAX;
/// A drained unbounded channel gives back a buffer larger than this.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Side {
    Send,
    Receive,
}

/// What a parked sender or receiver leaves in the queue.
pub(super) struct Slot<T> {
    pub(super) message: Option<T>,
    pub(super) case: Option<Case>,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            message: None,
            case: None,
        }
    }
}

pub(super) struct Channel<T> {
    state: SpinLock<State<T>>,
    /// Counts selects, to vary the arm they try first.
    turn: AtomicUsize,
}

struct State<T> {
    buffer: VecDeque<T>,
    capacity: usize,
    closed: bool,
    /// A cancelled thread dropped a sender, so the close may have come before the last message.
    abandoned: bool,
    /// Parked threads and live ends, both indexed by [`Side`].
    queues: [Queue<Slot<T>>; 2],
    ends: [usize; 2],
}

impl<T> Channel<T> {
    pub(super) fn new(capacity: usize) -> Self {
        let state = State {
            buffer: VecDeque::new(),
            capacity,
            closed: false,
            abandoned: false,
            queues: [Queue::new(), Queue::new()],
            ends: [1, 1],
        };
        Self {
            state: SpinLock::new(state),
            turn: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn send(&self, message: T, mode: WaitMode) -> Result<(), SendError<T>> {
        let mut message = Some(message);
        let result = self.exchange(Side::Send, &mut message, mode);
        match (message, result) {
            (None, _) => Ok(()),
            (Some(message), Ok(())) => Err(SendError::Closed(message)),
            (Some(message), Err(error)) => Err(SendError::new(message, error)),
        }
    }

    #[inline(always)]
    pub(super) fn recv(&self, mode: WaitMode) -> Result<T, RecvError> {
        let mut message = None;
        self.exchange(Side::Receive, &mut message, mode)?;
        message.ok_or(RecvError::Closed)
    }

    /// Receives for an iterator, which has no way to return an error.
    #[inline(always)]
    pub(super) fn next(&self) -> Option<T> {
        self.recv(WaitMode::Cancellable)
            .map_err(|_| self.end_iteration())
            .ok()
    }

    /// Marks a cancelled thread's work incomplete, unless every message has been sent and taken.
    #[cold]
    fn end_iteration(&self) {
        let state = self.state.lock();
        let whole = state.closed && state.buffer.is_empty() && !state.abandoned;
        drop(state);
        if !whole && let Err(cancelled) = cancel::check() {
            cancel::mark_incomplete(cancelled);
        }
    }

    /// Moves a message out of or into `message`, parking if it must.
    #[inline(always)]
    fn exchange(
        &self,
        side: Side,
        message: &mut Option<T>,
        mode: WaitMode,
    ) -> Result<(), WaitError> {
        check_cancelled()?;
        let mut state = self.state.lock();
        if let Some(wake) = state.attempt(side, message, None) {
            drop(state);
            wake.deliver();
            return Ok(());
        }
        let waiter = pin!(Waiter::new(Slot {
            message: message.take(),
            case: None
        }));
        state.queues[side as usize].push(waiter.as_ref());
        drop(state);
        let label = match side {
            Side::Send => "channel send",
            Side::Receive => "channel receive",
        };
        let result = waiter.wait(|| On::new(label), mode, || self.withdraw(side, &waiter));
        *message = waiter.take().message;
        result
    }

    /// Moves a message out of or into `message` if that needs no wait. Returns whether the
    /// operation is over, as it also is on a closed channel.
    #[inline]
    pub(super) fn try_exchange(&self, side: Side, message: &mut Option<T>) -> bool {
        let wake = self.state.lock().attempt(side, message, None);
        wake.map(Wake::deliver).is_some()
    }

    /// Completes a select's arm if it can, or else queues it.
    pub(super) fn register(
        &self,
        side: Side,
        message: &mut Option<T>,
        case: Case,
    ) -> Option<Pin<Box<Waiter<Slot<T>>>>> {
        let mut state = self.state.lock();
        if let Some(wake) = state.attempt(side, message, Some(&case)) {
            drop(state);
            wake.deliver();
            return None;
        }
        let waiter = Box::pin(Waiter::new(Slot {
            message: message.take(),
            case: Some(case),
        }));
        state.queues[side as usize].push(waiter.as_ref());
        Some(waiter)
    }

    /// Takes `waiter` out of its queue, and returns whether it was still there.
    pub(super) fn withdraw(&self, side: Side, waiter: &Waiter<Slot<T>>) -> bool {
        self.state.lock().queues[side as usize].remove(waiter)
    }

    pub(super) fn attach(&self, side: Side) {
        self.state.lock().ends[side as usize] += 1;
    }

    pub(super) fn detach(&self, side: Side) {
        let abandoned = matches!(side, Side::Send) && cancel::check().is_err();
        let mut state = self.state.lock();
        state.abandoned |= abandoned;
        state.ends[side as usize] -= 1;
        if state.ends[side as usize] > 0 {
            return;
        }
        state.closed = true;
        let (other, _unread) = match side {
            Side::Send => (Side::Receive, VecDeque::new()),
            Side::Receive => (Side::Send, std::mem::take(&mut state.buffer)),
        };
        drop(state);
        loop {
            let wake = self.state.lock().serve(other, None, |_| ());
            let Some(wake) = wake else { return };
            wake.deliver();
        }
    }

    pub(super) fn len(&self) -> usize {
        self.state.lock().buffer.len()
    }

    pub(super) fn capacity(&self) -> Option<usize> {
        Some(self.state.lock().capacity).filter(|&capacity| capacity != UNBOUNDED)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub(super) fn next_turn(&self) -> usize {
        self.turn.fetch_add(1, Relaxed)
    }
}

impl<T> State<T> {
    /// Returns `None` if the caller must wait. A caller whose select has ended moves nothing.
    #[inline(always)]
    fn attempt(
        &mut self,
        side: Side,
        message: &mut Option<T>,
        case: Option<&Case>,
    ) -> Option<Wake> {
        match side {
            Side::Send => self.put(message, case),
            Side::Receive => self.take(message, case),
        }
    }

    #[inline(always)]
    fn put(&mut self, message: &mut Option<T>, case: Option<&Case>) -> Option<Wake> {
        if self.closed {
            try_select(case);
            return Some(Wake::NOBODY);
        }
        if let Some(wake) = self.serve(Side::Receive, case, |slot| *slot = message.take()) {
            return Some(wake);
        }
        if self.buffer.len() == self.capacity {
            return None;
        }
        if try_select(case)
            && let Some(message) = message.take()
        {
            self.buffer.push_back(message);
        }
        Some(Wake::NOBODY)
    }

    #[inline(always)]
    fn take(&mut self, message: &mut Option<T>, case: Option<&Case>) -> Option<Wake> {
        if self.buffer.is_empty() {
            if self.closed {
                try_select(case);
                return Some(Wake::NOBODY);
            }
            return self.serve(Side::Send, case, |slot| *message = slot.take());
        }
        if !try_select(case) {
            return Some(Wake::NOBODY);
        }
        *message = self.buffer.pop_front();
        let mut refill = None;
        let wake = self.serve(Side::Send, None, |slot| refill = slot.take());
        if let Some(refill) = refill {
            self.buffer.push_back(refill);
        } else if self.buffer.is_empty()
            && self.capacity == UNBOUNDED
            && self.buffer.capacity() * size_of::<T>() > KEPT_BYTES
        {
            self.buffer = VecDeque::new();
        }
        wake.or(Some(Wake::NOBODY))
    }

    /// Runs `transfer` on the slot of the first willing waiter on `side`.
    #[inline(always)]
    fn serve(
        &mut self,
        side: Side,
        case: Option<&Case>,
        mut transfer: impl FnMut(&mut Option<T>),
    ) -> Option<Wake> {
        self.queues[side as usize].serve(|slot| {
            let action = try_select_both(case, slot.case.as_ref());
            if let Action::Serve = action {
                transfer(&mut slot.message);
            }
            action
        })
    }
}
