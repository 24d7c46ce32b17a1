//! Files and directories.
//!
//! Opening, reading, writing, syncing, metadata, renaming and removing go through the runtime's
//! io_uring. Everything else, and everything under epoll, runs on a pool of OS threads kept for
//! files. Either way the caller parks. An operation that the kernel cannot interrupt is awaited, and
//! its result returned, even if the thread is cancelled meanwhile.
//!
//! So under epoll, opening or reading a named pipe cannot be cancelled while it waits for the other
//! end.
//!
//! ```
//! # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
//! use selvage::fs::{self, File};
//! use std::io::Write;
//!
//! # let directory = tempfile::tempdir()?;
//! let (draft, report) = (directory.path().join("draft"), directory.path().join("report"));
//! let text = selvage::run(|| {
//!     let mut file = File::create(&draft)?;
//!     file.write_all(b"3 orders")?;
//!     file.sync_all()?;
//!     fs::rename(&draft, &report)?;
//!     Ok(fs::read_to_string(&report)?)
//! })?;
//! assert_eq!(text, "3 orders");
//! # anyhow::Ok(())
//! ```

mod calls;
mod directory;
mod file;
mod metadata;
mod options;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};

use crate::blocking::on_pool;
pub use directory::{DirEntry, ReadDir, read_dir};
pub use file::File;
pub use metadata::{FileType, Metadata};
pub use options::OpenOptions;
#[doc(no_inline)]
pub use std::fs::Permissions;

/// Reads a whole file.
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (&File::open(path)?).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a whole file of UTF-8.
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    String::from_utf8(read(path)?)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.utf8_error()))
}

/// Creates or replaces a file. A cancelled call has changed nothing: once the file is open, it finishes.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
    File::create(path)?.write_whole(contents.as_ref())
}

/// Describes what `path` leads to, following symbolic links.
pub fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    Metadata::of(CWD, path.as_ref(), AtFlags::empty())
}

/// Describes `path` itself, even if it is a symbolic link.
pub fn symlink_metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    Metadata::of(CWD, path.as_ref(), AtFlags::SYMLINK_NOFOLLOW)
}

/// Whether `path` leads to anything. Fails if that cannot be told.
pub fn exists(path: impl AsRef<Path>) -> io::Result<bool> {
    match metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|_| true),
    }
}

/// Renames a file or directory in one step, replacing `to`.
pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    calls::rename(from.as_ref(), to.as_ref())
}

/// Removes a file or symbolic link.
pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    calls::remove(path.as_ref(), AtFlags::empty())
}

/// Removes an empty directory.
pub fn remove_dir(path: impl AsRef<Path>) -> io::Result<()> {
    calls::remove(path.as_ref(), AtFlags::REMOVEDIR)
}

/// Sets the permissions of what `path` leads to.
pub fn set_permissions(path: impl AsRef<Path>, permissions: Permissions) -> io::Result<()> {
    let path = path.as_ref();
    on_pool(|| std::fs::set_permissions(path, permissions))
}

/// Declares functions of paths that are `std`'s, run on the pool.
macro_rules! pooled {
    ($($(#[$doc:meta])* fn $name:ident($($path:ident),+) -> $output:ty = $std:path;)*) => {$(
        $(#[$doc])*
        pub fn $name($($path: impl AsRef<Path>),+) -> io::Result<$output> {
            $(let $path = $path.as_ref();)+
            on_pool(|| $std($($path),+))
        }
    )*};
}

pooled! {
    /// Copies a file's contents and permissions, and returns its length. Once started, it finishes.
    fn copy(from, to) -> u64 = std::fs::copy;
    /// Creates a directory whose parent exists.
    fn create_dir(path) -> () = std::fs::create_dir;
    /// Creates a directory and any missing parents.
    fn create_dir_all(path) -> () = std::fs::create_dir_all;
    /// Removes a directory and all in it, following no link. Once started, it finishes.
    fn remove_dir_all(path) -> () = std::fs::remove_dir_all;
    /// Returns the absolute path, with every symbolic link resolved.
    fn canonicalize(path) -> PathBuf = std::fs::canonicalize;
    /// Creates a symbolic link at `link` that points to `original`.
    fn symlink(original, link) -> () = std::os::unix::fs::symlink;
    /// Returns where a symbolic link points.
    fn read_link(path) -> PathBuf = std::fs::read_link;
    /// Gives the file `original` the further name `link`.
    fn hard_link(original, link) -> () = std::fs::hard_link;
}
