//! Counts the processor time of a thread and its forks.
//!
//! A run, from a resume to the next switch, stays on one OS thread, so that thread's clock times it.
//! A thread that is not metered pays for one flag.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use selvage_scoped::ScopedValue;

use super::OsThread;
use super::task::{self, Task};

/// The nanoseconds of forks that have ended. It is read after they have all been awaited.
static FORKS: ScopedValue<AtomicU64> = ScopedValue::new();

thread_local! {
    static RUN_BEGAN: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The length of this thread's metered runs.
    static SPENT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Runs `f`, and gives the processor time that it used, with all that it forked or offloaded.
///
/// Time spent parked, blocked or waiting for a processor does not count. Each switch inside `f`
/// costs two system calls, so meter a sample of the work.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::lowlevel::{OsThread, meter};
/// use std::time::Duration;
///
/// let compute = || {
///     let until = OsThread::current().processor_time() + Duration::from_millis(2);
///     while OsThread::current().processor_time() < until {}
/// };
/// let (_, used) = selvage::run(|| Ok(meter(|| selvage::offload(compute))))?;
/// assert!(used >= Duration::from_millis(2));
/// # anyhow::Ok(())
/// ```
pub fn meter<T>(f: impl FnOnce() -> T) -> (T, Duration) {
    let (metered, forks) = (Metered::begin(task::current()), AtomicU64::new(0));
    let value = FORKS.bind_ref(&forks, f);
    let forks = Duration::from_nanos(forks.into_inner());
    add_to_forks(forks);
    (value, metered.spent() + forks)
}

/// Runs the body of a new thread, under the meter that it was forked in, if any.
#[inline(always)]
pub(crate) fn inherit(task: &Task, body: impl FnOnce()) {
    let metered = FORKS.is_bound().then(|| Metered::begin(task));
    body();
    if let Some(metered) = metered {
        add_to_forks(metered.spent());
    }
}

#[inline(always)]
pub(crate) fn begin_run(task: &Task) {
    if task.own.metered.get() {
        read_clock();
    }
}

#[inline(always)]
pub(crate) fn end_run(task: &Task) {
    if task.own.metered.get() {
        charge();
    }
}

/// Meters the calling thread until it is dropped.
struct Metered<'a> {
    task: &'a Task,
    was_metered: bool,
    spent_before: Duration,
}

impl<'a> Metered<'a> {
    #[cold]
    fn begin(task: &'a Task) -> Self {
        end_run(task);
        read_clock();
        Self {
            task,
            was_metered: task.own.metered.replace(true),
            spent_before: SPENT.get(),
        }
    }

    fn spent(self) -> Duration {
        charge();
        SPENT.get() - self.spent_before
    }
}

impl Drop for Metered<'_> {
    fn drop(&mut self) {
        self.task.own.metered.set(self.was_metered);
    }
}

fn add_to_forks(spent: Duration) {
    let _ = FORKS.try_with(|forks| forks.fetch_add(spent.as_nanos() as u64, Relaxed));
}

/// Returns the time since the last reading.
#[cold]
#[inline(never)]
fn read_clock() -> Duration {
    let now = OsThread::CALLER.processor_time();
    now.saturating_sub(RUN_BEGAN.replace(now))
}

#[cold]
#[inline(never)]
fn charge() {
    SPENT.set(SPENT.get() + read_clock());
}
