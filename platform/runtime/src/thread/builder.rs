//! Making a thread and sending it to where it will run.

use std::borrow::Cow;
use std::panic::Location;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use selvage_scoped::raw::Chain;
use tracing::Span;

use super::{JoinHandle, Locals, Scope, ScopedJoinHandle, SpawnError};
use crate::cancel::Node;
use crate::carrier::spans;
use crate::context;
use crate::offload::Pool;
use crate::runtime::{self, Handle, Shared};
use crate::task::{self, Spec, TaskPtr, TaskRef};

/// A scope with this many children already started is holding long-lived threads, not short forks.
const CROWD: usize = 16;
/// A thread that forks this many children in a row yields, so that they start as it goes.
const FORKS_PER_YIELD: usize = 256;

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
    pub(crate) destination: Destination,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Destination {
    #[default]
    Anywhere,
    Spread,
    Offload(Pool),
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
        self.stack_size = Some(runtime::round_stack_size(bytes));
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
        let runtime = self.target()?;
        let spec = self.spec(runtime, site, ptr::null(), Chain::EMPTY);
        runtime.admit(self.destination)?;
        // SAFETY: nothing is borrowed, and `launch` runs or abandons the task.
        unsafe {
            let task = task::create(spec, Span::none(), f);
            let launched = self.launch(runtime, &task, None);
            let handle = ScopedJoinHandle::new(task);
            launched.map(|_| handle)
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
        self.spawn_scoped_from(Location::caller(), scope, f)
    }

    #[track_caller]
    #[inline]
    pub(crate) fn spawn_scoped_from<'scope, F, T>(
        &self,
        site: &'static Location<'static>,
        scope: &'scope Scope<'scope, '_>,
        f: F,
    ) -> Result<ScopedJoinHandle<'scope, T>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let (node, chain) = scope.prepare_fork()?;
        let runtime = self.target()?;
        let spec = self.spec(runtime, site, node, chain);
        let span = spans::current();
        runtime.admit(self.destination)?;
        // SAFETY: the scope does not end before the task has finished and left it. `launch` runs
        // or abandons the task, and the handle cannot outlive the scope.
        let (handle, siblings) = unsafe {
            let task = task::create(spec, span, f);
            let launched = self.launch(runtime, &task, Some(node));
            (ScopedJoinHandle::new(task), launched?)
        };
        if siblings % FORKS_PER_YIELD == 0 && context::virtual_carrier().is_some() {
            super::yield_now();
        }
        Ok(handle)
    }

    #[inline]
    fn target(&self) -> Result<&Arc<Shared>, SpawnError> {
        match &self.runtime {
            Some(handle) => Ok(&handle.0),
            None => runtime::ambient().map_err(SpawnError::Resources),
        }
    }

    #[inline]
    fn spec(
        &self,
        runtime: &Shared,
        spawned_at: &'static Location<'static>,
        scope: *const Node,
        chain: Chain,
    ) -> Spec {
        Spec {
            name: self.next_name(),
            spawned_at,
            runtime,
            stack_size: self.stack_size.unwrap_or(runtime.stack_size) as u32,
            scope,
            chain,
            locals: Locals::inherited(),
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

    /// Enters a new task in its scope and runtime, and queues it. Returns the size of its scope.
    ///
    /// # Safety
    ///
    /// `task` is new, and `scope` is the node that it was made with.
    #[inline]
    unsafe fn launch(
        &self,
        runtime: &Arc<Shared>,
        task: &TaskRef,
        scope: Option<&Node>,
    ) -> Result<usize, SpawnError> {
        let siblings = match scope.map(|scope| task.join_parent(scope)) {
            Some(None) => {
                // SAFETY: nobody else knows of the task.
                unsafe { task.ptr().discard() };
                return Err(SpawnError::Closed);
            }
            joined => joined.flatten(),
        };
        if !scope.is_some_and(|scope| scope.owner.is_on(runtime)) && !runtime.adopt(task.ptr()) {
            // SAFETY: the task is in no queue.
            unsafe { task.ptr().abandon(SpawnError::Closed) };
            return Err(SpawnError::Closed);
        }
        self.dispatch(runtime, task.ptr(), siblings);
        Ok(siblings.unwrap_or(1))
    }

    #[inline]
    fn dispatch(&self, runtime: &Arc<Shared>, task: TaskPtr, siblings: Option<usize>) {
        if let Destination::Offload(pool) = self.destination {
            return runtime.workers(pool).submit(runtime, pool, task, None);
        }
        let here =
            context::virtual_carrier().filter(|carrier| Arc::ptr_eq(&carrier.runtime, runtime));
        let index = here.map(|carrier| carrier.index());
        if let Some(chosen) = runtime.consult_policy(&task, index) {
            return runtime.carriers[chosen].place(task);
        }
        let is_fork = self.destination == Destination::Anywhere;
        match (here, siblings) {
            (Some(carrier), Some(siblings)) if is_fork => {
                if siblings <= CROWD || siblings <= CROWD + carrier.fresh_len() {
                    return carrier.push_fresh(task);
                }
                // Reading the loads takes cache lines from busy carriers, so a large scope's
                // forks go out in runs, each a small share of it.
                let (mut chosen, sent) = carrier.favoured.get();
                let is_over = sent >= (siblings / 64).min(64);
                if is_over {
                    chosen = runtime.least_loaded(index);
                }
                carrier
                    .favoured
                    .set((chosen, if is_over { 1 } else { sent + 1 }));
                match chosen {
                    chosen if chosen == carrier.index() => carrier.push_fresh(task),
                    chosen => runtime.carriers[chosen].place(task),
                }
            }
            _ => runtime.carriers[runtime.least_loaded(index)].place(task),
        }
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
