//! Bounded pools of OS threads, for work that would pin a carrier.
//!
//! An offloaded call is a scoped child that happens to run on an OS thread. That is how it borrows,
//! inherits, is cancelled and shows in dumps.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use selvage_scoped::raw;

use crate::primitive::lock;
use crate::runtime::{self, Shared};
use crate::task::{Home, OsParker, Task, TaskPtr};
use crate::thread::{Builder, Destination, JoinError, ScopeBuilder, SpawnError};
use crate::wait::WaitError;
use crate::{Cancelled, cancel, context};

const KEEP_IDLE: Duration = Duration::from_secs(10);
/// Long computations give way to carriers.
const NICENESS: i32 = 10;

thread_local! {
    /// The runtime that this OS thread works for.
    static WORKER: Cell<Option<*const Arc<Shared>>> = const { Cell::new(None) };
}

/// Runs `f` on an OS thread and parks until it returns. Use it for long computations and for
/// blocking calls that Selvage does not own.
///
/// `f` may borrow, and inherits scoped values, the deadline and cancellation, which it can poll with
/// [`cancel::check`]. It fails if it is cancelled before `f` starts, or while `f` loops over a
/// channel. Started work is always awaited.
///
/// Inside another offloaded call, `f` runs in place. A panic in `f` resumes here.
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
    offload_on(Pool::General, f)
}

/// Separate pools, so that one kind of slow work cannot hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// For [`offload`].
    General,
    /// For files.
    Files,
    /// For name look-ups.
    Dns,
    /// For thread dumps.
    Dumps,
    /// For embedded databases. Their connection pools bound it, and a call may wait for another.
    Databases,
}

impl Pool {
    pub(crate) const ALL: [Self; 5] = [
        Self::General,
        Self::Files,
        Self::Dns,
        Self::Dumps,
        Self::Databases,
    ];

    fn name(self) -> &'static str {
        ["offload", "files", "dns", "dump", "sqlite"][self as usize]
    }

    fn limit(self, runtime: &Shared) -> usize {
        [runtime.offload_threads, 32, 16, 1, usize::MAX][self as usize]
    }
}

/// [`offload`], on a chosen pool.
#[track_caller]
pub fn offload_on<T: Send>(pool: Pool, f: impl FnOnce() -> T + Send) -> Result<T, Cancelled> {
    cancel::check()?;
    if WORKER.get().is_some() {
        return unless_cut_short(f);
    }
    let site = std::panic::Location::caller();
    let mut builder = Builder::new().name(pool.name());
    builder.destination = Destination::Offload(pool);
    let output = ScopeBuilder::new().name("offload").run(|scope| {
        let call = builder
            .spawn_scoped_from(site, scope, f)
            .map_err(JoinError::NotStarted)?;
        if let (Err(WaitError::Cancelled(why)), Ok(runtime)) =
            (call.wait_timeout(Duration::MAX), runtime::ambient())
        {
            runtime.workers(pool).withdraw(&call.thread().0, why);
        }
        scope.join().map_err(JoinError::NotStarted)?;
        call.join()
    });
    output.map_err(|error| match error {
        JoinError::NotStarted(SpawnError::Cancelled(cancelled))
        | JoinError::Incomplete(cancelled) => cancelled,
        error => panic!("cannot offload: {error}"),
    })
}

/// Runs `f` in place, with the result that it would have on a thread of its own.
fn unless_cut_short<T>(f: impl FnOnce() -> T) -> Result<T, Cancelled> {
    let (value, cut_short) = cancel::track(f);
    cut_short.into_iter().for_each(cancel::mark_incomplete);
    cut_short
        .filter(|cancelled| cancelled.is_in_force())
        .map_or(Ok(value), Err)
}

/// The runtime that this OS thread works for, if it is a worker.
pub(crate) fn worker_runtime() -> Option<&'static Arc<Shared>> {
    // SAFETY: `work` clears the pointer before its `Arc` goes.
    WORKER.get().map(|runtime| unsafe { &*runtime })
}

#[derive(Default)]
pub(crate) struct Workers {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Call>,
    threads: usize,
    busy: usize,
}

struct Call {
    task: TaskPtr,
    /// Set if the closure is only to be dropped.
    abandoned: Option<SpawnError>,
    /// A worker is waiting for this call, through a thread that it forked. Making it wait for a
    /// worker in turn could deadlock the pool, so it goes first and may exceed the limit.
    nested: bool,
}

impl Workers {
    pub(crate) fn submit(
        &self,
        runtime: &Arc<Shared>,
        pool: Pool,
        task: TaskPtr,
        abandoned: Option<SpawnError>,
    ) {
        let nested = task.root.ancestry().any(|node| node.owner.is_offloaded());
        let mut state = lock(&self.state);
        let place = if nested { 0 } else { state.queue.len() };
        state.queue.insert(
            place,
            Call {
                task,
                abandoned,
                nested,
            },
        );
        let all_taken = state.busy + state.queue.len() > state.threads;
        if all_taken && (nested || state.threads < pool.limit(runtime)) {
            let runtime = runtime.clone();
            let thread = std::thread::Builder::new().name(format!("selvage-{}", pool.name()));
            match thread.spawn(move || runtime.workers(pool).work(&runtime, pool)) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => {
                    state.queue.remove(place);
                    drop(state);
                    // SAFETY: the task is out of the queue again.
                    return unsafe { task.abandon(SpawnError::Resources(error)) };
                }
            }
        }
        drop(state);
        self.work.notify_one();
    }

    /// Takes back a call that has not started.
    fn withdraw(&self, task: &Task, why: Cancelled) {
        let mut state = lock(&self.state);
        if let Some(place) = state.queue.iter().position(|call| call.task == task.ptr()) {
            state.queue.remove(place);
            drop(state);
            // SAFETY: the task is out of the queue.
            unsafe { task.ptr().abandon(why.into()) }
        }
    }

    fn work(&self, runtime: &Arc<Shared>, pool: Pool) {
        if pool == Pool::General {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        }
        WORKER.set(Some(runtime));
        let parker = OsParker::current();
        let mut state = lock(&self.state);
        loop {
            let idle = |state: &mut State| state.queue.is_empty() && !runtime.stopped.load(Acquire);
            let waited = self.work.wait_timeout_while(state, KEEP_IDLE, idle);
            state = waited.unwrap_or_else(std::sync::PoisonError::into_inner).0;
            let surplus = state.threads > pool.limit(runtime);
            let next = state.queue.pop_front_if(|call| call.nested || !surplus);
            let Some(Call {
                task, abandoned, ..
            }) = next
            else {
                break;
            };
            state.busy += 1;
            drop(state);
            // SAFETY: this thread took the task from its queue. Its bindings are those of its
            // scope, which outlives it (task invariant 4).
            unsafe {
                task.settle(Home::Os(parker.clone()), None);
                context::replace(Some(task));
                let outer = raw::replace(task.own.chain.get());
                task.run(abandoned);
                raw::replace(outer);
                context::replace(None);
                task.finish(Task::wake);
            }
            state = lock(&self.state);
            state.busy -= 1;
        }
        state.threads -= 1;
        // A surplus worker may have taken a wake that was meant for a call which it has left.
        self.work.notify_one();
        WORKER.set(None);
    }

    /// Lets idle workers see that the runtime has stopped.
    pub(crate) fn dismiss(&self) {
        drop(lock(&self.state));
        self.work.notify_all();
    }

    /// How many threads there are, how many are busy, and how many calls wait.
    pub(crate) fn counts(&self) -> (usize, usize, usize) {
        let state = lock(&self.state);
        (state.threads, state.busy, state.queue.len())
    }
}
