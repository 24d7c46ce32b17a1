//! Where a task keeps the values that belong to it alone.

use std::any::Any;
use std::rc::Rc;

/// Makes a child's copy, which is `Send` and has no other reference.
pub(crate) type Inherit = fn(&dyn Any) -> Rc<dyn Any>;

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
    /// The calling thread's value for `key`.
    pub(crate) fn get_or_init<T: 'static>(
        key: usize,
        init: fn() -> T,
        inherit: Option<Inherit>,
    ) -> Rc<T> {
        let locals = &super::current().own.locals;
        let found = locals
            .borrow()
            .iter()
            .flat_map(|locals| &locals.0)
            .find_map(|slot| (slot.key == key).then(|| slot.value.clone().downcast::<T>().ok())?);
        found.unwrap_or_else(|| {
            let value = Rc::new(init());
            let slot = Slot {
                key,
                value: value.clone(),
                inherit,
            };
            locals.borrow_mut().get_or_insert_default().0.push(slot);
            value
        })
    }

    /// The locals for a child of the calling thread.
    #[inline]
    pub(crate) fn inherited() -> Option<Box<Self>> {
        // A copy, since a value's `clone` may use other locals.
        let mine = super::current().own.locals.borrow().clone()?;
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
