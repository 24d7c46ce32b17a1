//! Opening, checking and closing items.
//!
//! Each job has a detached virtual thread and a time limit of its own, so a borrower that gives
//! up takes no half-opened item with it, and a silent network holds no slot for ever.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use selvage_runtime::time::{self, Backoff};
use selvage_runtime::{cancel, thread};

use super::lending::{Entry, History, Job, Shared};
use super::manager::Manager;

const RECONNECT: Backoff =
    Backoff::new(Duration::from_millis(25), Duration::from_secs(1)).jitter(0.5);

/// A job on its way to a thread. If it never gets one, dropping it frees the slot.
struct PendingJob<M: Manager> {
    pool: Arc<Shared<M>>,
    job: Option<Job<M>>,
}

/// Runs a manager's code, whose panic must not cost the pool a slot.
fn within<T>(limit: Duration, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let ran = cancel::with_timeout(limit, || catch_unwind(AssertUnwindSafe(work)));
    ran.unwrap_or_else(|_| Err(anyhow!("the pool's manager panicked")))
}

/// Asks a manager a question. A panic counts as yes, and costs the pool no slot.
pub(super) fn suspects(question: impl FnOnce() -> bool) -> bool {
    catch_unwind(AssertUnwindSafe(question)).unwrap_or(true)
}

impl<M: Manager> Shared<M> {
    /// Never parks.
    pub(super) fn start(self: &Arc<Self>, jobs: impl IntoIterator<Item = Job<M>>) {
        for job in jobs {
            let (pool, job) = (self.clone(), Some(job));
            let pending = PendingJob { pool, job };
            let builder = thread::Builder::new().name("pool-job");
            if let Err(error) = builder.spawn(|| pending.run()) {
                tracing::debug!(%error, "the {} pool could not start a thread", self.what);
            }
        }
    }

    pub(super) fn open_first(&self) -> Result<()> {
        let entry = self.open()?;
        let mut state = self.lock();
        (state.size, state.counters.opened) = (1, 1);
        state.idle.push(entry);
        Ok(())
    }

    pub(super) fn start_maintenance(self: &Arc<Self>) {
        let limits = &self.limits;
        let periods = [
            limits.idle_timeout,
            limits.max_lifetime,
            limits.keepalive,
            limits.leak_threshold,
        ];
        let shortest = periods.into_iter().min().unwrap_or_default();
        let tick = (shortest / 8).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let pool = self.clone();
        let housekeeper = thread::Builder::new().name("pool").spawn(move || {
            while time::sleep(tick).is_ok() {
                pool.sweep();
            }
        });
        match housekeeper {
            Ok(handle) => self.lock().housekeeper = Some(handle.thread().clone()),
            Err(error) => {
                tracing::warn!(%error, "the {} pool will not look after its idle items", self.what)
            }
        }
        self.unlock(self.lock());
    }

    pub(super) fn close(&self, item: M::Item) {
        let _ = within(self.limits.check_timeout, || {
            self.manager.close(item);
            Ok(())
        });
    }

    /// Closes an item and then frees its slot, so that a server never sees one too many.
    fn discard(self: &Arc<Self>, item: M::Item) {
        if suspects(|| self.manager.was_lost(&item)) {
            self.check_all_idle();
        }
        self.close(item);
        let mut state = self.lock();
        state.forget_item();
        self.unlock(state);
    }

    fn open(&self) -> Result<Entry<M>> {
        let limits = &self.limits;
        let item = within(limits.connect_timeout, || self.manager.open())?;
        let jitter = (limits.max_lifetime / 10_000) * fastrand::u32(..1000);
        let now = time::now();
        let history = History {
            expires_at: time::after(limits.max_lifetime - jitter),
            idle_since: now,
            worked_at: now,
        };
        Ok(Entry { item, history })
    }

    /// Keeps trying for as long as the item is wanted.
    fn open_for_waiters(self: &Arc<Self>) {
        let (what, mut failures) = (self.what, 0_u32);
        loop {
            let error = match self.open() {
                Ok(entry) => {
                    let mut state = self.lock();
                    state.opening -= 1;
                    state.counters.opened += 1;
                    let recovered = state.open_error.take();
                    // However short its lifetime, it serves the waiter that it was opened for.
                    let opened_at = entry.history.worked_at;
                    self.offer(state, entry, opened_at);
                    if recovered.is_some() {
                        tracing::info!("a {what} can be opened again");
                    }
                    return;
                }
                Err(error) => Arc::new(error),
            };
            if cancel::check().is_ok() {
                let mut state = self.lock();
                state.counters.connect_errors += 1;
                let earlier = state.open_error.replace(error.clone());
                drop(state);
                if earlier.is_none() {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "cannot open a {what}; retrying"
                    );
                }
            }
            failures = failures.saturating_add(1);
            let stopping = time::sleep(RECONNECT.delay(failures)).is_err();

            let mut state = self.lock();
            let wanted = state.waiters.len() >= state.opening || state.size <= self.limits.min_size;
            if stopping || state.closed || !wanted {
                state.opening -= 1;
                state.size -= 1;
                return;
            }
        }
    }

    fn check(self: &Arc<Self>, mut entry: Entry<M>) {
        let works = time::now() < entry.history.expires_at && self.works(&mut entry);
        let mut state = self.lock();
        state.checking -= 1;
        if works {
            self.offer(state, entry, time::now());
        } else {
            self.unlock(state);
            self.discard(entry.item);
        }
    }

    fn recover(self: &Arc<Self>, mut entry: Entry<M>) {
        if self.works(&mut entry) {
            self.offer(self.lock(), entry, time::now());
        } else {
            self.discard(entry.item);
        }
    }

    fn works(&self, entry: &mut Entry<M>) -> bool {
        let checked = within(self.limits.check_timeout, || {
            self.manager.check(&mut entry.item)
        });
        if let Err(error) = &checked {
            tracing::debug!(error = format!("{error:#}"), "discarding a {}", self.what);
        }
        entry.history.worked_at = time::now();
        checked.is_ok()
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
        let (limits, now) = (&self.limits, time::now());
        let since = |then| now.saturating_duration_since(then);
        let mut state = self.lock();

        let mut jobs = Vec::new();
        let mut surplus = (state.idle.len() + state.loans.len()).saturating_sub(limits.min_size);
        for entry in std::mem::take(&mut state.idle) {
            let unused = surplus > 0 && since(entry.history.idle_since) >= limits.idle_timeout;
            if unused || now >= entry.history.expires_at {
                surplus = surplus.saturating_sub(1);
                jobs.push(Job::Close(entry.item));
            } else if since(entry.history.worked_at) >= limits.keepalive {
                state.checking += 1;
                jobs.push(Job::Check(entry));
            } else {
                state.idle.push(entry);
            }
        }

        let mut leaks = Vec::new();
        for loan in &mut state.loans {
            if !loan.reported && since(loan.since) >= limits.leak_threshold {
                loan.reported = true;
                leaks.push(loan.clone());
            }
        }
        state.counters.leaks += leaks.len() as u64;

        self.unlock(state);
        self.start(jobs);
        for loan in leaks {
            let held = since(loan.since);
            tracing::warn!(holder = %loan, ?held, "a {} may have leaked", self.what);
        }
    }
}

impl<M: Manager> PendingJob<M> {
    fn run(mut self) {
        match self.job.take() {
            Some(Job::Open) => self.pool.open_for_waiters(),
            Some(Job::Check(entry)) => self.pool.check(entry),
            Some(Job::Recover(entry)) => self.pool.recover(entry),
            Some(Job::Close(item)) => self.pool.discard(item),
            None => {}
        }
    }
}

impl<M: Manager> Drop for PendingJob<M> {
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
