use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use super::{TlsReader, TlsWriter, invalid_data, tickets};
use crate::grace::{self, Sink, WriteWith};
use crate::net::TcpStream;

/// An encrypted connection over `S`. The [module](super) has an example.
///
/// Timeouts are those of `S`. A read or write that times out or is cancelled loses nothing, and the
/// connection stays usable. If the peer disconnects without closing, reads fail with `UnexpectedEof`.
///
/// A write that is cut short may leave accepted bytes waiting for the socket. Dropping the stream
/// then parks for up to a second to send them, even in a cancelled scope. Only
/// [`close`](Self::close) tells the peer that the data is whole.
#[derive(Debug)]
pub struct TlsStream<S = TcpStream> {
    /// `None` only once `split` has taken it.
    parts: Option<Parts<S>>,
    /// `Drop` cannot ask that `S` is a `Write`.
    on_drop: fn(&mut Parts<S>),
}

#[derive(Debug)]
struct Parts<S> {
    /// Boxed, because it is over a kilobyte and threads' stacks are best kept small.
    session: Box<Connection>,
    transport: S,
    tickets_unread: bool,
}

impl<S: Read + Write> TlsStream<S> {
    /// Parks until the handshake is done and the server has proved that it is `server_name`, a host
    /// name or an IP address.
    pub fn connect(config: Arc<ClientConfig>, server_name: &str, transport: S) -> io::Result<Self> {
        let bare = server_name.trim_start_matches('[').trim_end_matches(']');
        let name = ServerName::try_from(bare).map_err(|_| {
            let message = format!("{server_name:?} is not a host name or an IP address");
            io::Error::new(ErrorKind::InvalidInput, message)
        })?;
        let session = ClientConnection::new(config, name.to_owned()).map_err(invalid_data)?;
        Self::handshake(session.into(), transport)
    }

    /// Parks until the handshake with a client is done. Bound it with a deadline: a client can stall.
    pub fn accept(config: Arc<ServerConfig>, transport: S) -> io::Result<Self> {
        let session = ServerConnection::new(config).map_err(invalid_data)?;
        Self::handshake(session.into(), transport)
    }

    /// Tells the peer that nothing more will be written, and flushes. Reading can go on.
    pub fn close(&mut self) -> io::Result<()> {
        self.parts_mut().session.send_close_notify();
        self.flush()
    }

    fn handshake(session: Connection, transport: S) -> io::Result<Self> {
        let mut parts = Parts {
            session: Box::new(session),
            transport,
            tickets_unread: false,
        };
        loop {
            parts.flush()?;
            if !parts.session.is_handshaking() {
                parts.tickets_unread = tickets::are_due(&parts.session);
                return Ok(Self {
                    parts: Some(parts),
                    on_drop: Parts::finish,
                });
            }
            if parts.receive()? == 0 {
                let message = "the peer closed the connection during the TLS handshake";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
            }
        }
    }
}

impl<S: Read + Write> Parts<S> {
    fn receive(&mut self) -> io::Result<usize> {
        let received = self.session.read_tls(&mut self.transport)?;
        self.tickets_unread = false;
        if let Err(error) = self.session.process_new_packets() {
            // The alert is a courtesy: the first error is the one to report.
            let _ = self.flush();
            return Err(invalid_data(error));
        }
        Ok(received)
    }

    /// rustls calls `write_vectored`, which a cancellation stops at once.
    fn send(&mut self) -> io::Result<()> {
        send(&mut self.session, &mut self.transport)
    }

    /// Sends with `write`, which has a grace after a cancellation.
    fn send_late(&mut self) -> io::Result<()> {
        let write = |bytes: &[u8]| self.transport.write(bytes);
        send(&mut self.session, &mut WriteWith(write))
    }

    fn finish(&mut self) {
        if self.session.wants_write() {
            grace::on_drop(|| self.send_late());
        }
        if self.tickets_unread {
            tickets::discard(&mut self.transport);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send()?;
        self.transport.flush()
    }

    fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        send: fn(&mut Self) -> io::Result<()>,
    ) -> io::Result<usize> {
        send(self)?;
        let accepted = self.session.writer().write_vectored(parts)?;
        // These bytes are in the stream now, so a failure belongs to the next call, which retries.
        let _ = send(self);
        Ok(accepted)
    }
}

fn send(session: &mut Connection, transport: &mut dyn Write) -> io::Result<()> {
    while session.wants_write() {
        if session.write_tls(transport)? == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
    }
    Ok(())
}

const WHOLE: &str = "only `split` takes the parts, and it consumes the stream";

impl<S> TlsStream<S> {
    /// The protocol agreed by ALPN, if any.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.parts().session.alpn_protocol()
    }

    /// On a server, the name that the client asked for.
    pub fn server_name(&self) -> Option<&str> {
        match &*self.parts().session {
            Connection::Server(server) => server.server_name(),
            Connection::Client(_) => None,
        }
    }

    /// The chain that the peer presented, its own certificate first.
    pub fn peer_certificates(&self) -> Option<&[CertificateDer<'static>]> {
        self.parts().session.peer_certificates()
    }

    /// Whether data or the peer's close has been decrypted and not read, so a read would not park.
    pub fn has_buffered(&self) -> bool {
        !self.parts().session.wants_read()
    }

    /// The stream underneath, for its addresses and timeouts.
    pub fn get_ref(&self) -> &S {
        &self.parts().transport
    }

    /// The stream underneath. Reading or writing it directly breaks the connection.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.parts_mut().transport
    }

    /// Divides the stream, so that one thread can read while another writes.
    pub fn split(mut self) -> (TlsReader<S>, TlsWriter<S>)
    where
        for<'a> &'a S: Read + Write,
    {
        let parts = self.parts.take().expect(WHOLE);
        super::split::split(*parts.session, parts.transport, parts.tickets_unread)
    }

    fn parts(&self) -> &Parts<S> {
        self.parts.as_ref().expect(WHOLE)
    }

    fn parts_mut(&mut self) -> &mut Parts<S> {
        self.parts.as_mut().expect(WHOLE)
    }
}

impl<S: Read + Write> Read for TlsStream<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let parts = self.parts_mut();
        loop {
            match parts.session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            // The peer may be waiting for these bytes before it answers. If it has gone, what it
            // sent first can still be read.
            match parts.send() {
                Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {}
                result => result?,
            }
            parts.receive()?;
        }
    }
}

impl<S: Read + Write> Sink for TlsStream<S> {
    fn id(&self) -> usize {
        (&raw const *self.parts().session).addr()
    }

    fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.parts_mut()
            .write(&[IoSlice::new(bytes)], Parts::send_late)
    }
}

impl<S: Read + Write> Write for TlsStream<S> {
    write_to_sink!();

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        selvage_runtime::cancel::check()?;
        self.parts_mut().write(parts, Parts::send)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.parts_mut().flush()
    }
}

impl<S> Drop for TlsStream<S> {
    fn drop(&mut self) {
        self.parts.iter_mut().for_each(self.on_drop);
    }
}
