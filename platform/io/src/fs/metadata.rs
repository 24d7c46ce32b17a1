use std::os::fd::BorrowedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use rustix::fs::{AtFlags, Statx, StatxFlags, StatxTimestamp};

use super::{Permissions, calls};

/// What the file system knows about a file. None of its methods parks.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// assert!(selvage::fs::metadata("/")?.is_dir());
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Metadata(Statx);

impl Metadata {
    pub(super) fn of(base: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> io::Result<Self> {
        calls::stat(base, path, flags).map(Self)
    }

    /// What kind of file it is.
    pub fn file_type(&self) -> FileType {
        FileType(rustix::fs::FileType::from_raw_mode(self.mode()))
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type().is_file()
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type().is_dir()
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.file_type().is_symlink()
    }

    /// Its length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "mirrors std")]
    pub fn len(&self) -> u64 {
        self.0.stx_size
    }

    /// Its permissions.
    pub fn permissions(&self) -> Permissions {
        Permissions::from_mode(self.mode())
    }

    /// When its contents last changed.
    pub fn modified(&self) -> io::Result<SystemTime> {
        self.time(StatxFlags::MTIME, self.0.stx_mtime)
    }

    /// When it was last read.
    pub fn accessed(&self) -> io::Result<SystemTime> {
        self.time(StatxFlags::ATIME, self.0.stx_atime)
    }

    /// When it was created, if the file system records that.
    pub fn created(&self) -> io::Result<SystemTime> {
        self.time(StatxFlags::BTIME, self.0.stx_btime)
    }

    /// Its type and permission bits.
    pub fn mode(&self) -> u32 {
        self.0.stx_mode.into()
    }

    /// Its owner.
    pub fn uid(&self) -> u32 {
        self.0.stx_uid
    }

    /// Its group.
    pub fn gid(&self) -> u32 {
        self.0.stx_gid
    }

    /// The device that holds it.
    pub fn dev(&self) -> u64 {
        rustix::fs::makedev(self.0.stx_dev_major, self.0.stx_dev_minor)
    }

    /// Its inode on that device.
    pub fn ino(&self) -> u64 {
        self.0.stx_ino
    }

    /// How many names it has.
    pub fn nlink(&self) -> u64 {
        self.0.stx_nlink.into()
    }

    fn time(&self, field: StatxFlags, stamp: StatxTimestamp) -> io::Result<SystemTime> {
        let seconds = Duration::from_secs(stamp.tv_sec.unsigned_abs());
        let whole = match stamp.tv_sec {
            0.. => SystemTime::UNIX_EPOCH.checked_add(seconds),
            _ => SystemTime::UNIX_EPOCH.checked_sub(seconds),
        };
        let missing = "the file system has no such time";
        whole
            .and_then(|whole| whole.checked_add(Duration::from_nanos(stamp.tv_nsec.into())))
            .filter(|_| self.0.stx_mask & field.bits() != 0)
            .ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, missing))
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metadata")
            .field("file_type", &self.file_type())
            .field("permissions", &self.permissions())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// A kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileType(pub(super) rustix::fs::FileType);

impl FileType {
    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.0.is_file()
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.0.is_dir()
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.0.is_symlink()
    }

    /// Whether it is a Unix socket.
    pub fn is_socket(&self) -> bool {
        self.0.is_socket()
    }

    /// Whether it is a named pipe.
    pub fn is_fifo(&self) -> bool {
        self.0.is_fifo()
    }
}
