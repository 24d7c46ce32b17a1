//! File operations on io_uring.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::lowlevel::file::Ring;
//! use std::os::fd::AsFd;
//!
//! let zeros = std::fs::File::open("/dev/zero")?;
//! let count = selvage::run(|| match Ring::current() {
//!     Some(ring) => Ok(ring.read(zeros.as_fd(), &mut [1; 8], None)?),
//!     None => Ok(selvage::offload(|| std::io::Read::read(&mut &zeros, &mut [1; 8]))??),
//! })?;
//! assert_eq!(count, 8);
//! # anyhow::Ok(())
//! ```

// Every entry points only at its function's arguments and locals. `submit` does not return until the
// kernel has let go of them, cancelled or not; that is the whole safety argument.

use std::ffi::CString;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use io_uring::squeue::{Entry, Flags};
use io_uring::{opcode, types};
use rustix::fs::{AtFlags, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{ReadWriteFlags, preadv2};

use crate::cancel;
use crate::core::carrier;
use crate::core::driver::{Driver, FileRing, length};

const HERE: types::Fd = types::Fd(libc::AT_FDCWD);

/// How much of a file [`Ring::sync`] makes durable.
#[derive(Clone, Copy, Debug)]
pub enum Durability {
    /// The contents and all metadata.
    All,
    /// The contents, and the metadata needed to read them back.
    Data,
}

/// The process's ring for files. Each call may park, and is cancellable.
#[derive(Clone, Copy)]
pub struct Ring(&'static FileRing);

impl Ring {
    /// It is `None` on epoll, under virtual time, and on a thread that is not virtual.
    pub fn current() -> Option<Self> {
        let runtime = carrier::home()?.scheduler;
        let has_ring = runtime.driver == Driver::IoUring && runtime.virtual_time.is_none();
        has_ring.then(FileRing::get)?.map(Self)
    }

    /// Opens `path`, close-on-exec.
    pub fn open(self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
        let (path, flags) = (c_path(path)?, flags | OFlags::CLOEXEC);
        let entry = opcode::OpenAt::new(HERE, path.as_ptr()).flags(flags.bits() as i32);
        // Without ASYNC the kernel first tries O_NONBLOCK, and a FIFO opens before it has a writer.
        let entry = entry.mode(mode.bits()).build().flags(Flags::ASYNC);
        // SAFETY: see the top of this file.
        let fd = unsafe { self.submit(entry, "file open") }?;
        // SAFETY: a successful open returns a new descriptor that nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }

    /// Reads at `offset`, or at the file's position, which the ring does not lock.
    pub fn read(
        self,
        file: BorrowedFd<'_>,
        buffer: &mut [u8],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        cancel::check()?;
        let offset = ring_offset(offset)?;
        // What is in the page cache is not worth a trip to the ring's OS thread.
        carrier::spend_budget();
        let whole = &mut [IoSliceMut::new(buffer)];
        if let Ok(count) = preadv2(file, whole, offset, ReadWriteFlags::NOWAIT) {
            return Ok(count);
        }
        let entry = opcode::Read::new(ring_fd(file), buffer.as_mut_ptr(), length(buffer));
        let entry = entry.offset(offset).build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file read") }.map(|read| read as usize)
    }

    /// Writes at `offset`, or at the file's position, which the ring does not lock.
    pub fn write(
        self,
        file: BorrowedFd<'_>,
        bytes: &[u8],
        offset: Option<u64>,
    ) -> io::Result<usize> {
        let entry = opcode::Write::new(ring_fd(file), bytes.as_ptr(), length(bytes));
        let entry = entry.offset(ring_offset(offset)?).build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file write") }.map(|written| written as usize)
    }

    /// Waits until the file has reached its device.
    pub fn sync(self, file: BorrowedFd<'_>, durability: Durability) -> io::Result<()> {
        let flags = match durability {
            Durability::All => types::FsyncFlags::empty(),
            Durability::Data => types::FsyncFlags::DATASYNC,
        };
        let entry = opcode::Fsync::new(ring_fd(file)).flags(flags).build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file sync") }.map(drop)
    }

    /// Describes `path`, relative to `base`, as `statx` does.
    pub fn stat(
        self,
        base: BorrowedFd<'_>,
        path: &Path,
        flags: AtFlags,
        wanted: StatxFlags,
    ) -> io::Result<Statx> {
        let path = c_path(path)?;
        const { assert!(size_of::<Statx>() == 256, "the kernel's struct statx") };
        let mut stat = MaybeUninit::<Statx>::zeroed();
        let entry = opcode::Statx::new(ring_fd(base), path.as_ptr(), stat.as_mut_ptr().cast());
        let entry = entry.flags(flags.bits() as i32).mask(wanted.bits()).build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file metadata") }?;
        // SAFETY: `Statx` is the kernel's layout, all integers, and started out zeroed.
        Ok(unsafe { stat.assume_init() })
    }

    /// Renames `from`, replacing `to`.
    pub fn rename(self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (c_path(from)?, c_path(to)?);
        let entry = opcode::RenameAt::new(HERE, from.as_ptr(), HERE, to.as_ptr()).build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file rename") }.map(drop)
    }

    /// Removes a file or, with [`AtFlags::REMOVEDIR`], an empty directory.
    pub fn remove(self, path: &Path, flags: AtFlags) -> io::Result<()> {
        let path = c_path(path)?;
        let entry = opcode::UnlinkAt::new(HERE, path.as_ptr())
            .flags(flags.bits() as i32)
            .build();
        // SAFETY: see the top of this file.
        unsafe { self.submit(entry, "file remove") }.map(drop)
    }

    /// # Safety
    ///
    /// All that `entry` names stays valid until this returns.
    unsafe fn submit(self, entry: Entry, on: &'static str) -> io::Result<u32> {
        cancel::check()?;
        // SAFETY: by the caller's promise.
        unsafe { crate::core::io::submit(self.0, entry, on) }
    }
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ring").finish_non_exhaustive()
    }
}

fn c_path(path: &Path) -> io::Result<CString> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, "the path contains a NUL byte"))
}

fn ring_fd(fd: BorrowedFd<'_>) -> types::Fd {
    types::Fd(fd.as_raw_fd())
}

/// The ring spells "the file's position" as -1, so a caller's offset must not.
fn ring_offset(offset: Option<u64>) -> io::Result<u64> {
    match offset {
        None => Ok(u64::MAX),
        Some(offset) if i64::try_from(offset).is_ok() => Ok(offset),
        Some(_) => Err(rustix::io::Errno::INVAL.into()),
    }
}
