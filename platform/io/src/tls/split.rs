//! The two halves of a TLS stream.
//!
//! The session's lock is never held across a park. Each half keeps its own ciphertext, so a reader
//! that waits for the peer does not hold up the writer, nor a stalled writer the reader. What the
//! session owes the peer after a read, such as a key update, goes out with the next write.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustls::Connection;
use selvage_runtime::sync::Mutex;

use super::{invalid_data, tickets};
use crate::grace::{self, Sink};
use crate::net::TcpStream;

/// A little over the largest record.
const READ_BUFFER: usize = 18 << 10;

#[derive(Debug)]
struct Shared<S> {
    session: Mutex<Connection>,
    transport: S,
    tickets_unread: AtomicBool,
    discard_tickets: fn(&S),
}

impl<S> Drop for Shared<S> {
    fn drop(&mut self) {
        if *self.tickets_unread.get_mut() {
            (self.discard_tickets)(&self.transport);
        }
    }
}

pub(super) fn split<S>(
    session: Connection,
    transport: S,
    tickets_unread: bool,
) -> (TlsReader<S>, TlsWriter<S>)
where
    for<'a> &'a S: Read + Write,
{
    let shared = Arc::new(Shared {
        session: Mutex::new(session),
        transport,
        tickets_unread: tickets_unread.into(),
        discard_tickets: |transport| tickets::discard(transport),
    });
    let incoming = BufReader::with_capacity(READ_BUFFER, Incoming(Arc::clone(&shared)));
    let reader = TlsReader {
        shared: Arc::clone(&shared),
        incoming,
    };
    let writer = TlsWriter {
        shared,
        outgoing: Vec::new(),
        sent: 0,
        on_drop: TlsWriter::send_late,
    };
    (reader, writer)
}

#[derive(Debug)]
struct Incoming<S>(Arc<Shared<S>>);

impl<S> Read for Incoming<S>
where
    for<'a> &'a S: Read,
{
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = (&self.0.transport).read(buffer);
        read.inspect(|_| self.0.tickets_unread.store(false, Relaxed))
    }
}

/// The half of [`TlsStream::split`](super::TlsStream::split) that reads.
#[derive(Debug)]
pub struct TlsReader<S = TcpStream> {
    shared: Arc<Shared<S>>,
    incoming: BufReader<Incoming<S>>,
}

impl<S> TlsReader<S> {
    /// The stream underneath, for its addresses and timeouts.
    pub fn get_ref(&self) -> &S {
        &self.shared.transport
    }
}

impl<S> Read for TlsReader<S>
where
    for<'a> &'a S: Read,
{
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.shared.session.lock().reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            let mut ciphertext = self.incoming.fill_buf()?;
            let mut session = self.shared.session.lock();
            let taken = session.read_tls(&mut ciphertext)?;
            self.incoming.consume(taken);
            session.process_new_packets().map_err(invalid_data)?;
        }
    }
}

/// The half of [`TlsStream::split`](super::TlsStream::split) that writes. It is dropped as the whole
/// stream is.
#[derive(Debug)]
pub struct TlsWriter<S = TcpStream> {
    shared: Arc<Shared<S>>,
    outgoing: Vec<u8>,
    sent: usize,
    /// `Drop` cannot ask that `&S` is a `Write`.
    on_drop: fn(&mut Self) -> io::Result<()>,
}

impl<S> TlsWriter<S>
where
    for<'a> &'a S: Write,
{
    /// The stream underneath, for its addresses and timeouts.
    pub fn get_ref(&self) -> &S {
        &self.shared.transport
    }

    /// Tells the peer that nothing more will be written, and flushes. Reading can go on.
    pub fn close(&mut self) -> io::Result<()> {
        self.shared.session.lock().send_close_notify();
        self.flush()
    }

    /// Sends with `write_vectored`, which a cancellation stops at once.
    fn send(&mut self) -> io::Result<()> {
        self.send_with(|mut transport, bytes| transport.write_vectored(&[IoSlice::new(bytes)]))
    }

    /// Sends with `write`, which has a grace after a cancellation.
    fn send_late(&mut self) -> io::Result<()> {
        self.send_with(|mut transport, bytes| transport.write(bytes))
    }

    fn send_with(&mut self, write: fn(&S, &[u8]) -> io::Result<usize>) -> io::Result<()> {
        let mut session = self.shared.session.lock();
        while session.wants_write() {
            session.write_tls(&mut self.outgoing)?;
        }
        drop(session);
        while self.sent < self.outgoing.len() {
            match write(&self.shared.transport, &self.outgoing[self.sent..])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => self.sent += written,
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        (&self.shared.transport).flush()
    }

    fn accept(&mut self, bytes: &[u8], send: fn(&mut Self) -> io::Result<()>) -> io::Result<usize> {
        send(self)?;
        let accepted = self.shared.session.lock().writer().write(bytes)?;
        // As for the whole stream, a failure now belongs to the next call.
        let _ = send(self);
        Ok(accepted)
    }
}

impl<S> Sink for TlsWriter<S>
where
    for<'a> &'a S: Write,
{
    fn id(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
        selvage_runtime::cancel::check()?;
        self.accept(bytes, Self::send)
    }

    fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.accept(bytes, Self::send_late)
    }
}

impl<S> Write for TlsWriter<S>
where
    for<'a> &'a S: Write,
{
    write_to_sink!();

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        grace::write_first(self, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send()
    }
}

impl<S> Drop for TlsWriter<S> {
    fn drop(&mut self) {
        // The session may hold bytes from before the split. Its lock is never held for long.
        if self.sent < self.outgoing.len() || self.shared.session.lock().wants_write() {
            grace::on_drop(|| (self.on_drop)(self));
        }
    }
}
