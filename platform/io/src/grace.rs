//! Lets a buffer empty itself after its thread is cancelled.
//!
//! `std`'s `BufWriter` empties itself with `write`, also when it is dropped, where an error goes
//! unseen. Nothing tells that call from any other, so every `write` gets a bounded grace.
//! `write_all` and `write_vectored`, which it does not use for this, fail at once.
//!
//! Each stream has two rounds. The first ends with an error, which stops a loop that is still
//! filling the buffer. The second is for the drop that follows.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::time::Duration;

use selvage_runtime::cancel::{self, Cancelled, Origin};
use selvage_runtime::thread::Local;
use selvage_runtime::time;

/// How long a thread waits in each round, for all of its streams together.
const WAIT: Duration = Duration::from_secs(1);
/// How many buffers a stream takes in each round. Layered writers, such as compressors, need several.
const WRITES: u32 = 16;
const LAST_ROUND: usize = 1;

static USED: Local<RefCell<Used>> = Local::new(RefCell::default);
static MODE: Local<Cell<Mode>> = Local::new(Cell::default);

/// What a thread has used of the grace for one cancellation.
#[derive(Default)]
struct Used {
    origin: Option<Origin>,
    waited: [Duration; 2],
    streams: HashMap<usize, Progress>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    round: usize,
    writes: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Normal,
    /// A stream is being dropped, so no later round will come.
    #[cfg(feature = "tls")]
    Dropping,
    /// A stream above this one is using the grace, and keeps the account.
    Nested,
}

impl Mode {
    fn run<T>(self, f: impl FnOnce() -> T) -> T {
        struct Restore(Mode);
        impl Drop for Restore {
            fn drop(&mut self) {
                MODE.with(|mode| mode.set(self.0));
            }
        }
        let _restore = Restore(MODE.with(|mode| mode.replace(self)));
        f()
    }
}

/// A stream that a buffer may sit on.
pub(crate) trait Sink {
    /// A number that no other open stream has.
    fn id(&self) -> usize;

    /// Writes, or fails with no effect if the thread is cancelled.
    fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// Writes what needs no wait for a peer, even on a thread that is cancelled or unwinding.
    /// Fails with `WouldBlock` if that is nothing.
    fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize>;
}

/// `Write::write`, with the grace.
#[inline]
pub(crate) fn write(sink: &mut impl Sink, bytes: &[u8]) -> io::Result<usize> {
    sink.write_cancellable(bytes)
        .or_else(|error| write_late(sink, bytes, error))
}

/// `Write::write_all`, without it.
#[inline]
pub(crate) fn write_all(sink: &mut impl Sink, bytes: &[u8]) -> io::Result<()> {
    WriteWith(|bytes: &[u8]| sink.write_cancellable(bytes)).write_all(bytes)
}

/// `Write::write_vectored`, without it, for a stream that takes one part at a time.
pub(crate) fn write_first(sink: &mut impl Sink, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    WriteWith(|bytes: &[u8]| sink.write_cancellable(bytes)).write_vectored(parts)
}

/// Runs the writes of a destructor within the grace, whether or not the thread is cancelled.
#[cfg(feature = "tls")]
#[cold]
pub(crate) fn on_drop(writes: impl FnOnce() -> io::Result<()>) {
    let bounded = || Mode::Dropping.run(|| cancel::with_timeout(Duration::ZERO, writes));
    let (_, lost) = cancel::track(bounded);
    if let Some(cancelled) = lost.filter(|cancelled| cancelled.is_in_force()) {
        cancel::mark_incomplete(cancelled);
    }
}

#[cold]
fn write_late(sink: &mut dyn Sink, bytes: &[u8], error: io::Error) -> io::Result<usize> {
    let Some(cancelled) = Cancelled::find(&error) else {
        return Err(error);
    };
    let mode = MODE.with(Cell::get);
    if mode == Mode::Nested {
        return unless_stalled(sink.write_now(bytes)).unwrap_or(Err(error));
    }
    let mut used = USED.with(RefCell::take);
    if used.origin != cancelled.origin() {
        used = Used {
            origin: cancelled.origin(),
            ..Used::default()
        };
    }
    let written = Mode::Nested.run(|| used.write(sink, bytes, mode));
    USED.with(|slot| slot.replace(used));
    written.unwrap_or_else(|| {
        // The caller may be a destructor, which tells nobody.
        cancel::mark_incomplete(cancelled);
        Err(error)
    })
}

impl Used {
    /// Returns `None` if the stream's round is over.
    fn write(
        &mut self,
        sink: &mut dyn Sink,
        bytes: &[u8],
        mode: Mode,
    ) -> Option<io::Result<usize>> {
        let progress = self.streams.entry(sink.id()).or_default();
        if mode != Mode::Normal {
            progress.begin_last_round();
        }
        if progress.writes >= WRITES {
            progress.begin_last_round();
            return None;
        }
        let (waited, start) = (&mut self.waited[progress.round], time::now());
        let left = WAIT.saturating_sub(*waited);
        let in_time = unless_stalled(cancel::shield(left, || sink.write_cancellable(bytes)));
        *waited += time::now() - start;
        // A buffer that goes out in pieces counts once, for as long as there is time.
        let is_piece = matches!(in_time, Some(Ok(written)) if written < bytes.len());
        progress.writes += u32::from(!is_piece);
        let written = in_time.or_else(|| unless_stalled(sink.write_now(bytes)));
        if written.is_none() {
            progress.begin_last_round();
        }
        written
    }
}

impl Progress {
    fn begin_last_round(&mut self) {
        if self.round != LAST_ROUND {
            (self.round, self.writes) = (LAST_ROUND, 0);
        }
    }
}

/// The result of a write, unless it only ran out of time or room.
pub(crate) fn unless_stalled(written: io::Result<usize>) -> Option<io::Result<usize>> {
    let stalled = written.as_ref().is_err_and(|error| {
        matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
            || Cancelled::find(error).is_some()
    });
    (!stalled).then_some(written)
}

/// Makes a closure a `Write`, whose other methods all go through it.
pub(crate) struct WriteWith<F>(pub(crate) F);

impl<F: FnMut(&[u8]) -> io::Result<usize>> Write for WriteWith<F> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
