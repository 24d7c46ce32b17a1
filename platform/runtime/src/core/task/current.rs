//! What the calling thread is.
//!
//! References handed out here are `'static` in name only: a task outlives the code that runs as
//! it, and a carrier outlives every task on it. Callers never store them or send them elsewhere.

use std::cell::Cell;
use std::ops::Deref;
use std::panic::Location;
use std::ptr;

use selvage_scoped::raw::Chain;

use super::{Home, Host, Lease, OsParker, Spec, Task, TaskPtr};

#[cfg(not(all(test, selvage_loom)))]
thread_local! {
    static TASK: Cell<Option<TaskPtr>> = const { Cell::new(None) };
    static OS_TASK: Cell<Option<TaskPtr>> = const { Cell::new(None) };
    static OS_TASK_HOLDER: OsTask = OsTask::new();
}
#[cfg(all(test, selvage_loom))]
loom::thread_local! {
    static TASK: Cell<Option<TaskPtr>> = Cell::new(None);
    static OS_TASK: Cell<Option<TaskPtr>> = Cell::new(None);
    static OS_TASK_HOLDER: OsTask = OsTask::new();
}

thread_local! {
    static HOST: Cell<*const Host> = const { Cell::new(ptr::null()) };
}

/// The calling thread's task. A plain OS thread gets one on first use.
#[inline]
pub(crate) fn current() -> &'static Task {
    let task = TASK.with(Cell::get).unwrap_or_else(os_task);
    // SAFETY: the task is running, and so unfinished.
    unsafe { &*task.as_ptr() }
}

/// The spawned task that is running here. Safe in a signal handler.
#[inline]
pub(crate) fn spawned() -> Option<&'static Task> {
    // SAFETY: the task is running, and so unfinished.
    TASK.with(Cell::get).map(|task| unsafe { &*task.as_ptr() })
}

/// Installs `task` as the one running here, and returns the one that was.
#[inline]
pub(crate) fn replace(task: Option<TaskPtr>) -> Option<TaskPtr> {
    TASK.with(|current| current.replace(task))
}

/// A part of a carrier, which the monitor cannot take away while this lives (invariant 6).
pub(crate) struct Held<T: 'static> {
    value: &'static T,
    /// `None` if the caller was inside already, or is the scheduler itself.
    lease: Option<&'static Lease>,
}

impl<T> Held<T> {
    /// Goes inside the caller's lease. If that is revoked, `regain` says whether it got it back.
    #[inline(always)]
    pub(crate) fn enter(value: &'static T, regain: impl FnOnce(&Task) -> bool) -> Option<Self> {
        let task = spawned().filter(|task| !task.lease.is_inside());
        let held = Self {
            value,
            lease: task.map(|task| &task.lease),
        };
        task.is_none_or(|task| task.lease.enter() || regain(task))
            .then_some(held)
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> Drop for Held<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(lease) = self.lease {
            lease.leave();
        }
    }
}

/// The queue and memory for tasks of the caller's carrier, if it has one at the moment.
#[inline(always)]
pub(crate) fn host() -> Option<Held<Host>> {
    // SAFETY: `with_host` clears the pointer before its borrow ends.
    Held::enter(unsafe { HOST.get().as_ref() }?, |_| false)
}

/// Calls `f`, which does not unwind, as if the caller had no carrier.
#[inline]
pub(crate) fn without_host(f: impl FnOnce()) {
    let host = HOST.take();
    f();
    HOST.set(host);
}

/// # Safety
///
/// `f` does not unwind.
pub(crate) unsafe fn with_host(host: &Host, f: impl FnOnce()) {
    HOST.set(host);
    f();
    HOST.set(ptr::null());
}

#[inline(never)]
fn os_task() -> TaskPtr {
    OS_TASK.with(Cell::get).unwrap_or_else(|| {
        // Late in thread exit the holder is gone; a task that is never freed is still correct.
        let held = OS_TASK_HOLDER.try_with(|holder| holder.0);
        let task = held.unwrap_or_else(|_| std::mem::ManuallyDrop::new(OsTask::new()).0);
        OS_TASK.with(|cached| cached.set(Some(task)));
        task
    })
}

struct OsTask(TaskPtr);

impl OsTask {
    fn new() -> Self {
        let spec = Spec {
            name: std::thread::current()
                .name()
                .map(|name| name.to_owned().into()),
            spawned_at: Location::caller(),
            registry: ptr::null(),
            stack_size: 0,
            scope: ptr::null(),
            chain: Chain::EMPTY,
            locals: None,
        };
        // SAFETY: the closure borrows nothing, and this OS thread is the one that the task is on.
        unsafe {
            let task = super::create(spec, &mut None, || ());
            task.settle(Home::Os(OsParker::current()), None);
            task.detach();
            Self(task.ptr())
        }
    }
}

impl Drop for OsTask {
    fn drop(&mut self) {
        // SAFETY: this is the task's OS thread. Running it drops its locals, whose destructors may
        // still use it; after that `os_task` no longer returns it.
        unsafe {
            self.0.run(None);
            let _ = OS_TASK.try_with(Cell::take);
            self.0.finish(Task::wake);
        }
    }
}
