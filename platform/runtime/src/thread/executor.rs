//! A thread for each task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Builder, Panic, Scope, ScopeBuilder, ScopedJoinHandle, SpawnError};
use crate::cancel::Reason;

/// Runs each task on a new thread, and waits for them all when it closes.
///
/// Unlike the children of a scope, tasks are independent: one's panic goes to its own handle and
/// cancels nothing. It has no pool and no queue; limit concurrency with a semaphore.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread::{Builder, Executor};
///
/// let words = ["warp", "weft", "selvage"];
/// let letters = Executor::run(Builder::new().name_prefix("count-", 0), |executor| {
///     let tasks: Result<Vec<_>, _> = words.iter().map(|word| executor.submit(|| word.len())).collect();
///     tasks?.into_iter().map(|task| Ok(task.join()??)).sum::<anyhow::Result<usize>>()
/// })?;
/// assert_eq!(letters, 15);
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct Executor<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    threads: Builder,
}

impl<'env> Executor<'_, 'env> {
    /// Opens an executor whose threads come from `threads`, and closes it when `f` returns.
    /// Closing parks until every task has ended; if the caller is cancelled, so are they.
    #[track_caller]
    pub fn run<T>(threads: Builder, f: impl for<'scope> FnOnce(&Executor<'scope, 'env>) -> T) -> T {
        let threads = threads.spread();
        ScopeBuilder::new()
            .name("executor")
            .run(|scope| f(&Executor { scope, threads }))
    }
}

impl<'scope> Executor<'scope, '_> {
    /// Starts `task` on a thread of its own.
    #[track_caller]
    pub fn submit<F, T>(
        &self,
        task: F,
    ) -> Result<ScopedJoinHandle<'scope, Result<T, Panic>>, SpawnError>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let caught = || catch_unwind(AssertUnwindSafe(task)).map_err(Panic::new);
        self.threads.spawn_scoped(self.scope, caught)
    }

    /// Cancels every task and refuses new ones. The caller is cancelled too, until it closes.
    pub fn cancel(&self) {
        self.scope.cancel(Reason::Explicit);
    }
}
