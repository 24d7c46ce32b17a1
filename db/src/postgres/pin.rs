//! Keeping one server session behind a pooler, for as long as a borrower has state in it.
//!
//! A pooler in transaction mode takes a session away whenever it is outside a transaction and has
//! nothing more to do. So an empty transaction is kept open between exchanges. Its COMMIT and the
//! next BEGIN are sent around each exchange, in the same write, and the exchange itself runs as it
//! would on a direct connection. An empty transaction holds no lock and no snapshot.

use bytes::BytesMut;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::link::command;

#[derive(Default)]
pub(super) struct Pin {
    /// The session must be kept after the present exchange.
    pub(super) wanted: bool,
    /// The present exchange ends inside a transaction, which keeps the session by itself.
    pub(super) needless: bool,
    /// The empty transaction is open.
    held: bool,
    /// The replies to its COMMIT come before those of the exchange.
    committing: bool,
    /// The replies to its BEGIN come after them.
    beginning: bool,
    /// The status that the exchange ended with, while those replies are read.
    status: Option<u8>,
}

impl Pin {
    /// Writes what must come before an exchange. Call `started` if the exchange is then queued.
    pub(super) fn write_before(&self, output: &mut BytesMut) {
        if self.held {
            // It has no Sync, or the pooler would see the session idle before a stream has begun.
            command("COMMIT", output).expect("it has no NUL");
        }
    }

    pub(super) fn started(&mut self) {
        self.committing |= std::mem::take(&mut self.held);
    }

    /// Writes what must come after an exchange's last message.
    pub(super) fn write_after(&mut self, output: &mut BytesMut) {
        self.beginning = self.wanted && !self.needless;
        if self.beginning {
            frontend::query("BEGIN", output).expect("it has no NUL");
        }
    }

    /// Whether `message` is a reply to one of these statements, and not to the exchange.
    pub(super) fn absorbs(&mut self, message: &Message) -> bool {
        // The server skips what follows a failed COMMIT, so that is the exchange's failure too.
        let committing = self.committing && !matches!(message, Message::ErrorResponse(_));
        self.committing = committing && !matches!(message, Message::CommandComplete(_));
        committing || self.status.is_some()
    }

    /// Takes a ReadyForQuery. If it is the last that is due, returns the exchange's own status.
    pub(super) fn ready(&mut self, status: u8) -> Option<u8> {
        if std::mem::take(&mut self.beginning) {
            self.status = Some(status);
            return None;
        }
        let own = self.status.take().unwrap_or(status);
        self.held = own == b'I' && status != b'I';
        self.needless = own != b'I';
        Some(own)
    }
}
