//! Blocking the calling thread: on its carrier if it is virtual, and as an OS thread if not.

use std::io;
use std::time::Duration;

use super::cancel::Cancelled;
use super::carrier::{self, Blocked, Woken};
use super::clock::Nanos;
use super::task::{self, On, Task};
use crate::primitive;

/// Why a timed wait gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WaitError {
    /// The wait's own time limit passed.
    #[error("timed out")]
    TimedOut,
    /// The thread was cancelled, perhaps by its scope's deadline.
    #[error("the wait was cancelled")]
    Cancelled(#[from] Cancelled),
}

impl From<WaitError> for io::Error {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => io::ErrorKind::TimedOut.into(),
            WaitError::Cancelled(cancelled) => cancelled.into(),
        }
    }
}

/// Lets the other ready threads of this carrier run. It is not a cancellation point.
///
/// ```
/// # use selvage_runtime as selvage;
/// let worker = selvage::thread::spawn(|| 7);
/// while !worker.is_finished() {
///     selvage::thread::yield_now();
/// }
/// assert_eq!(worker.join()?, 7);
/// # anyhow::Ok(())
/// ```
pub fn yield_now() {
    match carrier::hold() {
        Some(carrier) => carrier.yield_now(task::current()),
        None => primitive::os::yield_now(),
    }
}

#[inline(always)]
pub(crate) fn park_until(current: &Task, on: &On<'_>, until: Nanos) -> Result<(), WaitError> {
    cancellable(
        current,
        until,
        #[inline(always)]
        |until| block(current, on, until),
    )
}

/// Applies the calling thread's cancellation and deadline to a way of blocking.
#[inline(always)]
pub(crate) fn cancellable(
    current: &Task,
    until: Nanos,
    block: impl FnOnce(Nanos) -> Woken,
) -> Result<(), WaitError> {
    current.check_marks()?;
    let limit = current.node().deadline();
    match block(until.min(limit)) {
        Woken::OnTime if until <= limit => Err(WaitError::TimedOut),
        Woken::OnTime => Err(current
            .check_marks()
            .err()
            .unwrap_or_else(|| current.node().time_out())
            .into()),
        Woken::Early => Ok(current.check_marks()?),
    }
}

#[inline(always)]
pub(crate) fn block(current: &Task, on: &On<'_>, until: Nanos) -> Woken {
    match carrier::hold() {
        Some(carrier) => carrier.park(current, on, until),
        None => block_os_thread(current, until, Blocked::Parked, |left| {
            #[cfg(not(all(test, selvage_loom)))]
            if let Some(left) = left {
                return std::thread::park_timeout(left);
            }
            let _ = left;
            primitive::os::park();
        }),
    }
}

/// Blocks an OS thread in `sleep`, which gets the time left and returns early on a wake.
#[inline(never)]
pub(crate) fn block_os_thread(
    current: &Task,
    until: Nanos,
    blocked: Blocked,
    sleep: impl FnOnce(Option<Duration>),
) -> Woken {
    let left = until.left(Nanos::now());
    if left != Some(Duration::ZERO) && current.signal.park() {
        match carrier::entered().and_then(|scheduler| scheduler.virtual_time.as_ref()) {
            Some(time) => {
                time.blocks(current, until, blocked);
                sleep(None);
                time.unblocks(current);
            }
            None => sleep(left),
        }
        current.signal.resume();
    }
    if left.is_some() && until <= Nanos::now() {
        Woken::OnTime
    } else {
        Woken::Early
    }
}
