//! Memory for tasks: equal blocks, allocated a chunk at a time and reused by each carrier.
//!
//! Chunks are mapped, and unmapped with the last of their blocks. On the heap, glibc would grow a
//! page at a time, under a lock that other carriers need for their stacks, and keep it all afterwards.

use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicUsize, fence};
use std::time::Duration;

use super::host;
use crate::core::clock::Nanos;

type Room = MaybeUninit<[u64; 63]>;

/// Most tasks fit this, so a warm fork does not allocate.
pub(super) const BLOCK: Layout = match Layout::from_size_align(size_of::<Room>(), 16) {
    Ok(layout) => layout,
    Err(_) => unreachable!(),
};
/// Fills 128 KiB.
const PER_CHUNK: usize = 255;
/// The most empty blocks that a carrier keeps. Each may be holding a chunk, so after [`KEPT_FOR`]
/// it keeps only [`FEW`].
const KEPT: usize = 16_384;
const KEPT_FOR: Duration = Duration::from_secs(1);
const FEW: usize = PER_CHUNK;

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

impl Chunk {
    fn map() -> NonNull<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                size_of::<Self>(),
                access,
                flags,
                -1,
                0,
            )
        };
        let mapped = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
        mapped.map_or_else(
            || alloc::handle_alloc_error(Layout::new::<Self>()),
            NonNull::cast,
        )
    }
}

/// An empty block.
struct Spare(NonNull<Block>);

/// One carrier's empty blocks.
#[derive(Default)]
pub(crate) struct Spares {
    list: Vec<Spare>,
    due: Option<Nanos>,
}

impl Spares {
    pub(crate) fn next_trim(&self) -> Nanos {
        let many = self.list.len() > FEW;
        self.due
            .unwrap_or(if many { Nanos(0) } else { Nanos::NEVER })
    }

    pub(crate) fn trim(&mut self, now: Nanos) {
        if now >= self.next_trim() {
            match self.due.take() {
                Some(_) => self.list.truncate(FEW),
                None => self.due = Some(now.after(KEPT_FOR)),
            }
        }
    }
}

#[inline]
pub(super) fn allocate(layout: Layout) -> NonNull<u8> {
    if layout != BLOCK {
        return from_heap(layout);
    }
    let kept = host().and_then(|host| host.blocks.borrow_mut().list.pop());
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
    if let Some(host) = host() {
        let mut blocks = host.blocks.borrow_mut();
        if blocks.list.len() < KEPT {
            blocks.list.push(spare);
        }
    }
}

fn from_heap<T>(layout: Layout) -> NonNull<T> {
    // SAFETY: no task or block is zero-sized.
    let memory = NonNull::new(unsafe { alloc::alloc(layout) });
    memory.map_or_else(|| alloc::handle_alloc_error(layout), NonNull::cast)
}

impl Spare {
    /// Allocates a block. A carrier keeps the rest of its chunk.
    #[cold]
    fn new() -> Self {
        let Some(host) = host() else {
            let block = from_heap::<Block>(Layout::new::<Block>());
            // SAFETY: the memory is new, and fits a block.
            unsafe { (&raw mut (*block.as_ptr()).chunk).write(std::ptr::null_mut()) };
            return Self(block);
        };
        let chunk = Chunk::map();
        // SAFETY: the memory is new, and fits a chunk, which starts with its blocks.
        let spare = |index| unsafe {
            let block = chunk.cast::<Block>().add(index);
            (&raw mut (*block.as_ptr()).chunk).write(chunk.as_ptr());
            Self(block)
        };
        // SAFETY: as above.
        unsafe { (&raw mut (*chunk.as_ptr()).held).write(PER_CHUNK.into()) };
        let rest = (1..PER_CHUNK).rev().map(spare);
        host.blocks.borrow_mut().list.extend(rest);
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
                libc::munmap(chunk.cast(), size_of::<Chunk>());
            }
        }
    }
}

#[cfg(all(test, not(selvage_loom)))]
mod tests {
    use super::*;

    #[test]
    fn spares_from_a_burst_are_let_go_after_a_while() {
        let mut spares = Spares::default();
        spares.list.resize_with(10 * FEW, Spare::new);
        spares.trim(Nanos(0));
        assert_eq!(spares.list.len(), 10 * FEW);
        spares.trim(spares.next_trim());
        assert_eq!((spares.list.len(), spares.next_trim()), (FEW, Nanos::NEVER));
    }
}
