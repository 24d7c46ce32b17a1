//! The terms of a loan.

use std::panic::Location;

/// How [`Pool::acquire_with`](super::Pool::acquire_with) lends an item.
///
/// ```
/// # mod selvage { pub use selvage_structured::pool; }
/// # use selvage::pool::{Limits, Manager, Pool, Terms};
/// # struct Tokens;
/// # impl Manager for Tokens {
/// #     type Item = ();
/// #     fn open(&self) -> anyhow::Result<()> { Ok(()) }
/// # }
/// let pool = Pool::new("token", Tokens, Limits::default())?;
/// let _first = pool.acquire()?;
/// assert!(pool.acquire().is_err() && pool.acquire_with(Terms::new().nested()).is_ok());
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Terms {
    pub(super) place: &'static Location<'static>,
    pub(super) nested: bool,
    pub(super) brief: bool,
    pub(super) first: bool,
}

impl Terms {
    /// The usual terms. Reports of a leak name the caller of this.
    #[track_caller]
    pub const fn new() -> Self {
        Self {
            place: Location::caller(),
            nested: false,
            brief: false,
            first: false,
        }
    }

    /// For a caller that holds an item, and knows that the pool is large enough for all who do so.
    pub const fn nested(mut self) -> Self {
        self.nested = true;
        self
    }

    /// For a borrower that will not wait for its forks meanwhile, so they may borrow too.
    pub const fn brief(mut self) -> Self {
        self.brief = true;
        self
    }

    /// Goes ahead of the queue, for a borrower that others are waiting for.
    pub const fn first(mut self) -> Self {
        self.first = true;
        self
    }
}

impl Default for Terms {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}
