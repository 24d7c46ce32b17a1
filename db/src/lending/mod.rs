//! The inside of a pool: the queue of borrowers and the connections that they wait for.
//! `maintenance` opens, checks and closes connections, so that no borrower has to.
//!
//! Invariants, under the state's lock:
//!
//! 1. `size` counts every connection from before it is opened until the server has let go of it,
//!    and never exceeds the maximum.
//! 2. A connection that comes free goes to the next waiter, and a newcomer takes an idle one only
//!    if nobody waits, so the queue alone decides the order.
//! 3. A waiter is in `waiters`, or its connection is in `granted`, or it is shed, or the pool is closed.
//! 4. After every change, `needed_jobs` starts a job for each waiter that has none coming.
//!
//! The lock is std's: it is never held across a park.

mod maintenance;
mod stats;
mod waiters;
mod writers;

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use selvage_runtime::thread::{self, Thread};
use selvage_runtime::wait::{self, On, WaitError};
use selvage_runtime::{cancel, lowlevel, time};

use self::maintenance::Job;
pub use self::stats::PoolStats;
use self::waiters::{Priority, Waiter, Waiters, wake};
use crate::backend::{Engine, Target};
use crate::request::Output;
use crate::session::Session;
use crate::settings::Settings;
use crate::{Arguments, Error, ErrorKind, Result};

/// A connection that answered this recently is lent without even a look at its socket.
const JUST_NOW: Duration = Duration::from_millis(1);

pub(crate) struct Shared {
    pub(crate) target: Arc<dyn Target>,
    pub(crate) settings: Settings,
    state: Mutex<State>,
}

/// A connection, with its buffers and its history in the pool.
pub(crate) struct Entry {
    pub(crate) session: Session,
    pub(crate) arguments: Arguments,
    pub(crate) output: Output,
    /// The number of its latest loan, and that loan's terms.
    loan: u64,
    purpose: Purpose,
    place: &'static Location<'static>,
    expires_at: Instant,
    idle_since: Instant,
    answered_at: Instant,
}

#[derive(Default)]
struct State {
    /// The most recently used is last, so that a surplus ages and is closed.
    #[expect(
        clippy::vec_box,
        reason = "entries move between here and their borrowers"
    )]
    idle: Vec<Box<Entry>>,
    waiters: Waiters,
    granted: Vec<(Arc<Waiter>, Box<Entry>)>,
    loans: Vec<Loan>,
    size: usize,
    opening: usize,
    checking: usize,
    closed: bool,
    /// Why the latest attempt to connect failed, unless one has succeeded since.
    connect_error: Option<Error>,
    answered_at: Option<Instant>,
    housekeeper: Option<Thread>,
    counters: PoolStats,
}

#[derive(Clone)]
struct Loan {
    number: u64,
    purpose: Purpose,
    thread: Thread,
    place: &'static Location<'static>,
    since: Instant,
    reported: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// One call, during which the borrower cannot wait for the threads that it forked.
    Call,
    Hold,
    /// To hold, even beside another connection.
    HoldNested,
}

impl State {
    fn refuse_nesting(&self) -> Result<()> {
        let above =
            |held: &&Loan| held.purpose != Purpose::Call && thread::descends_from(held.thread.id());
        let Some(held) = self.loans.iter().find(above) else {
            return Ok(());
        };
        let message = format!(
            "waiting for a second connection can deadlock the pool: one is held by {held}. \
             Use that connection, or opt in with acquire_nested"
        );
        Err(Error::new(ErrorKind::NestedAcquire, message))
    }
}

impl Entry {
    pub(crate) fn clear_buffers(&mut self) {
        self.arguments.clear();
        self.output.clear();
    }
}

impl Loan {
    fn new(purpose: Purpose, place: &'static Location<'static>) -> Self {
        Self {
            number: 0,
            purpose,
            thread: thread::current(),
            place,
            since: time::now(),
            reported: false,
        }
    }
}

impl Shared {
    pub(crate) fn new(target: Arc<dyn Target>, settings: Settings) -> Self {
        Self {
            target,
            settings,
            state: Mutex::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lowlevel::lock(&self.state)
    }

    /// Fails if this thread, or one that forked it, holds a connection.
    pub(crate) fn refuse_nesting(&self) -> Result<()> {
        self.lock().refuse_nesting()
    }

    pub(crate) fn acquire(
        self: &Arc<Self>,
        purpose: Purpose,
        place: &'static Location<'static>,
    ) -> Result<Box<Entry>> {
        cancel::check()?;
        let loan = Loan::new(purpose, place);
        let state = self.lock();
        if purpose != Purpose::HoldNested {
            state.refuse_nesting()?;
        }
        self.borrow(state, loan, Priority::InOrder)
    }

    fn borrow<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        loan: Loan,
        priority: Priority,
    ) -> Result<Box<Entry>> {
        let started = loan.since;
        while state.waiters.is_empty()
            && let Some(entry) = state.idle.pop_if(|entry| self.is_fresh(entry, started))
        {
            if started.saturating_duration_since(entry.answered_at) > JUST_NOW {
                drop(state);
                if !entry.session.client.is_quiet() {
                    self.lock().checking += 1;
                    self.start([Job::Check(entry)]);
                    state = self.lock();
                    continue;
                }
                state = self.lock();
            }
            state.waiters.pass();
            return Ok(self.lend(state, entry, loan));
        }
        self.queue(state, loan, priority)
    }

    fn queue<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        mut loan: Loan,
        priority: Priority,
    ) -> Result<Box<Entry>> {
        if state.closed {
            return Err(closed());
        }
        // Those for whom a connection is being readied do not count as a queue.
        let spare =
            (self.settings.max_size).saturating_sub(state.loans.len() + state.granted.len());
        if priority == Priority::InOrder
            && let Some(waiting) = state.waiters.len().checked_sub(spare)
        {
            let room = self.check_room(&mut state, waiting);
            room.inspect_err(|_| state.waiters.turn_away(loan.since))?;
        }
        let place = state.waiters.join(loan.since, priority);
        let refused = state.waiters.shed(loan.since);
        self.unlock(state);
        wake(refused);

        let deadline = loan.since.checked_add(self.settings.acquire_timeout);
        loop {
            let woken = wait::park(On::new("database connection"), deadline);
            let now = time::now();
            let mut state = self.lock();
            let grant = state
                .granted
                .iter()
                .position(|grant| place.belongs_to(&grant.0));
            if grant.is_none() && woken.is_ok() && !state.closed && !place.is_shed() {
                continue;
            }
            state.counters.wait_time += now.saturating_duration_since(loan.since);
            if let Some(grant) = grant {
                let (_, entry) = state.granted.swap_remove(grant);
                loan.since = now;
                return Ok(self.lend(state, entry, loan));
            }
            if place.is_shed() {
                state.counters.rejected += 1;
                let what = "the database pool is overloaded";
                return Err(self.explain_wait(&state, ErrorKind::Overloaded, what));
            }
            state.waiters.leave(now, &place);
            return Err(match woken {
                Ok(()) => closed(),
                Err(WaitError::Cancelled(cause)) => cause.into(),
                Err(WaitError::TimedOut) => self.timed_out(&mut state),
            });
        }
    }

    /// Refuses to add to a queue that is `waiting` long, if that is the limit.
    fn check_room(&self, state: &mut State, waiting: usize) -> Result<()> {
        if waiting < self.settings.max_waiters {
            return Ok(());
        }
        state.counters.rejected += 1;
        let message = format!("{waiting} threads already wait for a connection");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    fn lend(
        &self,
        mut state: MutexGuard<State>,
        mut entry: Box<Entry>,
        mut loan: Loan,
    ) -> Box<Entry> {
        state.counters.acquired += 1;
        (entry.loan, loan.number) = (state.counters.acquired, state.counters.acquired);
        (entry.purpose, entry.place) = (loan.purpose, loan.place);
        state.loans.push(loan);
        entry
    }

    fn timed_out(&self, state: &mut State) -> Error {
        state.counters.timeouts += 1;
        let limit = self.settings.acquire_timeout;
        let what = format!("no database connection came free in {limit:?}");
        self.explain_wait(state, ErrorKind::PoolTimeout, &what)
    }

    fn explain_wait(&self, state: &State, kind: ErrorKind, what: &str) -> Error {
        let mut summary = format!(
            "{what} ({} of {} in use, {} others waiting)",
            state.loans.len(),
            self.settings.max_size,
            state.waiters.len(),
        );
        if let Some(cause) = &state.connect_error {
            return cause.wrap(kind, summary);
        }
        if let Some(oldest) = state.loans.iter().min_by_key(|loan| loan.since) {
            summary += &format!("; held longest by {oldest}");
        }
        Error::new(kind, summary)
    }

    /// Ends a loan. It parks only to close a connection of a closed SQLite pool.
    pub(crate) fn release(self: &Arc<Self>, mut entry: Box<Entry>) {
        let now = time::now();
        entry.idle_since = now;
        if std::mem::take(&mut entry.session.answered) {
            entry.answered_at = now;
        }
        entry.session.end_loan();

        let mut state = self.lock();
        state.answered_at = state.answered_at.max(Some(entry.answered_at));
        let is_this_loan = |loan: &Loan| loan.number == entry.loan;
        let index = state.loans.iter().position(is_this_loan);
        let index = index.expect("every connection in use has a loan");
        let loan = state.loans.swap_remove(index);
        let held = now.saturating_duration_since(loan.since);
        state.counters.use_time += held;
        if state.closed && self.target.engine() == Engine::Sqlite {
            drop(state);
            // The program may exit as soon as this returns.
            self.close_now([entry]);
        } else if !entry.session.client.is_idle() {
            drop(state);
            self.start([Job::Recover(entry)]);
        } else if entry.session.client.is_changed() && !state.closed && !self.target.is_in_memory()
        {
            state.checking += 1;
            drop(state);
            self.start([Job::Check(entry)]);
        } else if self.is_fresh(&entry, now) || now >= entry.expires_at || state.closed {
            self.offer(state, entry, now);
        } else {
            state.idle.insert(0, entry);
            self.unlock(state);
        }
        if loan.reported {
            tracing::info!(holder = %loan, ?held, "a database connection reported as leaked came back");
        }
    }

    /// Passes on a connection that is idle and known to work.
    fn offer(self: &Arc<Self>, mut state: MutexGuard<State>, entry: Box<Entry>, now: Instant) {
        if state.closed || now >= entry.expires_at {
            drop(state);
            return self.start([Job::Close(entry)]);
        }
        let refused = state.waiters.shed(now);
        let next = state.waiters.next(now);
        if let Some(waiter) = &next {
            state.granted.push((waiter.clone(), entry));
        } else {
            // A keepalive ping must not move a surplus connection to the front of the line.
            let is_older = |other: &Entry| other.idle_since <= entry.idle_since;
            let place = state.idle.partition_point(|other| is_older(other));
            state.idle.insert(place, entry);
        }
        drop(state);
        wake(next.into_iter().chain(refused));
    }

    /// Releases the lock and starts whatever the pool is short of.
    fn unlock(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let jobs = self.needed_jobs(&mut state);
        drop(state);
        self.start(jobs);
    }

    fn needed_jobs(&self, state: &mut State) -> Vec<Job> {
        let mut jobs = Vec::new();
        while !state.closed {
            let unserved = state.waiters.len().saturating_sub(state.checking);
            let wanted = match unserved > state.opening {
                true => self.settings.max_size,
                false => self.settings.min_size,
            };
            // An idle connection is a better bet than one that may never open.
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

    fn is_fresh(&self, entry: &Entry, now: Instant) -> bool {
        now < entry.expires_at
            && now.saturating_duration_since(entry.answered_at) < self.settings.check_after
    }

    /// Closes the pool and returns its idle connections. Never parks.
    pub(crate) fn shut(&self) -> impl Iterator<Item = Box<Entry>> + use<> {
        let mut state = self.lock();
        state.closed = true;
        let idle = std::mem::take(&mut state.idle);
        let waiters = state.waiters.take_all();
        let housekeeper = state.housekeeper.take();
        drop(state);
        wake(waiters);
        housekeeper.iter().for_each(Thread::cancel);
        idle.into_iter()
    }

    /// When the database last answered a borrower.
    pub(crate) fn answered_at(&self) -> Option<Instant> {
        self.lock().answered_at
    }

    /// Counts `error` if it is a refusal by a queue in front of this pool.
    pub(crate) fn count_refusal(&self, error: &Error) {
        self.lock().counters.rejected += u64::from(error.kind() == ErrorKind::Overloaded);
    }

    pub(crate) fn count_retry(&self) {
        self.lock().counters.retries += 1;
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let state = self.lock();
        PoolStats {
            max_size: self.settings.max_size,
            size: state.size,
            idle: state.idle.len(),
            in_use: state.loans.len() + state.granted.len(),
            waiting: state.waiters.len() + self.target.queued_writers(),
            ..state.counters.clone()
        }
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the connection pool is closed")
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.thread.name().unwrap_or("unnamed");
        let (id, place) = (self.thread.id(), self.place);
        write!(f, "thread {id} ({name}), which acquired it at {place}")
    }
}
