//! Keeps a session in step with its server, whenever cancellation strikes.
//!
//! An exchange is never left half read. A thread that is cancelled while it waits goes on under a
//! shield:
//!
//! | After | It | If the server then answers |
//! |---|---|---|
//! | cancellation | waits `GRACE` | the result stands and the session is kept |
//! | `GRACE` | sends a cancel request, and again each `PATIENCE` | the answer stands, and the session ends, because a late request could hit a later statement |
//! | `REQUESTS` requests | gives up and ends the session | |
//!
//! The grace keeps an overloaded service, whose deadlines pass mid-query, from closing a
//! connection for each one.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::message::backend::{Message, NotificationResponseBody};
use postgres_protocol::message::frontend;
use selvage_runtime::{Cancelled, cancel, time};

use super::startup::{self, Canceller};
use super::wire::Wire;
use super::{Config, reply};
use crate::{Error, ErrorKind, Result};

const GRACE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_millis(300);
const REQUESTS: u8 = 3;

pub(super) struct Link {
    pub(super) wire: Wire,
    canceller: Canceller,
    /// The transaction status in the last ReadyForQuery.
    status: u8,
    turn: Turn,
    /// The first error of the exchange in progress.
    failure: Option<Error>,
    interrupt: Option<Interrupt>,
    /// Why the session is unusable.
    ended: Option<Error>,
    pub(super) lost: bool,
    /// Where notifications go. Only a listener keeps them.
    pub(super) notifications: Option<VecDeque<NotificationResponseBody>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Ready,
    /// A portal is open, and no Sync has been queued.
    Streaming,
    /// The server owes a ReadyForQuery.
    Synced,
}

struct Interrupt {
    cause: Cancelled,
    escalate_at: Instant,
    requests: u8,
}

impl Link {
    pub(super) fn connect(config: &Config) -> Result<Self> {
        let (wire, canceller) = startup::connect(config)?;
        Ok(Self {
            wire,
            canceller,
            status: b'I',
            turn: Turn::Ready,
            failure: None,
            interrupt: None,
            ended: None,
            lost: false,
            notifications: None,
        })
    }

    pub(super) fn output(&mut self) -> &mut BytesMut {
        &mut self.wire.output
    }

    /// Ends the queued messages with a Sync.
    pub(super) fn sync(&mut self) {
        if self.turn != Turn::Synced {
            frontend::sync(self.output());
            self.turn = Turn::Synced;
        }
    }

    /// Ends the queued messages with a Flush, which leaves their portal open.
    pub(super) fn flush(&mut self) {
        frontend::flush(self.output());
        self.turn = Turn::Streaming;
    }

    /// Runs `sql` by the simple protocol, passing each message to `on_message`.
    pub(super) fn query(
        &mut self,
        sql: &str,
        mut on_message: impl FnMut(Message) -> io::Result<()>,
    ) -> Result<()> {
        self.queue(|output| frontend::query(sql, output).map_err(unsendable))?;
        self.turn = Turn::Synced;
        while let Some(message) = self.next()? {
            on_message(message).map_err(|error| self.lose(&error))?;
        }
        Ok(())
    }

    /// Queues all that `write` writes, or none of it.
    pub(super) fn queue(&mut self, write: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
        let before = self.output().len();
        write(self.output()).inspect_err(|_| self.output().truncate(before))
    }

    /// The next message of the exchange. At its end: `None`, or its first error.
    pub(super) fn next(&mut self) -> Result<Option<Message>> {
        loop {
            match self.receive()? {
                Message::ReadyForQuery(body) => return self.conclude(body.status()).map(|()| None),
                Message::ErrorResponse(body) => {
                    let error = reply::error(&body);
                    if error.kind() == ErrorKind::Disconnected {
                        self.lost = true;
                        return Err(self.end(error));
                    }
                    self.failure.get_or_insert(error);
                    self.sync();
                }
                Message::NotificationResponse(body) => {
                    if let Some(queue) = &mut self.notifications {
                        queue.push_back(body);
                    }
                }
                Message::NoticeResponse(_)
                | Message::ParameterStatus(_)
                | Message::CloseComplete => {}
                Message::CopyInResponse(_) | Message::CopyOutResponse(_) => {
                    let message = "COPY to or from the client is not supported";
                    return Err(self.end(Error::new(ErrorKind::Unsupported, message)));
                }
                message => return Ok(Some(message)),
            }
        }
    }

    /// Reads to the end of the exchange, ignoring its rows.
    pub(super) fn drain(&mut self) -> Result<()> {
        self.sync();
        while self.next()?.is_some() {}
        Ok(())
    }

    /// The cancellation that struck during this exchange, if any.
    pub(super) fn interrupted(&self) -> Option<Cancelled> {
        self.interrupt.as_ref().map(|interrupt| interrupt.cause)
    }

    pub(super) fn check(&self) -> Result<()> {
        match &self.ended {
            Some(cause) => Err(cause.wrap(ErrorKind::Disconnected, "this connection was closed")),
            None => Ok(()),
        }
    }

    /// Whether the last exchange was read to its end.
    pub(super) fn is_ready(&self) -> bool {
        self.turn == Turn::Ready
    }

    pub(super) fn is_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.status != b'I'
    }

    /// Ends the session because of `error`, and returns it.
    pub(super) fn end(&mut self, error: Error) -> Error {
        self.wire.hang_up();
        self.ended.get_or_insert_with(|| error.clone());
        error
    }

    pub(super) fn lose(&mut self, cause: &io::Error) -> Error {
        self.lost = true;
        self.end(Error::caused(
            ErrorKind::Disconnected,
            "lost the connection to PostgreSQL",
            cause,
        ))
    }

    pub(super) fn close(mut self) {
        if self.ended.is_none() {
            frontend::terminate(self.output());
            let _ = self.wire.send();
        }
        self.wire.hang_up();
        self.wire.wait_for_close();
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            let received = match &self.interrupt {
                None => self.wire.receive(),
                Some(interrupt) => {
                    match interrupt.escalate_at.checked_duration_since(time::now()) {
                        Some(left) => cancel::shield(left, || self.wire.receive()),
                        None => Err(interrupt.cause.into()),
                    }
                }
            };
            match received {
                Ok(message) => return Ok(message),
                Err(error) => match Cancelled::find(&error) {
                    Some(cause) => self.escalate(cause)?,
                    None => return Err(self.lose(&error)),
                },
            }
        }
    }

    fn escalate(&mut self, cause: Cancelled) -> Result<()> {
        match &mut self.interrupt {
            None => {
                let escalate_at = time::after(GRACE);
                self.interrupt = Some(Interrupt {
                    cause,
                    escalate_at,
                    requests: 0,
                });
            }
            Some(interrupt) if interrupt.requests < REQUESTS => {
                interrupt.requests += 1;
                // The server ignores a request that arrives before the statement starts.
                if let Err(error) = cancel::shield(PATIENCE, || self.canceller.send()) {
                    tracing::debug!(%error, "a cancel request did not reach PostgreSQL");
                }
                interrupt.escalate_at = time::after(PATIENCE);
            }
            Some(interrupt) => {
                let error = Error::from(interrupt.cause).context("PostgreSQL did not answer");
                self.lost = true;
                return Err(self.end(error));
            }
        }
        Ok(())
    }

    fn conclude(&mut self, status: u8) -> Result<()> {
        (self.status, self.turn) = (status, Turn::Ready);
        self.wire.trim();
        let failure = self.failure.take();
        let Some(Interrupt {
            cause,
            requests: 1..,
            ..
        }) = self.interrupt.take()
        else {
            return failure.map_or(Ok(()), Err);
        };
        let cancelled = self.end(cause.into());
        match failure {
            Some(error) if error.sqlstate() != Some("57014") => Err(error),
            // It finished and committed before the request landed.
            None if !self.in_transaction() => Ok(()),
            _ => Err(cancelled),
        }
    }
}

/// The frontend refuses only text with a NUL in it and messages that are too large.
pub(super) fn unsendable(cause: io::Error) -> Error {
    Error::caused(ErrorKind::Encode, "cannot send the statement", &cause)
}
