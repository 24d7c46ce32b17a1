//! A runtime for tests: one carrier, a seeded order, virtual time and a deadlock report.
//!
//! Time stands still while any thread can run, then jumps to the next timer, so an hour's timeout
//! takes no time and fires exactly on it. The same seed gives the same order of threads.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::{testing, time};
//! use std::time::Duration;
//!
//! testing::run(|| {
//!     let start = time::now();
//!     time::sleep(Duration::from_secs(3600))?;
//!     assert_eq!(time::now() - start, Duration::from_secs(3600));
//!     Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```
//!
//! Time waits for offloaded calls that are running, but only briefly for sockets and not at all for other OS
//! threads. Test against real peers on a real runtime.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::inspect;
use crate::primitive::lock;
use crate::runtime::{Runtime, Shared};
use crate::task::{Task, TaskRef};
use crate::time::Nanos;
use crate::wait::Blocked;

/// [`run_seeded`] with the seed in `SELVAGE_SEED`, or 0.
#[track_caller]
pub fn run<T: Send>(f: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let seed = std::env::var("SELVAGE_SEED").map_or(Ok(0), |seed| {
        seed.parse()
            .map_err(|error| anyhow::anyhow!("SELVAGE_SEED is {seed:?}: {error}"))
    })?;
    run_seeded(seed, f)
}

/// Runs `f` as [`selvage::run`](crate::run) does, on a test runtime.
///
/// If every thread waits with no timer or I/O to wake it, they are all cancelled, and the error is a
/// report of who waits on what. If cancelling cannot free them, as in a cycle of mutexes, the
/// process prints that report and exits with status 101, because a live stack is never freed.
///
/// ```
/// # use selvage_runtime as selvage;
/// let stuck = selvage::testing::run_seeded(7, || Ok(selvage::thread::park()?));
/// assert!(stuck.unwrap_err().to_string().contains("waits on unpark"));
/// ```
#[track_caller]
pub fn run_seeded<T: Send>(
    seed: u64,
    f: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let mut builder = Runtime::builder().name("test").carriers(1);
    builder.seed = Some(seed);
    let runtime = builder.build()?;
    let handle = runtime.handle();
    let result = runtime.run(f);
    let deadlock = handle
        .0
        .simulation
        .as_ref()
        .and_then(|simulation| lock(&simulation.deadlock).take());
    deadlock.map_or(result, |report| Err(anyhow::anyhow!(report)))
}

pub(crate) struct Simulation {
    seed: u64,
    clock: AtomicU64,
    random: Mutex<fastrand::Rng>,
    /// Offloaded calls that are waiting, and until when.
    blocked: Mutex<Vec<(TaskRef, Nanos, Blocked)>>,
    deadlock: Mutex<Option<String>>,
    reporter: Mutex<Option<std::thread::JoinHandle<()>>>,
}

impl Simulation {
    /// How long sockets get to answer before time jumps.
    pub(crate) const IO_GRACE: Duration = Duration::from_millis(2);
    /// How long other OS threads get to wake one of ours before it is called a deadlock.
    pub(crate) const DEADLOCK_GRACE: Duration = Duration::from_millis(500);

    pub(crate) fn new(seed: u64) -> Self {
        Self {
            seed,
            clock: Nanos::real().0.into(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            blocked: Mutex::default(),
            deadlock: Mutex::default(),
            reporter: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        Nanos(self.clock.load(Relaxed))
    }

    /// Moves the clock on to the first timer, counting those of offloaded calls, if there is one.
    pub(crate) fn jump(&self, carriers_first: Nanos) -> bool {
        let blocked = lock(&self.blocked);
        let next = blocked
            .iter()
            .map(|call| call.1)
            .fold(carriers_first, Nanos::min);
        if next == Nanos::NEVER {
            return false;
        }
        self.clock.fetch_max(next.0, Relaxed);
        blocked
            .iter()
            .filter(|call| call.1 <= next)
            .for_each(|call| call.0.wake());
        true
    }

    /// Lets time pass while an offloaded call waits in `sleep`.
    pub(crate) fn while_blocked(
        &self,
        task: &Task,
        until: Nanos,
        how: Blocked,
        sleep: impl FnOnce(),
    ) {
        lock(&self.blocked).push((task.retain(), until, how));
        sleep();
        lock(&self.blocked).retain(|call| call.0.id != task.id);
    }

    /// How many offloaded calls are parked, and whether any waits for I/O.
    pub(crate) fn blocked_calls(&self) -> (usize, bool) {
        let blocked = lock(&self.blocked);
        let parked = blocked
            .iter()
            .filter(|call| call.0.signal.is_parked())
            .count();
        (parked, blocked.iter().any(|call| call.2 == Blocked::InPoll))
    }

    /// Picks one of `count` threads.
    pub(crate) fn choose(&self, count: usize) -> Option<usize> {
        (count > 0).then(|| lock(&self.random).usize(..count))
    }

    /// Writes the report and cancels everything or, the second time, gives up.
    pub(crate) fn report_deadlock(&self, runtime: &Arc<Shared>) {
        let mut reporter = lock(&self.reporter);
        if reporter
            .as_ref()
            .is_some_and(|reporter| !reporter.is_finished())
        {
            return;
        }
        if let Some(report) = &*lock(&self.deadlock) {
            inspect::exit(
                101,
                format_args!("{report}\ncancelling them did not free these threads"),
            );
        }
        // On another OS thread, since the carrier must be free to answer the dump.
        let (runtime, seed) = (runtime.clone(), self.seed);
        *reporter = Some(std::thread::spawn(move || {
            let report = format!(
                "deadlock with seed {seed}: every thread waits\n{}",
                inspect::dump(&runtime)
            );
            if let Some(simulation) = &runtime.simulation {
                *lock(&simulation.deadlock) = Some(report);
            }
            runtime.close();
        }));
    }
}
