//! `COPY` to and from the client.
//!
//! It runs in a portal whose Sync is held back. So nothing is committed until all the data has
//! gone, and a pooler sees one exchange.

use std::io::{self, Read, Write};

use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend::{self, CopyData};
use selvage_runtime::cancel;

use super::link::{Link, unsendable};
use super::reply;
use crate::{Error, ErrorKind, Result};

const CHUNK: usize = 64 * 1024;

impl Link {
    /// Sends all of `data` to the `COPY … FROM STDIN` that has been flushed.
    pub(super) fn copy_in(&mut self, data: &mut dyn Read) -> Result<u64> {
        if !matches!(self.await_copy()?, Message::CopyInResponse(_)) {
            return Err(self.wrong_kind("COPY … FROM STDIN"));
        }
        // From here on, only `CopyDone` or `CopyFail` gives the session back.
        self.is_copying = true;
        let sent = self.send_all(data);
        self.is_copying = false;
        self.check()?;
        if let Err(cause) = sent {
            frontend::copy_fail("the client gave up", self.output()).map_err(unsendable)?;
            self.may_commit = false;
            let _ = self.drain();
            return Err(cause);
        }
        frontend::copy_done(self.output());
        self.sync();
        self.count_rows()
    }

    fn send_all(&mut self, data: &mut dyn Read) -> Result<()> {
        let mut chunk = vec![0; CHUNK];
        // After a bad row the server throws the rest away.
        while !self.has_failed()? {
            cancel::check()?;
            let count = match data.read(&mut chunk) {
                Ok(0) => return Ok(cancel::check()?),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map_err(|cause| outside("cannot read the data for COPY", &cause))?,
            };
            let message = CopyData::new(&chunk[..count]).map_err(unsendable)?;
            message.write(self.output());
            self.send()?;
        }
        Ok(())
    }

    /// Writes to `data` all that the `COPY … TO STDOUT` that has been flushed gives.
    pub(super) fn copy_out(&mut self, data: &mut dyn Write) -> Result<u64> {
        if !matches!(self.await_copy()?, Message::CopyOutResponse(_)) {
            return Err(self.wrong_kind("COPY … TO STDOUT"));
        }
        let failed = |cause| outside("cannot write the data from COPY", &cause);
        let mut data = io::BufWriter::with_capacity(CHUNK, data);
        self.is_copying = true;
        let copied = loop {
            let written = match self.next() {
                Ok(Some(Message::CopyData(row))) => data.write_all(row.data()).map_err(failed),
                Ok(Some(Message::CopyDone)) => break data.flush().map_err(failed),
                Ok(_) => break Err(self.lose(&reply::out_of_turn())),
                Err(error) => break Err(error),
            };
            if let Err(error) = written.and_then(|()| Ok(cancel::check()?)) {
                break Err(error);
            }
        };
        self.is_copying = false;
        // Dropping it would write again to a writer that has failed.
        drop(data.into_parts());
        match copied {
            Ok(()) => self.sync(),
            Err(error) if self.is_ready() => return Err(error),
            // The protocol has no way to decline the rest.
            Err(error) => return Err(self.end(error)),
        }
        self.count_rows()
    }

    /// Reads up to the server's answer to the statement, past those that began its transaction.
    fn await_copy(&mut self) -> Result<Message> {
        self.expects_copy = true;
        let answer = loop {
            match self.next() {
                Ok(Some(Message::ParseComplete | Message::BindComplete)) => {}
                Ok(Some(Message::CommandComplete(body)))
                    if matches!(body.tag(), Ok("BEGIN" | "SET")) => {}
                Ok(Some(message)) => break Ok(message),
                Ok(None) => break Err(self.lose(&reply::out_of_turn())),
                Err(error) => break Err(error),
            }
        };
        self.expects_copy = false;
        answer
    }

    /// Ending the session undoes whatever the statement did.
    fn wrong_kind(&mut self, wanted: &str) -> Error {
        let message = format!("the statement must be a {wanted}");
        self.end(Error::new(ErrorKind::Unsupported, message))
    }

    fn count_rows(&mut self) -> Result<u64> {
        let mut rows = 0;
        while let Some(message) = self.next()? {
            if let Message::CommandComplete(body) = message {
                rows = body.tag().map_or(0, reply::affected);
            }
        }
        Ok(rows)
    }
}

/// A failure of the caller's reader or writer.
fn outside(context: &str, cause: &io::Error) -> Error {
    match cause
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<Error>())
    {
        Some(error) => error.clone(),
        None => Error::caused(ErrorKind::Io, context, cause),
    }
}
