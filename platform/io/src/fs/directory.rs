use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use selvage_runtime::{Cancelled, cancel};

use super::{FileType, Metadata};
use crate::blocking::on_pool;

/// Entries fetched for each trip to the pool.
const BATCH: usize = 256;

/// Lists a directory, in no particular order and without `.` and `..`.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// # let directory = tempfile::tempdir()?;
/// selvage::fs::write(directory.path().join("stock.csv"), "")?;
/// let entry = selvage::fs::read_dir(&directory)?.next().unwrap()?;
/// assert_eq!(entry.file_name(), "stock.csv");
/// # anyhow::Ok(())
/// ```
pub fn read_dir(path: impl AsRef<Path>) -> io::Result<ReadDir> {
    let path = path.as_ref();
    on_pool(|| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::open(path, flags, Mode::empty())?;
        let stream = Some(Dir::new(fd.try_clone()?)?);
        let path = path.to_owned();
        let mut entries = ReadDir {
            parent: Arc::new(Parent { fd, path }),
            stream,
            fetched: VecDeque::new(),
            cancelled: None,
        };
        entries.fetch()?;
        Ok(entries)
    })
}

/// The iterator of [`read_dir`]. It parks now and then, and ends after an error.
#[derive(Debug)]
pub struct ReadDir {
    parent: Arc<Parent>,
    stream: Option<Dir>,
    fetched: VecDeque<DirEntry>,
    /// What ended the listing early.
    cancelled: Option<Cancelled>,
}

#[derive(Debug)]
struct Parent {
    fd: OwnedFd,
    path: PathBuf,
}

impl ReadDir {
    /// Blocks.
    fn fetch(&mut self) -> io::Result<()> {
        while self.fetched.len() < BATCH {
            let Some(entry) = self.stream.as_mut().and_then(Dir::read).transpose()? else {
                self.stream = None;
                break;
            };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.fetched.push_back(DirEntry {
                    parent: Arc::clone(&self.parent),
                    name: name.to_owned(),
                    kind: entry.file_type(),
                });
            }
        }
        Ok(())
    }
}

impl Iterator for ReadDir {
    type Item = io::Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(cancelled) = self.cancelled {
            // The caller has skipped the error.
            cancel::mark_incomplete(cancelled);
        }
        if self.fetched.is_empty()
            && self.stream.is_some()
            && let Err(error) = on_pool(|| self.fetch())
        {
            self.stream = None;
            self.fetched.clear();
            self.cancelled = Cancelled::find(&error);
            return Some(Err(error));
        }
        self.fetched.pop_front().map(Ok)
    }
}

/// One name in a directory.
#[derive(Debug)]
pub struct DirEntry {
    parent: Arc<Parent>,
    name: OsString,
    kind: rustix::fs::FileType,
}

impl DirEntry {
    /// The name alone.
    pub fn file_name(&self) -> OsString {
        self.name.clone()
    }

    /// The name, joined to the path that was listed.
    pub fn path(&self) -> PathBuf {
        self.parent.path.join(&self.name)
    }

    /// Describes the entry itself, even if it is a symbolic link. Parks.
    pub fn metadata(&self) -> io::Result<Metadata> {
        let directory = self.parent.fd.as_fd();
        Metadata::of(directory, self.name.as_ref(), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// What kind of file the entry is. Parks only if the file system's listing does not say.
    pub fn file_type(&self) -> io::Result<FileType> {
        match self.kind {
            rustix::fs::FileType::Unknown => Ok(self.metadata()?.file_type()),
            kind => Ok(FileType(kind)),
        }
    }
}
