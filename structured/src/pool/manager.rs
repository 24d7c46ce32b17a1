//! What a pool needs to know about its items.

use selvage_runtime::cancel;

/// Opens, checks and closes the items of a [`Pool`](super::Pool). [The module](super) has an example.
///
/// `open`, `check` and `close` run under a time limit, and may park. The others must not.
pub trait Manager: Send + Sync + 'static {
    /// What is lent.
    type Item: Send + 'static;

    /// Makes an item. After a failure the pool tries again, for as long as anyone waits.
    fn open(&self) -> anyhow::Result<Self::Item>;

    /// Makes sure that an item works, as a ping does, and finishes whatever its borrower left. An
    /// item that fails is closed.
    fn check(&self, _item: &mut Self::Item) -> anyhow::Result<()> {
        Ok(())
    }

    /// Judges an item that has come back. By default it is broken if its borrower is cancelled or
    /// panicking, since the answer to a request may still be on its way.
    fn inspect(&self, _item: &mut Self::Item) -> Condition {
        match cancel::check() {
            Ok(()) => Condition::Working,
            Err(_) => Condition::Broken,
        }
    }

    /// A glance at an item that is about to be lent. If it gives `false`, the item is checked first.
    fn seems_fine(&self, _item: &Self::Item) -> bool {
        true
    }

    /// Whether an item that is being closed was lost in a way that may have taken the others too.
    /// They are then all checked.
    fn was_lost(&self, _item: &Self::Item) -> bool {
        false
    }

    /// Ends an item. Its place in the pool is free once this returns.
    fn close(&self, _item: Self::Item) {}
}

/// The state in which an item came back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// It has just been seen to work.
    Working,
    /// It is as it was when it was lent.
    Unused,
    /// It needs a quick [`check`](Manager::check), which is worth waiting for.
    Dirty,
    /// It needs a check that may be slow, so the pool opens another if it has room.
    Unfinished,
    /// It must be closed.
    Broken,
}
