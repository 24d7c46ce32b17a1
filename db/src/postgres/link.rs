//! Keeps a session in step with its server, whenever cancellation strikes.
//!
//! An exchange is never left half read. A thread that is cancelled while it waits goes on under a
//! shield:
//!
//! | After | It | If the server then answers |
//! |---|---|---|
//! | cancellation | waits `GRACE` | the result stands and the session is kept |
//! | `GRACE` | sends a cancel request, and again each `CANCEL_INTERVAL` | the answer stands, and the session is kept if no request can still land |
//! | `REQUESTS` requests | gives up and ends the session | |
//!
//! A request that landed late would stop a later statement, perhaps another borrower's. PostgreSQL
//! hangs up on a request only after it has signalled the session, and an idle session discards the
//! signal. A pooler may hang up first, so there the one request must be seen to stop the statement.
//!
//! An exchange that may commit fails with `CommitUnknown` unless its outcome is certain. A cancel
//! request cannot undo a commit that waits for a standby: it only ends the wait.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::{Message, NotificationResponseBody};
use postgres_protocol::message::frontend;
use selvage_runtime::{Cancelled, cancel, time};

use super::pin::Pin;
use super::reply;
use super::startup::{Canceller, Server};
use super::wire::Wire;
use crate::{Error, ErrorKind, Result};

const GRACE: Duration = Duration::from_millis(20);
const CANCEL_INTERVAL: Duration = Duration::from_millis(300);
const REQUESTS: u8 = 3;

pub(super) struct Link {
    pub(super) wire: Wire,
    /// Knows the server process, as whatever is at the other end named it at login.
    pub(super) canceller: Canceller,
    /// The transaction status in the last ReadyForQuery.
    status: u8,
    turn: Turn,
    /// The first error of the exchange in progress.
    failure: Option<Error>,
    interrupt: Option<Interrupt>,
    /// The exchange in progress commits a write if it succeeds.
    pub(super) may_commit: bool,
    /// The server has warned, in this exchange, that a commit did not reach its standby.
    unreplicated: bool,
    /// The server may be set not to send that warning.
    pub(super) hides_warnings: bool,
    pub(super) pin: Pin,
    /// The other end is known to be PostgreSQL itself.
    pub(super) is_direct: bool,
    /// A cancel request has failed the open transaction.
    pub(super) is_stopped: bool,
    /// The open transaction asked to be read-only.
    pub(super) only_reads: bool,
    /// A write was refused though it did not, so the server may be a standby by now.
    pub(super) refused_write: bool,
    /// The server may answer the present statement by starting a `COPY`.
    pub(super) expects_copy: bool,
    /// A `COPY` has started. If this outlasts its call, the caller's reader or writer panicked.
    pub(super) is_copying: bool,
    pub(super) lookout: Option<Box<dyn Lookout>>,
    /// Why the session is unusable.
    ended: Option<Error>,
    pub(super) lost: bool,
    /// Where notifications go. Only a listener keeps them.
    pub(super) notifications: Option<VecDeque<NotificationResponseBody>>,
}

/// Finds out whether a server that is silent has been replaced.
pub(super) trait Lookout: Send {
    /// How long to wait for the server before looking into it.
    fn first_silence(&self) -> Duration;
    /// Looks into a `silence`, and says how long the next may be.
    fn after_silence(&self, server: &Canceller, silence: Duration) -> Duration;
    /// Whether this session or another has found that it has. Never parks.
    fn is_replaced(&self) -> bool;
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
    /// The other end has hung up on each of them.
    all_taken: bool,
}

impl Link {
    pub(super) fn connect(server: &Server) -> Result<Self> {
        let (mut wire, canceller) = server.connect()?;
        let network_timeout = server.settings.network_timeout;
        wire.set_network_timeout(network_timeout).map_err(|cause| {
            Error::caused(ErrorKind::Connect, "cannot set the network timeout", &cause)
        })?;
        Ok(Self {
            wire,
            canceller,
            status: b'I',
            turn: Turn::Ready,
            failure: None,
            interrupt: None,
            may_commit: false,
            unreplicated: false,
            hides_warnings: false,
            pin: Pin::default(),
            is_direct: false,
            is_stopped: false,
            only_reads: false,
            refused_write: false,
            expects_copy: false,
            is_copying: false,
            lookout: None,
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
            self.pin.write_after(&mut self.wire.output);
            self.turn = Turn::Synced;
        }
    }

    /// Ends the queued messages with a Flush, which leaves their portal open.
    pub(super) fn flush(&mut self) {
        frontend::flush(self.output());
        self.turn = Turn::Streaming;
    }

    /// Queues `sql` as a whole exchange of the simple protocol.
    pub(super) fn queue_query(&mut self, sql: &str) -> Result<()> {
        self.queue(|output| frontend::query(sql, output).map_err(unsendable))?;
        self.pin.write_after(&mut self.wire.output);
        self.turn = Turn::Synced;
        Ok(())
    }

    /// Runs `sql` and ignores its rows.
    pub(super) fn query(&mut self, sql: &str) -> Result<()> {
        self.queue_query(sql)?;
        self.drain()
    }

    /// Runs `sql` and returns its rows as text.
    pub(super) fn rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.queue_query(sql)?;
        let mut rows = Vec::new();
        while let Some(message) = self.next()? {
            if let Message::DataRow(row) = message {
                rows.push(reply::texts(&row).map_err(|error| self.lose(&error))?);
            }
        }
        Ok(rows)
    }

    /// Queues all that `write` writes, or none of it.
    pub(super) fn queue(&mut self, write: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
        let before = self.output().len();
        self.pin.write_before(&mut self.wire.output);
        write(self.output()).inspect_err(|_| self.output().truncate(before))?;
        self.pin.started();
        Ok(())
    }

    /// The next message of the exchange. At its end: `None`, or its first error.
    pub(super) fn next(&mut self) -> Result<Option<Message>> {
        loop {
            match self.receive()? {
                Message::ReadyForQuery(body) => {
                    if let Some(status) = self.pin.ready(body.status()) {
                        return self.conclude(status).map(|()| None);
                    }
                }
                message if self.pin.absorbs(&message) => {}
                Message::ErrorResponse(body) => self.fail(reply::error(&body))?,
                Message::NoticeResponse(body) => {
                    self.unreplicated |= reply::warns_of_no_replica(&body);
                }
                Message::NotificationResponse(body) => {
                    if let Some(queue) = &mut self.notifications {
                        queue.push_back(body);
                    }
                }
                Message::ParameterStatus(_) | Message::CloseComplete => {}
                Message::CopyInResponse(_) | Message::CopyOutResponse(_) if !self.expects_copy => {
                    self.may_commit = false;
                    let message = "run COPY with copy_in, copy_rows or copy_out";
                    return Err(self.end(Error::new(ErrorKind::Unsupported, message)));
                }
                message => return Ok(Some(message)),
            }
        }
    }

    /// Takes note of the server's error. It fails only if that ends the session.
    fn fail(&mut self, mut error: Error) -> Result<()> {
        if error.kind() == ErrorKind::Disconnected {
            self.lost = true;
            return Err(self.end(error));
        }
        if error.sqlstate() == Some("25006") && !self.only_reads {
            self.refused_write = true;
            error = error.wrap(ErrorKind::ReadOnly, "the server takes no writes");
        }
        self.failure.get_or_insert(error);
        self.sync();
        Ok(())
    }

    /// Whether the server has refused the exchange so far. It waits for nothing that is not there.
    pub(super) fn has_failed(&mut self) -> Result<bool> {
        while self.failure.is_none() && !self.wire.is_quiet() {
            // Under TLS, what has arrived need not be a message.
            match cancel::with_timeout(GRACE, || self.wire.receive()) {
                Ok(Message::ErrorResponse(body)) => self.fail(reply::error(&body))?,
                Ok(_) => {}
                Err(error) if Cancelled::find(&error).is_some() => break,
                Err(error) => return Err(self.lose(&error)),
            }
        }
        Ok(self.failure.is_some())
    }

    /// Sends what is queued. After a cancellation, the rest goes with the next message.
    pub(super) fn send(&mut self) -> Result<()> {
        let sent = self.watching(Wire::send);
        sent.map_err(|error| match Cancelled::find(&error) {
            Some(cause) => cause.into(),
            None => self.lose(&error),
        })
    }

    /// Waits in `call`, unless the server turns out to have been replaced.
    fn watching<T>(&mut self, call: impl Fn(&mut Wire) -> io::Result<T>) -> io::Result<T> {
        let Some(lookout) = &self.lookout else {
            return call(&mut self.wire);
        };
        let mut silence = lookout.first_silence();
        loop {
            match cancel::with_timeout(silence, || call(&mut self.wire)) {
                Err(error) if Cancelled::find(&error).is_some() && cancel::check().is_ok() => {}
                result => return result,
            }
            if !lookout.is_replaced() {
                silence = lookout.after_silence(&self.canceller, silence);
            }
            if lookout.is_replaced() && self.wire.is_silent() {
                return Err(io::Error::other(
                    "it is silent, and another server has taken over",
                ));
            }
        }
    }

    pub(super) fn is_replaced(&self) -> bool {
        (self.lookout.as_ref()).is_some_and(|lookout| lookout.is_replaced())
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

    /// Whether a portal is open, so that nothing of the exchange has been committed.
    pub(super) fn is_streaming(&self) -> bool {
        self.turn == Turn::Streaming
    }

    pub(super) fn is_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.status != b'I'
    }

    /// Ends the session because of `error`, and returns what that means for the exchange.
    pub(super) fn end(&mut self, error: Error) -> Error {
        self.wire.hang_up();
        self.ended.get_or_insert_with(|| error.clone());
        // Nothing commits before its Sync, or after the server has ended an idle transaction.
        let in_doubt = self.turn == Turn::Synced && error.sqlstate() != Some("25P03");
        match std::mem::take(&mut self.may_commit) && in_doubt {
            true => error.into_unknown(),
            false => error,
        }
    }

    pub(super) fn lose(&mut self, cause: &io::Error) -> Error {
        self.lost = true;
        let context = "lost the connection to PostgreSQL";
        self.end(Error::caused(ErrorKind::Disconnected, context, cause))
    }

    pub(super) fn close(mut self) {
        if self.is_replaced() {
            return;
        }
        if self.ended.is_none() {
            frontend::terminate(self.output());
            let _ = self.wire.send();
        }
        self.wire.hang_up();
        let _ = self.wire.wait_for_close();
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            let received = match &self.interrupt {
                None => (self.wire.buffered().transpose())
                    .unwrap_or_else(|| self.watching(Wire::receive)),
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
                self.interrupt = Some(Interrupt {
                    cause,
                    escalate_at: time::after(GRACE),
                    requests: 0,
                    all_taken: true,
                });
            }
            Some(interrupt) if interrupt.requests < REQUESTS => {
                interrupt.requests += 1;
                // The server ignores a request that arrives before the statement starts.
                if let Err(error) = cancel::shield(CANCEL_INTERVAL, || self.canceller.send()) {
                    interrupt.all_taken = false;
                    tracing::debug!(%error, "a cancel request did not reach PostgreSQL");
                }
                interrupt.escalate_at = time::after(CANCEL_INTERVAL);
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
        let may_commit = std::mem::take(&mut self.may_commit);
        let stopped = self.interrupt.take().filter(|i| i.requests > 0);
        let cancelled = stopped.map(|interrupt| match self.has_landed(&interrupt) {
            true => interrupt.cause.into(),
            false => self.end(interrupt.cause.into()),
        });
        self.is_stopped = self.in_transaction()
            && (self.is_stopped || cancelled.is_some() && self.failure.is_some());
        let unheard = may_commit && cancelled.is_some() && self.hides_warnings;
        let failure = self.failure.take();
        if std::mem::take(&mut self.unreplicated) || unheard && failure.is_none() {
            let message = "it is committed on the primary, but the wait for the synchronous \
                           standby was cancelled, and a failover may lose it";
            return Err(Error::new(ErrorKind::Database, message).into_unknown());
        }
        match (failure, cancelled) {
            (Some(error), _) if may_commit && leaves_commit_open(&error) => {
                Err(error.into_unknown())
            }
            (Some(error), Some(cancelled)) if was_stopped(&error) => Err(cancelled),
            (Some(error), _) => Err(error),
            // Ending the session rolls the transaction back.
            (None, Some(cancelled)) if self.is_ended() && self.in_transaction() => Err(cancelled),
            // If a request was sent, the exchange finished and committed before it landed.
            (None, _) => Ok(()),
        }
    }

    /// Whether the cancel requests of an exchange that has ended can do nothing more.
    fn has_landed(&self, interrupt: &Interrupt) -> bool {
        // With a pin, it may have been the pin's own statement that stopped.
        let was_seen = interrupt.requests == 1
            && !self.pin.wanted
            && self.failure.as_ref().is_some_and(was_stopped);
        interrupt.all_taken && (self.is_direct || was_seen)
    }
}

fn was_stopped(error: &Error) -> bool {
    error.sqlstate() == Some("57014")
}

/// The codes with which a proxy or a distributed server says that it does not know either.
fn leaves_commit_open(error: &Error) -> bool {
    matches!(error.sqlstate(), Some(code) if code == "40003" || code.starts_with("08"))
}

/// Writes a statement that has no parameters, and whose rows come as text.
pub(super) fn command(sql: &str, output: &mut BytesMut) -> Result<()> {
    frontend::parse("", sql, [], output).map_err(unsendable)?;
    let no_value = |(), _: &mut BytesMut| Ok(IsNull::Yes);
    frontend::bind("", "", [], [], no_value, [], output)
        .map_err(|_| unsendable(io::ErrorKind::InvalidInput.into()))?;
    frontend::execute("", 0, output).map_err(unsendable)
}

/// The frontend refuses only text with a NUL in it and messages that are too large.
pub(super) fn unsendable(cause: io::Error) -> Error {
    Error::caused(ErrorKind::Encode, "cannot send the statement", &cause)
}
