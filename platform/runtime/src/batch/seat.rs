//! One caller's place: its item on the way in, and its answer on the way out.
//!
//! | State | Event | By | Next |
//! |---|---|---|---|
//! | `Queued` | its batch leaves, and it is not cancelled | the runner | `Running` |
//! | `Queued` | it is cancelled, or has waited too long | the caller | `Empty` |
//! | `Queued` | it is turned away | anyone | `Answered` |
//! | `Running` | its batch ends | the runner | `Answered` |
//! | `Answered` | it wakes | the caller | `Empty` |

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use tracing::Span;

use crate::cancel::{self, Cancelled, Reason, Token, Watch};
use crate::primitive::SpinLock;
use crate::primitive::atomic::AtomicUsize;
use crate::primitive::atomic::Ordering::Relaxed;
use crate::wait::{self, On, WaitError, Waker};

/// Why [`Batcher::call`](super::Batcher::call) has no result. Only after `Panicked` may the item
/// have had an effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BatchError {
    /// The caller was cancelled before its batch left.
    #[error("the call was cancelled before its batch left")]
    Cancelled(#[from] Cancelled),
    /// The batcher of this name has more callers than it can serve.
    #[error("too many callers wait for {0:?}")]
    Overloaded(Arc<str>),
    /// The batcher of this name had no turn for the caller within its `max_wait`.
    #[error("no batch of {0:?} left in time")]
    TimedOut(Arc<str>),
    /// The batch panicked, with this message.
    #[error("the batch panicked: {0}")]
    Panicked(String),
}

pub(super) struct Seat<T, R> {
    state: SpinLock<State<T, R>>,
    caller: Waker,
    watch: Watch,
    pub(super) deadline: Option<Instant>,
    pub(super) span: Span,
}

enum State<T, R> {
    Queued(T),
    Running(Arc<Interest>),
    Answered(Result<R, BatchError>),
    Empty,
}

/// How many callers still want a batch's results. The last to be cancelled cancels the batch.
pub(super) struct Interest {
    /// It guards no data.
    callers: AtomicUsize,
    pub(super) token: Token,
}

impl Interest {
    /// The runner counts as one caller until the batch is whole.
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            callers: AtomicUsize::new(1),
            token: Token::new(),
        })
    }

    pub(super) fn lose(&self, reason: Reason) {
        if self.callers.fetch_sub(1, Relaxed) == 1 {
            self.token.cancel(reason);
        }
    }
}

impl<T, R> Seat<T, R> {
    /// A seat for the calling thread.
    pub(super) fn new(item: T, watch: Watch) -> Arc<Self> {
        Arc::new(Self {
            state: SpinLock::new(State::Queued(item)),
            caller: Waker::current(),
            watch,
            deadline: cancel::deadline(),
            span: Span::current(),
        })
    }

    /// For a caller that did not have to queue after all.
    pub(super) fn take_item(&self) -> T {
        match mem::replace(&mut *self.state.lock(), State::Empty) {
            State::Queued(item) => item,
            _ => unreachable!("no one else has seen the seat"),
        }
    }

    /// For the caller: parks until `then` at most, and says whether its batch has still not left.
    pub(super) fn is_queued_at(&self, on: On<'_>, then: Instant) -> bool {
        let mut woken = Ok(());
        while matches!(*self.state.lock(), State::Queued(_)) {
            if woken.is_err() {
                return woken == Err(WaitError::TimedOut);
            }
            woken = wait::park(on, Some(then));
        }
        false
    }

    /// For the caller: parks until it is answered, or has withdrawn.
    pub(super) fn wait(
        &self,
        on: On<'_>,
        name: &Arc<str>,
        give_up: Instant,
    ) -> Result<R, BatchError> {
        let (mut limit, mut cancellable, mut woken) = (Some(give_up), true, Ok(()));
        loop {
            let mut state = self.state.lock();
            match (&*state, woken) {
                (State::Queued(_) | State::Running(_), Ok(())) => {
                    drop(state);
                    woken = match cancellable {
                        true => wait::park(on, limit),
                        false => wait::park_uncancellable(on, None),
                    };
                }
                (State::Running(_), Err(WaitError::TimedOut)) => (limit, woken) = (None, Ok(())),
                (State::Running(interest), Err(WaitError::Cancelled(cancelled))) => {
                    let interest = interest.clone();
                    drop(state);
                    interest.lose(cancelled.reason());
                    (cancellable, woken) = (false, Ok(()));
                }
                _ => {
                    let last = mem::replace(&mut *state, State::Empty);
                    drop(state);
                    return match (last, woken) {
                        (State::Answered(answer), _) => answer,
                        (_, Err(WaitError::Cancelled(cancelled))) => Err(cancelled.into()),
                        _ => Err(BatchError::TimedOut(name.clone())),
                    };
                }
            }
        }
    }

    /// For the runner: takes the item into a batch, unless its caller has gone or is about to.
    pub(super) fn start(&self, interest: &Arc<Interest>) -> Option<T> {
        if let Some(cancelled) = self.watch.cancelled() {
            self.refuse(cancelled.into());
            return None;
        }
        let mut state = self.state.lock();
        let item = state.leave_queue(|| State::Running(interest.clone()))?;
        // Under the lock, so before the caller can take its interest back.
        interest.callers.fetch_add(1, Relaxed);
        Some(item)
    }

    /// Answers a caller whose item will not run, unless it has gone.
    pub(super) fn refuse(&self, error: BatchError) {
        let item = (self.state.lock()).leave_queue(|| State::Answered(Err(error)));
        if item.is_some() {
            self.caller.wake();
        }
        // A panic in its destructor must not strand the callers behind it.
        crate::primitive::contain(|| drop(item));
    }

    /// For the runner, after [`start`](Self::start) gave it the item.
    pub(super) fn answer(&self, answer: Result<R, BatchError>) {
        *self.state.lock() = State::Answered(answer);
        self.caller.wake();
    }
}

impl<T, R> State<T, R> {
    fn leave_queue(&mut self, next: impl FnOnce() -> Self) -> Option<T> {
        match mem::replace(self, Self::Empty) {
            Self::Queued(item) => {
                *self = next();
                Some(item)
            }
            other => {
                *self = other;
                None
            }
        }
    }
}
