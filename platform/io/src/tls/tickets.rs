//! The session tickets that a TLS 1.3 server sends unasked.
//!
//! Closing a socket with unread input resets it, which throws away the output that the kernel has
//! yet to send. So a client that only wrote would lose the end of its data to those tickets.

use std::io::{Read, Write};
use std::time::Duration;

use rustls::{Connection, ProtocolVersion};
use selvage_runtime::{Cancelled, cancel};

/// They have long been there if output is backed up, and some servers send none.
const WAIT: Duration = Duration::from_millis(20);

/// Whether tickets may follow the handshake that `session` has just finished.
pub(super) fn are_due(session: &Connection) -> bool {
    matches!(session, Connection::Client(_))
        && session.protocol_version() == Some(ProtocolVersion::TLSv1_3)
}

/// Takes them off a transport that has not been read since the handshake.
#[cold]
pub(super) fn discard(mut transport: impl Read + Write) {
    // A read of a transport that ignores cancellation, such as `std`'s, could block for ever.
    let write_nothing = || transport.write_vectored(&[]);
    let (nothing, _) = cancel::track(|| cancel::with_timeout(Duration::ZERO, write_nothing));
    if nothing.is_err_and(|error| Cancelled::find(&error).is_some()) {
        let _ = cancel::shield(WAIT, || transport.read(&mut vec![0; 16 << 10]));
    }
}
