//! A limit on the calls in flight to one downstream.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use selvage_runtime::cancel;
use selvage_runtime::overload::{AcquireError, Permit, Permits};

use super::{AdmitError, DEFAULT_ACQUIRE_TIMEOUT};

/// Limits the calls in flight to one downstream, so that a slow one cannot hold every request.
///
/// Callers past the limit queue in order, for a bounded time. Under lasting overload, the queue
/// [sheds](selvage_runtime::overload) requests sooner. Share one by reference.
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// use selvage::structured::{AdmitError, Bulkhead};
///
/// let fraud = Bulkhead::new("fraud", 1).max_waiters(0);
/// let permit = fraud.acquire()?;
/// assert!(matches!(fraud.acquire(), Err(AdmitError::Overloaded(_))));
/// drop(permit);
/// assert_eq!(fraud.run(|| Ok("approved"))?, "approved");
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct Bulkhead {
    name: Arc<str>,
    permits: usize,
    places: Permits,
    acquire_timeout: Duration,
    max_waiters: usize,
    queued: AtomicUsize,
}

impl Bulkhead {
    /// Lets `permits` calls through at once. Any number more wait, each for up to a second.
    ///
    /// # Panics
    ///
    /// If `permits` is 0.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, permits: usize) -> Self {
        assert!(
            permits > 0,
            "a bulkhead needs at least 1 permit, or no call could pass"
        );
        Self {
            name: name.as_ref().into(),
            permits,
            places: Permits::new("bulkhead", permits),
            acquire_timeout: DEFAULT_ACQUIRE_TIMEOUT,
            max_waiters: usize::MAX,
            queued: AtomicUsize::new(0),
        }
    }

    /// Refuses a caller that has waited this long.
    #[must_use]
    pub fn acquire_timeout(mut self, wait: Duration) -> Self {
        self.acquire_timeout = wait;
        self
    }

    /// Refuses a caller at once if this many are already waiting.
    #[must_use]
    pub fn max_waiters(mut self, callers: usize) -> Self {
        self.max_waiters = callers;
        self
    }

    /// Runs `f` holding a permit. A refusal is an [`AdmitError`] inside the `anyhow::Error`.
    pub fn run<T>(&self, f: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let _permit = self.acquire()?;
        f()
    }

    /// Takes a permit, parking until one is free. A caller that fails has taken nothing.
    pub fn acquire(&self) -> Result<BulkheadPermit<'_>, AdmitError> {
        cancel::check()?;
        if let Some(permit) = self.try_acquire() {
            return Ok(permit);
        }
        let join_queue = |queued| (queued < self.max_waiters).then_some(queued + 1);
        let joined = self.queued.fetch_update(Relaxed, Relaxed, join_queue);
        if joined.is_err() {
            self.places.turn_away();
            return Err(AdmitError::overloaded(&self.name, self.acquire_timeout));
        }
        let acquired = self.places.acquire(self.acquire_timeout);
        self.queued.fetch_sub(1, Relaxed);
        acquired
            .map(BulkheadPermit::new)
            .map_err(|error| match error {
                AcquireError::Shed(_) => AdmitError::overloaded(&self.name, self.acquire_timeout),
                AcquireError::Wait(why) => {
                    AdmitError::after_wait(why, &self.name, self.acquire_timeout)
                }
            })
    }

    /// Takes a permit if one is free and nobody is waiting for it.
    pub fn try_acquire(&self) -> Option<BulkheadPermit<'_>> {
        self.places.try_acquire().map(BulkheadPermit::new)
    }

    /// How many permits are held.
    pub fn in_use(&self) -> usize {
        self.permits - self.places.available()
    }

    /// How many callers are waiting.
    pub fn waiting(&self) -> usize {
        self.queued.load(Relaxed)
    }
}

/// A place inside a [`Bulkhead`], given back on drop.
#[derive(Debug)]
#[must_use = "the permit is given back as soon as it is dropped"]
pub struct BulkheadPermit<'a> {
    _held: Permit,
    bulkhead: PhantomData<&'a Bulkhead>,
}

impl BulkheadPermit<'_> {
    fn new(held: Permit) -> Self {
        Self {
            _held: held,
            bulkhead: PhantomData,
        }
    }
}
