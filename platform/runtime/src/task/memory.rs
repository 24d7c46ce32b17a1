//! Memory for tasks: equal blocks, allocated a chunk at a time and reused by each carrier.
//!
//! One allocation for each task makes glibc grow its heap a page at a time, under a lock that the
//! other carriers need for their stacks. A chunk is freed with the last of its blocks.

use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicUsize, fence};

use crate::context;

type Room = MaybeUninit<[u128; 27]>;

/// Most tasks fit this, so a warm fork does not allocate.
pub(super) const BLOCK: Layout = Layout::new::<Room>();
const PER_CHUNK: usize = 64;
/// The most empty blocks that a carrier keeps.
const KEPT: usize = 16_384;

/// Whole cache lines, so that neighbours on different carriers share none.
#[repr(C, align(64))]
struct Block {
    room: Room,
    /// Null for a block that was allocated alone.
    chunk: *mut Chunk,
}

#[repr(C)]
struct Chunk {
    blocks: [Block; PER_CHUNK],
    /// How many blocks are in use or kept by a carrier.
    held: AtomicUsize,
}

/// An empty block.
pub(crate) struct Spare(NonNull<Block>);

#[inline]
pub(super) fn allocate(layout: Layout) -> NonNull<u8> {
    if layout != BLOCK {
        return from_heap(layout);
    }
    let kept = context::carrier().and_then(|carrier| carrier.blocks.borrow_mut().pop());
    ManuallyDrop::new(kept.unwrap_or_else(Spare::new)).0.cast()
}

/// # Safety
///
/// `memory` came from [`allocate`] with this layout, and is not used again.
#[inline]
pub(super) unsafe fn free(memory: NonNull<u8>, layout: Layout) {
    if layout != BLOCK {
        // SAFETY: by the caller's promise.
        return unsafe { alloc::dealloc(memory.as_ptr(), layout) };
    }
    let spare = Spare(memory.cast());
    if let Some(carrier) = context::carrier() {
        let mut blocks = carrier.blocks.borrow_mut();
        if blocks.len() < KEPT {
            blocks.push(spare);
        }
    }
}

fn from_heap<T>(layout: Layout) -> NonNull<T> {
    // SAFETY: no task, block or chunk is zero-sized.
    let memory = NonNull::new(unsafe { alloc::alloc(layout) });
    memory.map_or_else(|| alloc::handle_alloc_error(layout), NonNull::cast)
}

impl Spare {
    /// Allocates a block. A carrier keeps the rest of its chunk.
    #[cold]
    fn new() -> Self {
        let Some(carrier) = context::carrier() else {
            let block = from_heap::<Block>(Layout::new::<Block>());
            // SAFETY: the memory is new, and fits a block.
            unsafe { (&raw mut (*block.as_ptr()).chunk).write(std::ptr::null_mut()) };
            return Self(block);
        };
        let chunk = from_heap::<Chunk>(Layout::new::<Chunk>());
        // SAFETY: the memory is new, and fits a chunk, which starts with its blocks.
        let spare = |index| unsafe {
            let block = chunk.cast::<Block>().add(index);
            (&raw mut (*block.as_ptr()).chunk).write(chunk.as_ptr());
            Self(block)
        };
        // SAFETY: as above.
        unsafe { (&raw mut (*chunk.as_ptr()).held).write(PER_CHUNK.into()) };
        let rest = (1..PER_CHUNK).rev().map(spare);
        carrier.blocks.borrow_mut().extend(rest);
        spare(0)
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: a task uses only a block's room. This block's count keeps its chunk alive, and
        // the release pairs with the fence, so every use of the chunk happens before it is freed.
        unsafe {
            let chunk = (*self.0.as_ptr()).chunk;
            if chunk.is_null() {
                alloc::dealloc(self.0.as_ptr().cast(), Layout::new::<Block>());
            } else if (*chunk).held.fetch_sub(1, Release) == 1 {
                fence(Acquire);
                alloc::dealloc(chunk.cast(), Layout::new::<Chunk>());
            }
        }
    }
}
