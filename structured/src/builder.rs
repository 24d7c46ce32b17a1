//! A scope's settings.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::time::{Duration, Instant};

use selvage_runtime::time;

use crate::error::Label;
use crate::frame::Frame;
use crate::policy_scope::{self, PolicyScope};
use crate::scope::{self, Scope};
use crate::{Collect, Failure, Policy};

/// Opens a scope with a name, a deadline, a limit or your own error type.
///
/// ```
/// # mod selvage { pub use {selvage_runtime::*, selvage_structured as structured}; }
/// use selvage::structured::{Builder, ScopeError};
/// use std::time::Duration;
///
/// let slow = Builder::new()
///     .name("quote")
///     .timeout(Duration::from_millis(10))
///     .run(|scope| {
///         scope.fork(|| Ok(selvage::time::sleep(Duration::from_secs(60))?));
///         scope.join()?;
///         Ok(())
///     });
/// assert!(matches!(slow.unwrap_err().downcast()?, ScopeError::TimedOut));
/// # anyhow::Ok(())
/// ```
#[must_use = "a builder opens no scope until `run`, `run_with` or `map` is called"]
#[derive(Debug)]
pub struct Builder<E = anyhow::Error> {
    settings: Settings,
    error: PhantomData<fn() -> E>,
}

#[derive(Clone, Debug, Default)]
struct Settings {
    name: Option<Cow<'static, str>>,
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    limit: Option<usize>,
}

impl Builder {
    /// An unnamed scope with no limit and no deadline of its own, which fails with `anyhow::Error`.
    #[inline]
    pub fn new() -> Self {
        Self {
            settings: Settings::default(),
            error: PhantomData,
        }
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl<E: Failure> Builder<E> {
    /// Names the scope in dumps, logs and panics.
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// Cancels the scope this long after it opens. An earlier deadline, set or inherited, wins.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Cancels the scope at `deadline`. An earlier timeout or inherited deadline wins.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.settings.deadline = Some(deadline);
        self
    }

    /// Runs at most `children` at once. At the limit, `fork` parks the owner until a child ends, so
    /// a child must not wait for something that the owner does after forking.
    ///
    /// # Panics
    ///
    /// If `children` is 0.
    #[track_caller]
    pub fn limit(mut self, children: usize) -> Self {
        assert!(
            children > 0,
            "a scope's limit must be at least 1, or no child could run"
        );
        self.settings.limit = Some(children);
        self
    }

    /// Makes the scope, its body and its children fail with `F` in place of `anyhow::Error`.
    ///
    /// ```
    /// # mod selvage { pub use selvage_structured as structured; }
    /// use selvage::structured::{Builder, ScopeError};
    ///
    /// #[derive(Debug, thiserror::Error)]
    /// enum OrderError {
    ///     #[error("out of stock")]
    ///     OutOfStock,
    ///     #[error(transparent)]
    ///     Scope(#[from] ScopeError),
    /// }
    ///
    /// let placed = Builder::new().error::<OrderError>().run(|scope| {
    ///     let units = scope.fork(|| 3_u32.checked_sub(5).ok_or(OrderError::OutOfStock));
    ///     Ok(scope.join()?.take(units))
    /// });
    /// assert!(matches!(placed, Err(OrderError::OutOfStock)));
    /// ```
    pub fn error<F: From<crate::ScopeError> + fmt::Debug + Send + 'static>(self) -> Builder<F> {
        Builder {
            settings: self.settings,
            error: PhantomData,
        }
    }

    /// Opens a scope in which every child must succeed. See [`scope`](crate::scope()).
    #[inline]
    #[track_caller]
    pub fn run<'env, R>(
        self,
        body: impl for<'scope> FnOnce(Scope<'scope, 'env, E>) -> Result<R, E>,
    ) -> Result<R, E> {
        scope::open(&self.frame(), body)
    }

    /// Opens a scope that follows `policy`. See [`scope_with`](crate::scope_with).
    #[track_caller]
    pub fn run_with<'env, P, T, R>(
        self,
        policy: P,
        body: impl for<'scope> FnOnce(PolicyScope<'scope, 'env, P, T, E>) -> Result<R, E>,
    ) -> Result<R, E>
    where
        P: Policy<T, E> + 'env,
        T: Send + 'env,
    {
        policy_scope::open(&self.frame(), policy, body)
    }

    /// Calls `f` on each item in a child of its own, and returns the values in the items' order.
    /// See [`parallel_map`](crate::parallel_map).
    #[track_caller]
    pub fn map<I, T>(
        self,
        items: I,
        f: impl Fn(I::Item) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        I: IntoIterator<Item: Send>,
        T: Send,
    {
        let f = &f;
        self.run_with(Collect, |scope| {
            for item in items {
                if scope.is_cancelled() {
                    break;
                }
                scope.fork(move || f(item));
            }
            scope.join()
        })
    }

    #[inline]
    #[track_caller]
    fn frame(self) -> Frame {
        let Settings { name, limit, .. } = self.settings;
        let timeout = self.settings.timeout.map(time::after);
        let deadline = timeout.into_iter().chain(self.settings.deadline).min();
        let opened_at = Location::caller();
        Frame::new(Label { name, opened_at }, deadline, limit)
    }
}

impl<E> Clone for Builder<E> {
    fn clone(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            error: PhantomData,
        }
    }
}
