//! The part of a request's body that is held for whoever reads it next.

use super::{BATCH, BodyError};
use crate::Problem;

/// Middleware that streams more than this is taken to be the body's only reader.
const MAX_STREAMED: usize = 16 * 1024 * 1024;

/// Whose turn it is to read.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Reader {
    #[default]
    Middleware,
    Handler,
}

/// Its allocation serves every small body of a connection.
#[derive(Default)]
pub(crate) struct Kept {
    pub(super) bytes: Vec<u8>,
    reader: Reader,
    /// How many of `bytes` this reader has streamed.
    position: usize,
    /// Some of the body was streamed and not kept.
    has_gap: bool,
    /// The gap is an earlier reader's, so this one cannot have the body.
    is_lost: bool,
}

impl Kept {
    /// Starts the body again for another reader.
    #[inline]
    pub(crate) fn hand_to(&mut self, reader: Reader) {
        (self.reader, self.position, self.is_lost) = (reader, 0, self.has_gap);
    }

    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        &self.bytes[self.position..]
    }

    /// Whether it has all that has been read.
    pub(super) fn is_whole(&self) -> bool {
        !self.has_gap && !self.bytes.is_empty()
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), BodyError> {
        if self.is_lost {
            tracing::error!("a request's body was streamed away and cannot be read again");
            return Err(BodyError::Refused(Problem::internal()));
        }
        Ok(())
    }

    /// Streams kept bytes, and returns how many.
    pub(super) fn replay(&mut self, buffer: &mut [u8]) -> usize {
        let len = self.unread().len().min(buffer.len());
        buffer[..len].copy_from_slice(&self.unread()[..len]);
        self.position += len;
        len
    }

    /// Notes bytes that the reader has streamed from the connection.
    pub(super) fn record(&mut self, part: &[u8]) {
        self.has_gap |= self.reader == Reader::Handler || self.position + part.len() > MAX_STREAMED;
        if !self.has_gap {
            self.bytes.extend_from_slice(part);
            self.position += part.len();
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.bytes.capacity() > BATCH {
            self.bytes = Vec::new();
        }
        self.bytes.clear();
        (self.position, self.has_gap, self.is_lost) = Default::default();
    }
}
