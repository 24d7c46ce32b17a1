//! File operations: on the carrier's ring if it has one, and otherwise on the Files pool.
//!
//! Every entry points only at its function's arguments and locals. `driver::submit` does not return
//! until the kernel has let go of them, cancelled or not; that is the whole safety argument.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use io_uring::squeue::Flags;
use io_uring::{opcode, types};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Statx, StatxFlags};

use super::{Pool, offload_on};
use crate::driver::{has_ring, submit};

const HERE: types::Fd = types::Fd(libc::AT_FDCWD);

/// How much of a file [`sync`] makes durable.
#[derive(Clone, Copy, Debug)]
pub enum Durability {
    /// The contents and all metadata.
    All,
    /// The contents, and the metadata needed to read them back.
    Data,
}

/// Opens `path`, close-on-exec.
pub fn open(path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let (path, flags) = (c_path(path)?, flags | OFlags::CLOEXEC);
    if !has_ring() {
        return on_pool(|| rustix::fs::open(&path, flags, mode));
    }
    let entry = opcode::OpenAt::new(HERE, path.as_ptr()).flags(flags.bits() as i32);
    // Without ASYNC the kernel first tries O_NONBLOCK, and a FIFO opens before it has a writer.
    let entry = entry.mode(mode.bits()).build().flags(Flags::ASYNC);
    // SAFETY: see the module header.
    let fd = unsafe { submit(entry, "file open", None) }?;
    // SAFETY: a successful open returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Reads at `offset`, or at the file's position, which the ring does not lock.
pub fn read(file: BorrowedFd<'_>, buffer: &mut [u8], offset: Option<u64>) -> io::Result<usize> {
    if !has_ring() {
        return on_pool(|| match offset {
            Some(offset) => rustix::io::pread(file, &mut *buffer, offset),
            None => rustix::io::read(file, &mut *buffer),
        });
    }
    let entry = opcode::Read::new(ring_fd(file), buffer.as_mut_ptr(), ring_len(buffer));
    let entry = entry.offset(ring_offset(offset)?).build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file read", None) }.map(|read| read as usize)
}

/// Writes at `offset`, or at the file's position, which the ring does not lock.
pub fn write(file: BorrowedFd<'_>, bytes: &[u8], offset: Option<u64>) -> io::Result<usize> {
    if !has_ring() {
        return on_pool(|| match offset {
            Some(offset) => rustix::io::pwrite(file, bytes, offset),
            None => rustix::io::write(file, bytes),
        });
    }
    let entry = opcode::Write::new(ring_fd(file), bytes.as_ptr(), ring_len(bytes));
    let entry = entry.offset(ring_offset(offset)?).build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file write", None) }.map(|written| written as usize)
}

/// Waits until the file has reached its device.
pub fn sync(file: BorrowedFd<'_>, durability: Durability) -> io::Result<()> {
    if !has_ring() {
        return on_pool(|| match durability {
            Durability::All => rustix::fs::fsync(file),
            Durability::Data => rustix::fs::fdatasync(file),
        });
    }
    let flags = match durability {
        Durability::All => types::FsyncFlags::empty(),
        Durability::Data => types::FsyncFlags::DATASYNC,
    };
    let entry = opcode::Fsync::new(ring_fd(file)).flags(flags).build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file sync", None) }.map(drop)
}

/// Describes `path`, relative to `base`, as `statx` does.
pub fn stat(base: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> io::Result<Statx> {
    let (path, wanted) = (c_path(path)?, StatxFlags::BASIC_STATS | StatxFlags::BTIME);
    if !has_ring() {
        return on_pool(|| rustix::fs::statx(base, &path, flags, wanted));
    }
    const { assert!(size_of::<Statx>() == 256, "the kernel's struct statx") };
    let mut stat = MaybeUninit::<Statx>::zeroed();
    let entry = opcode::Statx::new(ring_fd(base), path.as_ptr(), stat.as_mut_ptr().cast());
    let entry = entry.flags(flags.bits() as i32).mask(wanted.bits()).build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file metadata", None) }?;
    // SAFETY: `Statx` is the kernel's layout, all integers, and started out zeroed.
    Ok(unsafe { stat.assume_init() })
}

/// Renames `from`, replacing `to`.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let (from, to) = (c_path(from)?, c_path(to)?);
    if !has_ring() {
        return on_pool(|| rustix::fs::rename(&from, &to));
    }
    let entry = opcode::RenameAt::new(HERE, from.as_ptr(), HERE, to.as_ptr()).build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file rename", None) }.map(drop)
}

/// Removes a file or, with [`AtFlags::REMOVEDIR`], an empty directory.
pub fn remove(path: &Path, flags: AtFlags) -> io::Result<()> {
    let path = c_path(path)?;
    if !has_ring() {
        return on_pool(|| rustix::fs::unlinkat(CWD, &path, flags));
    }
    let entry = opcode::UnlinkAt::new(HERE, path.as_ptr())
        .flags(flags.bits() as i32)
        .build();
    // SAFETY: see the module header.
    unsafe { submit(entry, "file remove", None) }.map(drop)
}

fn on_pool<T: Send>(call: impl FnMut() -> rustix::io::Result<T> + Send) -> io::Result<T> {
    Ok(offload_on(Pool::Files, || {
        rustix::io::retry_on_intr(call)
    })??)
}

fn c_path(path: &Path) -> io::Result<CString> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, "the path contains a NUL byte"))
}

fn ring_fd(fd: BorrowedFd<'_>) -> types::Fd {
    types::Fd(fd.as_raw_fd())
}

/// The kernel moves less than 2 GiB in one call anyway.
fn ring_len(bytes: &[u8]) -> u32 {
    bytes.len().min(i32::MAX as usize) as u32
}

/// The ring spells "the file's position" as -1, so a caller's offset must not.
fn ring_offset(offset: Option<u64>) -> io::Result<u64> {
    match offset {
        None => Ok(u64::MAX),
        Some(offset) if i64::try_from(offset).is_ok() => Ok(offset),
        Some(_) => Err(rustix::io::Errno::INVAL.into()),
    }
}
