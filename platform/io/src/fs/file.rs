use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{AtFlags, FileType};
use selvage_runtime::cancel::{self, Cancelled};
use selvage_runtime::lowlevel::file::Durability;
use selvage_runtime::sync::{Mutex, MutexGuard};

use super::{Metadata, OpenOptions, Permissions, calls};
use crate::blocking::on_pool;
use crate::grace::{self, Sink, WriteWith};

/// An open file. The [module](super) has an example.
///
/// Every read and write parks, so buffer small ones. Threads that share a file share its position,
/// and take turns; [`read_at`](Self::read_at) and [`write_at`](Self::write_at) run side by side.
#[derive(Debug)]
pub struct File(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    file: std::fs::File,
    /// `read` and `write` lock the position in the kernel, but io_uring does not.
    position: Mutex<()>,
}

impl File {
    /// Opens a file to read it.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().read(true).open(path)
    }

    /// Opens a file to write it, creating or emptying it.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options()
            .write(true)
            .create(true)
            .truncate(true)
            .open(path)
    }

    /// Creates a file to read and write, and fails if it exists.
    pub fn create_new(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)
    }

    /// The same as [`OpenOptions::new`].
    pub fn options() -> OpenOptions {
        OpenOptions::new()
    }

    /// Takes over one of `std`'s files.
    pub fn from_std(file: std::fs::File) -> Self {
        let position = Mutex::new(());
        Self(Arc::new(Shared { file, position }))
    }

    /// Returns another handle to this file and its position.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(Arc::clone(&self.0)))
    }

    /// Reads at `offset`, leaving the position alone.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        calls::read(self.as_fd(), buffer, Some(offset))
    }

    /// Writes at `offset`, leaving the position alone.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        calls::write(self.as_fd(), bytes, Some(offset))
    }

    /// Fills `buffer` from `offset`. If it fails, part may have been filled.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        At { file: self, offset }.read_exact(buffer)
    }

    /// Writes all of `bytes` at `offset`. If it fails, part may have been written.
    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let write = |rest: &[u8]| self.write_at(rest, offset + (bytes.len() - rest.len()) as u64);
        WriteWith(write).write_all(bytes)
    }

    /// Parks until the contents and metadata have reached the device.
    pub fn sync_all(&self) -> io::Result<()> {
        calls::sync(self.as_fd(), Durability::All)
    }

    /// Parks until the contents have reached the device.
    pub fn sync_data(&self) -> io::Result<()> {
        calls::sync(self.as_fd(), Durability::Data)
    }

    /// Cuts the file to `length`, or extends it with zeros.
    pub fn set_len(&self, length: u64) -> io::Result<()> {
        on_pool(|| self.0.file.set_len(length))
    }

    /// Sets the file's permissions.
    pub fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        on_pool(|| self.0.file.set_permissions(permissions))
    }

    /// Describes the file.
    pub fn metadata(&self) -> io::Result<Metadata> {
        Metadata::of(self.as_fd(), Path::new(""), AtFlags::EMPTY_PATH)
    }

    /// Writes all of `bytes`. Only a wait for a pipe or terminal can be cancelled.
    pub(super) fn write_whole(mut self: &Self, bytes: &[u8]) -> io::Result<()> {
        let write = |bytes: &[u8]| match self.write_cancellable(bytes) {
            Err(error) if Cancelled::find(&error).is_some() && self.is_seekable() => {
                self.write_now(bytes)
            }
            written => written,
        };
        WriteWith(write).write_all(bytes)
    }

    fn lock_position(&self) -> io::Result<Option<MutexGuard<'_, ()>>> {
        match self.0.position.try_lock() {
            // A pipe or terminal has no position, and its writer must not wait for its reader.
            None if self.is_seekable() => Ok(Some(self.0.position.lock_cancellable()?)),
            guard => Ok(guard),
        }
    }

    /// Asks by file type, because `lseek` would wait for a read in progress.
    fn is_seekable(&self) -> bool {
        let kind = rustix::fs::fstat(self).map(|stat| FileType::from_raw_mode(stat.st_mode));
        matches!(kind, Ok(FileType::RegularFile | FileType::BlockDevice))
    }
}

impl_as_fd!(File, this => this.0.file);

impl Read for &File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _position = self.lock_position()?;
        calls::read(self.as_fd(), buffer, None)
    }

    // `std`'s version starts with tiny reads, and each one here is a park.
    fn read_to_end(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        const FIRST: usize = 16 << 10;
        const LARGEST: usize = 4 << 20;
        let (start, mut end) = (bytes.len(), bytes.len());
        let result = loop {
            if end == bytes.len() {
                let more = (3 * (end - start)).clamp(FIRST, LARGEST);
                if bytes.try_reserve(more).is_err() {
                    break Err(ErrorKind::OutOfMemory.into());
                }
                bytes.resize(end + more, 0);
            }
            match self.read(&mut bytes[end..]) {
                Ok(0) => break Ok(end - start),
                Ok(read) => end += read,
                Err(error) => break Err(error),
            }
        };
        bytes.truncate(end);
        result
    }
}

impl Sink for &File {
    fn id(&self) -> usize {
        std::os::fd::AsRawFd::as_raw_fd(*self) as usize
    }

    fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _position = self.lock_position()?;
        calls::write(self.as_fd(), bytes, None)
    }

    fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_seekable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        // A disk is no peer, so it is awaited. An unwinding thread cannot park, and blocks instead.
        let parked = cancel::shield(Duration::MAX, || self.write_cancellable(bytes));
        grace::unless_stalled(parked).unwrap_or_else(|| (&self.0.file).write(bytes))
    }
}

impl Write for &File {
    write_to_sink!();

    fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        grace::write_first(self, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let _position = self.lock_position()?;
        match to {
            // Only this one needs the file's length, which a network file system must fetch.
            SeekFrom::End(_) => on_pool(|| (&self.0.file).seek(to)),
            _ => (&self.0.file).seek(to),
        }
    }
}

impl Read for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }

    fn read_to_end(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        (&*self).read_to_end(bytes)
    }
}

forward_to_ref!(Write for File);

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (&*self).seek(to)
    }
}

/// A private position in a file.
struct At<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}
