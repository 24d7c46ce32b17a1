//! The inside of a pool: the queue of borrowers and the items that they wait for. `maintenance`
//! opens, checks and closes items, so that no borrower has to.
//!
//! Invariants, under the state's lock:
//!
//! 1. `size` counts every item from before it is opened until it is closed, and never exceeds the
//!    maximum.
//! 2. An item that comes free goes to the next waiter, and a newcomer takes an idle one only if
//!    nobody waits, so the queue alone decides the order.
//! 3. A waiter is in `waiters`, or its item is in `granted`, or it is shed, or the pool is closed.
//! 4. After every change, `needed_jobs` starts a job for each waiter that has none coming.
//!
//! The lock is std's: it is never held across a park, or while a manager's code runs.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use selvage_runtime::thread::{self, Thread};
use selvage_runtime::wait::{self, On, WaitError};
use selvage_runtime::{cancel, lowlevel, time};

use super::error::PoolError;
use super::limits::Limits;
use super::maintenance::suspects;
use super::manager::{Condition, Manager};
use super::stats::PoolStats;
use super::terms::Terms;
use super::waiters::{Waiter, Waiters, wake};

/// An item that worked this recently is lent without even a glance.
const JUST_NOW: Duration = Duration::from_millis(1);

/// An item and the number of its loan.
type Lent<M> = Result<(Entry<M>, u64), PoolError>;

pub(super) struct Shared<M: Manager> {
    pub(super) what: &'static str,
    pub(super) manager: M,
    pub(super) limits: Limits,
    state: Mutex<State<M>>,
}

pub(super) struct Entry<M: Manager> {
    pub(super) item: M::Item,
    pub(super) history: History,
}

#[derive(Clone, Copy)]
pub(super) struct History {
    pub(super) expires_at: Instant,
    pub(super) idle_since: Instant,
    pub(super) worked_at: Instant,
}

pub(super) struct State<M: Manager> {
    /// The most recently used is last, so that a surplus ages and is closed.
    pub(super) idle: Vec<Entry<M>>,
    pub(super) waiters: Waiters,
    granted: Vec<(Arc<Waiter>, Entry<M>)>,
    pub(super) loans: Vec<Record>,
    pub(super) size: usize,
    pub(super) opening: usize,
    pub(super) checking: usize,
    pub(super) closed: bool,
    /// Why the latest attempt to open an item failed, unless one has succeeded since.
    pub(super) open_error: Option<Arc<anyhow::Error>>,
    pub(super) housekeeper: Option<Thread>,
    pub(super) counters: PoolStats,
}

/// What the pool knows of a loan.
#[derive(Clone)]
pub(super) struct Record {
    number: u64,
    terms: Terms,
    thread: Thread,
    pub(super) since: Instant,
    pub(super) reported: bool,
}

/// Work on one slot of the pool. `Open` is counted in `opening` and `Check` in `checking`.
pub(super) enum Job<M: Manager> {
    Open,
    Check(Entry<M>),
    /// A check that no waiter should count on.
    Recover(Entry<M>),
    Close(M::Item),
}

impl<M: Manager> Shared<M> {
    pub(super) fn new(what: &'static str, manager: M, limits: Limits) -> Self {
        let state = Mutex::new(State {
            idle: Vec::new(),
            waiters: Waiters::default(),
            granted: Vec::new(),
            loans: Vec::new(),
            size: 0,
            opening: 0,
            checking: 0,
            closed: false,
            open_error: None,
            housekeeper: None,
            counters: PoolStats::default(),
        });
        Self {
            what,
            manager,
            limits,
            state,
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State<M>> {
        lowlevel::lock(&self.state)
    }

    pub(super) fn refuse_nesting(&self) -> Result<(), PoolError> {
        self.refuse_second(&self.lock())
    }

    fn refuse_second(&self, state: &State<M>) -> Result<(), PoolError> {
        let above = |held: &&Record| !held.terms.brief && thread::descends_from(held.thread.id());
        state.loans.iter().find(above).map_or(Ok(()), |held| {
            Err(PoolError::Nested(format!(
                "waiting for a second {} can deadlock the pool: one is held by {held}",
                self.what
            )))
        })
    }

    pub(super) fn acquire(self: &Arc<Self>, terms: Terms) -> Lent<M> {
        cancel::check()?;
        let now = time::now();
        let loan = Record {
            number: 0,
            terms,
            thread: thread::current(),
            since: now,
            reported: false,
        };
        let mut state = self.lock();
        if !terms.nested {
            self.refuse_second(&state)?;
        }
        while state.waiters.is_empty()
            && let Some(entry) = state.idle.pop_if(|entry| self.is_fresh(entry, now))
        {
            if now.saturating_duration_since(entry.history.worked_at) > JUST_NOW {
                drop(state);
                if suspects(|| !self.manager.seems_fine(&entry.item)) {
                    self.lock().checking += 1;
                    self.start([Job::Check(entry)]);
                    state = self.lock();
                    continue;
                }
                state = self.lock();
            }
            state.waiters.pass();
            return Ok((entry, state.lend(loan)));
        }
        self.queue(state, loan)
    }

    fn queue<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State<M>>,
        mut loan: Record,
    ) -> Lent<M> {
        let (what, limits) = (self.what, &self.limits);
        if state.closed {
            return Err(PoolError::Closed(what));
        }
        // Those for whom an item is being readied do not count as a queue.
        let spare = (limits.max_size).saturating_sub(state.loans.len() + state.granted.len());
        let waiting = state.waiters.len().checked_sub(spare);
        if let Some(waiting) = waiting.filter(|&n| n >= limits.max_waiters && !loan.terms.first) {
            state.waiters.turn_away(loan.since);
            let summary = format!("{waiting} threads already wait for a {what}");
            return Err(self.overloaded(&mut state, summary));
        }
        let place = state.waiters.join(loan.since, loan.terms);
        let refused = state.waiters.shed(loan.since);
        self.unlock(state);
        wake(refused);

        let deadline = loan.since.checked_add(limits.acquire_timeout);
        loop {
            let woken = wait::park(On::new(what), deadline);
            let now = time::now();
            let mut state = self.lock();
            let grant = (state.granted.iter()).position(|grant| place.belongs_to(&grant.0));
            if grant.is_none() && woken.is_ok() && !state.closed && !place.is_shed() {
                continue;
            }
            state.counters.wait_time += now.saturating_duration_since(loan.since);
            if let Some(grant) = grant {
                let (_, entry) = state.granted.swap_remove(grant);
                loan.since = now;
                return Ok((entry, state.lend(loan)));
            }
            if place.is_shed() {
                return Err(self.overloaded(&mut state, format!("the {what} pool is overloaded")));
            }
            state.waiters.leave(now, &place);
            return Err(match woken {
                Ok(()) => PoolError::Closed(what),
                Err(WaitError::Cancelled(cause)) => cause.into(),
                Err(WaitError::TimedOut) => {
                    state.counters.timeouts += 1;
                    let summary = format!("no {what} came free in {:?}", limits.acquire_timeout);
                    let (summary, cause) = self.explain(&state, summary);
                    PoolError::TimedOut { summary, cause }
                }
            });
        }
    }

    fn overloaded(&self, state: &mut State<M>, summary: String) -> PoolError {
        state.counters.rejected += 1;
        let (summary, cause) = self.explain(state, summary);
        PoolError::Overloaded { summary, cause }
    }

    fn explain(
        &self,
        state: &State<M>,
        mut summary: String,
    ) -> (String, Option<Arc<anyhow::Error>>) {
        let (used, most, waiting) = (state.loans.len(), self.limits.max_size, state.waiters.len());
        summary += &format!(" ({used} of {most} in use, {waiting} others waiting)");
        let oldest = state.loans.iter().min_by_key(|loan| loan.since);
        if let (Some(oldest), None) = (oldest, &state.open_error) {
            summary += &format!("; held longest by {oldest}");
        }
        (summary, state.open_error.clone())
    }

    /// Ends a loan, and returns the item if the pool has closed. Never parks.
    pub(super) fn release(
        self: &Arc<Self>,
        number: u64,
        mut entry: Entry<M>,
        condition: Condition,
    ) -> Option<M::Item> {
        let now = time::now();
        entry.history.idle_since = now;
        if condition == Condition::Working {
            entry.history.worked_at = now;
        }
        let mut state = self.lock();
        let leaked = state.end_loan(number, now);
        let mut unwanted = None;
        match condition {
            _ if state.closed => {
                state.forget_item();
                drop(state);
                unwanted = Some(entry.item);
            }
            Condition::Broken => self.unlock_to_start(state, Job::Close(entry.item)),
            Condition::Unfinished => self.unlock_to_start(state, Job::Recover(entry)),
            Condition::Dirty => {
                state.checking += 1;
                self.unlock_to_start(state, Job::Check(entry));
            }
            _ if self.is_fresh(&entry, now) || now >= entry.history.expires_at => {
                self.offer(state, entry, now);
            }
            _ => {
                state.idle.insert(0, entry);
                self.unlock(state);
            }
        }
        if let Some((holder, held)) = leaked {
            tracing::info!(%holder, ?held, "a {} reported as leaked came back", self.what);
        }
        unwanted
    }

    /// Ends a loan whose item will not come back.
    pub(super) fn write_off(self: &Arc<Self>, number: u64) {
        let mut state = self.lock();
        state.end_loan(number, time::now());
        state.forget_item();
        self.unlock(state);
    }

    /// Passes on an item that is known to work.
    pub(super) fn offer(
        self: &Arc<Self>,
        mut state: MutexGuard<State<M>>,
        entry: Entry<M>,
        now: Instant,
    ) {
        if state.closed || now >= entry.history.expires_at {
            return self.unlock_to_start(state, Job::Close(entry.item));
        }
        let refused = state.waiters.shed(now);
        let next = state.waiters.next(now);
        if let Some(waiter) = &next {
            state.granted.push((waiter.clone(), entry));
        } else {
            // A keepalive check must not move a surplus item to the front of the line.
            let is_older = |other: &Entry<M>| other.history.idle_since <= entry.history.idle_since;
            let place = state.idle.partition_point(is_older);
            state.idle.insert(place, entry);
        }
        drop(state);
        wake(next.into_iter().chain(refused));
    }

    fn unlock_to_start(self: &Arc<Self>, state: MutexGuard<State<M>>, job: Job<M>) {
        drop(state);
        self.start([job]);
    }

    /// Releases the lock and starts whatever the pool is short of.
    pub(super) fn unlock(self: &Arc<Self>, mut state: MutexGuard<State<M>>) {
        let jobs = self.needed_jobs(&mut state);
        drop(state);
        self.start(jobs);
    }

    fn needed_jobs(&self, state: &mut State<M>) -> Vec<Job<M>> {
        let mut jobs = Vec::new();
        while !state.closed {
            let unserved = state.waiters.len().saturating_sub(state.checking);
            let wanted = match unserved > state.opening {
                true => self.limits.max_size,
                false => self.limits.min_size,
            };
            // An idle item is a better bet than one that may never open.
            if unserved > 0
                && let Some(entry) = state.idle.pop()
            {
                state.checking += 1;
                jobs.push(Job::Check(entry));
            } else if state.size < wanted {
                state.size += 1;
                state.opening += 1;
                jobs.push(Job::Open);
            } else {
                break;
            }
        }
        jobs
    }

    fn is_fresh(&self, Entry { history, .. }: &Entry<M>, now: Instant) -> bool {
        now < history.expires_at
            && now.saturating_duration_since(history.worked_at) < self.limits.check_after
    }

    /// Closes the pool and returns its idle items. Never parks.
    pub(super) fn shut(&self) -> Vec<M::Item> {
        let mut state = self.lock();
        state.closed = true;
        let idle = std::mem::take(&mut state.idle);
        idle.iter().for_each(|_| state.forget_item());
        let waiters = state.waiters.take_all();
        let housekeeper = state.housekeeper.take();
        drop(state);
        wake(waiters);
        housekeeper.iter().for_each(Thread::cancel);
        idle.into_iter().map(|entry| entry.item).collect()
    }

    pub(super) fn stats(&self) -> PoolStats {
        let state = self.lock();
        PoolStats {
            max_size: self.limits.max_size,
            size: state.size,
            idle: state.idle.len(),
            in_use: state.loans.len() + state.granted.len(),
            waiting: state.waiters.len(),
            ..state.counters.clone()
        }
    }
}

impl<M: Manager> State<M> {
    fn lend(&mut self, mut loan: Record) -> u64 {
        self.counters.acquired += 1;
        loan.number = self.counters.acquired;
        self.loans.push(loan);
        self.counters.acquired
    }

    /// Returns the loan and its length, if it had been reported as a leak.
    fn end_loan(&mut self, number: u64, now: Instant) -> Option<(Record, Duration)> {
        let index = self.loans.iter().position(|loan| loan.number == number);
        let loan = self
            .loans
            .swap_remove(index.expect("every item in use has a loan"));
        let held = now.saturating_duration_since(loan.since);
        self.counters.use_time += held;
        loan.reported.then_some((loan, held))
    }

    pub(super) fn forget_item(&mut self) {
        self.size -= 1;
        self.counters.closed += 1;
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.thread.name().unwrap_or("unnamed");
        let (id, place) = (self.thread.id(), self.terms.place);
        write!(f, "thread {id} ({name}), which acquired it at {place}")
    }
}
