//! Bytes received and not yet used.

use std::io;
use std::time::Instant;

use crate::transport::Transport;

const INITIAL: usize = 2048;
/// A buffer that reads keep filling grows to this, and beyond only to hold a long head.
const BULK: usize = 32 * 1024;

#[derive(Default)]
pub(crate) struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub(crate) fn consume(&mut self, len: usize) {
        self.start += len;
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.buffer.len()
    }

    /// Frees all the memory that the unused bytes do not need.
    pub(crate) fn shrink(&mut self) {
        self.buffer = self.bytes().to_vec();
        (self.start, self.end) = (0, self.buffer.len());
    }

    /// Reads once. Zero means that the peer has finished sending.
    #[inline]
    pub(crate) fn fill(&mut self, transport: &mut Transport, by: Instant) -> io::Result<usize> {
        if self.end == self.buffer.len() {
            self.make_room();
        } else if self.is_empty() {
            (self.start, self.end) = (0, 0);
        }
        let len = transport.read(&mut self.buffer[self.end..], Some(by))?;
        self.end += len;
        Ok(len)
    }

    #[cold]
    fn make_room(&mut self) {
        self.buffer.copy_within(self.start.., 0);
        (self.start, self.end) = (0, self.end - self.start);
        let size = self.buffer.len();
        if size < BULK || self.end == size {
            self.buffer.resize(INITIAL.max(size * 2), 0);
        }
    }
}
