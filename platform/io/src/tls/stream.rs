use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use super::{TlsReader, TlsWriter, invalid_data};
use crate::net::TcpStream;

/// An encrypted connection over `S`. The [module](super) has an example.
///
/// Timeouts are those of `S`. A read or write that times out or is cancelled loses nothing, and the
/// connection stays usable. Bytes that a write has accepted may still be waiting for the socket, so
/// end with [`flush`](Write::flush) or [`close`](Self::close): dropping the stream sends nothing.
/// If the peer disconnects without closing, reads fail with `UnexpectedEof`.
#[derive(Debug)]
pub struct TlsStream<S = TcpStream> {
    /// Boxed, because it is over a kilobyte and threads' stacks are best kept small.
    session: Box<Connection>,
    transport: S,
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
        Self::handshake(
            ServerConnection::new(config).map_err(invalid_data)?.into(),
            transport,
        )
    }

    /// Tells the peer that nothing more will be written, and flushes. Reading can go on.
    pub fn close(&mut self) -> io::Result<()> {
        self.session.send_close_notify();
        self.flush()
    }

    fn handshake(session: Connection, transport: S) -> io::Result<Self> {
        let mut stream = Self {
            session: Box::new(session),
            transport,
        };
        loop {
            stream.flush()?;
            if !stream.session.is_handshaking() {
                return Ok(stream);
            }
            if stream.receive()? == 0 {
                let message = "the peer closed the connection during the TLS handshake";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
            }
        }
    }

    fn receive(&mut self) -> io::Result<usize> {
        let received = self.session.read_tls(&mut self.transport)?;
        if let Err(error) = self.session.process_new_packets() {
            // The alert is a courtesy: the first error is the one to report.
            let _ = self.flush();
            return Err(invalid_data(error));
        }
        Ok(received)
    }

    fn send(&mut self) -> io::Result<()> {
        while self.session.wants_write() {
            if self.session.write_tls(&mut self.transport)? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }
}

impl<S> TlsStream<S> {
    /// The protocol agreed by ALPN, if any.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.session.alpn_protocol()
    }

    /// On a server, the name that the client asked for.
    pub fn server_name(&self) -> Option<&str> {
        match &*self.session {
            Connection::Server(server) => server.server_name(),
            Connection::Client(_) => None,
        }
    }

    /// The chain that the peer presented, its own certificate first.
    pub fn peer_certificates(&self) -> Option<&[CertificateDer<'static>]> {
        self.session.peer_certificates()
    }

    /// Whether data or the peer's close has been decrypted and not read, so a read would not park.
    #[doc(hidden)]
    pub fn has_buffered(&self) -> bool {
        !self.session.wants_read()
    }

    /// The stream underneath, for its addresses and timeouts.
    pub fn get_ref(&self) -> &S {
        &self.transport
    }

    /// The stream underneath. Reading or writing it directly breaks the connection.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.transport
    }

    /// Divides the stream, so that one thread can read while another writes.
    pub fn split(self) -> (TlsReader<S>, TlsWriter<S>)
    where
        for<'a> &'a S: Read + Write,
    {
        super::split::split(*self.session, self.transport)
    }
}

impl<S: Read + Write> Read for TlsStream<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            // The peer may be waiting for these bytes before it answers. If it has gone, what it
            // sent first can still be read.
            match self.send() {
                Err(error) if is_disconnect(&error) => {}
                result => result?,
            }
            self.receive()?;
        }
    }
}

impl<S: Read + Write> Write for TlsStream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        selvage_runtime::cancel::check()?;
        self.send()?;
        let accepted = self.session.writer().write_vectored(parts)?;
        // These bytes are in the stream now, so a failure belongs to the next call, which retries.
        let _ = self.send();
        Ok(accepted)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send()?;
        self.transport.flush()
    }
}

fn is_disconnect(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}
