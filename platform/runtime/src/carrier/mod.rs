//! A carrier: one OS thread that runs virtual threads in turn.
//!
//! It keeps two queues. *Ready* holds threads that must run here, oldest first. *Fresh* holds
//! unstarted forks, newest first, and other carriers may steal from its far end.
//!
//! Each ready thread gets a turn. The forks that it makes run straight after it, depth first, and
//! the last of them hands the carrier back to it, so a short fork and join stays in the cache. A
//! turn ends after [`TURN`] switches. Leftover forks get one turn per pass over the ready queue,
//! and the oldest is pulled out every [`FRESH_PATIENCE`], so nothing starves.

mod idle;
mod inbox;
pub(crate) mod prefetch;
pub(crate) mod spans;
mod switch;
mod timers;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use crossbeam::deque::Worker;

pub(crate) use idle::Watch;
pub(crate) use inbox::Remote;
pub(crate) use switch::{Coroutine, Yielder, in_user_code};

use crate::context;
use crate::driver::Reactor;
use crate::runtime::Shared;
use crate::stack::Stacks;
use crate::task::{Spares, TaskPtr};
use crate::time::Nanos;

/// The most switches in one turn.
const TURN: u32 = 64;
/// How long the oldest fork may lie under newer ones.
const FRESH_PATIENCE: Duration = Duration::from_millis(1);
/// A busy carrier aims to look at its timers, inbox and driver this often.
const POLL_EVERY: Duration = Duration::from_micros(200);
/// The most switches between those looks.
const MAX_STRIDE: u32 = 128;
/// How many operations a thread may complete without parking before it must yield.
const BUDGET: u32 = 32;

pub(crate) struct Carrier {
    index: usize,
    remote: Arc<Remote>,
    pub(crate) runtime: Arc<Shared>,
    pub(crate) reactor: Reactor,
    ready: RefCell<VecDeque<TaskPtr>>,
    fresh: Worker<TaskPtr>,
    /// The owner whose last child has just ended.
    handoff: Cell<Option<TaskPtr>>,
    /// Forks made in this turn that have not run.
    forked: Cell<u32>,
    timers: RefCell<timers::Wheel<TaskPtr>>,
    pub(crate) stacks: RefCell<Stacks>,
    pub(crate) blocks: RefCell<Spares>,
    /// The time at the last poll.
    now: Cell<Nanos>,
    stride: Cell<u32>,
    until_poll: Cell<u32>,
    /// When the fresh queue was last empty or lost its oldest, and its count of drains then.
    fresh_served: Cell<(Nanos, u64)>,
    budget: Cell<u32>,
    /// Where this carrier last sent a fork of a crowded scope, and how many in a row.
    pub(crate) favoured: Cell<(usize, usize)>,
    /// How many threads are parked in the middle of a panic.
    pub(crate) unwinding: Cell<u32>,
    idle: idle::State,
    /// A parked thread's answer to [`Self::inspect`].
    sighting: Cell<Option<crate::inspect::Sighting>>,
}

impl Carrier {
    pub(crate) fn new(
        index: usize,
        runtime: Arc<Shared>,
        fresh: Worker<TaskPtr>,
        reactor: Reactor,
    ) -> Self {
        let now = runtime.now();
        Self {
            index,
            remote: runtime.carriers[index].clone(),
            stacks: RefCell::new(Stacks::default()),
            runtime,
            reactor,
            ready: RefCell::default(),
            fresh,
            handoff: Cell::new(None),
            forked: Cell::new(0),
            timers: RefCell::new(timers::Wheel::new(now)),
            blocks: RefCell::default(),
            now: Cell::new(now),
            stride: Cell::new(1),
            until_poll: Cell::new(0),
            fresh_served: Cell::new((now, 0)),
            budget: Cell::new(BUDGET),
            favoured: Cell::new((index, 0)),
            unwinding: Cell::new(0),
            idle: idle::State::default(),
            sighting: Cell::new(None),
        }
    }

    /// Runs threads until the runtime stops.
    pub(crate) fn work(&self) {
        context::with_carrier(self, || {
            while !self.runtime.stopped.load(Acquire) {
                let ran = match &self.runtime.simulation {
                    None => self.pass(),
                    Some(simulation) => self.shuffled_step(simulation),
                };
                if !ran {
                    self.idle();
                }
            }
        });
    }

    /// Gives a turn to every ready thread and to the leftover forks. Returns whether any ran.
    fn pass(&self) -> bool {
        let waiting = self.ready.borrow().len();
        for _ in 0..waiting {
            let Some(task) = self.ready.borrow_mut().pop_front() else {
                break;
            };
            prefetch::upcoming(&self.ready.borrow());
            self.forked.set(0);
            self.step(task);
            self.finish_turn();
        }
        let mut ran = waiting > 0;
        for _ in 0..TURN {
            let Some(task) = self.pop_fresh() else { break };
            ran = true;
            self.step(task);
            self.flush_handoff();
        }
        ran
    }

    #[inline]
    fn finish_turn(&self) {
        for _ in 1..TURN {
            let next = self.handoff.take().or_else(|| {
                self.forked.set(self.forked.get().checked_sub(1)?);
                self.pop_fresh()
            });
            match next {
                Some(task) => self.step(task),
                None => return,
            }
        }
        self.flush_handoff();
    }

    /// The test runtime's order: any waiting thread, by its seed.
    fn shuffled_step(&self, simulation: &crate::testing::Simulation) -> bool {
        let mut ready = self.ready.borrow_mut();
        ready.extend(self.handoff.take());
        ready.extend(std::iter::from_fn(|| self.fresh.pop()));
        let next = simulation
            .choose(ready.len())
            .and_then(|index| ready.swap_remove_back(index));
        drop(ready);
        next.map(|task| self.step(task)).is_some()
    }

    #[inline(always)]
    fn step(&self, task: TaskPtr) {
        self.run(task);
        match self.until_poll.get().checked_sub(1) {
            Some(left) => self.until_poll.set(left),
            None => self.poll_busy(),
        }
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
    fn flush_handoff(&self) {
        if let Some(owner) = self.handoff.take() {
            self.push_ready(owner);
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

    fn gather(&self) {
        let now = self.runtime.now();
        self.now.set(now);
        self.take_inbox();
        self.timers.borrow_mut().expire(now, |task| task.wake());
        self.stacks.borrow_mut().trim(now);
        self.blocks.borrow_mut().trim(now);
        self.remote.ready.store(self.ready.borrow().len(), Relaxed);
    }

    fn take_inbox(&self) {
        let jobs = self.remote.inbox.take(&mut self.ready.borrow_mut());
        jobs.into_iter().for_each(|job| job(self));
    }

    fn rescue_oldest_fork(&self) {
        let (served, drains) = self.fresh_served.get();
        let latest = (self.now.get(), self.remote.drains.load(Relaxed));
        if drains != latest.1 || self.fresh.is_empty() {
            self.fresh_served.set(latest);
        } else if latest.0.since(served) >= FRESH_PATIENCE {
            self.fresh_served.set(latest);
            self.ready
                .borrow_mut()
                .extend(self.remote.fresh.steal().success());
        }
    }

    #[inline]
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub(crate) fn is(&self, remote: *const Remote) -> bool {
        std::ptr::eq(&raw const *self.remote, remote)
    }

    #[inline]
    pub(crate) fn push_ready(&self, task: TaskPtr) {
        self.ready.borrow_mut().push_back(task);
    }

    /// Queues an unstarted thread where it can be stolen.
    #[inline]
    pub(crate) fn push_fresh(&self, task: TaskPtr) {
        self.fresh.push(task);
        self.forked.set(self.forked.get().saturating_add(1));
        bump(&self.remote.forks, 1);
        // Pairs with the fence in `sleep`: a carrier on its way to sleep sees this fork, or we
        // see it sleeping.
        fence(SeqCst);
        self.runtime.watch.recruit(&self.runtime.carriers);
    }

    #[inline]
    pub(crate) fn fresh_len(&self) -> usize {
        self.fresh.len()
    }
}

/// Counts an operation that did not park, and yields once there have been many in a row.
#[inline]
pub(crate) fn spend_budget() {
    if let Some(carrier) = context::virtual_carrier() {
        match carrier.budget.get().checked_sub(1) {
            Some(left) => carrier.budget.set(left),
            None => carrier.yield_now(context::current()),
        }
    }
}

/// Adds to a counter that only one thread writes.
#[inline]
fn bump(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}
