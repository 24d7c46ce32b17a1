//! Making a task, entering it in its scope and runtime, and choosing its carrier.

use std::borrow::Cow;
use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use selvage_scoped::raw::Chain;

use super::carrier::{self, Scheduler};
use super::task::{self, Locals, Node, SpawnError, Spec, TaskPtr, TaskRef};
use super::{park, spans};
use crate::primitive::contain;

/// A scope with this many children already started is holding long-lived threads, not short forks.
const CROWD: usize = 16;
/// A thread that forks this many children in a row yields, so that they start as it goes.
const FORKS_PER_YIELD: usize = 256;

pub(crate) struct Options {
    pub(crate) name: Option<Cow<'static, str>>,
    pub(crate) site: &'static Location<'static>,
    pub(crate) stack_size: Option<usize>,
    pub(crate) destination: Destination,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Destination {
    #[default]
    Anywhere,
    /// The carrier with the fewest threads.
    Spread,
    /// No carrier. The caller makes a `Runnable` of it.
    OsThread,
}

/// A scope that a child is about to join, and the scoped values that it passes on.
pub(crate) type Parent<'a> = (&'a Node, Chain);

/// Makes a task that runs `f`, and queues it. `handle` gets the claim on its output, so that the
/// claim is given up if the task is refused.
///
/// # Safety
///
/// All that `F` and `T` borrow outlives `parent`'s scope. With no parent they borrow nothing.
#[inline]
pub(crate) unsafe fn spawn<F, T, H>(
    scheduler: &Arc<Scheduler>,
    options: Options,
    parent: Option<Parent<'_>>,
    f: F,
    handle: impl FnOnce(TaskRef) -> H,
) -> Result<H, SpawnError>
where
    F: FnOnce() -> T + Send,
    T: Send,
{
    let (scope, destination) = (parent.map(|(node, _)| node), options.destination);
    let spec = Spec {
        name: options.name,
        spawned_at: options.site,
        registry: &raw const scheduler.registry,
        stack_size: options.stack_size.unwrap_or(scheduler.stack_size) as u32,
        scope: scope.map_or(ptr::null(), ptr::from_ref),
        chain: parent.map_or(Chain::EMPTY, |(_, chain)| chain),
        locals: Locals::inherited(),
    };
    let mut span = scope.and_then(|_| spans::current());
    let admitted = scheduler
        .registry
        .admit(destination != Destination::OsThread);
    admitted.inspect_err(|_| scope.into_iter().for_each(Node::count_refusal))?;
    // SAFETY: a scope does not end before the task has finished and left it. The task is new, and
    // is abandoned or queued.
    let (handle, siblings) = unsafe {
        let task = task::create(spec, &mut span, f);
        let entered = enter(scheduler, task.ptr(), scope);
        if let (Ok(siblings), false) = (&entered, destination == Destination::OsThread) {
            place(scheduler, task.ptr(), destination, *siblings);
        }
        (handle(task), entered?)
    };
    if siblings.is_some_and(|count| count % FORKS_PER_YIELD == 0) && carrier::home().is_some() {
        park::yield_now();
    }
    Ok(handle)
}

/// Enters a task in its scope and runtime, or abandons it. Returns the size of its scope.
///
/// # Safety
///
/// `task` is new, and `scope` is the node that it was made with.
#[inline]
unsafe fn enter(
    scheduler: &Scheduler,
    task: TaskPtr,
    scope: Option<&Node>,
) -> Result<Option<usize>, SpawnError> {
    let siblings = match scope.map(|scope| task.join_parent(scope)) {
        Some(None) => {
            // SAFETY: nobody else knows of the task.
            unsafe { task.discard() };
            return Err(SpawnError::Closed);
        }
        joined => joined.flatten(),
    };
    let registry = &scheduler.registry;
    if !scope.is_some_and(|scope| scope.owner.is_on(registry)) && !registry.adopt(task) {
        // SAFETY: the task is in no queue.
        unsafe { task.abandon(SpawnError::Closed) };
        return Err(SpawnError::Closed);
    }
    Ok(siblings)
}

#[inline]
fn place(
    scheduler: &Arc<Scheduler>,
    task: TaskPtr,
    destination: Destination,
    siblings: Option<usize>,
) {
    let home = carrier::home().filter(|home| Arc::ptr_eq(home.scheduler, scheduler));
    let index = home.map(|home| home.index);
    // The task is already in its scope, so a panic here must not keep it out of a queue.
    if let Some(policy) = &scheduler.policy
        && let Some(Some(chosen)) = contain(|| policy(scheduler, &task, index))
    {
        return scheduler.carriers[chosen % scheduler.carriers.len()].place(task);
    }
    let is_fork = destination == Destination::Anywhere;
    match (index.and_then(|_| carrier::try_hold()), siblings) {
        (Some(carrier), Some(siblings)) if is_fork => {
            if siblings <= CROWD || siblings <= CROWD + carrier.fresh_len() {
                return carrier.push_fresh(task);
            }
            // Reading the loads takes cache lines from busy carriers, so a large scope's
            // forks go out in runs, each a small share of it.
            let (mut chosen, sent) = carrier.favoured.get();
            let is_over = sent >= (siblings / 64).min(64);
            if is_over {
                chosen = scheduler.least_loaded(index);
            }
            carrier
                .favoured
                .set((chosen, if is_over { 1 } else { sent + 1 }));
            match chosen {
                chosen if Some(chosen) == index => carrier.push_fresh(task),
                chosen => scheduler.carriers[chosen].place(task),
            }
        }
        _ => scheduler.carriers[scheduler.least_loaded(index)].place(task),
    }
}
