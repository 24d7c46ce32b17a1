//! Running batches: a lone caller's on its own thread, and the others on a thread that lasts until
//! the queue is empty.
//!
//! That thread is detached so that it inherits nothing from any one caller. It has work only while
//! callers wait for it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::queue::Queue;
use super::seat::{BatchError, Interest, Seat};
use crate::cancel::{self, Reason};
use crate::lowlevel::{self, Panic};
use crate::overload::Portion;
use crate::time;

type Work<T, R> = Box<dyn Fn(Vec<T>) -> Vec<R> + Send + Sync>;

pub(super) struct Shared<T, R> {
    pub(super) name: Arc<str>,
    work: Work<T, R>,
    pub(super) queue: Queue<T, R>,
    /// The thread that last started a batch, which dumps name as the one in the way.
    pub(super) runner: AtomicU64,
}

impl<T, R> Shared<T, R> {
    pub(super) fn new(name: Arc<str>, work: Work<T, R>, queue: Queue<T, R>) -> Self {
        Self {
            name,
            work,
            queue,
            runner: AtomicU64::new(0),
        }
    }

    pub(super) fn shed(&self) {
        self.refuse(self.queue.shed());
    }

    fn refuse(&self, seats: Vec<Arc<Seat<T, R>>>) {
        for seat in seats {
            seat.refuse(BatchError::Overloaded(self.name.clone()));
        }
    }

    fn run(&self, items: Vec<T>) -> std::thread::Result<Vec<R>> {
        self.runner.store(lowlevel::current_id().as_u64(), Relaxed);
        catch_unwind(AssertUnwindSafe(|| {
            let (name, count) = (&self.name, items.len());
            let results = (self.work)(items);
            let got = results.len();
            assert!(
                got == count,
                "{name:?} gave {got} results for {count} items"
            );
            results
        }))
    }
}

/// The right to have one batch in flight, and the duty to serve the queue for as long as it is needed.
pub(super) struct Turn<T, R> {
    shared: Arc<Shared<T, R>>,
    max_batch: usize,
    ended: bool,
}

impl<T, R> Turn<T, R> {
    /// For a caller to which the queue has just given a turn.
    pub(super) fn new(shared: Arc<Shared<T, R>>, max_batch: usize) -> Self {
        Self {
            shared,
            max_batch,
            ended: false,
        }
    }

    fn try_end(&mut self) -> bool {
        self.ended = self.shared.queue.try_end();
        self.ended
    }
}

impl<T: Send + 'static, R: Send + 'static> Turn<T, R> {
    /// Runs the caller's own item, and leaves those who arrived meanwhile to another thread.
    pub(super) fn run_alone(self, item: T) -> R {
        // Work that could read them here would fail only under load.
        let results = selvage_scoped::unbound(|| self.shared.run(vec![item]));
        self.hand_on();
        let mut results = results.unwrap_or_else(|panic| resume_unwind(panic));
        results.swap_remove(0)
    }

    /// Ends the turn, or gives it to a thread of its own.
    pub(super) fn hand_on(mut self) {
        if !self.try_end() {
            spawn(format!("batch {}", self.shared.name), || self.serve());
        }
    }

    fn serve(mut self) {
        // Only its callers cancel a batch. They may be on a runtime that is not stopping.
        cancel::shield(Duration::MAX, || {
            let mut portion = Portion::new();
            while !self.try_end() {
                self.shared.shed();
                let seats = self.shared.queue.take(self.max_batch, portion.size());
                let (count, start) = (seats.len(), time::now());
                self.run_batch(seats);
                portion.learn(count, time::now() - start);
            }
        });
    }

    fn run_batch(&self, mut seats: Vec<Arc<Seat<T, R>>>) {
        let (interest, mut items) = (Interest::new(), Vec::with_capacity(seats.len()));
        seats.retain(|seat| seat.start(&interest).map(|item| items.push(item)).is_some());
        if items.is_empty() {
            return;
        }
        interest.lose(Reason::Explicit);
        self.shared.queue.count_batch(items.len());

        let (batch, size) = (&*self.shared.name, items.len());
        let span =
            tracing::info_span!(target: "selvage::batch", parent: None, "batch", batch, size);
        for seat in &seats {
            span.follows_from(&seat.span);
        }
        let run = || span.in_scope(|| interest.token.run(|| self.shared.run(items)));
        let mut deadlines = seats.iter().map(|seat| seat.deadline);
        let latest = deadlines.try_fold(None, |latest, next| Some(latest.max(Some(next?))));
        let results = match latest.flatten() {
            Some(deadline) => cancel::with_deadline(deadline, run),
            None => run(),
        };

        match results {
            Ok(results) => (seats.iter().zip(results)).for_each(|(seat, r)| seat.answer(Ok(r))),
            Err(panic) => {
                let error = BatchError::Panicked(Panic::new(panic).to_string());
                (seats.iter()).for_each(|seat| seat.answer(Err(error.clone())));
            }
        }
    }
}

/// If no thread could be had for the last turn, its queue is turned away.
impl<T, R> Drop for Turn<T, R> {
    fn drop(&mut self) {
        while !self.ended && !self.shared.queue.try_give_up() {
            let everyone = self.shared.queue.take(usize::MAX, usize::MAX);
            self.shared.refuse(everyone);
        }
    }
}

#[cfg(not(all(test, selvage_loom)))]
fn spawn(name: String, serve: impl FnOnce() + Send + 'static) {
    if let Err(error) = crate::thread::Builder::new().name(name).spawn(serve) {
        tracing::warn!(%error, "a batch has no thread to run on");
    }
}

#[cfg(all(test, selvage_loom))]
fn spawn(_: String, serve: impl FnOnce() + Send + 'static) {
    loom::thread::spawn(serve);
}
