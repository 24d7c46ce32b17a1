//! File operations: on the thread's ring if it has one, and otherwise on the Files pool.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Statx, StatxFlags};
use selvage_runtime::lowlevel::file::{Durability, Ring};

pub(super) fn open(path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    match Ring::current() {
        Some(ring) => ring.open(path, flags, mode),
        None => on_pool(|| rustix::fs::open(path, flags | OFlags::CLOEXEC, mode)),
    }
}

pub(super) fn read(file: BorrowedFd<'_>, buffer: &mut [u8], at: Option<u64>) -> io::Result<usize> {
    match (Ring::current(), at) {
        (Some(ring), _) => ring.read(file, buffer, at),
        (None, Some(at)) => on_pool(|| rustix::io::pread(file, &mut *buffer, at)),
        (None, None) => on_pool(|| rustix::io::read(file, &mut *buffer)),
    }
}

pub(super) fn write(file: BorrowedFd<'_>, bytes: &[u8], at: Option<u64>) -> io::Result<usize> {
    match (Ring::current(), at) {
        (Some(ring), _) => ring.write(file, bytes, at),
        (None, Some(at)) => on_pool(|| rustix::io::pwrite(file, bytes, at)),
        (None, None) => on_pool(|| rustix::io::write(file, bytes)),
    }
}

pub(super) fn sync(file: BorrowedFd<'_>, durability: Durability) -> io::Result<()> {
    match (Ring::current(), durability) {
        (Some(ring), _) => ring.sync(file, durability),
        (None, Durability::All) => on_pool(|| rustix::fs::fsync(file)),
        (None, Durability::Data) => on_pool(|| rustix::fs::fdatasync(file)),
    }
}

pub(super) fn stat(base: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> io::Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    match Ring::current() {
        Some(ring) => ring.stat(base, path, flags, wanted),
        None => on_pool(|| rustix::fs::statx(base, path, flags, wanted)),
    }
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match Ring::current() {
        Some(ring) => ring.rename(from, to),
        None => on_pool(|| rustix::fs::rename(from, to)),
    }
}

pub(super) fn remove(path: &Path, flags: AtFlags) -> io::Result<()> {
    match Ring::current() {
        Some(ring) => ring.remove(path, flags),
        None => on_pool(|| rustix::fs::unlinkat(CWD, path, flags)),
    }
}

fn on_pool<T: Send>(call: impl FnMut() -> rustix::io::Result<T> + Send) -> io::Result<T> {
    crate::blocking::on_pool(|| Ok(rustix::io::retry_on_intr(call)?))
}
