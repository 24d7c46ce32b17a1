//! A runtime, as its clients see it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::snapshot::own_scopes;
use super::{Carrier, JoinHandle, Runnable, SpawnError, Thread};
use crate::core::carrier::{self, Scheduler};
use crate::core::driver::Driver;
use crate::core::spawn::{Destination, Options, spawn};
use crate::primitive::lock;

/// A reference to a runtime. It does not keep the runtime from stopping.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::runtime::Handle;
/// use std::sync::atomic::{AtomicU32, Ordering};
///
/// #[derive(Default)]
/// struct Visits(AtomicU32);
///
/// assert!(Handle::try_current().is_none());
/// selvage::run(|| {
///     let runtime = Handle::current();
///     runtime.local::<Visits>().0.fetch_add(1, Ordering::Relaxed);
///     assert_eq!(runtime.local::<Visits>().0.load(Ordering::Relaxed), 1);
///     assert_eq!(runtime.roots()[0].name(), Some("main"));
///     Ok(())
/// })?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Scheduler>);

impl Handle {
    /// The caller's runtime, unless it is a plain OS thread.
    pub fn try_current() -> Option<Self> {
        carrier::scheduler().cloned().map(Self)
    }

    /// The runtime's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The driver in use, which is never `Auto`.
    pub fn driver(&self) -> Driver {
        self.0.driver
    }

    /// Whether the runtime has closed and its last thread has ended.
    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped()
    }

    /// The runtime's one value of type `T`, which is made on first use.
    pub fn local<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let find = |locals: &[Arc<dyn Any + Send + Sync>]| {
            let found = locals.iter().find(|value| value.is::<T>())?;
            found.clone().downcast().ok()
        };
        if let Some(value) = find(&lock(&self.0.locals)) {
            return value;
        }
        // Made outside the lock, since it may ask for another. The first one to be listed wins.
        let value = Arc::new(T::default());
        let mut locals = lock(&self.0.locals);
        locals.push(value);
        find(&locals).expect("one is listed")
    }

    /// As [`Scope::prepare`](super::Scope::prepare), for a thread that belongs to no scope.
    pub fn prepare<T: Send + 'static>(
        &self,
        name: impl Into<Cow<'static, str>>,
        site: &'static Location<'static>,
        f: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(JoinHandle<T>, Runnable), SpawnError> {
        let options = Options {
            name: Some(name.into()),
            site,
            stack_size: None,
            destination: Destination::OsThread,
        };
        // SAFETY: nothing is borrowed, the handle is for `f`'s output, and that destination leaves
        // the task in no queue.
        unsafe {
            let handle = spawn(&self.0, options, None, f, |task| JoinHandle::new(task))?;
            let runnable = Runnable::new(handle.thread().0.ptr(), &self.0, None);
            Ok((handle, runnable))
        }
    }

    /// The carriers, by index.
    pub fn carriers(&self) -> impl ExactSizeIterator<Item = Carrier<'_>> {
        self.0.carriers.iter().map(|remote| Carrier(remote))
    }

    /// How many OS threads it has for its carriers beyond one each: idle, or left with a thread.
    pub fn spare_threads(&self) -> usize {
        self.0.spares.counts().0
    }

    /// How often a carrier has moved to a spare OS thread.
    pub fn hand_offs(&self) -> u64 {
        self.0.spares.counts().1
    }

    /// The threads that have no parent on this runtime. Every other one descends from them.
    pub fn roots(&self) -> Vec<Thread> {
        self.0.registry.roots().into_iter().map(Thread).collect()
    }

    /// `parent`'s unfinished children on this runtime, oldest first. They come in runs, each with
    /// the names of the scopes that `parent` had open when it forked them, outermost first.
    pub fn children(&self, parent: &Thread) -> Vec<(Vec<String>, Vec<Thread>)> {
        let (mut runs, mut last) = (Vec::<(_, Vec<_>)>::new(), std::ptr::null());
        parent.0.for_each_child(|child, scope| {
            if child.is_on(&self.0.registry) {
                if !std::ptr::eq(std::mem::replace(&mut last, scope), scope) {
                    runs.push((own_scopes(scope), Vec::new()));
                }
                runs.last_mut()
                    .expect("one was pushed")
                    .1
                    .push(Thread(child.retain()));
            }
        });
        runs.reverse();
        runs.iter_mut().for_each(|(_, children)| children.reverse());
        runs
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.0.name).finish()
    }
}
