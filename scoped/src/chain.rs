//! The chain of bindings: immutable nodes on the stacks of the calls that made them.
//!
//! ```text
//!  raw::current() ─► Node C               Node B               Node A
//!                    buckets[1] = A ──────────────────────────► key, value
//!                    buckets[2] = B ────► key, value            outer = null
//!                    buckets[3] = C
//! ```
//!
//! Each node copies its parent's table of the innermost node per bucket, so a read costs the same
//! at any depth, while a thread's whole context is still one pointer.
//!
//! Invariants:
//!
//! 1. Every node reachable from [`raw::current`] is alive and unchanged. [`push`] unlinks its node
//!    before its frame ends, and the runtime promises the same for the chains that it installs.
//! 2. A node whose `key` is the address of a `Key<T>` has a `value` that points to a `&T`. Keys are
//!    `'static`, not zero-sized and invariant in `T`, so an address never names two types.
//! 3. Values are `Sync`, so any thread that has the chain may read them.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::raw::{self, Chain};

const BUCKETS: usize = 16;
const UNNUMBERED: usize = 0;

/// The identity of a scoped value: its address.
pub(crate) struct Key<T: ?Sized> {
    /// Given at the first binding, in turn, so that keys spread evenly over the buckets. Relaxed is
    /// enough: it is written once, and a thread that can reach a node also sees what preceded it.
    number: AtomicUsize,
    invariant: PhantomData<fn(*const T) -> *const T>,
}

impl<T: ?Sized> Key<T> {
    pub(crate) const fn new() -> Self {
        Self {
            number: AtomicUsize::new(UNNUMBERED),
            invariant: PhantomData,
        }
    }

    fn address(&'static self) -> *const () {
        ptr::from_ref(self).cast()
    }

    fn claim_bucket(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(UNNUMBERED + 1);
        let _ = self.number.fetch_update(Relaxed, Relaxed, |number| {
            (number == UNNUMBERED).then(|| NEXT.fetch_add(1, Relaxed))
        });
        self.bucket()
    }

    fn bucket(&self) -> usize {
        self.number.load(Relaxed) % BUCKETS
    }
}

struct Node {
    key: *const (),
    value: *const (),
    /// The next node outwards in this node's bucket.
    outer: *const Node,
    buckets: [*const Node; BUCKETS],
}

/// Reinstalls a chain on return and on panic.
struct Restore(Chain);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this chain was current when the guard's call began, so its nodes outlive that call (1).
        unsafe { raw::replace(self.0) };
    }
}

/// Runs `f` with `key` bound to `value`.
#[inline]
pub(crate) fn push<T: ?Sized + Sync, R>(
    key: &'static Key<T>,
    value: &T,
    f: impl FnOnce() -> R,
) -> R {
    let bucket = key.claim_bucket();
    // SAFETY: the current node is alive (1).
    let parent = unsafe { raw::current().0.cast::<Node>().as_ref() };
    let buckets = parent.map_or([ptr::null(); BUCKETS], |parent| parent.buckets);
    let mut node = Node {
        key: key.address(),
        value: (&raw const value).cast(),
        outer: buckets[bucket],
        buckets,
    };
    let node = &raw mut node;
    // SAFETY: `node` points to the local above, which nothing else can reach yet. Writing through
    // the pointer, not the variable, keeps the pointer valid.
    unsafe { (*node).buckets[bucket] = node };
    // SAFETY: the guard is dropped before the node and `value`, which upholds (1). The signature
    // upholds (2) and (3).
    let _restore = Restore(unsafe { raw::replace(Chain(node.cast_const().cast())) });
    f()
}

/// Runs `f` with no scoped values bound. Use it for work that you do on behalf of other callers too.
///
/// ```
/// # mod selvage { pub use selvage_scoped::{self as scoped, ScopedValue}; }
/// static USER: selvage::ScopedValue<u32> = selvage::ScopedValue::new();
///
/// USER.bind(7, || {
///     assert!(!selvage::scoped::unbound(|| USER.is_bound()));
///     assert_eq!(USER.get(), 7);
/// });
/// ```
#[inline]
pub fn unbound<R>(f: impl FnOnce() -> R) -> R {
    // SAFETY: an empty chain has no node to outlive.
    let _restore = Restore(unsafe { raw::replace(Chain::EMPTY) });
    f()
}

/// Lends `f` the innermost value of `key`, if there is one.
#[inline]
pub(crate) fn find<T: ?Sized + Sync, R>(
    key: &'static Key<T>,
    f: impl FnOnce(Option<&T>) -> R,
) -> R {
    // SAFETY: the current node is alive (1).
    let head = unsafe { raw::current().0.cast::<Node>().as_ref() };
    let mut next = head.map_or(ptr::null(), |head| head.buckets[key.bucket()]);
    // SAFETY: so is every node that it leads to (1).
    while let Some(node) = unsafe { next.as_ref() } {
        if node.key == key.address() {
            // SAFETY: the value is a `&T` (2) that this thread may read (3). Its binding encloses
            // this call (1), and `f` cannot keep the borrow.
            return f(Some(unsafe { *node.value.cast::<&T>() }));
        }
        next = node.outer;
    }
    f(None)
}
