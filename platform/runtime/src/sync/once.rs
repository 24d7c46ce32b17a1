use std::convert::Infallible;
use std::fmt;

use super::raw_mutex::RawMutex;
use crate::primitive::const_unless_loom;

/// A value that is set once, by an initialiser that may park.
///
/// Other callers park meanwhile, even in a cancelled scope. If the initialiser fails or panics, the
/// next caller runs its own.
///
/// ```
/// # use selvage_runtime as selvage;
/// static REGION: selvage::sync::OnceLock<String> = selvage::sync::OnceLock::new();
///
/// assert_eq!(REGION.get_or_try_init(|| Err("unreachable")), Err("unreachable"));
/// assert_eq!(REGION.get_or_init(|| "north".to_owned()), "north");
/// assert_eq!(REGION.get_or_init(|| "south".to_owned()), "north");
/// ```
pub struct OnceLock<T> {
    /// Written only under `initialising`, so it never blocks.
    value: std::sync::OnceLock<T>,
    initialising: RawMutex,
}

impl<T> OnceLock<T> {
    const_unless_loom! {
        /// Creates an empty cell.
        pub fn new() -> Self {
            Self { value: std::sync::OnceLock::new(), initialising: RawMutex::new() }
        }
    }

    /// The value, if it has been set. Never parks.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// The value, if it has been set.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.get_mut()
    }

    /// Sets the value, or gives `value` back if there is one already.
    pub fn set(&self, value: T) -> Result<(), T> {
        let mut value = Some(value);
        self.get_or_init(|| value.take().expect("the initialiser runs at most once"));
        value.map_or(Ok(()), Err)
    }

    /// The value, from `init` if there was none.
    #[inline]
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<T, Infallible>(init()));
        value
    }

    /// The value, from `init` if there was none. An error leaves the cell empty.
    #[inline]
    pub fn get_or_try_init<E>(&self, init: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        self.get().map_or_else(|| self.initialise(init), Ok)
    }

    /// Returns the value, if it has been set.
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }

    #[cold]
    fn initialise<E>(&self, init: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        struct Unlock<'a>(&'a RawMutex);
        impl Drop for Unlock<'_> {
            fn drop(&mut self) {
                self.0.unlock();
            }
        }
        self.initialising.lock("once");
        let _unlock = Unlock(&self.initialising);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let value = init()?;
        Ok(self.value.get_or_init(|| value))
    }
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: fmt::Debug> fmt::Debug for OnceLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// Runs one closure, which may park, to completion once.
///
/// ```
/// # use selvage_runtime as selvage;
/// let warm_up = selvage::sync::Once::new();
/// let mut runs = 0;
/// warm_up.call_once(|| runs += 1);
/// warm_up.call_once(|| runs += 1);
/// assert_eq!(runs, 1);
/// ```
#[derive(Debug, Default)]
pub struct Once {
    done: OnceLock<()>,
}

impl Once {
    const_unless_loom! {
        /// Creates a `Once` that has not run.
        pub fn new() -> Self {
            Self { done: OnceLock::new() }
        }
    }

    /// Runs `f` unless a call has completed. Parks while another runs, even in a cancelled scope,
    /// and takes over if that one panics.
    #[inline]
    pub fn call_once(&self, f: impl FnOnce()) {
        self.done.get_or_init(f);
    }

    /// Whether a call has completed.
    pub fn is_completed(&self) -> bool {
        self.done.get().is_some()
    }
}
