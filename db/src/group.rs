//! Group commit: many threads' calls in one transaction, or in one query.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use selvage_runtime::batch::{BatchError, BatchStats, Batcher};
use selvage_runtime::{cancel, lowlevel, overload};

use crate::{Connection, Error, ErrorKind, Pool, Transaction, TransactionOptions};

/// Lets many threads each make one blocking call, and share one transaction or one query.
///
/// A caller that finds the group idle runs at once. Those who arrive meanwhile form the next batch.
/// Your closure gets the batch's items, and returns one result for each, in the same order.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::{Batch, Group, Pool};
///
/// let pool = Pool::connect("sqlite::memory:")?;
/// pool.script("CREATE TABLE tags (name TEXT PRIMARY KEY)")?;
/// let tags = Group::transaction(&pool, "tags", |tx, names: &[String]| {
///     let mut batch = Batch::new();
///     for name in names {
///         batch.execute("INSERT INTO tags VALUES ($1)", (name,));
///     }
///     tx.commit_with(batch)?;
///     Ok(vec![(); names.len()])
/// });
/// tags.call("red".into())?;
/// assert!(tags.call("red".into()).is_err());
/// # anyhow::Ok(())
/// ```
///
/// If a batch fails or panics, it is rolled back and each half of it runs again, down to single
/// items. So the error or the panic reaches only the caller whose item caused it. Keep side effects
/// out of the closure, and return a refusal that you expect as a result, which costs no second run.
/// An outage, a full disk and an unconfirmed commit fail every caller in the batch at once.
///
/// [`Batcher`] describes the closure's deadline, span and scoped values.
pub struct Group<T, R> {
    batcher: Batcher<T, Result<R, Failure>>,
    shared_kinds: Arc<Mutex<Vec<ErrorKind>>>,
    pool: Pool,
    /// Whether a result means that the caller has written something.
    writes: bool,
}

enum Failure {
    Error(anyhow::Error),
    Panic(Box<dyn Any + Send>),
}

/// The failures that no one item causes. After the last, nothing may run again.
const SHARED_KINDS: [ErrorKind; 9] = [
    ErrorKind::PoolTimeout,
    ErrorKind::Overloaded,
    ErrorKind::Closed,
    ErrorKind::Connect,
    ErrorKind::Disconnected,
    ErrorKind::Busy,
    ErrorKind::Full,
    ErrorKind::ReadOnly,
    ErrorKind::CommitUnknown,
];

impl<T: Send + 'static, R: Send + 'static> Group<T, R> {
    /// A group whose every batch is one transaction, as in [`Pool::transaction`]. A caller gets its
    /// result only once that has committed. `name` shows in dumps, traces and errors.
    pub fn transaction(
        pool: &Pool,
        name: impl Into<Arc<str>>,
        body: impl Fn(&mut Transaction<'_>, &[T]) -> Result<Vec<R>> + Send + Sync + 'static,
    ) -> Self {
        Self::transaction_with(pool, name, TransactionOptions::new(), body)
    }

    /// Like [`transaction`](Self::transaction), with an isolation level or a number of attempts.
    pub fn transaction_with(
        pool: &Pool,
        name: impl Into<Arc<str>>,
        options: TransactionOptions,
        body: impl Fn(&mut Transaction<'_>, &[T]) -> Result<Vec<R>> + Send + Sync + 'static,
    ) -> Self {
        let group = Self::new(pool, name.into(), move |connection, items| {
            connection.transaction_with(options, |tx| {
                let run = || one_each(items, body(tx, items)?);
                match (
                    catch_unwind(AssertUnwindSafe(run)),
                    tx.session().has_ended(),
                ) {
                    (Ok(Ok(results)), _) => Ok(results),
                    (Ok(Err(error)), false) => Err(error),
                    (Err(panic), false) => resume_unwind(panic),
                    (Ok(Err(error)), true) => Err(lost_after_commit(&error)),
                    (Err(_), true) => Err(lost_after_commit(&anyhow!("it panicked"))),
                }
            })
        });
        let writes = !options.read_only;
        Self { writes, ..group }
    }

    /// A group that reads, with no transaction around its batches.
    ///
    /// ```
    /// # mod selvage { pub use selvage_db as db; }
    /// use selvage::db::{Group, Pool, types::Json};
    ///
    /// let pool = Pool::connect("sqlite::memory:")?;
    /// pool.script("CREATE TABLE users (id BIGINT, name TEXT); INSERT INTO users VALUES (1, 'ada')")?;
    /// let names = Group::query(&pool, "names", |connection, ids: &[i64]| {
    ///     let sql = "SELECT (SELECT name FROM users WHERE users.id = value) FROM json_each($1)";
    ///     Ok(connection.fetch_all::<Option<String>>(sql, (Json(ids),))?)
    /// });
    /// assert_eq!(names.call(1)?.as_deref(), Some("ada"));
    /// assert_eq!(names.call(2)?, None);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// A caller's batch leaves after its call began, so it sees every earlier commit.
    pub fn query(
        pool: &Pool,
        name: impl Into<Arc<str>>,
        read: impl Fn(&mut Connection, &[T]) -> Result<Vec<R>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(pool, name.into(), move |connection, items| {
            one_each(items, read(connection, items)?)
        })
    }

    fn new(
        pool: &Pool,
        name: Arc<str>,
        attempt: impl Fn(&mut Connection, &[T]) -> Result<Vec<R>> + Send + Sync + 'static,
    ) -> Self {
        let shared_kinds = Arc::new(Mutex::new(SHARED_KINDS.to_vec()));
        let (own_pool, kinds) = (pool.clone(), shared_kinds.clone());
        let work = move |items: Vec<T>| {
            own_pool.source().in_groups.fetch_sub(items.len(), Relaxed);
            let mut results = Vec::with_capacity(items.len());
            let attempt = |items: &[T]| attempt(&mut own_pool.acquire()?, items);
            isolate(&items, &attempt, &kinds, &mut results);
            results
        };
        let settings = &pool.source().settings;
        let batcher = Batcher::new(name, work).max_wait(settings.pool.acquire_timeout);
        Self {
            batcher: batcher.max_waiters(settings.pool.max_waiters),
            shared_kinds,
            pool: pool.clone(),
            writes: false,
        }
    }

    /// The most items in one batch. The default is 256.
    #[must_use]
    pub fn max_batch(mut self, items: usize) -> Self {
        self.batcher = self.batcher.max_batch(items);
        self
    }

    /// How many batches may be in flight at once, each on a connection of its own. The default is 1.
    /// A further one leaves only when a caller has waited for 10 ms.
    #[must_use]
    pub fn concurrency(mut self, batches: usize) -> Self {
        self.batcher = self.batcher.concurrency(batches);
        self
    }

    /// Gives a failure of this kind to every caller in the batch, without a search for the one that
    /// caused it. That suits a failure which is slow to repeat, and which the callers handle.
    #[must_use]
    pub fn fail_together(self, kind: ErrorKind) -> Self {
        lowlevel::lock(&self.shared_kinds).push(kind);
        self
    }

    /// Parks until a batch has run `item`, and returns its result.
    ///
    /// A caller that is cancelled before its batch leaves is withdrawn. After that it waits for the
    /// true outcome. The pool's `acquire_timeout` and `max_waiters` limit the wait for a batch, and
    /// a caller that holds a connection gets [`ErrorKind::NestedAcquire`].
    ///
    /// # Panics
    ///
    /// If the closure panics when it is given this item alone.
    pub fn call(&self, item: T) -> Result<R> {
        self.pool.lender().refuse_nesting()?;
        let waiting = &self.pool.source().in_groups;
        waiting.fetch_add(1, Relaxed);
        // A batch that runs the item takes it off the count.
        let outcome = self.batcher.call(item).inspect_err(|error| {
            waiting.fetch_sub(
                usize::from(!matches!(error, BatchError::Panicked(_))),
                Relaxed,
            );
        });
        let outcome = outcome.map_err(not_run);
        let outcome = outcome.inspect_err(|error| self.pool.source().count_refusal(error))?;
        let undone = |error| kind(error) != Some(ErrorKind::CommitUnknown);
        if self.writes && !matches!(&outcome, Err(Failure::Error(error)) if undone(error)) {
            overload::protect();
        }
        match outcome {
            Ok(result) => Ok(result),
            Err(Failure::Panic(panic)) => resume_unwind(panic),
            // The batch's cancellation says nothing of which scope or deadline was this caller's.
            Err(Failure::Error(error)) if kind(&error) == Some(ErrorKind::Cancelled) => {
                Err(cancel::check().map_or_else(|own| Error::from(own).into(), |()| error))
            }
            Err(Failure::Error(error)) => Err(error),
        }
    }

    /// Its state and counters. Never parks.
    pub fn stats(&self) -> BatchStats {
        self.batcher.stats()
    }
}

/// Adds an outcome for each of `items` to `outcomes`, halving the batch for as long as it fails.
fn isolate<T, R>(
    items: &[T],
    attempt: &impl Fn(&[T]) -> Result<Vec<R>>,
    shared_kinds: &Mutex<Vec<ErrorKind>>,
    outcomes: &mut Vec<Result<R, Failure>>,
) {
    let failure = match catch_unwind(AssertUnwindSafe(|| attempt(items))) {
        Ok(Ok(results)) => return outcomes.extend(results.into_iter().map(Ok)),
        Ok(Err(error)) => Failure::Error(error),
        Err(panic) => Failure::Panic(panic),
    };
    if items.len() == 1 {
        return outcomes.push(Err(failure));
    }
    let shared = match &failure {
        Failure::Error(error) => cause(error),
        Failure::Panic(_) => None,
    };
    // These classes say that the server is short of something, or has a fault of its own.
    let class =
        |error: &Error| matches!(error.sqlstate().and_then(|c| c.get(..2)), Some("53" | "58"));
    let shared = shared.filter(|e| class(e) || lowlevel::lock(shared_kinds).contains(&e.kind()));
    if let Some(error) = shared.cloned().or(cancel::check().err().map(Error::from)) {
        let copy = |_| Err(Failure::Error(error.clone().into()));
        return outcomes.extend(items.iter().map(copy));
    }
    let (first, second) = items.split_at(items.len() / 2);
    isolate(first, attempt, shared_kinds, outcomes);
    isolate(second, attempt, shared_kinds, outcomes);
}

fn cause(error: &anyhow::Error) -> Option<&Error> {
    error.chain().find_map(|cause| cause.downcast_ref())
}

fn kind(error: &anyhow::Error) -> Option<ErrorKind> {
    cause(error).map(Error::kind)
}

fn one_each<T, R>(items: &[T], results: Vec<R>) -> Result<Vec<R>> {
    let (wanted, got) = (items.len(), results.len());
    ensure!(
        got == wanted,
        "a group's closure gave {got} results for {wanted} items"
    );
    Ok(results)
}

/// The closure failed after its `commit_with`, so running it again could write twice.
fn lost_after_commit(error: &anyhow::Error) -> anyhow::Error {
    let error = match cause(error).filter(|error| error.kind() == ErrorKind::CommitUnknown) {
        Some(unconfirmed) => unconfirmed.clone(),
        None => Error::new(
            ErrorKind::CommitUnknown,
            format_args!("a group's closure failed after it had sent its commit: {error:#}"),
        ),
    };
    error.into()
}

fn not_run(error: BatchError) -> Error {
    match error {
        BatchError::Cancelled(cancelled) => cancelled.into(),
        BatchError::Overloaded(_) => Error::new(ErrorKind::Overloaded, error),
        BatchError::TimedOut(_) => Error::new(ErrorKind::PoolTimeout, error),
        // Only an item's destructor is left to panic, and by then the batch has run.
        _ => Error::new(ErrorKind::CommitUnknown, error),
    }
}

impl<T, R> fmt::Debug for Group<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.batcher).finish()
    }
}
