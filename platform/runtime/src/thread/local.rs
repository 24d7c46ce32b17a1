//! Values that belong to one virtual thread.

use std::any::Any;
use std::fmt;
use std::rc::Rc;

use crate::context;

/// A value of which each thread has its own, made on first use and dropped when the thread ends.
///
/// Use it in place of `thread_local!`, which all the threads of a carrier share. For context that
/// flows down to callees and forks, a scoped value is cheaper and cannot go stale.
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

/// Makes a child's copy, which is `Send` and has no other reference.
type Inherit = fn(&dyn Any) -> Rc<dyn Any>;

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
        let locals = &context::current().own.locals;
        let found = locals
            .borrow()
            .iter()
            .flat_map(|locals| &locals.0)
            .find_map(|slot| (slot.key == key).then(|| slot.value.clone().downcast::<T>().ok())?);
        let value = found.unwrap_or_else(|| {
            let value = Rc::new((self.init)());
            let slot = Slot {
                key,
                value: value.clone(),
                inherit: self.inherit,
            };
            locals.borrow_mut().get_or_insert_default().0.push(slot);
            value
        });
        f(&value)
    }
}

impl<T> fmt::Debug for Local<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local").finish_non_exhaustive()
    }
}

/// The locals that one thread has used.
#[derive(Clone, Default)]
pub(crate) struct Locals(Vec<Slot>);

#[derive(Clone)]
struct Slot {
    key: usize,
    value: Rc<dyn Any>,
    inherit: Option<Inherit>,
}

impl Locals {
    /// The locals for a child of the calling thread.
    #[inline]
    pub(super) fn inherited() -> Option<Box<Self>> {
        // A copy, since a value's `clone` may use other locals.
        let mine = context::current().own.locals.borrow().clone()?;
        mine.for_child()
    }

    fn for_child(&self) -> Option<Box<Self>> {
        let copy = |slot: &Slot| {
            Some(Slot {
                value: slot.inherit?(&*slot.value),
                ..*slot
            })
        };
        let slots: Vec<Slot> = self.0.iter().filter_map(copy).collect();
        (!slots.is_empty()).then(|| Box::new(Self(slots)))
    }
}
