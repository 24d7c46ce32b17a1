//! Runtimes: sets of carriers, their settings, and ways to look inside them.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::Runtime;
//! use selvage::runtime::Handle;
//!
//! let runtime = Runtime::builder().name("batch").carriers(3).build()?;
//! let carriers = runtime.run(|| Ok(Handle::current().stats().carriers.len()))?;
//! assert_eq!(carriers, 3);
//! # anyhow::Ok(())
//! ```

mod builder;
mod cpus;
mod shared;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fmt, io};

pub(crate) use builder::round_stack_size;
pub use builder::{Builder, Placement};
pub(crate) use shared::Shared;

pub use crate::driver::Driver;
pub use crate::inspect::{CarrierStats, Dump, Event, Pinning, PinningReport, Stats};
use crate::{cancel, context, inspect, offload, primitive, thread};

/// How often a shield, as around a commit, may put off the exit. A loop of them must not for ever.
const SHIELD_EXTENSIONS: u32 = 3;
/// The time that a thread gets to end once its shield has.
const AFTER_SHIELD: Duration = Duration::from_secs(1);

/// Runs `f` on a virtual thread of a new runtime with default settings. See [`Runtime::run`].
///
/// ```
/// # use selvage_runtime as selvage;
/// let greeting = String::from("hello");
/// assert_eq!(selvage::run(|| Ok(greeting.len()))?, 5);
/// # anyhow::Ok(())
/// ```
#[track_caller]
pub fn run<T: Send>(f: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    Runtime::builder().build()?.run(f)
}

/// A running set of carriers.
///
/// Dropping it cancels its threads. A plain OS thread then waits for them, as [`run`](Self::run)
/// does; a virtual thread does not, since a destructor must not park for long.
pub struct Runtime {
    handle: Handle,
    os_threads: Vec<std::thread::JoinHandle<()>>,
    shutdown_timeout: Duration,
}

impl Runtime {
    /// Settings for a new runtime.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// A handle for starting threads here and looking inside.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs `f` on a virtual thread, then cancels and awaits every other thread and stops.
    ///
    /// `f` may borrow, inherits the caller's scoped values and cancellation, and its panic resumes
    /// here. A live stack is never freed, so if threads outlast the
    /// [shutdown timeout](Builder::shutdown_timeout) the process prints them and exits with status 1.
    /// It first waits for those that are [under a shield](Dump::shielded_for).
    #[track_caller]
    pub fn run<T: Send>(
        mut self,
        f: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        let main = thread::Builder::new().name("main").runtime(&self.handle);
        let site = std::panic::Location::caller();
        // An error of its own says more than that it was cut short.
        let f = || {
            let (result, cut_short) = cancel::track(f);
            result.inspect(|_| cut_short.into_iter().for_each(cancel::mark_incomplete))
        };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            thread::ScopeBuilder::new().name("run").run(|scope| {
                let main = main.spawn_scoped_from(site, scope, f)?;
                scope.join()?;
                main.join()?
            })
        }));
        self.stop();
        result.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    fn stop(&mut self) {
        let runtime = &self.handle.0;
        runtime.close();
        let (mut waited, mut wait) = (Duration::ZERO, self.shutdown_timeout);
        for extension in 0.. {
            if runtime.await_stop(wait) {
                break;
            }
            waited = waited.saturating_add(wait);
            let dump = inspect::dump(runtime);
            match dump
                .shielded_for()
                .filter(|_| extension < SHIELD_EXTENSIONS)
            {
                Some(left) => wait = left + AFTER_SHIELD,
                None if runtime.await_stop(Duration::ZERO) => break,
                None => inspect::exit(
                    1,
                    format_args!("threads still run {waited:?} after shutdown began\n{dump}"),
                ),
            }
        }
        for os_thread in self.os_threads.drain(..) {
            // A carrier aborts rather than unwinds.
            let _ = os_thread.join();
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if context::carrier().is_some() || offload::worker_runtime().is_some() {
            self.handle.0.close();
        } else {
            self.stop();
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.handle.0.name).finish()
    }
}

/// A reference to a runtime. It does not keep the runtime from stopping.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Shared>);

impl Handle {
    /// The caller's runtime or, on a plain OS thread, the default one.
    ///
    /// # Panics
    ///
    /// If the default runtime is needed and cannot start.
    pub fn current() -> Self {
        Self(ambient().expect("cannot start the default runtime").clone())
    }

    /// Counters and queue lengths. Never parks.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.0)
    }

    /// The latest reports of the pinning watchdog, oldest first. It keeps 64.
    pub fn recent_pinning(&self) -> Vec<Pinning> {
        self.0.watchdog.recent()
    }

    /// Lists every thread by scope, with what it waits on and its stack, while they all go on running.
    ///
    /// It parks, and is not cancellable. Threads on a carrier that does not answer within a second
    /// are listed without their waits and stacks.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::runtime::Handle;
    ///
    /// let dump = selvage::run(|| Ok(Handle::current().dump()))?;
    /// assert!(dump.to_string().contains("\"main\""));
    /// # anyhow::Ok(())
    /// ```
    pub fn dump(&self) -> Dump {
        let dump = || inspect::dump(&self.0);
        if !thread::is_virtual() {
            return dump();
        }
        let offloaded = || offload::offload_on(offload::Pool::Dumps, dump);
        cancel::shield(Duration::MAX, offloaded).unwrap_or_else(|_| dump())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.0.name).finish()
    }
}

/// The runtime that the caller's new threads go to.
#[inline]
pub(crate) fn ambient() -> io::Result<&'static Arc<Shared>> {
    match context::carrier() {
        Some(carrier) => Ok(&carrier.runtime),
        None => offload::worker_runtime().map_or_else(default_runtime, Ok),
    }
}

#[cold]
fn default_runtime() -> io::Result<&'static Arc<Shared>> {
    static DEFAULT: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if DEFAULT.get().is_none() {
        let _one_at_a_time = primitive::lock(&STARTING);
        if DEFAULT.get().is_none() {
            let _ = DEFAULT.set(Runtime::builder().name("default").build()?);
        }
    }
    Ok(&DEFAULT.wait().handle.0)
}
