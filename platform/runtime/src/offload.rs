//! Bounded pools of OS threads, for long computations and blocking calls.
//!
//! An offloaded call is a scoped child that happens to run on an OS thread. That is how it borrows,
//! inherits, is cancelled and shows in dumps.

use std::collections::{HashMap, VecDeque};
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::cancel::{self, Cancelled};
use crate::lowlevel::wait::WaitError;
use crate::lowlevel::{
    self, Handle, JoinError, OsThread, Runnable, ScopeBuilder, SpawnError, ThreadId, lock,
};

/// How many OS threads [`offload()`] uses, unless the runtime's builder says otherwise.
pub(crate) const THREADS: usize = 64;
const KEEP_IDLE: Duration = Duration::from_secs(10);

/// Runs `f` on an OS thread and parks until it returns. Such work may also run on a virtual thread
/// as it is. Here it waits for one of a limited number of OS threads, and its carrier never waits.
///
/// `f` may borrow, and inherits scoped values, the deadline and cancellation, which it can poll with
/// [`cancel::check`]. It fails if it is cancelled before `f` starts, or while `f` loops over a
/// channel. Started work is always awaited, even past a deadline; [`detached`] work is not.
///
/// Outside a virtual thread, `f` runs in place. A panic in `f` resumes here.
///
/// ```
/// # use selvage_runtime as selvage;
/// let numbers: Vec<u64> = (1..=1000).collect();
/// assert_eq!(selvage::offload(|| numbers.iter().sum::<u64>()), Ok(500_500));
/// ```
///
/// # Panics
///
/// If the pool has no thread and the system refuses to make one.
#[track_caller]
pub fn offload<T: Send>(f: impl FnOnce() -> T + Send) -> Result<T, Cancelled> {
    Pool::General.run(f)
}

/// As [`offload()`], for work that owns its data, and so can be left behind.
///
/// It returns as soon as the caller is cancelled or its deadline passes. Work that has not started is
/// then dropped. Work that has is cancelled, and runs on until it ends; its value is dropped, and
/// the runtime waits for it when it stops. `f` inherits the deadline, but no scoped values.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{cancel, offload};
/// use std::time::Duration;
///
/// let (_finish, finished) = std::sync::mpsc::channel::<()>();
/// let stuck = move || finished.recv();
/// let late = cancel::with_timeout(Duration::from_millis(10), || offload::detached(stuck));
/// assert_eq!(late.unwrap_err().reason(), cancel::Reason::Deadline);
/// ```
///
/// # Panics
///
/// If the system refuses to make a thread.
#[track_caller]
pub fn detached<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> Result<T, Cancelled> {
    cancel::check()?;
    let (runtime, deadline) = (Handle::current(), cancel::deadline());
    let f = move || match deadline {
        Some(deadline) => cancel::with_deadline(deadline, f),
        None => f(),
    };
    let workers = &runtime.local::<Pools>().0[Pool::General as usize];
    let prepared = runtime.prepare(workers.name, Location::caller(), f);
    let (call, runnable) = prepared.map_err(|error| failure(JoinError::NotStarted(error)))?;
    let is_worker = !lowlevel::is_virtual() && Handle::try_current().is_some();
    workers.submit(runnable, is_worker);
    if let Err(WaitError::Cancelled(why)) = call.wait_timeout(Duration::MAX) {
        workers.withdraw(call.thread().id(), why);
        call.cancel();
        return Err(why);
    }
    call.join().map_err(failure)
}

/// A runtime has separate pools, so that one kind of slow work cannot hold up another.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::offload::Pool;
///
/// let exists = selvage::run(|| Ok(Pool::Files.run(|| std::fs::exists("/"))??))?;
/// assert!(exists);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pool {
    /// For [`offload()`] and [`detached`].
    General,
    /// For files, with 32 threads.
    Files,
    /// For name look-ups, with 16 threads.
    Dns,
    /// For thread dumps, with one thread.
    Dumps,
    /// For embedded databases. It has no limit, since their connection pools bound it and one call
    /// may wait for another.
    Databases,
}

impl Pool {
    /// [`offload()`], on this pool.
    #[track_caller]
    pub fn run<T: Send>(self, f: impl FnOnce() -> T + Send) -> Result<T, Cancelled> {
        cancel::check()?;
        let Some(runtime) = Handle::try_current().filter(|_| lowlevel::is_virtual()) else {
            return unless_cut_short(f);
        };
        let (site, pools) = (Location::caller(), runtime.local::<Pools>());
        let workers = &pools.0[self as usize];
        let output = ScopeBuilder::new().name("offload").run(|scope| {
            let prepared = scope.prepare(&runtime, workers.name, site, f);
            let (call, runnable) = prepared.map_err(JoinError::NotStarted)?;
            let nested = runnable.is_nested();
            workers.submit(runnable, nested);
            if let Err(WaitError::Cancelled(why)) = call.wait_timeout(Duration::MAX) {
                workers.withdraw(call.thread().id(), why);
            }
            scope.join().map_err(JoinError::NotStarted)?;
            call.join()
        });
        output.map_err(failure)
    }
}

#[track_caller]
fn failure(error: JoinError) -> Cancelled {
    match error {
        JoinError::NotStarted(SpawnError::Cancelled(cancelled))
        | JoinError::Incomplete(cancelled) => cancelled,
        JoinError::Panicked(panic) => std::panic::resume_unwind(panic.into_payload()),
        error => panic!("cannot offload: {error}"),
    }
}

/// Runs `f` in place, with the result that it would have on a thread of its own.
fn unless_cut_short<T>(f: impl FnOnce() -> T) -> Result<T, Cancelled> {
    let (value, cut_short) = cancel::track(f);
    cut_short.into_iter().for_each(cancel::mark_incomplete);
    cut_short
        .filter(|cancelled| cancelled.is_in_force())
        .map_or(Ok(value), Err)
}

/// One runtime's pools, in the order of [`Pool`].
pub(crate) struct Pools([Arc<Workers>; 5]);

/// How many threads some pools have, and what they are doing.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) threads: usize,
    /// Calls that wait for a thread.
    pub(crate) queued: usize,
    /// Calls that have a thread, or are about to.
    pub(crate) running: usize,
}

impl Pools {
    pub(crate) fn new(general_threads: usize) -> Self {
        let pools = [
            ("offload", general_threads),
            ("files", 32),
            ("dns", 16),
            ("dump", 1),
            ("sqlite", usize::MAX),
        ];
        Self(pools.map(|(name, limit)| {
            Arc::new(Workers {
                name,
                limit,
                state: Mutex::default(),
                work: Condvar::new(),
            })
        }))
    }

    pub(crate) fn submit(&self, pool: Pool, runnable: Runnable) {
        let nested = runnable.is_nested();
        self.0[pool as usize].submit(runnable, nested);
    }

    /// Ends the idle threads, once the runtime has stopped.
    pub(crate) fn stop(&self) {
        for workers in &self.0 {
            lock(&workers.state).stopped = true;
            workers.work.notify_all();
        }
    }

    /// Where each started call is, and since when.
    pub(crate) fn running(&self) -> Vec<(ThreadId, (OsThread, Instant))> {
        let running = |workers: &Arc<Workers>| lock(&workers.state).running.clone();
        self.0.iter().flat_map(running).collect()
    }

    /// How many calls in `pool` have yet to start, and where the others are, since when.
    pub(crate) fn calls_in(&self, pool: Pool) -> (usize, Vec<(OsThread, Instant)>) {
        let state = lock(&self.0[pool as usize].state);
        (state.queue.len(), state.running.values().copied().collect())
    }

    pub(crate) fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for state in self.0.iter().map(|workers| lock(&workers.state)) {
            counts.threads += state.threads;
            counts.queued += state.queue.len();
            counts.running += state.threads.min(state.running.len() + state.queue.len());
        }
        counts
    }
}

impl Default for Pools {
    fn default() -> Self {
        Self::new(THREADS)
    }
}

struct Workers {
    name: &'static str,
    limit: usize,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Call>,
    threads: usize,
    /// Where each started call is, and since when.
    running: HashMap<ThreadId, (OsThread, Instant)>,
    stopped: bool,
}

struct Call {
    runnable: Runnable,
    /// A worker is waiting for this call, so it goes first and may exceed the limit.
    nested: bool,
}

impl Workers {
    fn submit(self: &Arc<Self>, runnable: Runnable, nested: bool) {
        let mut state = lock(&self.state);
        let all_taken = state.running.len() + state.queue.len() >= state.threads;
        if all_taken && (nested || state.threads < self.limit) {
            let workers = self.clone();
            let thread = std::thread::Builder::new().name(format!("selvage-{}", self.name));
            match thread.spawn(move || workers.work()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => {
                    drop(state);
                    return runnable.abandon(SpawnError::Resources(error));
                }
            }
        }
        let place = if nested { 0 } else { state.queue.len() };
        state.queue.insert(place, Call { runnable, nested });
        drop(state);
        self.work.notify_one();
    }

    /// Takes back a call that has not started.
    fn withdraw(&self, id: ThreadId, why: Cancelled) {
        let mut state = lock(&self.state);
        let place = state.queue.iter().position(|call| call.runnable.id() == id);
        let call = place.and_then(|place| state.queue.remove(place));
        drop(state);
        if let Some(call) = call {
            call.runnable.abandon(why.into());
        }
    }

    fn work(&self) {
        let me = OsThread::current();
        let mut state = lock(&self.state);
        loop {
            let idle = |state: &mut State| state.queue.is_empty() && !state.stopped;
            let waited = self.work.wait_timeout_while(state, KEEP_IDLE, idle);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let surplus = state.threads > self.limit;
            let Some(call) = state.queue.pop_front_if(|call| call.nested || !surplus) else {
                break;
            };
            let id = call.runnable.id();
            state.running.insert(id, (me, Instant::now()));
            drop(state);
            call.runnable.run();
            state = lock(&self.state);
            state.running.remove(&id);
        }
        state.threads -= 1;
        // A surplus worker may have taken a wake that was meant for a call which it has left.
        self.work.notify_one();
    }
}
