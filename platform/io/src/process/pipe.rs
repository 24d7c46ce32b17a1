use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Stdio;

use selvage_runtime::lowlevel::{Fd, Interest};

use crate::grace::{self, Sink};

/// Creates a pipe.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// let (reader, writer) = selvage::process::pipe()?;
/// selvage::process::Command::new("echo").arg("hello").stdout(writer.into_stdio()?).status()?;
/// assert_eq!(std::io::read_to_string(reader)?, "hello\n");
/// # anyhow::Ok(())
/// ```
pub fn pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    Ok((PipeReader::new(reader)?, PipeWriter::new(writer)?))
}

/// The end of a pipe that reads. It parks while the pipe is empty and has a writer.
#[derive(Debug)]
pub struct PipeReader(Fd);

/// The end of a pipe that writes. It parks while the pipe is full.
#[derive(Debug)]
pub struct PipeWriter(Fd);

macro_rules! pipe_end {
    ($type:ident, $trait:ident) => {
        impl $type {
            /// `end` must be ours alone, since its flags change.
            pub(super) fn new(end: impl Into<OwnedFd>) -> io::Result<Self> {
                let end = end.into();
                rustix::io::ioctl_fionbio(&end, true)?;
                Ok(Self(Fd::new(end)))
            }

            /// Readies this end to be a child's standard stream, which programs expect to block.
            pub fn into_stdio(self) -> io::Result<Stdio> {
                let end = self.0.as_fd().try_clone_to_owned()?;
                rustix::io::ioctl_fionbio(&end, false)?;
                Ok(end.into())
            }
        }

        impl_as_fd!($type, this => this.0);
        forward_to_ref!($trait for $type);
    };
}

pipe_end!(PipeReader, Read);
pipe_end!(PipeWriter, Write);

impl Read for &PipeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = |fd: BorrowedFd<'_>| Ok(rustix::io::read(fd, &mut *buffer)?);
        self.0.io(Interest::Read, None, read)
    }
}

impl Sink for &PipeWriter {
    fn id(&self) -> usize {
        std::os::fd::AsRawFd::as_raw_fd(*self) as usize
    }

    fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let write = |fd: BorrowedFd<'_>| Ok(rustix::io::write(fd, bytes)?);
        self.0.io(Interest::Write, None, write)
    }

    fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(&self.0, bytes)?)
    }
}

impl Write for &PipeWriter {
    write_to_sink!();

    fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        grace::write_first(self, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
