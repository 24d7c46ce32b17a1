//! An item that is out of its pool.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::lending::{Entry, History, Shared};
use super::manager::{Condition, Manager};
use super::terms::Terms;

/// An item from [`Pool::acquire`](super::Pool::acquire). Dropping it gives the item back.
///
/// ```
/// # mod selvage { pub use selvage_structured::pool; }
/// # use selvage::pool::{Limits, Manager, Pool};
/// # struct Counters;
/// # impl Manager for Counters {
/// #     type Item = u32;
/// #     fn open(&self) -> anyhow::Result<u32> { Ok(0) }
/// # }
/// let pool = Pool::new("counter", Counters, Limits::default())?;
/// *pool.acquire()? += 1;
///
/// let (counter, receipt) = pool.acquire()?.into_parts();
/// assert_eq!(receipt.give_back(counter + 1), None);
/// assert_eq!(*pool.acquire()?, 2);
///
/// pool.acquire()?.discard();
/// assert_eq!(*pool.acquire()?, 0);
/// # anyhow::Ok(())
/// ```
pub struct Loan<M: Manager>(Option<(M::Item, Receipt<M>)>);

/// An item's place in its pool. Dropping it frees the place for a new item. See [`Loan`].
pub struct Receipt<M: Manager> {
    pool: Arc<Shared<M>>,
    number: u64,
    terms: Terms,
    /// Taken when the item goes back.
    history: Option<History>,
}

impl<M: Manager> Loan<M> {
    pub(super) fn new(pool: Arc<Shared<M>>, entry: Entry<M>, number: u64, terms: Terms) -> Self {
        let history = Some(entry.history);
        let receipt = Receipt {
            pool,
            number,
            terms,
            history,
        };
        Self(Some((entry.item, receipt)))
    }

    /// Has the item closed, whatever state it is in. Never parks.
    pub fn discard(self) {
        let (item, receipt) = self.into_parts();
        receipt.end(item, Condition::Broken);
    }

    /// Parts the item from its place, for a wrapper that must own it or exchange it.
    pub fn into_parts(mut self) -> (M::Item, Receipt<M>) {
        self.0.take().expect("present until dropped")
    }
}

impl<M: Manager> Receipt<M> {
    /// Puts `item` in this place. If the pool has closed, it returns the item. Never parks.
    pub fn give_back(self, mut item: M::Item) -> Option<M::Item> {
        let condition = self.pool.manager.inspect(&mut item);
        self.end(item, condition)
    }

    /// The terms on which to take another item in place of this one.
    pub fn terms(&self) -> Terms {
        self.terms.nested()
    }

    fn end(mut self, item: M::Item, condition: Condition) -> Option<M::Item> {
        let history = self.history.take()?;
        (self.pool).release(self.number, Entry { item, history }, condition)
    }
}

impl<M: Manager> Deref for Loan<M> {
    type Target = M::Item;

    fn deref(&self) -> &M::Item {
        &self.0.as_ref().expect("present until dropped").0
    }
}

impl<M: Manager> DerefMut for Loan<M> {
    fn deref_mut(&mut self) -> &mut M::Item {
        &mut self.0.as_mut().expect("present until dropped").0
    }
}

impl<M: Manager> Drop for Loan<M> {
    fn drop(&mut self) {
        if let Some((item, receipt)) = self.0.take() {
            receipt.give_back(item);
        }
    }
}

impl<M: Manager> Drop for Receipt<M> {
    fn drop(&mut self) {
        if self.history.is_some() {
            self.pool.write_off(self.number);
        }
    }
}

impl<M: Manager> fmt::Debug for Loan<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").finish_non_exhaustive()
    }
}

impl<M: Manager> fmt::Debug for Receipt<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receipt").field(&self.pool.what).finish()
    }
}
