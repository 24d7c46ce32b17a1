//! Opening, checking and closing connections.
//!
//! Each job has a detached virtual thread and a time limit of its own, so a borrower that gives
//! up takes no half-opened connection with it, and a silent network holds no slot for ever.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::time::{self, Backoff};
use selvage_runtime::{cancel, thread};

use super::{Entry, Purpose, Shared};
use crate::backend::connect_within;
use crate::request::Output;
use crate::session::Session;
use crate::{Arguments, ErrorKind, Result};

const RECONNECT: Backoff =
    Backoff::new(Duration::from_millis(25), Duration::from_secs(1)).jitter(0.5);

/// Work on one slot of the pool. `Open` is counted in `opening` and `Check` in `checking`.
pub(super) enum Job {
    Open,
    /// Reset it if a borrower changed it, and ping it otherwise.
    Check(Box<Entry>),
    /// Finish what its borrower left undone.
    Recover(Box<Entry>),
    Close(Box<Entry>),
}

/// A job on its way to a thread. If it never gets one, dropping it frees the slot.
struct PendingJob {
    pool: Arc<Shared>,
    job: Option<Job>,
}

impl Shared {
    /// Never parks.
    pub(super) fn start(self: &Arc<Self>, jobs: impl IntoIterator<Item = Job>) {
        for job in jobs {
            let (pool, job) = (self.clone(), Some(job));
            let pending = PendingJob { pool, job };
            let builder = thread::Builder::new().name("db-pool-job");
            if let Err(error) = builder.spawn(|| pending.run()) {
                tracing::debug!(%error, "the database pool could not start a thread");
            }
        }
    }

    pub(crate) fn open_first(self: &Arc<Self>) -> Result<()> {
        let entry = self.open_counted()?;
        self.lock().idle.push(entry);
        Ok(())
    }

    /// Opens a connection for which no job has reserved a slot.
    pub(super) fn open_counted(&self) -> Result<Box<Entry>> {
        let entry = self.open()?;
        let mut state = self.lock();
        state.size += 1;
        state.counters.opened += 1;
        Ok(entry)
    }

    pub(crate) fn start_maintenance(self: &Arc<Self>) {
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
    fn discard(self: &Arc<Self>, entry: Box<Entry>) {
        if entry.session.client.was_lost() {
            self.check_all_idle();
        }
        cancel::with_timeout(self.settings.check_timeout, || entry.session.client.close());
        let mut state = self.lock();
        state.size -= 1;
        state.counters.closed += 1;
        self.unlock(state);
    }

    /// Closes connections of a closed pool. On return, an SQLite file holds every commit.
    pub(crate) fn close_now(self: &Arc<Self>, entries: impl IntoIterator<Item = Box<Entry>>) {
        entries.into_iter().for_each(|entry| self.discard(entry));
        // A borrower's snapshot is not waited for, since its return leads here again.
        let last = self.lock().loans.is_empty();
        let limit = match last {
            true => self.settings.check_timeout,
            false => Duration::ZERO,
        };
        if let Err(error) = self.target.clone().checkpoint(&self.settings, limit)
            && last
        {
            tracing::warn!(%error, "the latest commits are still in the database's -wal file");
        }
    }

    fn open(&self) -> Result<Box<Entry>> {
        let settings = &self.settings;
        let session = connect_within(settings.connect_timeout, || {
            Session::open(&self.target, settings)
        })?;
        let jitter = (settings.max_lifetime / 10_000) * fastrand::u32(..1000);
        let now = time::now();
        Ok(Box::new(Entry {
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
        let mut failures = 0_u32;
        loop {
            let error = match self.open() {
                Ok(entry) => {
                    let mut state = self.lock();
                    state.opening -= 1;
                    state.counters.opened += 1;
                    let recovered = state.connect_error.take().is_some();
                    // However short its lifetime, it serves the waiter that it was opened for.
                    let opened_at = entry.answered_at;
                    self.offer(state, entry, opened_at);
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
            failures = failures.saturating_add(1);
            let stopping = time::sleep(RECONNECT.delay(failures)).is_err();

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

    fn check(self: &Arc<Self>, mut entry: Box<Entry>) {
        let step = match entry.session.client.is_changed() {
            true => Session::settle,
            false => Session::ping,
        };
        let alive = time::now() < entry.expires_at && self.is_idle_after(&mut entry, step);
        let mut state = self.lock();
        state.checking -= 1;
        if alive {
            self.offer(state, entry, time::now());
        } else {
            self.unlock(state);
            self.discard(entry);
        }
    }

    fn recover(self: &Arc<Self>, mut entry: Box<Entry>) {
        if self.is_idle_after(&mut entry, Session::settle) {
            self.offer(self.lock(), entry, time::now());
        } else {
            self.discard(entry);
        }
    }

    /// Whether the database says that the session is idle after `step`, and after a reset if it
    /// needs one.
    fn is_idle_after(&self, entry: &mut Entry, step: fn(&mut Session) -> Result<()>) -> bool {
        let result = cancel::with_timeout(self.settings.check_timeout, || {
            let session = &mut entry.session;
            step(session)?;
            match session.client.is_changed() {
                true => session.reset(&self.target, &self.settings),
                false => Ok(()),
            }
        });
        if let Err(error) = &result {
            tracing::debug!(%error, "discarding a database connection");
        }
        entry.answered_at = time::now();
        entry.session.answered = false;
        result.is_ok() && entry.session.client.is_idle()
    }

    /// One lost connection suggests a restart or a failover, which took the others too.
    fn check_all_idle(self: &Arc<Self>) {
        let mut state = self.lock();
        let idle = std::mem::take(&mut state.idle);
        state.checking += idle.len();
        drop(state);
        self.start(idle.into_iter().map(Job::Check));
    }

    fn sweep(self: &Arc<Self>) {
        let (settings, now) = (&self.settings, time::now());
        let since = |then| now.saturating_duration_since(then);
        let mut state = self.lock();

        let mut jobs = Vec::new();
        let mut surplus = (state.idle.len() + state.loans.len()).saturating_sub(settings.min_size);
        for entry in std::mem::take(&mut state.idle) {
            let unused = surplus > 0 && since(entry.idle_since) >= settings.idle_timeout;
            if unused || now >= entry.expires_at {
                surplus = surplus.saturating_sub(1);
                jobs.push(Job::Close(entry));
            } else if since(entry.answered_at) >= settings.keepalive {
                state.checking += 1;
                jobs.push(Job::Check(entry));
            } else {
                state.idle.push(entry);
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
        self.start(jobs);
        for loan in leaks {
            let held = since(loan.since);
            tracing::warn!(holder = %loan, ?held, "a database connection may have leaked");
        }
    }
}

impl PendingJob {
    fn run(mut self) {
        match self.job.take() {
            Some(Job::Open) => self.pool.open_for_waiters(),
            Some(Job::Check(entry)) => self.pool.check(entry),
            Some(Job::Recover(entry)) => self.pool.recover(entry),
            Some(Job::Close(entry)) => self.pool.discard(entry),
            None => {}
        }
    }
}

impl Drop for PendingJob {
    fn drop(&mut self) {
        let Some(job) = self.job.take() else { return };
        // The next sweep makes up for it. Starting another job now would only fail again.
        let mut state = self.pool.lock();
        state.size -= 1;
        state.opening -= usize::from(matches!(job, Job::Open));
        state.checking -= usize::from(matches!(job, Job::Check(_)));
        state.counters.closed += u64::from(!matches!(job, Job::Open));
    }
}
