//! Why a channel operation failed.

use std::fmt;

use crate::cancel::Cancelled;
use crate::wait::WaitError;

/// Every clone of the channel's other end has been dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the channel is closed")]
pub struct Closed;

/// Why a receive took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecvError {
    /// The channel is empty and has no senders.
    #[error("{}", Closed)]
    Closed,
    /// The call's own timeout passed.
    #[error("timed out receiving from a channel")]
    TimedOut,
    /// The thread was cancelled.
    #[error("stopped receiving from a channel")]
    Cancelled(#[source] Cancelled),
}

impl From<WaitError> for RecvError {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => Self::TimedOut,
            WaitError::Cancelled(cancelled) => Self::Cancelled(cancelled),
        }
    }
}

/// Why [`Receiver::try_recv`](super::Receiver::try_recv) took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TryRecvError {
    /// There is no message yet.
    #[error("the channel is empty")]
    Empty,
    /// The channel is empty and has no senders.
    #[error("{}", Closed)]
    Closed,
}

/// Why a message was not sent, with the message.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SendError<T> {
    /// The channel has no receivers.
    #[error("{}", Closed)]
    Closed(T),
    /// The call's own timeout passed.
    #[error("timed out sending on a channel")]
    TimedOut(T),
    /// The thread was cancelled.
    #[error("stopped sending on a channel")]
    Cancelled(T, #[source] Cancelled),
}

impl<T> SendError<T> {
    pub(super) fn new(message: T, error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => Self::TimedOut(message),
            WaitError::Cancelled(cancelled) => Self::Cancelled(message, cancelled),
        }
    }

    /// Returns the message.
    pub fn into_inner(self) -> T {
        let (Self::Closed(message) | Self::TimedOut(message) | Self::Cancelled(message, _)) = self;
        message
    }
}

// By hand, so that messages need not be `Debug`.
impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(_) => f.write_str("Closed(..)"),
            Self::TimedOut(_) => f.write_str("TimedOut(..)"),
            Self::Cancelled(_, cancelled) => write!(f, "Cancelled(.., {cancelled:?})"),
        }
    }
}

/// Why [`Sender::try_send`](super::Sender::try_send) did not send, with the message.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TrySendError<T> {
    /// Sending would need a wait.
    #[error("the channel is full")]
    Full(T),
    /// The channel has no receivers.
    #[error("{}", Closed)]
    Closed(T),
}

impl<T> TrySendError<T> {
    /// Returns the message.
    pub fn into_inner(self) -> T {
        let (Self::Full(message) | Self::Closed(message)) = self;
        message
    }
}

impl<T> fmt::Debug for TrySendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "Full(..)",
            Self::Closed(_) => "Closed(..)",
        })
    }
}
