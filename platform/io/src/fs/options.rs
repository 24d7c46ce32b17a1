use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use super::{File, calls};

/// How to open a [`File`], as [`std::fs::OpenOptions`] says it.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// use std::io::Write;
///
/// # let directory = tempfile::tempdir()?;
/// let path = directory.path().join("audit.log");
/// for line in ["opened\n", "closed\n"] {
///     let mut log = selvage::fs::OpenOptions::new().append(true).create(true).open(&path)?;
///     log.write_all(line.as_bytes())?;
/// }
/// assert_eq!(selvage::fs::read_to_string(&path)?, "opened\nclosed\n");
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    mode: Option<u32>,
    custom_flags: i32,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $name: $type) -> &mut Self {
            self.$name = $name;
            self
        }
    )*};
}

impl OpenOptions {
    /// Starts with every option off.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Allows reading.
        read: bool,
        /// Allows writing.
        write: bool,
        /// Allows writing, always at the end.
        append: bool,
        /// Empties the file.
        truncate: bool,
        /// Creates the file if it does not exist.
        create: bool,
        /// Creates the file, and fails if it exists.
        create_new: bool,
        /// Further `O_*` flags for `open`, other than the access mode.
        custom_flags: i32,
    }

    /// The permissions of a new file, before the umask. The default is `0o666`.
    pub fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode = Some(mode);
        self
    }

    /// Opens `path`, parking meanwhile. A cancelled call has opened and created nothing.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let mode = Mode::from_bits_truncate(self.mode.unwrap_or(0o666));
        let fd = calls::open(path.as_ref(), self.flags()?, mode)?;
        Ok(File::from_std(fd.into()))
    }

    fn flags(&self) -> io::Result<OFlags> {
        let refuse = |why| Err(io::Error::new(ErrorKind::InvalidInput, why));
        let writes = self.write || self.append;
        if !writes && (self.truncate || self.create || self.create_new) {
            return refuse("creating or truncating a file needs write or append access");
        }
        if self.append && self.truncate && !self.create_new {
            return refuse("a file cannot be both truncated and appended to");
        }
        let mut flags = match (self.read, writes) {
            (true, true) => OFlags::RDWR,
            (true, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (false, false) => return refuse("opening a file needs read, write or append access"),
        };
        flags.set(OFlags::APPEND, self.append);
        flags.set(OFlags::TRUNC, self.truncate);
        flags.set(OFlags::CREATE, self.create || self.create_new);
        flags.set(OFlags::EXCL, self.create_new);
        Ok(flags | (OFlags::from_bits_retain(self.custom_flags as u32) - OFlags::RWMODE))
    }
}
