//! The queue of borrowers and the connections that they wait for.
//!
//! Invariants, under the state's lock:
//!
//! 1. `size` counts every connection from before it is opened until the server has let go of it,
//!    and never exceeds the maximum.
//! 2. A connection that comes free goes to the first waiter, and a newcomer takes an idle one only
//!    if nobody waits, so borrowers are served in order.
//! 3. A waiter is in `waiters`, or its connection is in `granted`, or the pool is closed.
//! 4. After every change, `shortfall` starts a chore for each waiter that has none coming.
//!
//! The lock is std's: it is never held across a park.

use std::collections::VecDeque;
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use selvage_runtime::thread::{self, Thread};
use selvage_runtime::wait::{self, On, WaitError, Waker};
use selvage_runtime::{cancel, time};

use super::upkeep::Chore;
use super::{PoolStats, Settings};
use crate::request::Output;
use crate::session::Session;
use crate::target::Target;
use crate::{Arguments, Connection, Error, ErrorKind, Result};

/// A connection that answered this recently is lent without even a look at its socket.
const JUST_NOW: Duration = Duration::from_millis(1);

pub(crate) struct Shared {
    pub(crate) target: Target,
    pub(crate) settings: Settings,
    state: Mutex<State>,
}

/// A connection, with its buffers and its history in the pool.
pub(crate) struct Member {
    pub(crate) session: Session,
    pub(crate) arguments: Arguments,
    pub(crate) output: Output,
    /// The number of its latest loan, and that loan's terms.
    pub(super) loan: u64,
    pub(super) purpose: Purpose,
    pub(super) place: &'static Location<'static>,
    pub(super) expires_at: Instant,
    pub(super) idle_since: Instant,
    pub(super) answered_at: Instant,
}

#[derive(Default)]
pub(super) struct State {
    /// The most recently used is last, so that a surplus ages and is closed.
    #[expect(
        clippy::vec_box,
        reason = "members move between here and their borrowers"
    )]
    pub(super) idle: Vec<Box<Member>>,
    /// In order of ticket. Tickets count from 1, so that `Priority::First` can take 0.
    pub(super) waiters: VecDeque<(u64, Waker)>,
    granted: Vec<(u64, Box<Member>)>,
    pub(super) loans: Vec<Loan>,
    last_ticket: u64,
    pub(super) size: usize,
    pub(super) opening: usize,
    pub(super) checking: usize,
    pub(super) closed: bool,
    /// Why the latest attempt to connect failed, unless one has succeeded since.
    pub(super) connect_error: Option<Error>,
    /// When the database last answered a borrower.
    pub(super) answered_at: Option<Instant>,
    pub(super) housekeeper: Option<Thread>,
    pub(super) counters: PoolStats,
}

#[derive(Clone)]
pub(super) struct Loan {
    number: u64,
    purpose: Purpose,
    thread: Thread,
    place: &'static Location<'static>,
    pub(super) since: Instant,
    pub(super) reported: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// One call, during which the borrower cannot wait for the threads that it forked.
    Call,
    Hold,
    /// To hold, even beside another connection.
    HoldNested,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    InOrder,
    /// For the one SQLite writer whose turn it is, and whom all the others wait for.
    First,
}

impl Loan {
    pub(super) fn new(purpose: Purpose, place: &'static Location<'static>) -> Self {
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
    pub(super) fn new(target: Target, settings: Settings) -> Self {
        Self {
            target,
            settings,
            state: Mutex::default(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn acquire(
        self: &Arc<Self>,
        purpose: Purpose,
        place: &'static Location<'static>,
    ) -> Result<Connection> {
        cancel::check()?;
        let loan = Loan::new(purpose, place);
        let state = self.lock();
        if purpose != Purpose::HoldNested
            && let Some(held) = state.loans.iter().find(|held| {
                held.purpose != Purpose::Call && thread::descends_from(held.thread.id())
            })
        {
            return Err(Error::new(
                ErrorKind::NestedAcquire,
                format_args!(
                    "waiting for a second connection can deadlock the pool: one is held by {held}. \
                     Use that connection, or opt in with acquire_nested"
                ),
            ));
        }
        let member = self.borrow(state, loan, Priority::InOrder)?;
        let mut connection = Connection::new(self.clone(), member);
        // The one connection to a database in memory is never left to a thread that may not start.
        if self.target.is_in_memory() && connection.session().is_changed() {
            connection.session().reset(&self.target, &self.settings)?;
        }
        Ok(connection)
    }

    pub(super) fn borrow<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        loan: Loan,
        priority: Priority,
    ) -> Result<Box<Member>> {
        let started = loan.since;
        while state.waiters.is_empty()
            && let Some(member) = state.idle.pop_if(|member| self.is_fresh(member, started))
        {
            if started.saturating_duration_since(member.answered_at) > JUST_NOW {
                drop(state);
                if !member.session.is_quiet() {
                    self.lock().checking += 1;
                    self.start([Chore::Check(member)]);
                    state = self.lock();
                    continue;
                }
                state = self.lock();
            }
            return Ok(self.lend(state, member, loan));
        }
        self.queue(state, loan, priority)
    }

    fn queue<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        mut loan: Loan,
        priority: Priority,
    ) -> Result<Box<Member>> {
        if state.closed {
            return Err(closed());
        }
        let ticket = if priority == Priority::First {
            state.waiters.push_front((0, Waker::current()));
            0
        } else {
            // Those for whom a connection is being readied do not count as a queue.
            let spare = self.settings.max_size - state.loans.len() - state.granted.len();
            let waiting = state.waiters.len().saturating_sub(spare);
            if state.waiters.len() >= spare {
                self.check_room(&mut state, waiting)?;
            }
            state.last_ticket += 1;
            let ticket = state.last_ticket;
            state.waiters.push_back((ticket, Waker::current()));
            ticket
        };
        self.unlock(state);

        let deadline = loan.since.checked_add(self.settings.acquire_timeout);
        loop {
            let woken = wait::park(On::new("database connection"), deadline);
            let now = time::now();
            let mut state = self.lock();
            let grant = state
                .granted
                .iter()
                .position(|(granted, _)| *granted == ticket);
            if grant.is_none() && woken.is_ok() && !state.closed {
                continue;
            }
            state.counters.wait_time += now.saturating_duration_since(loan.since);
            if let Some(grant) = grant {
                let (_, member) = state.granted.swap_remove(grant);
                loan.since = now;
                return Ok(self.lend(state, member, loan));
            }
            if let Ok(place) = state
                .waiters
                .binary_search_by_key(&ticket, |(ticket, _)| *ticket)
            {
                state.waiters.remove(place);
            }
            return Err(match woken {
                Ok(()) => closed(),
                Err(WaitError::Cancelled(cause)) => cause.into(),
                Err(WaitError::TimedOut) => self.timed_out(&mut state),
            });
        }
    }

    /// Refuses to add to a queue that is `waiting` long, if that is the limit.
    pub(super) fn check_room(&self, state: &mut State, waiting: usize) -> Result<()> {
        if waiting < self.settings.max_waiters {
            return Ok(());
        }
        state.counters.rejected += 1;
        let message = format!("{waiting} threads already wait for a connection");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    pub(super) fn lend(
        &self,
        mut state: MutexGuard<State>,
        mut member: Box<Member>,
        mut loan: Loan,
    ) -> Box<Member> {
        state.counters.acquired += 1;
        (member.loan, loan.number) = (state.counters.acquired, state.counters.acquired);
        (member.purpose, member.place) = (loan.purpose, loan.place);
        state.loans.push(loan);
        member
    }

    fn timed_out(&self, state: &mut State) -> Error {
        state.counters.timeouts += 1;
        let summary = format!(
            "no database connection came free in {:?} ({} of {} in use, {} others waiting)",
            self.settings.acquire_timeout,
            state.loans.len(),
            self.settings.max_size,
            state.waiters.len(),
        );
        match (
            &state.connect_error,
            state.loans.iter().min_by_key(|loan| loan.since),
        ) {
            (Some(cause), _) => cause.wrap(ErrorKind::PoolTimeout, summary),
            (None, Some(oldest)) => Error::new(
                ErrorKind::PoolTimeout,
                format_args!("{summary}; held longest by {oldest}"),
            ),
            (None, None) => Error::new(ErrorKind::PoolTimeout, summary),
        }
    }

    /// Ends a loan. It parks only to close a connection of a closed SQLite pool.
    pub(crate) fn release(self: &Arc<Self>, mut member: Box<Member>) {
        let now = time::now();
        member.idle_since = now;
        if std::mem::take(&mut member.session.answered) {
            member.answered_at = now;
        }
        member.session.end_loan();

        let mut state = self.lock();
        state.answered_at = state.answered_at.max(Some(member.answered_at));
        let index = state
            .loans
            .iter()
            .position(|loan| loan.number == member.loan);
        let loan = state
            .loans
            .swap_remove(index.expect("every connection in use has a loan"));
        let held = now.saturating_duration_since(loan.since);
        state.counters.use_time += held;
        if state.closed && matches!(self.target, Target::Sqlite(_)) {
            drop(state);
            // The program may exit as soon as this returns.
            self.close_now([member]);
        } else if !member.session.is_idle() {
            drop(state);
            self.start([Chore::Recover(member)]);
        } else if member.session.is_changed() && !state.closed && !self.target.is_in_memory() {
            state.checking += 1;
            drop(state);
            self.start([Chore::Check(member)]);
        } else if self.is_fresh(&member, now) || now >= member.expires_at || state.closed {
            self.offer(state, member, now);
        } else {
            state.idle.insert(0, member);
            self.unlock(state);
        }
        if loan.reported {
            tracing::info!(holder = %loan, ?held, "a database connection reported as leaked came back");
        }
    }

    /// Passes on a connection that is idle and known to work.
    pub(super) fn offer(
        self: &Arc<Self>,
        mut state: MutexGuard<State>,
        member: Box<Member>,
        now: Instant,
    ) {
        if state.closed || now >= member.expires_at {
            drop(state);
            self.start([Chore::Close(member)]);
        } else if let Some((ticket, waker)) = state.waiters.pop_front() {
            state.granted.push((ticket, member));
            drop(state);
            waker.wake();
        } else {
            // A keepalive ping must not move a surplus connection to the front of the line.
            let place = state
                .idle
                .partition_point(|other| other.idle_since <= member.idle_since);
            state.idle.insert(place, member);
        }
    }

    /// Releases the lock and starts whatever the pool is short of.
    pub(super) fn unlock(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let chores = self.shortfall(&mut state);
        drop(state);
        self.start(chores);
    }

    fn shortfall(&self, state: &mut State) -> Vec<Chore> {
        let mut chores = Vec::new();
        while !state.closed {
            let unserved = state.waiters.len().saturating_sub(state.checking);
            let wanted = unserved > state.opening;
            // An idle connection is a better bet than one that may never open.
            if unserved > 0
                && let Some(member) = state.idle.pop()
            {
                state.checking += 1;
                chores.push(Chore::Check(member));
            } else if state.size
                < if wanted {
                    self.settings.max_size
                } else {
                    self.settings.min_size
                }
            {
                state.size += 1;
                state.opening += 1;
                chores.push(Chore::Open);
            } else {
                break;
            }
        }
        chores
    }

    fn is_fresh(&self, member: &Member, now: Instant) -> bool {
        now < member.expires_at
            && now.saturating_duration_since(member.answered_at) < self.settings.check_after
    }

    /// Closes the pool and returns its idle connections. Never parks.
    pub(super) fn shut(&self) -> impl Iterator<Item = Box<Member>> + use<> {
        let mut state = self.lock();
        state.closed = true;
        let (idle, waiters) = (
            std::mem::take(&mut state.idle),
            std::mem::take(&mut state.waiters),
        );
        let housekeeper = state.housekeeper.take();
        drop(state);
        waiters.iter().for_each(|(_, waker)| waker.wake());
        housekeeper.iter().for_each(Thread::cancel);
        idle.into_iter()
    }

    pub(crate) fn count_retry(&self) {
        self.lock().counters.retries += 1;
    }

    pub(super) fn stats(&self) -> PoolStats {
        let state = self.lock();
        PoolStats {
            max_size: self.settings.max_size,
            size: state.size,
            idle: state.idle.len(),
            in_use: state.loans.len() + state.granted.len(),
            waiting: state.waiters.len() + self.queued_writers(),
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
        write!(
            f,
            "thread {} ({name}), which acquired it at {}",
            self.thread.id(),
            self.place
        )
    }
}
