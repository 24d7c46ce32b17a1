//! The record of one thread: virtual, run on an OS thread, or a plain OS thread that has called in.
//!
//! Unsafe code across the crate cites these invariants.
//!
//! 1. A task holds one count on itself from its creation until [`TaskPtr::finish`]. Run queues,
//!    timers, drivers and a parent's list of children name only unfinished tasks, so they hold a
//!    bare [`TaskPtr`]. Everything else holds a counted [`TaskRef`].
//! 2. A task is in at most one run queue: once when new, then once for each wake that finds it
//!    parked, or for each yield.
//! 3. A started task has one carrier, or one OS thread, until it ends. Only the task touches [`Own`],
//!    or its carrier while it is switched out. Before the start, `Own` belongs to whoever holds the
//!    task's one place in a queue.
//! 4. A scope outlives its children. So while a task is unfinished, its chain of cancellation
//!    nodes, their owners and its inherited scoped values are alive.
//! 5. A runtime's carriers hold its [`Registry`] until its last task has finished.
//! 6. A thread uses its carrier's cells only while it is inside its [`Lease`].

mod body;
mod cancellation;
mod children;
mod context;
mod current;
mod error;
mod home;
mod id;
mod inbox;
mod lease;
mod locals;
mod memory;
mod registry;
mod signal;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::panic::Location;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU16;

use selvage_scoped::raw::Chain;

pub(crate) use body::{create, take_output};
pub(crate) use children::ScopeState;
use children::{Family, Links};
pub(crate) use context::{Context, Resume, Suspend};
pub(crate) use current::{Held, current, host, replace, spawned, with_host, without_host};
pub use error::{JoinError, Panic, SpawnError};
pub(crate) use home::{Bell, Home, Host, OsParker};
pub use id::{On, ThreadId};
pub(crate) use inbox::Mailbox;
pub(crate) use lease::Lease;
pub(crate) use locals::{Inherit, Locals};
pub(crate) use registry::{Limit, Observer, Registry};
use signal::Signal;

use super::cancel::{self, Cancelled};
use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::primitive::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};
use crate::primitive::{SpinLock, UnsafeCell};

pub(crate) type Node = cancel::Node<TaskPtr>;

/// An output that needs dropping is stored. It belongs to the handle, unless `DETACHED` came first.
const STORED: u8 = 8;
/// The thread-locals are dropped too, so a join may return.
const FINISHED: u8 = 1;
/// The handle is gone.
const DETACHED: u8 = 2;
/// Someone has registered in `joiners`.
const AWAITED: u8 = 4;

/// Stands in `Task::carrier` until the task starts.
const UNSTARTED: u16 = u16::MAX;
/// Stands in `Task::carrier` for a task on an OS thread of its own.
const NO_CARRIER: u16 = u16::MAX - 1;

pub(crate) struct Task {
    pub(crate) signal: Signal,
    pub(crate) lease: Lease,
    /// A hint that some node above this task may be cancelled. While it is false, none is.
    pub(crate) interrupted: AtomicBool,
    /// The token of `thread::park`, apart from `signal` so that other waits leave it alone.
    pub(crate) unparked: AtomicBool,
    status: AtomicU8,
    carrier: AtomicU16,
    /// Written once, by the task as it starts; read by wakers that have seen it parked.
    home: UnsafeCell<Home>,
    pub(crate) own: Own,
    /// The outermost cancellation node of this task; its parent is the scope that forked it.
    pub(crate) root: Node,
    family: SpinLock<Family>,
    /// Guarded by the parent's `family` lock.
    links: UnsafeCell<Links>,
    refs: AtomicUsize,
    vtable: &'static body::Vtable,
    /// Null for a plain OS thread.
    registry: *const Registry,
    /// Where the runtime lists this task, if no parent on that runtime does.
    root_slot: std::sync::atomic::AtomicU32,
    pub(crate) stack_size: u32,
    #[allow(clippy::box_collection, reason = "keeps every task small")]
    joiners: SpinLock<Option<Box<Vec<TaskRef>>>>,
    pub(crate) id: ThreadId,
    pub(crate) name: Option<Cow<'static, str>>,
}

/// What only the task and its carrier touch (invariant 3).
pub(crate) struct Own {
    /// The innermost cancellation node.
    pub(crate) node: Cell<*const Node>,
    /// Null unless this is a started virtual thread with a stack of ours.
    yielder: Cell<*const context::Yielder>,
    pub(crate) context: std::cell::UnsafeCell<Option<Context>>,
    /// That of its block, or 0, and that of the OS thread that last resumed it.
    pub(crate) thread_pointer: Cell<usize>,
    pub(crate) os_pointer: Cell<usize>,
    /// Roughly where the stack ends while the task is switched out, or 0. Only for prefetching.
    pub(crate) innermost: Cell<usize>,
    /// The scoped values that it inherits.
    pub(crate) chain: Chain,
    pub(crate) locals: RefCell<Option<Box<Locals>>>,
    /// What cut the task's work short with no error. Boxed, to keep every task small.
    pub(crate) incomplete: Cell<Option<Box<Cancelled>>>,
    /// How many more operations it may complete without parking before it must yield.
    pub(crate) budget: Cell<u8>,
    /// How often it has been resumed.
    pub(crate) runs: Cell<u32>,
    /// Whether it has ever lost its carrier.
    pub(crate) overran: Cell<bool>,
    /// Whether its processor time is being counted.
    pub(crate) metered: Cell<bool>,
    /// Whether it was sent to a chosen carrier.
    pub(crate) placed: Cell<bool>,
    /// Whether it holds a second count on itself, from [`TaskRef::recycle`].
    spare_count: Cell<bool>,
}

/// What a new task is made from.
pub(crate) struct Spec {
    pub(crate) name: Option<Cow<'static, str>>,
    pub(crate) spawned_at: &'static Location<'static>,
    pub(crate) registry: *const Registry,
    pub(crate) stack_size: u32,
    /// The node of the scope that forks it, or null.
    pub(crate) scope: *const Node,
    pub(crate) chain: Chain,
    pub(crate) locals: Option<Box<Locals>>,
}

impl Task {
    #[inline]
    fn new(this: TaskPtr, vtable: &'static body::Vtable, spec: Spec) -> Self {
        Self {
            signal: Signal::new(),
            lease: Lease::new(),
            interrupted: AtomicBool::new(false),
            unparked: AtomicBool::new(false),
            status: AtomicU8::new(0),
            carrier: AtomicU16::new(UNSTARTED),
            home: UnsafeCell::new(Home::None),
            own: Own {
                // SAFETY: `this` points to memory with room for a task; only an address is taken.
                node: Cell::new(unsafe { &raw const (*this.0.as_ptr()).root }),
                yielder: Cell::new(ptr::null()),
                context: std::cell::UnsafeCell::new(None),
                thread_pointer: Cell::new(0),
                os_pointer: Cell::new(0),
                innermost: Cell::new(0),
                chain: spec.chain,
                locals: RefCell::new(spec.locals),
                incomplete: Cell::new(None),
                budget: Cell::new(0),
                runs: Cell::new(0),
                overran: Cell::new(false),
                metered: Cell::new(false),
                placed: Cell::new(false),
                spare_count: Cell::new(false),
            },
            // SAFETY: the forking scope is open, and outlives the task (invariant 4).
            root: unsafe { Node::root(this, spec.scope, spec.spawned_at) },
            family: SpinLock::default(),
            links: UnsafeCell::new(Links::default()),
            refs: AtomicUsize::new(2),
            vtable,
            registry: spec.registry,
            root_slot: u32::MAX.into(),
            stack_size: spec.stack_size,
            joiners: SpinLock::new(None),
            id: ThreadId::next(host().as_ref().map(|host| &host.next_id)),
            name: spec.name,
        }
    }

    #[inline]
    pub(crate) fn ptr(&self) -> TaskPtr {
        self.root.owner
    }

    /// A new counted reference.
    #[inline]
    pub(crate) fn retain(&self) -> TaskRef {
        self.refs.fetch_add(1, Relaxed);
        TaskRef(self.ptr())
    }

    /// A counted reference to the calling thread's task.
    #[inline]
    pub(crate) fn retain_own() -> TaskRef {
        let task = current();
        match task.own.spare_count.replace(false) {
            true => TaskRef(task.ptr()),
            false => task.retain(),
        }
    }

    pub(crate) fn spawned_at(&self) -> &'static Location<'static> {
        self.root.site
    }

    pub(crate) fn label(&self) -> &str {
        self.name.as_deref().unwrap_or("unnamed")
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        // Acquire pairs with the release in `publish`.
        self.status.load(Acquire) & FINISHED != 0
    }

    pub(crate) fn is_started(&self) -> bool {
        self.carrier.load(Relaxed) != UNSTARTED
    }

    /// Whether it was spawned, and has started on an OS thread of its own.
    pub(crate) fn is_on_os_thread(&self) -> bool {
        self.carrier.load(Relaxed) == NO_CARRIER && !self.registry.is_null()
    }

    /// The index of the carrier that it started on.
    #[inline]
    pub(crate) fn carrier(&self) -> Option<usize> {
        let index = self.carrier.load(Relaxed);
        (index < NO_CARRIER).then_some(index.into())
    }

    /// Whether it belongs to the runtime that has `registry`.
    #[inline]
    pub(crate) fn is_on(&self, registry: &Registry) -> bool {
        ptr::eq(self.registry, registry)
    }

    /// # Safety
    ///
    /// The task must stay unfinished while the result is used (invariant 5).
    #[inline]
    pub(crate) unsafe fn registry(&self) -> Option<&Registry> {
        // SAFETY: by the caller's promise.
        unsafe { self.registry.as_ref() }
    }

    /// Says where wakes go.
    ///
    /// # Safety
    ///
    /// Called once, by the OS thread that starts the task, before the task first parks.
    #[inline]
    pub(crate) unsafe fn settle(&self, home: Home, carrier: Option<usize>) {
        // SAFETY: no waker reads `home` before it has seen the task parked.
        self.home.with_mut(|slot| unsafe { *slot = home });
        let index = carrier.map_or(NO_CARRIER, |index| index as u16);
        self.carrier.store(index, Relaxed);
    }

    /// Asks for a wake when the task finishes. The caller then checks [`Self::is_finished`].
    pub(crate) fn add_joiner(&self, joiner: &Task) {
        let mut joiners = self.joiners.lock();
        let list = joiners.get_or_insert_default();
        if !list.iter().any(|known| known.id == joiner.id) {
            list.push(joiner.retain());
        }
        drop(joiners);
        self.status.fetch_or(AWAITED, AcqRel);
    }

    /// Offers the output. Returns false if there is no handle left to take it.
    #[inline]
    fn offer_output(&self) -> bool {
        self.status.fetch_or(STORED, AcqRel) & DETACHED == 0
    }

    /// Announces the end.
    #[inline]
    fn publish(&self) {
        let before = self.status.fetch_or(FINISHED, AcqRel);
        if before & AWAITED != 0 {
            let joiners = self.joiners.lock().take();
            joiners
                .iter()
                .flat_map(|list| list.iter())
                .for_each(|joiner| joiner.wake());
        }
    }

    /// Gives up the handle's claim. Returns true if the output is there, and is the caller's.
    #[inline]
    pub(crate) fn detach(&self) -> bool {
        self.is_finished() || self.status.fetch_or(DETACHED, AcqRel) & STORED != 0
    }
}

/// An uncounted pointer to an unfinished task (invariant 1).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TaskPtr(NonNull<Task>);

// SAFETY: a task's shared fields are atomic or locked, its closure and output are `Send`, and the
// rest is confined by invariant 3.
unsafe impl Send for TaskPtr {}
// SAFETY: as above.
unsafe impl Sync for TaskPtr {}

impl TaskPtr {
    #[inline]
    pub(crate) fn as_ptr(self) -> *mut Task {
        self.0.as_ptr()
    }

    /// Runs the task's closure here, or drops it for the reason given, and stores its output.
    ///
    /// # Safety
    ///
    /// Called once, by the OS thread that holds the new task. To run the closure, it must first
    /// install the task as current.
    #[inline]
    pub(crate) unsafe fn run(self, abandoned: Option<SpawnError>) {
        // SAFETY: by the caller's promise.
        unsafe { (self.vtable.run)(self, abandoned) }
    }

    /// Drops the closure without running it, reports `why` to the handle and finishes the task.
    ///
    /// # Safety
    ///
    /// The caller has taken the unstarted task out of its queue.
    pub(crate) unsafe fn abandon(self, why: SpawnError) {
        // SAFETY: by the caller's promise nobody else will run or finish it.
        unsafe {
            self.run(Some(why));
            self.finish(Task::wake);
        }
    }

    /// As [`Self::abandon`], for a task that its scope has refused.
    ///
    /// # Safety
    ///
    /// No other thread knows of the task.
    pub(crate) unsafe fn discard(self) {
        // SAFETY: by the caller's promise.
        unsafe {
            (*self.as_ptr()).root.orphan();
            self.abandon(SpawnError::Closed);
        }
    }

    /// Leaves the parent and the runtime, and gives up the task's count on itself. `wake` is
    /// called on the parent if it was waiting for only this child.
    ///
    /// # Safety
    ///
    /// Called once, after the output is stored. The caller must not use the pointer again.
    #[inline]
    pub(crate) unsafe fn finish(self, wake: impl FnOnce(&Task)) {
        // SAFETY: the task is unfinished until it has left both its runtime and its parent. Once
        // it has left the runtime, this function does not use that again.
        unsafe {
            if let Some(registry) = self.registry() {
                registry.retire(&self);
            }
            self.leave_parent(wake);
        }
        let counts = 1 + usize::from(self.own.spare_count.get());
        std::mem::ManuallyDrop::new(TaskRef(self)).release(counts);
    }
}

impl Deref for TaskPtr {
    type Target = Task;

    #[inline]
    fn deref(&self) -> &Task {
        // SAFETY: invariant 1.
        unsafe { self.0.as_ref() }
    }
}

/// A counted reference to a task.
pub(crate) struct TaskRef(TaskPtr);

impl Deref for TaskRef {
    type Target = Task;

    #[inline]
    fn deref(&self) -> &Task {
        &self.0
    }
}

impl TaskRef {
    /// Drops this, or leaves its count for the task's next [`Task::retain_own`] if the caller is the
    /// task. A thread that waits again and again thus changes no shared count.
    #[inline]
    pub(crate) fn recycle(self) {
        if spawned().is_some_and(|current| current.ptr() == self.0)
            && !self.own.spare_count.replace(true)
        {
            std::mem::forget(self);
        }
    }

    /// The reference is not used afterwards, and stands for that many counts.
    #[inline]
    fn release(&mut self, counts: usize) {
        // Release pairs with the fence below, so every use happens before the free. Nobody can add
        // to the last counts, since only a finished task has none of its own.
        if self.refs.load(Relaxed) == counts || self.refs.fetch_sub(counts, Release) == counts {
            fence(Acquire);
            // SAFETY: those were the last counts.
            unsafe { body::free(self.0) }
        }
    }
}

impl Clone for TaskRef {
    #[inline]
    fn clone(&self) -> Self {
        self.retain()
    }
}

impl Drop for TaskRef {
    #[inline]
    fn drop(&mut self) {
        self.release(1);
    }
}
