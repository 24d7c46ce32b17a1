use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::raw_semaphore::{MAX_PERMITS, RawSemaphore};
use super::wait_mode::{WaitMode, check_cancelled, untimed};
use crate::cancel::Cancelled;
use crate::primitive::const_unless_loom;
use crate::wait::{On, WaitError};

/// Caps how many threads do something at once.
///
/// Permits go out strictly in order of arrival: nothing overtakes a waiter, not even a `try_*` call
/// or a smaller request. A wait that fails has taken no permit.
///
/// ```
/// # use selvage_runtime as selvage;
/// let uploads = selvage::sync::Semaphore::new(1);
/// let permit = uploads.acquire()?;
/// assert!(uploads.try_acquire().is_none());
/// drop(permit);
/// assert_eq!(uploads.available_permits(), 1);
/// # anyhow::Ok(())
/// ```
pub struct Semaphore {
    raw: RawSemaphore,
}

impl Semaphore {
    /// The most free permits a semaphore counts. More than that are treated as that many.
    pub const MAX_PERMITS: usize = MAX_PERMITS;

    const_unless_loom! {
        /// Creates a semaphore with this many free permits.
        pub fn new(permits: usize) -> Self {
            Self { raw: RawSemaphore::new(permits) }
        }
    }

    /// Parks until it has a permit or the thread is cancelled.
    pub fn acquire(&self) -> Result<Permit<'_>, Cancelled> {
        self.acquire_many(1)
    }

    /// Parks until it has all of `permits`, taken in one step, or the thread is cancelled.
    pub fn acquire_many(&self, permits: usize) -> Result<Permit<'_>, Cancelled> {
        self.acquire_with(permits, WaitMode::Cancellable)
            .map_err(untimed)
    }

    /// Parks until it has a permit, `timeout` passes or the thread is cancelled.
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Permit<'_>, WaitError> {
        self.acquire_with(1, WaitMode::For(timeout))
    }

    /// Parks until it has a permit, `deadline` passes or the thread is cancelled.
    pub fn acquire_until(&self, deadline: Instant) -> Result<Permit<'_>, WaitError> {
        self.acquire_with(1, WaitMode::Until(deadline))
    }

    /// Takes a permit if one is free and no one is waiting.
    pub fn try_acquire(&self) -> Option<Permit<'_>> {
        self.try_acquire_many(1)
    }

    /// Takes `permits` if that many are free and no one is waiting.
    #[inline]
    pub fn try_acquire_many(&self, permits: usize) -> Option<Permit<'_>> {
        (permits == 0 || self.raw.try_acquire(permits)).then(|| Permit {
            semaphore: self,
            permits,
        })
    }

    /// As [`acquire`](Self::acquire), with a permit that borrows nothing.
    pub fn acquire_owned(self: &Arc<Self>) -> Result<OwnedPermit, Cancelled> {
        self.acquire().map(|permit| self.own(permit))
    }

    /// As [`acquire_timeout`](Self::acquire_timeout), with a permit that borrows nothing.
    pub fn acquire_owned_timeout(
        self: &Arc<Self>,
        timeout: Duration,
    ) -> Result<OwnedPermit, WaitError> {
        self.acquire_timeout(timeout).map(|permit| self.own(permit))
    }

    /// As [`try_acquire`](Self::try_acquire), with a permit that borrows nothing.
    pub fn try_acquire_owned(self: &Arc<Self>) -> Option<OwnedPermit> {
        self.try_acquire().map(|permit| self.own(permit))
    }

    /// Adds permits, serving waiters first.
    pub fn add_permits(&self, permits: usize) {
        self.raw.release(permits);
    }

    /// How many permits are free now.
    pub fn available_permits(&self) -> usize {
        self.raw.available()
    }

    /// How many threads are waiting now.
    pub fn waiting(&self) -> usize {
        self.raw.waiting()
    }

    #[inline]
    fn acquire_with(&self, permits: usize, mode: WaitMode) -> Result<Permit<'_>, WaitError> {
        check_cancelled()?;
        if permits != 0 && !self.raw.try_acquire(permits) {
            self.raw
                .acquire_contended(permits, || On::new("semaphore"), mode)?;
        }
        Ok(Permit {
            semaphore: self,
            permits,
        })
    }

    fn own(self: &Arc<Self>, permit: Permit<'_>) -> OwnedPermit {
        permit.forget();
        OwnedPermit {
            semaphore: Some(Arc::clone(self)),
        }
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("available_permits", &self.available_permits())
            .field("waiters", &self.waiting())
            .finish()
    }
}

/// Permits of a [`Semaphore`], returned when this is dropped.
#[derive(Debug)]
#[must_use = "the permit is returned when it is dropped"]
pub struct Permit<'a> {
    semaphore: &'a Semaphore,
    permits: usize,
}

impl Permit<'_> {
    /// Keeps the permits out of the semaphore for good.
    pub fn forget(self) {
        std::mem::forget(self);
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.semaphore.raw.release(self.permits);
    }
}

/// A permit that keeps its [`Semaphore`] alive, returned when this is dropped.
#[derive(Debug)]
#[must_use = "the permit is returned when it is dropped"]
pub struct OwnedPermit {
    semaphore: Option<Arc<Semaphore>>,
}

impl OwnedPermit {
    /// Keeps the permit out of the semaphore for good.
    pub fn forget(mut self) {
        self.semaphore = None;
    }
}

impl Drop for OwnedPermit {
    fn drop(&mut self) {
        if let Some(semaphore) = &self.semaphore {
            semaphore.raw.release(1);
        }
    }
}
