//! Binding several keys for one call.

use std::borrow::Borrow;
use std::fmt;

use crate::ScopedValue;

/// Keys paired with values, ready to be bound together.
///
/// ```
/// # use selvage_scoped as selvage;
/// use selvage::ScopedValue;
///
/// static ID: ScopedValue<u64> = ScopedValue::new();
/// static USER: ScopedValue<str> = ScopedValue::new();
///
/// let line = ID.to(7).and(USER.to_ref("ada")).run(|| format!("{} {}", ID.get(), USER.get()));
/// assert_eq!(line, "7 ada");
/// ```
#[must_use = "nothing is bound until `run` is called"]
pub struct Bindings<L>(L);

impl<T: ?Sized + Sync> ScopedValue<T> {
    /// Pairs this key with `value`, to bind it together with others. See [`Bindings`].
    pub fn to(&'static self, value: T) -> Bindings<impl BindingList>
    where
        T: Sized,
    {
        Bindings(One(self, value))
    }

    /// Pairs this key with a borrowed value, to bind it together with others. See [`Bindings`].
    pub fn to_ref(&'static self, value: &T) -> Bindings<impl BindingList> {
        Bindings(One(self, value))
    }
}

impl<L: BindingList> Bindings<L> {
    /// Adds more pairs. If a key appears twice, the later value wins.
    pub fn and<M: BindingList>(self, more: Bindings<M>) -> Bindings<impl BindingList> {
        Bindings((self.0, more.0))
    }

    /// Runs `f` with every key bound. The same bindings can run any number of calls.
    #[inline]
    pub fn run<R>(&self, f: impl FnOnce() -> R) -> R {
        self.0.enter(f)
    }
}

impl<L> fmt::Debug for Bindings<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bindings").finish_non_exhaustive()
    }
}

/// The pairs inside a [`Bindings`]. Write `Bindings<impl BindingList>` to pass or return one.
pub trait BindingList: sealed::Enter {}

impl<L: sealed::Enter> BindingList for L {}

mod sealed {
    pub trait Enter {
        fn enter<R>(&self, f: impl FnOnce() -> R) -> R;
    }
}

struct One<T: ?Sized + Sync + 'static, V>(&'static ScopedValue<T>, V);

impl<T: ?Sized + Sync, V: Borrow<T>> sealed::Enter for One<T, V> {
    #[inline]
    fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        self.0.bind_ref(self.1.borrow(), f)
    }
}

impl<A: sealed::Enter, B: sealed::Enter> sealed::Enter for (A, B) {
    #[inline]
    fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        self.0.enter(|| self.1.enter(f))
    }
}
