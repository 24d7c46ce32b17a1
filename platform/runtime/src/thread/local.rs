//! Values that belong to one virtual thread.

use std::fmt;
use std::rc::Rc;

use crate::core::task::{Inherit, Locals};

/// A value of which each thread has its own, made on first use and dropped when the thread ends.
///
/// Unlike a `thread_local!`, it can be inherited. For context that flows down to callees and forks,
/// a scoped value is cheaper and cannot go stale.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::thread::{self, Local};
/// use std::cell::Cell;
///
/// static CALLS: Local<Cell<u32>> = Local::new(Cell::default);
/// static TENANT: Local<Cell<u32>> = Local::inheritable(Cell::default);
///
/// CALLS.with(|calls| calls.set(3));
/// TENANT.with(|tenant| tenant.set(7));
/// let seen = thread::spawn(|| (CALLS.with(Cell::get), TENANT.with(Cell::get)));
/// assert_eq!(seen.join()?, (0, 7));
/// # anyhow::Ok(())
/// ```
pub struct Local<T: 'static> {
    init: fn() -> T,
    inherit: Option<Inherit>,
}

impl<T> Local<T> {
    /// A local that starts as `init()` in every thread.
    pub const fn new(init: fn() -> T) -> Self {
        Self {
            init,
            inherit: None,
        }
    }

    /// A local that a new thread starts with a clone of, if the thread that spawns it has one.
    pub const fn inheritable(init: fn() -> T) -> Self
    where
        T: Clone + Send,
    {
        let inherit: Inherit =
            |value| Rc::new(value.downcast_ref::<T>().expect("it is a T").clone());
        Self {
            init,
            inherit: Some(inherit),
        }
    }

    /// Calls `f` with this thread's value. `f` may park.
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        let key = std::ptr::from_ref(self).addr();
        let value = Locals::get_or_init(key, self.init, self.inherit);
        f(&value)
    }
}

impl<T> fmt::Debug for Local<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local").finish_non_exhaustive()
    }
}
