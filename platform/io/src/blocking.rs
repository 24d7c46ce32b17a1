//! Ways of waiting that several modules share.

use std::io;
use std::time::{Duration, Instant};

use selvage_runtime::offload::Pool;
use selvage_runtime::time::Backoff;
use selvage_runtime::{Cancelled, cancel, time};

/// Runs a blocking call on the Files pool. Once it has started, it is awaited.
pub(crate) fn on_pool<T: Send>(call: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    Pool::Files.run(call)?
}

/// Repeats `attempt` while it would block, with growing sleeps between tries. It is for the few
/// waits that the kernel signals no readiness for.
pub(crate) fn with_backoff<T>(
    deadline: Option<Instant>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    const POLL: Backoff = Backoff::new(Duration::from_micros(250), Duration::from_millis(20));
    let mut failures = 0_u32;
    cancel::check()?;
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
        failures = failures.saturating_add(1);
        let pause = POLL.delay(failures);
        let left = deadline.map_or(pause, |at| at.saturating_duration_since(time::now()));
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        time::sleep(pause.min(left))?;
    }
}

/// Ends after a cancellation, which would otherwise repeat for ever to a loop that skips errors.
/// Such a loop's work is marked incomplete.
pub(crate) fn until_cancelled<T>(
    mut next: impl FnMut() -> Option<io::Result<T>>,
) -> impl Iterator<Item = io::Result<T>> {
    let mut cancelled = None;
    std::iter::from_fn(move || {
        if let Some(cancelled) = cancelled {
            cancel::mark_incomplete(cancelled);
            return None;
        }
        Some(next()?.inspect_err(|error| cancelled = Cancelled::find(error)))
    })
}
