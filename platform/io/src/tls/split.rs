//! The two halves of a TLS stream.
//!
//! The session's lock is never held across a park. Each half keeps its own ciphertext, so a reader
//! that waits for the peer does not hold up the writer, nor a stalled writer the reader. What the
//! session owes the peer after a read, such as a key update, goes out with the next write.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::sync::Arc;

use rustls::Connection;
use selvage_runtime::sync::Mutex;

use super::invalid_data;
use crate::net::TcpStream;

/// A little over the largest record.
const READ_BUFFER: usize = 18 << 10;

#[derive(Debug)]
struct Shared<S> {
    session: Mutex<Connection>,
    transport: S,
}

pub(super) fn split<S>(session: Connection, transport: S) -> (TlsReader<S>, TlsWriter<S>)
where
    for<'a> &'a S: Read,
{
    let shared = Arc::new(Shared {
        session: Mutex::new(session),
        transport,
    });
    let incoming = BufReader::with_capacity(READ_BUFFER, Incoming(Arc::clone(&shared)));
    let reader = TlsReader {
        shared: Arc::clone(&shared),
        incoming,
    };
    (
        reader,
        TlsWriter {
            shared,
            outgoing: Vec::new(),
            sent: 0,
        },
    )
}

#[derive(Debug)]
struct Incoming<S>(Arc<Shared<S>>);

impl<S> Read for Incoming<S>
where
    for<'a> &'a S: Read,
{
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0.transport).read(buffer)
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

/// The half of [`TlsStream::split`](super::TlsStream::split) that writes.
#[derive(Debug)]
pub struct TlsWriter<S = TcpStream> {
    shared: Arc<Shared<S>>,
    outgoing: Vec<u8>,
    sent: usize,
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
}

impl<S> Write for TlsWriter<S>
where
    for<'a> &'a S: Write,
{
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        selvage_runtime::cancel::check()?;
        self.flush()?;
        let accepted = self.shared.session.lock().writer().write(bytes)?;
        // As for the whole stream, a failure now belongs to the next call.
        let _ = self.flush();
        Ok(accepted)
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut session = self.shared.session.lock();
        while session.wants_write() {
            session.write_tls(&mut self.outgoing)?;
        }
        drop(session);
        let mut transport = &self.shared.transport;
        while self.sent < self.outgoing.len() {
            match transport.write(&self.outgoing[self.sent..])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => self.sent += written,
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        transport.flush()
    }
}
