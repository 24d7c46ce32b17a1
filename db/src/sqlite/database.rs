//! One database, and what a pool's connections to it share.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use libsqlite3_sys::{SQLITE_OPEN_CREATE, SQLITE_OPEN_READONLY, SQLITE_OPEN_READWRITE};
use percent_encoding::percent_decode_str;
use selvage_runtime::overload::Permits;
use selvage_runtime::sync::{Semaphore, WaitError};

use super::ffi::Handle;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Database {
    pub(super) path: PathBuf,
    pub(super) mode: Mode,
    /// SQLite admits one writer. The others wait for this, in order and cancellably.
    pub(super) write_lock: Arc<Semaphore>,
    /// Writers wait for this first, with no connection. So only one of them, and any that cannot
    /// give their connection up, hold one.
    pub(super) write_queue: Permits,
    /// A write failed for lack of space, and no ping has found space since. It guards no data.
    pub(super) full: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Create,
    ReadWrite,
    ReadOnly,
    Memory,
}

impl Database {
    /// Reads what follows `sqlite:` or `sqlite://`.
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let invalid = |reason: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Config, format!("invalid SQLite URL: {reason}"))
        };
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let mode = match query {
            "" | "mode=rwc" => Mode::Create,
            "mode=rw" => Mode::ReadWrite,
            "mode=ro" => Mode::ReadOnly,
            "mode=memory" => Mode::Memory,
            _ => {
                let modes = "its only parameter is mode, which is rwc, rw, ro or memory";
                return Err(invalid(&format_args!("{modes}; not {query:?}")));
            }
        };
        let path = percent_decode_str(path).decode_utf8();
        let (path, mode) = match &*path.map_err(|cause| invalid(&cause))? {
            "" => return Err(invalid(&"write sqlite://PATH or sqlite::memory:")),
            path if path == ":memory:" || mode == Mode::Memory => (":memory:".into(), Mode::Memory),
            // Later connections must find the same file, wherever the process has moved.
            path => (path::absolute(path).map_err(|cause| invalid(&cause))?, mode),
        };
        Ok(Self {
            path,
            mode,
            write_lock: Arc::new(Semaphore::new(1)),
            write_queue: Permits::new("SQLite's writer", 1),
            full: AtomicBool::new(false),
        })
    }

    pub(super) fn is_writable(&self) -> bool {
        self.mode != Mode::ReadOnly
    }

    /// Whether commits may be in the write-ahead log alone. SQLite deletes the log when the last
    /// connection has emptied it. The log is beside the file that a link leads to.
    pub(super) fn has_log(&self) -> bool {
        let exists = |mut path: PathBuf| {
            path.as_mut_os_string().push("-wal");
            path.exists()
        };
        matches!(self.mode, Mode::Create | Mode::ReadWrite)
            && self.path.canonicalize().is_ok_and(exists)
    }

    pub(super) fn open(&self) -> Result<Handle> {
        let flags = match self.mode {
            Mode::Create | Mode::Memory => SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE,
            Mode::ReadWrite => SQLITE_OPEN_READWRITE,
            Mode::ReadOnly => SQLITE_OPEN_READONLY,
        };
        let path = CString::new(self.path.as_os_str().as_bytes())
            .map_err(|_| Error::new(ErrorKind::Config, "its path contains a NUL"))?;
        Ok(Handle::open(&path, flags)?)
    }
}

pub(super) fn no_turn(why: WaitError, limit: Duration) -> Error {
    match why {
        WaitError::Cancelled(cause) => cause.into(),
        WaitError::TimedOut => Error::new(
            ErrorKind::Busy,
            format_args!("no turn to write to SQLite came in {limit:?}"),
        ),
    }
}
