//! Messages over TCP, TLS or a Unix socket. Every call can be repeated after a cancellation.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use selvage_io::net::{TcpStream, UnixStream};
use selvage_io::tls::TlsStream;
use selvage_io::tls::rustls::ClientConfig;
use selvage_io::tls::rustls::pki_types::CertificateDer;
use selvage_runtime::time;

use super::reachability::Watch;

/// The size of one read, and the most output that surely fits the socket's buffers.
const CHUNK: usize = 16 * 1024;
/// How long a large write may stall before the server's replies are taken off its hands.
const STALL: Duration = Duration::from_millis(5);

/// One resolved server, which a cancel request must reach again.
#[derive(Clone)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// The settings and the server's name for a TLS handshake.
pub(super) type Tls = (Arc<ClientConfig>, String);

pub(super) struct Wire {
    stream: Stream,
    /// Messages not yet sent. `receive` sends them.
    pub(super) output: BytesMut,
    input: BytesMut,
    chunk: Box<[u8]>,
    /// The longest message to accept. Until login it is small, since any server may be answering.
    pub(super) max_message: i32,
}

enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

/// A socket that can read while it writes. A server that is blocked sending the first replies of
/// a large batch stops reading the rest, so a client that only wrote would deadlock with it.
struct Socket {
    kind: Kind,
    duplex: bool,
    early: VecDeque<u8>,
    watch: Option<Watch>,
}

enum Kind {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! either {
    ($kind:expr, $stream:ident => $call:expr) => {
        match $kind {
            Kind::Tcp($stream) => $call,
            Kind::Unix($stream) => $call,
        }
    };
}

impl Wire {
    /// Connects and, given `tls`, offers it. Check `is_encrypted` for the server's answer.
    pub(super) fn open(address: &Address, tls: Option<&Tls>) -> io::Result<Self> {
        let mut socket = Socket::connect(address)?;
        let stream = match tls {
            Some((config, name)) if socket.offer_tls()? => {
                Stream::Tls(Box::new(TlsStream::connect(config.clone(), name, socket)?))
            }
            _ => Stream::Plain(socket),
        };
        Ok(Self {
            stream,
            output: BytesMut::with_capacity(4096),
            input: BytesMut::with_capacity(4096),
            chunk: vec![0; CHUNK].into(),
            max_message: 64 * 1024,
        })
    }

    /// Gets the server to say something, and hangs up.
    pub(super) fn greet(address: &Address, tls: Option<&Tls>) -> io::Result<()> {
        match tls {
            Some(_) => Self::open(address, tls).map(drop),
            None => Socket::connect(address)?.offer_tls().map(drop),
        }
    }

    /// Makes calls fail when the server's host has been out of reach for `limit`.
    pub(super) fn set_network_timeout(&mut self, limit: Duration) -> io::Result<()> {
        let socket = self.socket_mut();
        if let Kind::Tcp(stream) = &socket.kind {
            socket.watch = Watch::start(stream, limit)?;
        }
        Ok(())
    }

    pub(super) fn is_encrypted(&self) -> bool {
        matches!(self.stream, Stream::Tls(_))
    }

    pub(super) fn server_certificate(&self) -> Option<&CertificateDer<'static>> {
        match &self.stream {
            Stream::Plain(_) => None,
            Stream::Tls(stream) => stream.peer_certificates()?.first(),
        }
    }

    /// Sends all output, then waits for the next message.
    pub(super) fn receive(&mut self) -> io::Result<Message> {
        if !self.output.is_empty() {
            self.send()?;
        }
        loop {
            if let Some(message) = self.buffered()? {
                return Ok(message);
            }
            let count = match &mut self.stream {
                Stream::Plain(socket) => socket.read(&mut self.chunk)?,
                Stream::Tls(stream) => stream.read(&mut self.chunk)?,
            };
            if count == 0 {
                let kind = io::ErrorKind::UnexpectedEof;
                return Err(io::Error::new(kind, "the server closed it"));
            }
            self.input.extend_from_slice(&self.chunk[..count]);
        }
    }

    /// The next message, if it has been read and nothing waits to be sent. Never parks.
    pub(super) fn buffered(&mut self) -> io::Result<Option<Message>> {
        if Header::parse(&self.input)?.is_some_and(|header| header.len() > self.max_message) {
            return Err(not_postgres());
        }
        match self.output.is_empty() {
            true => Message::parse(&mut self.input),
            false => Ok(None),
        }
    }

    pub(super) fn send(&mut self) -> io::Result<()> {
        let large = self.output.len() > CHUNK;
        let socket = self.socket_mut();
        socket.duplex |= large;
        if let (Some(watch), Kind::Tcp(stream)) = (&mut socket.watch, &socket.kind) {
            watch.sending(stream, socket.duplex)?;
        }
        let stream: &mut dyn Write = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream,
        };
        while !self.output.is_empty() {
            // Plain `write` would go on sending after a cancellation.
            match stream.write_vectored(&[io::IoSlice::new(&self.output)])? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count if count == self.output.len() => self.output.clear(),
                count => self.output.advance(count),
            }
        }
        stream.flush()?;
        self.socket_mut().duplex = false;
        if large {
            self.output = BytesMut::with_capacity(4096);
        }
        Ok(())
    }

    /// Lets go of the memory that one huge row needed.
    pub(super) fn trim(&mut self) {
        if self.input.is_empty() && self.input.try_reclaim(16 * CHUNK) {
            self.input = BytesMut::with_capacity(4096);
        }
    }

    /// Whether the socket is open with nothing to read. Never parks.
    pub(super) fn is_quiet(&self) -> bool {
        self.input.is_empty() && self.is_silent()
    }

    /// As `is_quiet`, though half a message may have been read.
    pub(super) fn is_silent(&self) -> bool {
        let peeked = either!(&self.socket().kind, stream => stream.try_peek(&mut [0]));
        self.socket().early.is_empty()
            && peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Tells the server that nothing more will come, so that it rolls back. Never parks.
    pub(super) fn hang_up(&mut self) {
        self.output.clear();
        let _ = either!(&self.socket().kind, stream => stream.shutdown(Shutdown::Write));
    }

    /// Waits for the server to close its end, which it does only as its process exits.
    pub(super) fn wait_for_close(mut self) -> io::Result<()> {
        let mut chunk = std::mem::take(&mut self.chunk);
        while self.socket_mut().read(&mut chunk)? > 0 {}
        Ok(())
    }

    fn socket(&self) -> &Socket {
        match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_ref(),
        }
    }

    fn socket_mut(&mut self) -> &mut Socket {
        match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_mut(),
        }
    }
}

impl Socket {
    fn connect(address: &Address) -> io::Result<Self> {
        let kind = match address {
            Address::Tcp(address) => Kind::Tcp(TcpStream::connect(*address)?),
            Address::Unix(path) => Kind::Unix(UnixStream::connect(path)?),
        };
        Ok(Self {
            kind,
            duplex: false,
            early: VecDeque::new(),
            watch: None,
        })
    }

    fn offer_tls(&mut self) -> io::Result<bool> {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        self.write_all(&request)?;
        // Exactly one byte: plain text after it must not pass for decrypted text.
        let mut answer = [0];
        self.read_exact(&mut answer)?;
        match &answer {
            b"S" => Ok(true),
            b"N" => Ok(false),
            _ => Err(not_postgres()),
        }
    }
}

/// Whether a call's own deadline passed, as opposed to the kernel's giving up on the connection.
fn is_deadline(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut && error.raw_os_error().is_none()
}

fn not_postgres() -> io::Error {
    io::Error::other("the server does not answer like PostgreSQL")
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.early.is_empty()
            && let Some(watch) = &mut self.watch
            && let Some(deadline) = watch.next_probe
        {
            match either!(&self.kind, stream => stream.read_until_deadline(buffer, Some(deadline)))
            {
                Err(error) if is_deadline(&error) => watch.probe_if_due()?,
                result => return result,
            }
        }
        if self.early.is_empty() {
            return either!(&mut self.kind, stream => stream.read(buffer));
        }
        let count = self.early.read(buffer)?;
        if self.early.is_empty() {
            self.early = VecDeque::new();
        }
        // These reads never park, so nothing else would let the carrier go.
        selvage_runtime::thread::yield_now();
        Ok(count)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.duplex {
            return either!(&self.kind, stream => stream.write_until_deadline(bytes, None));
        }
        loop {
            let deadline = Some(time::after(STALL));
            match either!(&self.kind, stream => stream.write_until_deadline(bytes, deadline)) {
                Err(error) if is_deadline(&error) => {}
                result => return result,
            }
            self.watch.iter_mut().try_for_each(Watch::probe_if_due)?;
            let mut chunk = vec![0; 4 * CHUNK];
            while let Ok(count @ 1..) = either!(&self.kind, stream => stream.try_read(&mut chunk)) {
                self.early.extend(&chunk[..count]);
                selvage_runtime::thread::yield_now();
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
