//! Opening, checking and closing connections.
//!
//! Each chore has a detached virtual thread and a time limit of its own, so a borrower that gives
//! up takes no half-opened connection with it, and a silent network holds no slot for ever.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::{cancel, thread, time};

use super::lending::Purpose;
use super::{Member, Shared};
use crate::request::Output;
use crate::session::Session;
use crate::target::Target;
use crate::{Arguments, Error, ErrorKind, Result};

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

/// Work on one slot of the pool. `Open` is counted in `opening` and `Check` in `checking`.
pub(super) enum Chore {
    Open,
    /// Reset it if a borrower changed it, and ping it otherwise.
    Check(Box<Member>),
    /// Finish what its borrower left undone.
    Recover(Box<Member>),
    Close(Box<Member>),
}

/// A chore on its way to a thread. If it never gets one, dropping it frees the slot.
struct Errand {
    pool: Arc<Shared>,
    chore: Option<Chore>,
}

impl Shared {
    /// Never parks.
    pub(super) fn start(self: &Arc<Self>, chores: impl IntoIterator<Item = Chore>) {
        for chore in chores {
            let errand = Errand {
                pool: self.clone(),
                chore: Some(chore),
            };
            if let Err(error) = thread::Builder::new()
                .name("db-pool-chore")
                .spawn(|| errand.run())
            {
                tracing::debug!(%error, "the database pool could not start a thread");
            }
        }
    }

    pub(super) fn open_first(self: &Arc<Self>) -> Result<()> {
        let member = self.open()?;
        let mut state = self.lock();
        state.size += 1;
        state.counters.opened += 1;
        state.idle.push(member);
        Ok(())
    }

    pub(super) fn start_upkeep(self: &Arc<Self>) {
        let settings = &self.settings;
        let limits = [
            settings.idle_timeout,
            settings.max_lifetime,
            settings.keepalive,
            settings.leak_threshold,
        ];
        let shortest = limits.into_iter().min().unwrap_or_default();
        let tick = (shortest / 8).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let pool = self.clone();
        let housekeeper = thread::Builder::new().name("db-pool").spawn(move || {
            while time::sleep(tick).is_ok() {
                pool.sweep();
            }
        });
        match housekeeper {
            Ok(handle) => self.lock().housekeeper = Some(handle.thread().clone()),
            Err(error) => {
                tracing::warn!(%error, "the database pool will not look after idle connections")
            }
        }
        self.unlock(self.lock());
    }

    /// Closes a connection and then frees its slot, so that the server never sees one too many.
    pub(super) fn dismiss(self: &Arc<Self>, member: Box<Member>) {
        if member.session.was_lost() {
            self.check_all_idle();
        }
        cancel::with_timeout(self.settings.check_timeout, || member.session.close());
        let mut state = self.lock();
        state.size -= 1;
        state.counters.closed += 1;
        self.unlock(state);
    }

    /// Closes connections of a closed pool. On return, an SQLite file holds every commit.
    pub(super) fn close_now(self: &Arc<Self>, members: impl IntoIterator<Item = Box<Member>>) {
        members.into_iter().for_each(|member| self.dismiss(member));
        let Target::Sqlite(database) = &self.target else {
            return;
        };
        // A borrower's snapshot is not waited for, since its return leads here again.
        let last = self.lock().loans.is_empty();
        let limit = if last {
            self.settings.check_timeout
        } else {
            Duration::ZERO
        };
        if let Err(error) = database.checkpoint(&self.settings, limit)
            && last
        {
            tracing::warn!(%error, "the latest commits are still in the database's -wal file");
        }
    }

    pub(super) fn open(&self) -> Result<Box<Member>> {
        let settings = &self.settings;
        let session = within(settings.connect_timeout, || {
            Session::open(&self.target, settings)
        })?;
        let jitter = (settings.max_lifetime / 10_000) * fastrand::u32(..1000);
        let now = time::now();
        Ok(Box::new(Member {
            session,
            arguments: Arguments::new(),
            output: Output::default(),
            loan: 0,
            purpose: Purpose::Call,
            place: Location::caller(),
            expires_at: time::after(settings.max_lifetime - jitter),
            idle_since: now,
            answered_at: now,
        }))
    }

    /// Keeps trying for as long as the connection is wanted.
    fn open_for_waiters(self: &Arc<Self>) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let error = match self.open() {
                Ok(member) => {
                    let mut state = self.lock();
                    state.opening -= 1;
                    state.counters.opened += 1;
                    let recovered = state.connect_error.take().is_some();
                    // However short its lifetime, it serves the waiter that it was opened for.
                    let opened_at = member.answered_at;
                    self.offer(state, member, opened_at);
                    if recovered {
                        tracing::info!("the database accepts connections again");
                    }
                    return;
                }
                Err(error) => error,
            };
            if error.kind() != ErrorKind::Cancelled {
                let mut state = self.lock();
                state.counters.connect_errors += 1;
                let first = state.connect_error.replace(error.clone()).is_none();
                drop(state);
                if first {
                    tracing::warn!(%error, "cannot open a database connection; retrying");
                }
            }
            let stopping = time::sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).is_err();
            backoff = LAST_BACKOFF.min(backoff * 2);

            let mut state = self.lock();
            let wanted =
                state.waiters.len() >= state.opening || state.size <= self.settings.min_size;
            if stopping || state.closed || !wanted {
                state.opening -= 1;
                state.size -= 1;
                return;
            }
        }
    }

    fn check(self: &Arc<Self>, mut member: Box<Member>) {
        let treatment = match member.session.is_changed() {
            true => Session::settle,
            false => Session::ping,
        };
        let alive = time::now() < member.expires_at && self.heals(&mut member, treatment);
        let mut state = self.lock();
        state.checking -= 1;
        if alive {
            self.offer(state, member, time::now());
        } else {
            self.unlock(state);
            self.dismiss(member);
        }
    }

    fn recover(self: &Arc<Self>, mut member: Box<Member>) {
        if self.heals(&mut member, Session::settle) {
            self.offer(self.lock(), member, time::now());
        } else {
            self.dismiss(member);
        }
    }

    /// Whether the database says that the session is idle after `treatment`, and after a reset if it
    /// needs one.
    fn heals(&self, member: &mut Member, treatment: fn(&mut Session) -> Result<()>) -> bool {
        let result = cancel::with_timeout(self.settings.check_timeout, || {
            let session = &mut member.session;
            treatment(session)?;
            match session.is_changed() {
                true => session.reset(&self.target, &self.settings),
                false => Ok(()),
            }
        });
        if let Err(error) = &result {
            tracing::debug!(%error, "discarding a database connection");
        }
        member.answered_at = time::now();
        member.session.answered = false;
        result.is_ok() && member.session.is_idle()
    }

    /// One lost connection suggests a restart or a failover, which took the others too.
    fn check_all_idle(self: &Arc<Self>) {
        let mut state = self.lock();
        let idle = std::mem::take(&mut state.idle);
        state.checking += idle.len();
        drop(state);
        self.start(idle.into_iter().map(Chore::Check));
    }

    fn sweep(self: &Arc<Self>) {
        let (settings, now) = (&self.settings, time::now());
        let since = |then| now.saturating_duration_since(then);
        let mut state = self.lock();

        let mut chores = Vec::new();
        let mut surplus = (state.idle.len() + state.loans.len()).saturating_sub(settings.min_size);
        for member in std::mem::take(&mut state.idle) {
            let unused = surplus > 0 && since(member.idle_since) >= settings.idle_timeout;
            if unused || now >= member.expires_at {
                surplus = surplus.saturating_sub(1);
                chores.push(Chore::Close(member));
            } else if since(member.answered_at) >= settings.keepalive {
                state.checking += 1;
                chores.push(Chore::Check(member));
            } else {
                state.idle.push(member);
            }
        }

        let mut leaks = Vec::new();
        for loan in &mut state.loans {
            if !loan.reported && since(loan.since) >= settings.leak_threshold {
                loan.reported = true;
                leaks.push(loan.clone());
            }
        }
        state.counters.leaks += leaks.len() as u64;

        self.unlock(state);
        self.start(chores);
        for loan in leaks {
            let held = since(loan.since);
            tracing::warn!(holder = %loan, ?held, "a database connection may have leaked");
        }
    }
}

impl Errand {
    fn run(mut self) {
        match self.chore.take() {
            Some(Chore::Open) => self.pool.open_for_waiters(),
            Some(Chore::Check(member)) => self.pool.check(member),
            Some(Chore::Recover(member)) => self.pool.recover(member),
            Some(Chore::Close(member)) => self.pool.dismiss(member),
            None => {}
        }
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        let Some(chore) = self.chore.take() else {
            return;
        };
        // The next sweep makes up for it. Starting another chore now would only fail again.
        let mut state = self.pool.lock();
        state.size -= 1;
        state.opening -= usize::from(matches!(chore, Chore::Open));
        state.checking -= usize::from(matches!(chore, Chore::Check(_)));
        state.counters.closed += u64::from(!matches!(chore, Chore::Open));
    }
}

/// Runs an attempt to connect, and tells its own time limit from the caller's cancellation.
pub(crate) fn within<T>(limit: Duration, connect: impl FnOnce() -> Result<T>) -> Result<T> {
    cancel::with_timeout(limit, connect).map_err(|error| match error.kind() {
        ErrorKind::Cancelled if cancel::check().is_ok() => Error::new(
            ErrorKind::Connect,
            format_args!("the database did not accept a connection in {limit:?}"),
        ),
        _ => error,
    })
}
