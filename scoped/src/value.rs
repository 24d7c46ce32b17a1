//! The key that users declare, bind and read.

use std::any::type_name;
use std::error::Error;
use std::fmt;
use std::panic::Location;

use crate::chain::{self, Key};

/// A value that is bound for the length of one call, and readable from everything inside it.
///
/// Declare it as a `static`. There is no setter: a callee may bind the key again for its own
/// callees, but cannot change what its caller sees. Binding and reading never allocate or park.
///
/// ```
/// # use selvage_scoped as selvage;
/// static USER: selvage::ScopedValue<str> = selvage::ScopedValue::new();
///
/// USER.bind_ref("ada", || {
///     USER.bind_ref("root", || assert_eq!(USER.get(), "root"));
///     assert_eq!(USER.get(), "ada");
/// });
/// ```
pub struct ScopedValue<T: ?Sized + Sync + 'static> {
    key: Key<T>,
    declared_at: &'static Location<'static>,
}

impl<T: ?Sized + Sync + 'static> ScopedValue<T> {
    /// Makes a key that is bound nowhere.
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "a key belongs in a static")]
    pub const fn new() -> Self {
        Self {
            key: Key::new(),
            declared_at: Location::caller(),
        }
    }

    /// Runs `f` with this key bound to `value`, which is dropped when `f` returns or panics.
    #[inline]
    pub fn bind<R>(&'static self, value: T, f: impl FnOnce() -> R) -> R
    where
        T: Sized,
    {
        self.bind_ref(&value, f)
    }

    /// Runs `f` with this key bound to a borrowed value, which may be a `str`, a slice or a trait
    /// object.
    #[inline]
    pub fn bind_ref<R>(&'static self, value: &T, f: impl FnOnce() -> R) -> R {
        chain::push(&self.key, value, f)
    }

    /// Whether the calling thread is inside a binding of this key.
    #[inline]
    pub fn is_bound(&'static self) -> bool {
        chain::find(&self.key, |value| value.is_some())
    }

    /// Lends the value to `f`, which may park.
    ///
    /// # Panics
    ///
    /// If the key is not bound.
    #[inline]
    #[track_caller]
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        match self.try_with(f) {
            Ok(result) => result,
            Err(unbound) => unbound.panic(),
        }
    }

    /// Lends the value to `f`, or says that the key is not bound.
    #[inline]
    pub fn try_with<R>(&'static self, f: impl FnOnce(&T) -> R) -> Result<R, Unbound> {
        chain::find(&self.key, |value| value.map(f)).ok_or_else(|| Unbound {
            type_name: type_name::<T>(),
            declared_at: self.declared_at,
        })
    }

    /// Lends `f` the value, or `fallback` if the key is not bound.
    #[inline]
    pub fn with_or<R>(&'static self, fallback: &T, f: impl FnOnce(&T) -> R) -> R {
        chain::find(&self.key, |value| f(value.unwrap_or(fallback)))
    }
}

impl<T: ?Sized + Sync + ToOwned + 'static> ScopedValue<T> {
    /// A copy of the value.
    ///
    /// # Panics
    ///
    /// If the key is not bound.
    #[inline]
    #[track_caller]
    pub fn get(&'static self) -> T::Owned {
        self.with(T::to_owned)
    }

    /// A copy of the value, or an error if the key is not bound.
    #[inline]
    pub fn try_get(&'static self) -> Result<T::Owned, Unbound> {
        self.try_with(T::to_owned)
    }

    /// A copy of the value, or `fallback` if the key is not bound.
    #[inline]
    pub fn get_or(&'static self, fallback: T::Owned) -> T::Owned {
        self.try_get().unwrap_or(fallback)
    }
}

impl<T: ?Sized + Sync + 'static> fmt::Debug for ScopedValue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ScopedValue<{}> ({})",
            type_name::<T>(),
            self.declared_at
        )
    }
}

/// A scoped value was read outside any binding of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unbound {
    type_name: &'static str,
    declared_at: &'static Location<'static>,
}

impl Unbound {
    #[cold]
    #[track_caller]
    fn panic(self) -> ! {
        panic!(
            "{self}: call this inside `bind`, or read it with `try_with` or `with_or`. \
             Forks inherit bindings; threads from `thread::spawn` do not"
        )
    }
}

impl fmt::Display for Unbound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the ScopedValue<{}> declared at {} is not bound",
            self.type_name, self.declared_at
        )
    }
}

impl Error for Unbound {}
