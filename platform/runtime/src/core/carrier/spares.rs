//! The OS threads that run a runtime's carriers.
//!
//! Each is in one of three roles, and goes round them in this order: it runs a carrier; it is left
//! with one thread that blocked or computed; it waits as a spare. A spare that waits long retires.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::switch::HandedOff;
use super::{Carrier, Remote, Scheduler};
use crate::core::OsThread;
use crate::core::clock::Nanos;
use crate::core::stack::SignalStack;
use crate::core::task::{Task, TaskRef, ThreadId};
use crate::primitive::lock;

const KEEP_IDLE: Duration = Duration::from_secs(5);
/// Only the scheduler runs on it, and observers' and dumps' callbacks.
const STACK: usize = 512 << 10;

/// A carrier that may move between OS threads.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Carrier>);

// SAFETY: the one OS thread that was last given a carrier is the only one to use its cells. The lock
// here and a thread's lease order each move. Everyone else reads only fields that never change.
unsafe impl Send for Shared {}

impl Shared {
    #[allow(clippy::arc_with_non_send_sync, reason = "see the `Send` above")]
    pub(crate) fn new(carrier: Carrier) -> Self {
        Self(Arc::new(carrier))
    }

    pub(super) fn remote(&self) -> &Remote {
        &self.0.remote
    }
}

/// A thread that runs on without its carrier.
#[derive(Clone)]
pub(crate) struct Detour {
    pub(crate) task: TaskRef,
    pub(crate) os_thread: OsThread,
    /// When its run was first seen.
    pub(crate) since: Nanos,
}

pub(crate) struct Spares {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Carriers that wait for an OS thread.
    waiting: VecDeque<Shared>,
    /// The last is the first to be called, so that the others can retire.
    idle: Vec<Thread>,
    detours: BTreeMap<ThreadId, Detour>,
    /// How many OS threads there are, beyond one for each carrier.
    count: usize,
    hand_offs: u64,
    os_threads: Vec<JoinHandle<()>>,
}

impl Spares {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            state: Mutex::default(),
        }
    }

    /// How many there are, and how many hand-offs there have been.
    pub(crate) fn counts(&self) -> (usize, u64) {
        let state = lock(&self.state);
        (state.count, state.hand_offs)
    }

    pub(crate) fn detours(&self) -> Vec<Detour> {
        lock(&self.state).detours.values().cloned().collect()
    }

    /// Calls `f` if the task is without its carrier. It stays unfinished meanwhile.
    pub(crate) fn with_detour<T>(&self, id: ThreadId, f: impl FnOnce(&Task) -> T) -> Option<T> {
        lock(&self.state)
            .detours
            .get(&id)
            .map(|detour| f(&detour.task))
    }

    /// Starts an OS thread that runs the carrier that `first` gives, if any, and is then a spare.
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        name: String,
        first: impl FnOnce() -> Option<Shared> + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let scheduler = scheduler.clone();
        let os_thread = std::thread::Builder::new().name(name).stack_size(STACK);
        os_thread.spawn(move || {
            // Without it there is still std's, which is enough to report an overflow.
            let _signal_stack = SignalStack::install();
            let mut next = first();
            while let Some(carrier) = next {
                let Err(HandedOff(task)) = carrier.0.work() else {
                    return scheduler.monitor.wake();
                };
                let mut state = lock(&scheduler.spares.state);
                // Under the lock, so that the task is listed until its carrier can see it.
                state.detours.remove(&task.id);
                task.schedule_elsewhere();
                drop((state, carrier));
                next = scheduler.spares.wait(&scheduler);
            }
        })
    }

    /// Moves `carrier` to a spare and leaves `task`, which it runs, behind. It fails if the task is
    /// inside the runtime, or if there can be no more spares.
    pub(super) fn hand_off(&self, carrier: &Shared, task: TaskRef, since: Nanos) -> bool {
        let (scheduler, remote) = (&carrier.0.scheduler, carrier.remote());
        let mut state = lock(&self.state);
        if state.idle.is_empty() && state.count < self.limit {
            let (name, shared) = (format!("{}-spare", scheduler.name), scheduler.clone());
            if let Ok(spare) = Self::start(scheduler, name, move || shared.spares.wait(&shared)) {
                state.count += 1;
                state.idle.push(spare.thread().clone());
                if state.os_threads.len() > 2 * state.count {
                    state
                        .os_threads
                        .retain(|os_thread| !os_thread.is_finished());
                }
                state.os_threads.push(spare);
            }
        }
        if state.idle.is_empty() || !task.lease.revoke() {
            return false;
        }
        remote.running.store(std::ptr::null_mut(), Relaxed);
        remote.pinned_since.store(0, Relaxed);
        let (id, os_thread) = (task.id, remote.os_thread());
        state.detours.insert(
            id,
            Detour {
                task,
                os_thread,
                since,
            },
        );
        state.hand_offs += 1;
        state.waiting.push_back(carrier.clone());
        let (spare, is_first) = (state.idle.pop(), state.detours.len() == 1);
        drop(state);
        spare.inspect(Thread::unpark);
        if is_first {
            scheduler.hooks.stalled();
        }
        true
    }

    /// Waits for a carrier, or gives `None` when it is time to retire.
    fn wait(&self, scheduler: &Scheduler) -> Option<Shared> {
        let (me, until) = (std::thread::current(), Instant::now() + KEEP_IDLE);
        loop {
            let mut state = lock(&self.state);
            let place = state.idle.iter().rposition(|other| other.id() == me.id());
            let (carrier, left) = (state.waiting.pop_front(), until - Instant::now());
            if carrier.is_some() || left.is_zero() || scheduler.is_stopped() {
                place.map(|place| state.idle.remove(place));
                state.count -= usize::from(carrier.is_none());
                return carrier;
            }
            if place.is_none() {
                state.idle.push(me.clone());
            }
            drop(state);
            std::thread::park_timeout(left);
        }
    }

    /// Has the idle ones see that the runtime has stopped.
    pub(super) fn dismiss(&self) {
        lock(&self.state).idle.iter().for_each(Thread::unpark);
    }

    /// The OS threads that the monitor started, for joining once it has ended.
    pub(crate) fn take_os_threads(&self) -> Vec<JoinHandle<()>> {
        std::mem::take(&mut lock(&self.state).os_threads)
    }
}
