//! The process's standard streams.
//!
//! These descriptors are shared with the parent and often with a terminal, so their flags are never
//! changed. A call parks until the stream is ready, which can be cancelled, and then makes the system
//! call on the pool kept for files. `println!` keeps an OS thread when its reader stalls, and cannot
//! be cancelled.
//!
//! ```no_run
//! # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
//! use selvage::stdio::{stdin, stdout};
//! use std::io::Write;
//!
//! selvage::run(|| {
//!     for line in stdin().lines() {
//!         writeln!(stdout(), "{}", line?.to_uppercase())?;
//!     }
//!     Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

use std::fmt;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::pipe::PIPE_BUF;
use selvage_runtime::Cancelled;
use selvage_runtime::lowlevel::{Fd, Interest};
use selvage_runtime::sync::{Mutex, MutexGuard};

use crate::blocking::{on_pool, until_cancelled};
use crate::grace::{self, Sink, WriteWith};

static INPUT: LazyLock<Mutex<BufReader<Unbuffered>>> =
    LazyLock::new(|| Mutex::new(BufReader::with_capacity(64 << 10, Unbuffered)));
static OUTPUT: Mutex<()> = Mutex::new(());
static ERROR: Mutex<()> = Mutex::new(());

/// Returns the standard input. Its buffer is not `std`'s, so read through only one of the two.
pub fn stdin() -> Stdin {
    Stdin(())
}

/// Returns the standard output.
pub fn stdout() -> Stdout {
    Stdout(io::stdout())
}

/// Returns the standard error.
pub fn stderr() -> Stderr {
    Stderr(io::stderr())
}

/// The standard input, with one buffer for the whole process.
#[derive(Debug)]
pub struct Stdin(());

impl Stdin {
    /// Parks until this thread has the input to itself, or is cancelled.
    pub fn lock(&self) -> Result<StdinLock, Cancelled> {
        INPUT.lock_cancellable().map(StdinLock)
    }

    /// Appends a line to `line`, with its newline. If it fails, what it had read is there.
    pub fn read_line(&self, line: &mut String) -> io::Result<usize> {
        self.lock()?.read_line(line)
    }

    /// Reads lines without their endings. Once the thread is cancelled, it yields that error and
    /// then stops.
    pub fn lines(self) -> impl Iterator<Item = io::Result<String>> {
        until_cancelled(move || match self.lock() {
            Ok(input) => input.lines().next(),
            Err(cancelled) => Some(Err(cancelled.into())),
        })
    }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.lock()?.read(buffer)
    }
}

/// Sole use of the standard input, as a [`BufRead`].
#[derive(Debug)]
pub struct StdinLock(MutexGuard<'static, BufReader<Unbuffered>>);

impl Read for StdinLock {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl BufRead for StdinLock {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.0.consume(amount);
    }
}

#[derive(Debug)]
struct Unbuffered;

impl Read for Unbuffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let stdin = io::stdin();
        let fd = stdin.as_fd();
        when_ready(fd, Interest::Read, || rustix::io::read(fd, &mut *buffer))
    }
}

macro_rules! output {
    ($(#[$doc:meta])* $type:ident, $turn:ident) => {
        $(#[$doc])*
        ///
        /// It has no buffer. One `write_all`, `write!` or `writeln!` is never interleaved with
        /// another thread's; if it is cancelled, part may have been written.
        #[derive(Debug)]
        pub struct $type(io::$type);

        impl Sink for $type {
            fn id(&self) -> usize {
                self.as_raw_fd() as usize
            }

            fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
                let _turn = $turn.lock_cancellable()?;
                write_when_ready(self.as_fd(), bytes)
            }

            fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
                let _turn = $turn.try_lock().ok_or(ErrorKind::WouldBlock)?;
                ready(self.as_fd(), Interest::Write)?;
                Ok(rustix::io::write(&*self, what_fits(self.as_fd(), bytes)?)?)
            }
        }

        impl Write for $type {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                grace::write(self, bytes)
            }

            fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
                grace::write_first(self, parts)
            }

            fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
                let _turn = $turn.lock_cancellable()?;
                WriteWith(|bytes: &[u8]| write_when_ready(self.as_fd(), bytes)).write_all(bytes)
            }

            fn write_fmt(&mut self, arguments: fmt::Arguments<'_>) -> io::Result<()> {
                self.write_all(arguments.to_string().as_bytes())
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        impl_as_fd!($type, this => this.0);
    };
}

output! {
    /// The standard output.
    Stdout, OUTPUT
}

output! {
    /// The standard error.
    Stderr, ERROR
}

fn write_when_ready(fd: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    let bytes = what_fits(fd, bytes)?;
    when_ready(fd, Interest::Write, || rustix::io::write(fd, bytes))
}

/// A ready pipe promises only so much room, and a blocked write could not be cancelled.
fn what_fits<'a>(fd: BorrowedFd<'_>, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
    let fits = bytes.len() <= PIPE_BUF
        || FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_file();
    Ok(if fits { bytes } else { &bytes[..PIPE_BUF] })
}

/// Fails with `WouldBlock` unless `fd` is ready now.
fn ready(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<()> {
    let events = match interest {
        Interest::Read => PollFlags::IN,
        Interest::Write => PollFlags::OUT,
    };
    let now = || poll(&mut [PollFd::new(&fd, events)], Some(&Timespec::default()));
    match rustix::io::retry_on_intr(now)? {
        0 => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

/// Makes `call` on the pool, because another process can use up the readiness first.
fn when_ready(
    fd: BorrowedFd<'_>,
    interest: Interest,
    mut call: impl FnMut() -> rustix::io::Result<usize> + Send,
) -> io::Result<usize> {
    let ready = |fd: BorrowedFd<'_>| ready(fd, interest);
    loop {
        // Files, which epoll refuses to watch, are always ready.
        if ready(fd).is_err() {
            Fd::new(fd.try_clone_to_owned()?).io(interest, None, ready)?;
        }
        match on_pool(|| Ok(rustix::io::retry_on_intr(&mut call)?)) {
            // The parent left the descriptor non-blocking.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}
