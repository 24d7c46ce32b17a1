//! Making a thread and sending it to where it will run.

use std::borrow::Cow;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::core::carrier::Scheduler;
use crate::core::spawn::{self, Destination, Options};
use crate::core::stack;
use crate::lowlevel::{Handle, JoinHandle, Scope, ScopedJoinHandle, SpawnError};
use crate::runtime;

/// Settings for new threads. One builder can start any number of them.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread;
///
/// let workers = thread::Builder::new().name_prefix("worker-", 1).stack_size(256 << 10);
/// let first = workers.spawn(|| ())?;
/// let second = workers.unstarted(|| ());
/// assert_eq!(first.thread().name(), Some("worker-1"));
/// assert_eq!(second.start()?.thread().name(), Some("worker-2"));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    name: Option<Cow<'static, str>>,
    /// Shared with clones, so that no two threads get one number.
    number: Option<Arc<AtomicU64>>,
    stack_size: Option<usize>,
    runtime: Option<Handle>,
    destination: Destination,
}

impl Builder {
    /// The defaults: no name, and the stack size and runtime of the caller's runtime.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each thread this name, which dumps, panics and pinning reports show.
    #[inline]
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        (self.name, self.number) = (Some(name.into()), None);
        self
    }

    /// Names the threads `prefix` and a number, counting up from `first`.
    pub fn name_prefix(mut self, prefix: impl Into<Cow<'static, str>>, first: u64) -> Self {
        (self.name, self.number) = (Some(prefix.into()), Some(Arc::new(first.into())));
        self
    }

    /// Reserves this many bytes for each stack, held between 32 KiB and 1 GiB. Only the pages that
    /// a thread touches use memory.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = Some(stack::round_size(bytes));
        self
    }

    /// Runs the threads on this runtime rather than the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Starts scoped threads on the carrier with the fewest threads, as detached ones always are.
    /// Use it for long-lived threads such as connections: a started thread never moves.
    pub fn spread(mut self) -> Self {
        self.destination = Destination::Spread;
        self
    }

    /// Starts a detached thread, as [`spawn`](super::spawn) does. Never parks.
    #[track_caller]
    pub fn spawn<F, T>(&self, f: F) -> Result<JoinHandle<T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn_from(Location::caller(), f)
    }

    /// Prepares a detached thread that runs only once it is [started](Unstarted::start).
    #[track_caller]
    pub fn unstarted<F, T>(&self, f: F) -> Unstarted<F>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let builder = Self {
            name: self.next_name(),
            number: None,
            ..self.clone()
        };
        Unstarted {
            builder,
            site: Location::caller(),
            f,
        }
    }

    fn spawn_from<F, T>(
        &self,
        site: &'static Location<'static>,
        f: F,
    ) -> Result<JoinHandle<T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let scheduler = self.target()?;
        // SAFETY: nothing is borrowed, and the handle is for `f`'s output.
        unsafe {
            spawn::spawn(scheduler, self.options(site), None, f, |task| {
                JoinHandle::new(task)
            })
        }
    }

    /// Starts a thread in `scope`, as [`Scope::spawn`] does.
    #[track_caller]
    #[inline]
    pub fn spawn_scoped<'scope, F, T>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        f: F,
    ) -> Result<ScopedJoinHandle<'scope, T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let parent = scope.admit_child()?;
        let scheduler = self.target().inspect_err(|_| parent.refuse())?;
        parent.spawn(scheduler, self.options(Location::caller()), f)
    }

    #[inline]
    fn target(&self) -> Result<&Arc<Scheduler>, SpawnError> {
        match &self.runtime {
            Some(handle) => Ok(&handle.0),
            None => runtime::ambient().map_err(SpawnError::Resources),
        }
    }

    #[inline]
    fn options(&self, site: &'static Location<'static>) -> Options {
        Options {
            name: self.next_name(),
            site,
            stack_size: self.stack_size,
            destination: self.destination,
        }
    }

    #[inline]
    fn next_name(&self) -> Option<Cow<'static, str>> {
        let name = self.name.as_ref()?;
        Some(match &self.number {
            Some(number) => format!("{name}{}", number.fetch_add(1, Relaxed)).into(),
            None => name.clone(),
        })
    }
}

/// A thread that has its settings and name, and waits to be started. See [`Builder::unstarted`].
#[derive(Debug)]
#[must_use = "the thread does not run until it is started"]
pub struct Unstarted<F> {
    builder: Builder,
    site: &'static Location<'static>,
    f: F,
}

impl<F, T> Unstarted<F>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    /// Starts the thread. Never parks.
    pub fn start(self) -> Result<JoinHandle<T>, SpawnError> {
        self.builder.spawn_from(self.site, self.f)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a child, which inherits the scope's scoped values and the caller's `tracing` span.
    ///
    /// It never parks, but yields once in every 256 children. Once this has returned `Ok`, `f` runs
    /// even if the scope is cancelled first, unless no stack can be had for it.
    ///
    /// # Panics
    ///
    /// If a scoped value was bound after the scope opened, since the child could outlive it.
    #[track_caller]
    #[inline]
    pub fn spawn<F, T>(&'scope self, f: F) -> Result<ScopedJoinHandle<'scope, T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        Builder::new().spawn_scoped(self, f)
    }
}
