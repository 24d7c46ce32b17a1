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
mod hooks;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fmt, io};

pub use builder::Builder;
pub use hooks::Placement;

use crate::core::carrier::Scheduler;
use crate::core::spawn::{Destination, Options};
use crate::core::task;
pub use crate::inspect::{CarrierStats, Dump, Event, Pinning, PinningReport, Stats};
use crate::lowlevel::wait::{self, On};
#[doc(inline)]
pub use crate::lowlevel::{Driver, Handle};
use crate::lowlevel::{ScopeBuilder, current_scheduler, lock};
use crate::{cancel, inspect, time};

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
        let main = Options {
            name: Some("main".into()),
            site: std::panic::Location::caller(),
            stack_size: None,
            destination: Destination::Anywhere,
        };
        // An error of its own says more than that it was cut short.
        let f = || {
            let (result, cut_short) = cancel::track(f);
            result.inspect(|_| cut_short.into_iter().for_each(cancel::mark_incomplete))
        };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            ScopeBuilder::new().name("run").run(|scope| {
                let main = scope.admit_child()?.spawn(&self.handle.0, main, f)?;
                scope.join()?;
                main.join()?
            })
        }));
        self.stop();
        result.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    fn stop(&mut self) {
        self.handle.0.registry.close();
        let (mut waited, mut wait) = (Duration::ZERO, self.shutdown_timeout);
        for extension in 0.. {
            if self.await_stop(wait) {
                break;
            }
            waited = waited.saturating_add(wait);
            let dump = inspect::dump(&self.handle);
            match dump
                .shielded_for()
                .filter(|_| extension < SHIELD_EXTENSIONS)
            {
                Some(left) => wait = left + AFTER_SHIELD,
                None if self.await_stop(Duration::ZERO) => break,
                None => inspect::exit(
                    1,
                    format_args!("threads still run {waited:?} after shutdown began\n{dump}"),
                ),
            }
        }
        // A carrier aborts rather than unwinds. Once the monitor has ended, no more spares start.
        let join = |os_thread: std::thread::JoinHandle<()>| drop(os_thread.join());
        self.os_threads.drain(..).for_each(join);
        self.handle
            .0
            .spares
            .take_os_threads()
            .into_iter()
            .for_each(join);
    }

    /// Returns whether the runtime stopped within `limit`.
    fn await_stop(&self, limit: Duration) -> bool {
        let deadline = Some(time::after(limit));
        self.handle.0.registry.wake_when_stopped(task::current());
        while !self.handle.is_stopped() {
            if wait::park_uncancellable(On::new("shutdown"), deadline).is_err() {
                break;
            }
        }
        self.handle.is_stopped()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if current_scheduler().is_some() {
            self.handle.0.registry.close();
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

impl Handle {
    /// The caller's runtime or, on a plain OS thread, the default one.
    ///
    /// # Panics
    ///
    /// If the default runtime is needed and cannot start.
    pub fn current() -> Self {
        Self(ambient().expect("cannot start the default runtime").clone())
    }
}

/// The runtime that the caller's new threads go to.
#[inline]
pub(crate) fn ambient() -> io::Result<&'static Arc<Scheduler>> {
    current_scheduler().map_or_else(default_runtime, Ok)
}

#[cold]
fn default_runtime() -> io::Result<&'static Arc<Scheduler>> {
    static DEFAULT: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if DEFAULT.get().is_none() {
        let _one_at_a_time = lock(&STARTING);
        if DEFAULT.get().is_none() {
            let _ = DEFAULT.set(Runtime::builder().name("default").build()?);
        }
    }
    Ok(&DEFAULT.wait().handle.0)
}
