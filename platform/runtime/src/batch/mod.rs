//! Many threads each make one blocking call, and share one execution.
//!
//! For a database, use `selvage::db::Group`, which is built on this. A [`Batcher`] suits anything
//! else that does many things as cheaply as one, such as a bulk API or a write-ahead log.
//!
//! ```
//! # use selvage_runtime as selvage;
//! use selvage::batch::Batcher;
//! use selvage::{testing, thread, time};
//! use std::time::Duration;
//!
//! testing::run(|| {
//!     let squares = Batcher::new("squares", |numbers: Vec<u64>| {
//!         let trip = time::sleep(Duration::from_millis(10));
//!         numbers.iter().map(|n| trip.map(|()| n * n)).collect()
//!     });
//!     thread::scope(|scope| {
//!         let squares = &squares;
//!         let check = |n| move || assert_eq!(squares.call(n).unwrap(), Ok(n * n));
//!         (0..100).try_for_each(|n| scope.spawn(check(n)).map(drop))
//!     })?;
//!     // The first caller went alone, and the other 99 went together.
//!     assert_eq!(squares.stats().batches, 2);
//!     Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

#[cfg(all(test, selvage_loom))]
mod models;
mod queue;
mod runner;
mod seat;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::queue::BatchStats;
use self::queue::{Entry, Limits, Queue};
use self::runner::{Shared, Turn};
pub use self::seat::BatchError;
use self::seat::Seat;
use crate::overload::Ticket;
use crate::wait::On;
use crate::{cancel, time};

/// A caller that has waited for this long may start a batch beside those in flight.
const LATE: Duration = Duration::from_millis(10);

/// Runs the items of many callers through one function, and gives each caller its own result.
///
/// A caller that finds no batch in flight runs at once, alone, on its own thread. Those who arrive
/// meanwhile form the next batch, in order of arrival. No one ever waits for a timer. Under
/// sustained [overload](crate::overload) it serves the newest requests and refuses the late ones.
/// While requests wait, it keeps batches small enough to take about 50 ms, if that makes them quicker.
/// If the work changes anything, call [`protect`](crate::overload::protect) after each call.
///
/// | The function | Alone | With others |
/// |---|---|---|
/// | Runs on | the caller's thread | a thread called `batch NAME` |
/// | Has the deadline of | the caller | the caller whose deadline is latest |
/// | Is cancelled | with the caller | once every caller is |
/// | Is in a `tracing` span that | is the caller's | is called `batch`, and follows from each caller's |
/// | Sees scoped values | never | never |
///
/// Put whatever the function must know about a caller into that caller's item.
pub struct Batcher<T, R> {
    shared: Arc<Shared<T, R>>,
    limits: Limits,
}

impl<T: Send + 'static, R: Send + 'static> Batcher<T, R> {
    /// `work` must return one result for each item, in the same order. `name` shows in dumps,
    /// traces and errors.
    pub fn new(
        name: impl Into<Arc<str>>,
        work: impl Fn(Vec<T>) -> Vec<R> + Send + Sync + 'static,
    ) -> Self {
        Self {
            shared: Arc::new(Shared::new(name.into(), Box::new(work), Queue::new())),
            limits: Limits::DEFAULT,
        }
    }

    /// The most items in one batch, at least 1. The default is 256.
    #[must_use]
    pub fn max_batch(mut self, items: usize) -> Self {
        self.limits.max_batch = items.max(1);
        self
    }

    /// How many batches may be in flight at once, at least 1. The default is 1.
    ///
    /// Large batches are cheaper than many, so a further one leaves only when a caller has waited
    /// for 10 ms. A batch that is slow or stuck then holds up nobody else for longer than that.
    #[must_use]
    pub fn concurrency(mut self, batches: usize) -> Self {
        self.limits.concurrency = batches.max(1);
        self
    }

    /// The longest queue, past which a call is [refused](BatchError::Overloaded). The default is
    /// 16,384.
    #[must_use]
    pub fn max_waiters(mut self, callers: usize) -> Self {
        self.limits.max_waiters = callers;
        self
    }

    /// How long a caller waits for its batch to leave, before it [gives up](BatchError::TimedOut).
    /// The default is 5 s.
    #[must_use]
    pub fn max_wait(mut self, limit: Duration) -> Self {
        self.limits.max_wait = limit;
        self
    }

    /// Parks until a batch has run `item`, and returns its result.
    ///
    /// A caller that is cancelled before its batch leaves is withdrawn, and its item is dropped
    /// unseen. After that it waits for its result, whatever its deadline.
    ///
    /// # Panics
    ///
    /// If the function panics, or returns the wrong number of results, while the caller is alone.
    /// In a shared batch that is [`BatchError::Panicked`].
    pub fn call(&self, item: T) -> Result<R, BatchError> {
        cancel::check()?;
        let queue = &self.shared.queue;
        if queue.try_start() {
            return Ok(self.turn().run_alone(item));
        }
        cancel::watch(|watch| {
            let seat = Seat::new(item, watch);
            match queue.enter(&seat, &self.limits) {
                Entry::Start => Ok(self.turn().run_alone(seat.take_item())),
                Entry::Refused => Err(BatchError::Overloaded(self.shared.name.clone())),
                Entry::Queued(ticket) => self.wait(&seat, ticket),
            }
        })
    }

    fn turn(&self) -> Turn<T, R> {
        Turn::new(self.shared.clone(), self.limits.max_batch)
    }

    fn wait(&self, seat: &Seat<T, R>, ticket: Ticket) -> Result<R, BatchError> {
        self.shared.shed();
        let Shared { name, runner, .. } = &*self.shared;
        let (on, give_up) = (
            On::new("batch").held_by(runner),
            time::after(self.limits.max_wait),
        );
        if self.limits.concurrency > 1 && seat.is_queued_at(on, time::after(LATE).min(give_up)) {
            self.overtake();
        }
        let answer = seat.wait(on, name, give_up);
        if let Err(error) = &answer {
            self.shared.queue.leave(ticket, error);
        }
        answer
    }

    fn overtake(&self) {
        if self.shared.queue.try_overtake(&self.limits) {
            self.turn().hand_on();
        }
    }

    /// Its state and counters. Never parks.
    pub fn stats(&self) -> BatchStats {
        self.shared.queue.stats()
    }
}

impl<T, R> fmt::Debug for Batcher<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batcher")
            .field("name", &self.shared.name)
            .field("stats", &self.shared.queue.stats())
            .finish_non_exhaustive()
    }
}
