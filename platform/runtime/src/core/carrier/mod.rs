//! A carrier: the queues, timers and driver with which one OS thread runs virtual threads in turn.
//!
//! It keeps two queues. *Ready* holds threads that must run here, oldest first. *Fresh* holds
//! unstarted forks, newest first, and other carriers may steal from its far end.
//!
//! Each ready thread gets a turn. The forks that it makes run straight after it, depth first, and
//! the last of them hands the carrier back to it, so a short fork and join stays in the cache. A
//! turn ends after [`TURN`] switches. Leftover forks get one turn per pass over the ready queue,
//! and the oldest is pulled out every [`FRESH_WAIT`], so nothing starves.

mod idle;
mod monitor;
mod remote;
mod runnable;
mod scheduler;
mod spares;
mod switch;

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use crossbeam::deque::Worker;

pub(crate) use idle::Watch;
pub(crate) use monitor::Monitor;
pub(crate) use remote::Remote;
pub use runnable::Runnable;
pub(crate) use runnable::entered;
pub(crate) use scheduler::{Blocked, Hooks, Policy, Scheduler, VirtualTime};
pub(crate) use spares::{Shared, Spares};
use switch::HandedOff;
pub(crate) use switch::{Woken, stack_depth};

use super::clock::{self, Nanos};
use super::driver::Reactor;
use super::stack::Stacks;
use super::task::{self, Held, Host, Task, TaskPtr};
use super::tls::{self, Blocks, register};
use super::{OsThread, prefetch, timers};
use crate::primitive::{as_if_held, holds_spin_lock};

thread_local! {
    static CARRIER: Cell<*const Carrier> = const { Cell::new(ptr::null()) };
}

/// The most switches in one turn.
const TURN: u32 = 64;
/// How long the oldest fork may lie under newer ones.
const FRESH_WAIT: Duration = Duration::from_millis(1);
/// A busy carrier aims to look at its timers, inbox and driver this often.
const POLL_EVERY: Duration = Duration::from_micros(200);
/// The most switches between those looks.
const MAX_STRIDE: u32 = 128;
/// How many operations a thread may complete without parking before it must yield.
const BUDGET: u8 = 32;

pub(crate) struct Carrier {
    index: usize,
    remote: Arc<Remote>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) reactor: Reactor,
    host: Host,
    fresh: Worker<TaskPtr>,
    /// The owner whose last child has just ended.
    next: Cell<Option<TaskPtr>>,
    /// Forks made in this turn that have not run.
    forked: Cell<u32>,
    timers: RefCell<timers::Wheel<TaskPtr>>,
    /// Without them, each thread runs on an OS thread of its own.
    blocks: Option<&'static Blocks>,
    stacks: RefCell<Stacks>,
    /// The time at the last poll.
    now: Cell<Nanos>,
    stride: Cell<u32>,
    until_poll: Cell<u32>,
    /// When the fresh queue was last empty or lost its oldest, and its count of drains then.
    fresh_served: Cell<(Nanos, u64)>,
    /// Where this carrier last sent a fork of a crowded scope, and how many in a row.
    pub(crate) favoured: Cell<(usize, usize)>,
    idle: idle::State,
    /// What a thread calls when it is resumed for a [visit](Self::visit).
    visitor: Cell<Option<switch::Visitor>>,
}

impl Carrier {
    pub(crate) fn new(
        index: usize,
        scheduler: Arc<Scheduler>,
        fresh: Worker<TaskPtr>,
        reactor: Reactor,
    ) -> Self {
        let now = scheduler.now();
        *scheduler.carriers[index].busy.lock() = (0, Nanos::real().0);
        Self {
            index,
            remote: scheduler.carriers[index].clone(),
            host: Host::new(&scheduler.carriers[index].mailbox),
            blocks: tls::blocks().ok(),
            stacks: RefCell::new(Stacks::default()),
            scheduler,
            reactor,
            fresh,
            next: Cell::new(None),
            forked: Cell::new(0),
            timers: RefCell::new(timers::Wheel::new(now)),
            now: Cell::new(now),
            stride: Cell::new(1),
            until_poll: Cell::new(0),
            fresh_served: Cell::new((now, 0)),
            favoured: Cell::new((index, 0)),
            idle: idle::State::default(),
            visitor: Cell::new(None),
        }
    }

    /// Runs threads on the calling OS thread, until the runtime stops or the carrier is handed off.
    fn work(&self) -> Result<(), HandedOff> {
        let mut ended = Ok(());
        // A carrier that unwound would strand the live stacks that it owns.
        let work = || {
            let work = std::panic::AssertUnwindSafe(|| self.run_until_stopped());
            ended = std::panic::catch_unwind(work).unwrap_or_else(|_| std::process::abort());
        };
        CARRIER.set(self);
        self.remote.set_os_thread(OsThread::current());
        // SAFETY: `work` does not unwind.
        unsafe {
            task::with_host(&self.host, || {
                clock::with_virtual(self.scheduler.clock(), work)
            })
        };
        CARRIER.set(ptr::null());
        ended
    }

    fn run_until_stopped(&self) -> Result<(), HandedOff> {
        self.catch_up();
        while !self.scheduler.is_stopped() {
            let ran = match &self.scheduler.virtual_time {
                None => self.pass()?,
                Some(time) => self.chosen_step(&**time)?,
            };
            if !ran {
                self.idle();
            }
        }
        self.account(Nanos::real(), false);
        self.remote.mailbox.close();
        Ok(())
    }

    /// After a hand-off, more threads that block or compute may be next in line. Those whose timers
    /// have fired go ahead of them, unless they have lost the carrier before.
    fn catch_up(&self) {
        self.flush_next();
        let waiting = self.host.ready.borrow().len();
        self.timers
            .borrow_mut()
            .expire(Nanos::now(), |task| task.wake());
        let mut ready = self.host.ready.borrow_mut();
        for task in ready.split_off(waiting).into_iter().rev() {
            match task.own.overran.get() {
                true => ready.push_back(task),
                false => ready.push_front(task),
            }
        }
        drop(ready);
        self.poll_busy();
    }

    /// Gives a turn to every ready thread and to the leftover forks. Returns whether any ran.
    fn pass(&self) -> Result<bool, HandedOff> {
        let waiting = self.host.ready.borrow().len();
        for _ in 0..waiting {
            let Some(task) = self.host.ready.borrow_mut().pop_front() else {
                break;
            };
            self.prefetch_upcoming();
            self.forked.set(0);
            self.step(task)?;
            self.finish_turn()?;
        }
        let mut ran = waiting > 0;
        for _ in 0..TURN {
            let Some(task) = self.pop_fresh() else { break };
            ran = true;
            self.step(task)?;
            self.flush_next();
        }
        Ok(ran)
    }

    #[inline]
    fn prefetch_upcoming(&self) {
        let ready = self.host.ready.borrow();
        if let Some(later) = ready.get(3) {
            prefetch::range(later.as_ptr().addr(), size_of::<Task>() + prefetch::LINE);
            // This record was fetched two threads ago.
            let own = &ready[1].own;
            prefetch::range(own.innermost.get(), prefetch::FRAMES);
            if let (Some(blocks), pointer @ 1..) = (self.blocks, own.thread_pointer.get()) {
                let ours = CARRIER
                    .with(ptr::from_ref)
                    .addr()
                    .wrapping_sub(register::get());
                blocks.prefetch_switch(pointer);
                prefetch::range(pointer.wrapping_add(ours), 1);
                // A cancelled thread is likely to make an error, return through all its frames, and end.
                if ready[1].interrupted.load(Relaxed) {
                    prefetch::below(blocks.stack_base(pointer));
                    let deeper = own.innermost.get().saturating_sub(prefetch::FRAMES);
                    prefetch::range(deeper, prefetch::FRAMES);
                    blocks.prefetch_end(pointer);
                }
            }
        }
    }

    #[inline]
    fn finish_turn(&self) -> Result<(), HandedOff> {
        for _ in 1..TURN {
            let next = self.next.take().or_else(|| {
                self.forked.set(self.forked.get().checked_sub(1)?);
                self.pop_fresh()
            });
            match next {
                Some(task) => self.step(task)?,
                None => return Ok(()),
            }
        }
        self.flush_next();
        Ok(())
    }

    /// Runs whichever waiting thread `time` chooses.
    fn chosen_step(&self, time: &dyn VirtualTime) -> Result<bool, HandedOff> {
        let mut ready = self.host.ready.borrow_mut();
        ready.extend(self.next.take());
        ready.extend(std::iter::from_fn(|| self.fresh.pop()));
        let next = time
            .choose(ready.len())
            .and_then(|index| ready.swap_remove_back(index));
        drop(ready);
        next.map_or(Ok(false), |task| self.step(task).map(|()| true))
    }

    #[inline(always)]
    fn step(&self, task: TaskPtr) -> Result<(), HandedOff> {
        self.run(task)?;
        match self.until_poll.get().checked_sub(1) {
            Some(left) => self.until_poll.set(left),
            None => self.poll_busy(),
        }
        Ok(())
    }

    #[inline]
    fn pop_fresh(&self) -> Option<TaskPtr> {
        if self.fresh.is_empty() {
            return None;
        }
        let task = self.fresh.pop()?;
        if self.fresh.is_empty() {
            bump(&self.remote.drains, 1);
        }
        Some(task)
    }

    #[inline]
    fn flush_next(&self) {
        if let Some(owner) = self.next.take() {
            self.host.push_ready(owner);
        }
    }

    /// Polls between threads, and sets the stride so that slow threads mean frequent polls.
    #[inline(never)]
    fn poll_busy(&self) {
        let before = self.now.get();
        self.poll();
        let stride = self.stride.get();
        let took = self.now.get().since(before).as_nanos().max(1);
        let fitting = u128::from(stride) * POLL_EVERY.as_nanos() / took;
        self.stride
            .set(fitting.clamp(1, u128::from(MAX_STRIDE.min(stride * 2))) as u32);
        self.until_poll.set(self.stride.get() - 1);
        self.rescue_oldest_fork();
    }

    /// Gathers everything that has become ready, without waiting.
    fn poll(&self) {
        self.reactor.poll(Some(Duration::ZERO));
        self.gather();
    }

    pub(crate) fn gather(&self) {
        let now = Nanos::now();
        self.now.set(now);
        self.take_inbox();
        self.timers.borrow_mut().expire(now, |task| task.wake());
        self.stacks.borrow_mut().trim(now);
        self.host.blocks.borrow_mut().trim(now);
        self.remote
            .ready
            .store(self.host.ready.borrow().len(), Relaxed);
    }

    fn take_inbox(&self) {
        let jobs = self
            .remote
            .mailbox
            .inbox
            .take(&mut self.host.ready.borrow_mut());
        jobs.into_iter().for_each(|job| job());
    }

    fn rescue_oldest_fork(&self) {
        let (served, drains) = self.fresh_served.get();
        let latest = (self.now.get(), self.remote.drains.load(Relaxed));
        if drains != latest.1 || self.fresh.is_empty() {
            self.fresh_served.set(latest);
        } else if latest.0.since(served) >= FRESH_WAIT {
            self.fresh_served.set(latest);
            self.host
                .ready
                .borrow_mut()
                .extend(self.remote.fresh.steal().success());
        }
    }

    #[inline]
    pub(crate) fn has_ready(&self) -> bool {
        !self.host.ready.borrow().is_empty()
    }

    /// Whether another thread may run before the next poll.
    #[inline]
    pub(crate) fn has_others(&self) -> bool {
        self.has_ready() || !self.fresh.is_empty()
    }

    /// The exact time of the first timer.
    pub(crate) fn first_timer(&self) -> Nanos {
        self.timers.borrow().earliest()
    }

    /// Queues an unstarted thread where it can be stolen.
    #[inline]
    pub(crate) fn push_fresh(&self, task: TaskPtr) {
        let is_first = self.fresh.is_empty();
        self.fresh.push(task);
        self.forked.set(self.forked.get().saturating_add(1));
        bump(&self.remote.forks, 1);
        // Pairs with the fence in `sleep`: a carrier on its way to sleep sees this fork, or we
        // see it sleeping. Later forks rely on the first. If that was just stolen, one may go
        // unwatched, and then runs here.
        if is_first {
            fence(SeqCst);
        }
        self.scheduler.watch.recruit(&self.scheduler.carriers);
    }

    #[inline]
    pub(crate) fn fresh_len(&self) -> usize {
        self.fresh.len()
    }
}

/// The caller's carrier. Its cells are for the scheduler, and for a thread that holds it.
#[inline(always)]
fn current() -> Option<&'static Carrier> {
    // SAFETY: `work` and each thread clear their pointer before they end, and it outlives both.
    unsafe { CARRIER.get().as_ref() }
}

/// The runtime of the caller's carrier or [`Runnable`].
#[inline]
pub(crate) fn scheduler() -> Option<&'static Arc<Scheduler>> {
    current().map(|carrier| &carrier.scheduler).or_else(entered)
}

/// Where a virtual thread belongs.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) scheduler: &'static Arc<Scheduler>,
    pub(crate) index: usize,
}

/// `None` unless the caller is a virtual thread.
#[inline(always)]
pub(crate) fn home() -> Option<Place> {
    task::spawned().and(current()).map(|carrier| Place {
        scheduler: &carrier.scheduler,
        index: carrier.index,
    })
}

/// The calling virtual thread's carrier. One that has lost it first waits for a turn there.
#[inline(always)]
pub(crate) fn hold() -> Option<Held<Carrier>> {
    let carrier = task::spawned().and(current())?;
    Held::enter(carrier, |task| {
        carrier.rejoin(task);
        true
    })
}

/// The carrier that the caller is running on at the moment, as a thread or as its scheduler.
#[inline(always)]
pub(crate) fn try_hold() -> Option<Held<Carrier>> {
    Held::enter(current()?, |_| false)
}

/// Calls `f` with the thread-locals of the OS thread under the caller. There it blocks as an OS
/// thread would, and never parks.
///
/// # Safety
///
/// `f` does not unwind, and the caller is not inside glibc's malloc.
#[inline]
pub(crate) unsafe fn on_os_thread_locals<T>(f: impl FnOnce() -> T) -> T {
    let (Some(task), Some(blocks)) = (task::spawned(), current().and_then(|home| home.blocks))
    else {
        return f();
    };
    let (mut f, mut value, held) = (Some(f), None, holds_spin_lock());
    let mut call = || {
        // These thread-locals are the scheduler's, and `f` has no lease on its carrier.
        let carrier = CARRIER.take();
        task::without_host(|| as_if_held(held, || value = f.take().map(|f| f())));
        CARRIER.set(carrier);
    };
    let call = std::hint::black_box(&mut call as &mut dyn FnMut());
    // SAFETY: by the caller's promise. Each resume writes that pointer, and the frames that use it
    // wait for this thread to switch.
    unsafe {
        blocks.run_on(task.own.os_pointer.get(), call);
        value.unwrap_unchecked()
    }
}

/// Counts an operation that did not park, and yields once there have been 32 in a row. Call it from
/// an operation that can succeed at once, or a loop around that would keep its carrier.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{Runtime, lowlevel, thread};
///
/// let runtime = Runtime::builder().carriers(1).build()?;
/// let value = runtime.run(|| {
///     let neighbour = thread::spawn(|| 7);
///     while !neighbour.is_finished() {
///         lowlevel::spend_budget();
///     }
///     Ok(neighbour.join()?)
/// })?;
/// assert_eq!(value, 7);
/// # anyhow::Ok(())
/// ```
#[inline]
pub fn spend_budget() {
    if let (Some(task), Some(_)) = (task::spawned(), current()) {
        match task.own.budget.get().checked_sub(1) {
            Some(left) => task.own.budget.set(left),
            None => hold()
                .into_iter()
                .for_each(|carrier| carrier.yield_now(task)),
        }
    }
}

/// Adds to a counter that only one thread writes.
#[inline]
fn bump(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}
