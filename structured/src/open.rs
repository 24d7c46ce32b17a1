//! The functions that open a scope, each a shorthand for a [`Builder`].

use std::time::Duration;

use anyhow::Result;

use crate::{Builder, FirstSuccess, Policy, PolicyScope, Scope};

/// Opens a scope in which every child must succeed, and runs `body` on the calling thread.
///
/// The first child to fail cancels its siblings, and the body too until it joins. That failure is
/// returned as it is. A child's panic does the same and resumes here, once every child has ended.
///
/// If `body` leaves without joining, the children are cancelled and awaited.
///
/// ```
/// # mod selvage { pub use {selvage_runtime::*, selvage_structured::scope}; }
/// use std::time::Duration;
///
/// let approved = selvage::scope(|scope| {
///     scope.fork(|| Ok(selvage::time::sleep(Duration::from_secs(3600))?));
///     let fraud = scope.fork(|| Ok("maybe".parse::<bool>()?));
///     Ok(scope.join()?.take(fraud)) // returns at once: the sleeper is cancelled
/// });
/// assert!(approved.unwrap_err().is::<std::str::ParseBoolError>());
/// ```
///
/// # Panics
///
/// If `body` forks and then returns `Ok` without joining, which could hide a failure.
#[inline]
#[track_caller]
pub fn scope<'env, R>(
    body: impl for<'scope> FnOnce(Scope<'scope, 'env>) -> Result<R>,
) -> Result<R> {
    Builder::new().run(body)
}

/// Opens a scope that follows `policy`, and runs `body` on the calling thread.
///
/// The children all return one type, and the join returns what the policy makes of them. In every
/// other way it is a [`scope()`].
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// use selvage::structured::{Collect, scope_with};
///
/// let lengths = scope_with(Collect, |scope| {
///     for word in ["no", "loose", "threads"] {
///         scope.fork(|| Ok(word.len()));
///     }
///     scope.join()
/// })?;
/// assert_eq!(lengths, [2, 5, 7]);
/// # anyhow::Ok(())
/// ```
#[track_caller]
pub fn scope_with<'env, P, T, R>(
    policy: P,
    body: impl for<'scope> FnOnce(PolicyScope<'scope, 'env, P, T>) -> Result<R>,
) -> Result<R>
where
    P: Policy<T> + 'env,
    T: Send + 'env,
{
    Builder::new().run_with(policy, body)
}

/// Runs both at once and returns the first success, after the other has been cancelled and has
/// ended. If both fail it returns the earlier error.
///
/// For more than two, or to undo a loser that also succeeded, use [`FirstSuccess`].
///
/// ```
/// # mod selvage { pub use {selvage_runtime::*, selvage_structured as structured}; }
/// use selvage::{structured::race, time::sleep};
/// use std::time::Duration;
///
/// let slow = || {
///     sleep(Duration::from_secs(3600))?;
///     Ok("origin")
/// };
/// assert_eq!(race(slow, || Ok("cache"))?, "cache");
/// # anyhow::Ok(())
/// ```
#[track_caller]
pub fn race<T: Send>(
    first: impl FnOnce() -> Result<T> + Send,
    second: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    Builder::new().name("race").run_with(FirstSuccess, |scope| {
        scope.fork(first);
        scope.fork(second);
        scope.join()
    })
}

/// Runs `f` on the calling thread, cancelling it after `limit`. It is a scope with no children.
///
/// If that cancellation makes `f` fail, or ends a loop over a channel early, the error is
/// [`ScopeError::TimedOut`](crate::ScopeError::TimedOut), with any context that `f` gave it as its
/// cause. Anything else that `f` returns is passed on, however late, so finished work is never lost.
///
/// ```
/// # mod selvage { pub use {selvage_runtime::*, selvage_structured as structured}; }
/// use selvage::structured::{ScopeError, timeout};
/// use std::time::Duration;
///
/// let slow = timeout(Duration::from_millis(10), || {
///     Ok(selvage::time::sleep(Duration::from_secs(3600))?)
/// });
/// assert!(matches!(slow.unwrap_err().downcast()?, ScopeError::TimedOut));
/// # anyhow::Ok(())
/// ```
#[track_caller]
pub fn timeout<T>(limit: Duration, f: impl FnOnce() -> Result<T>) -> Result<T> {
    Builder::new().name("timeout").timeout(limit).run(|_| f())
}

/// Calls `f` on each item in a thread of its own, at most `limit` at once, and returns the values
/// in the items' order. The first failure cancels the running calls and stops reading `items`.
///
/// [`Builder::map`] does the same with a timeout, a name or a typed error.
///
/// ```
/// # mod selvage { pub use selvage_structured as structured; }
/// let numbers = selvage::structured::parallel_map(["1", "2", "3"], 2, |s| Ok(s.parse::<u8>()?))?;
/// assert_eq!(numbers, [1, 2, 3]);
/// # anyhow::Ok(())
/// ```
///
/// # Panics
///
/// If `limit` is 0.
#[track_caller]
pub fn parallel_map<I, T>(
    items: I,
    limit: usize,
    f: impl Fn(I::Item) -> Result<T> + Sync,
) -> Result<Vec<T>>
where
    I: IntoIterator<Item: Send>,
    T: Send,
{
    Builder::new()
        .name("parallel_map")
        .limit(limit)
        .map(items, f)
}
