//! A carrier's stacks: carved from slabs, reused warm, and given back when they go unused.
//!
//! Every stack that holds memory has a block of thread-locals installed at its top.

mod signal;
mod slab;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::time::Duration;

use corosensei::stack::StackPointer;

pub(crate) use signal::SignalStack;
pub(crate) use slab::{GUARD, mapping_cap};
use slab::{PER_SLAB, Slab};

use super::clock::Nanos;
use super::prefetch;
use super::tls::Blocks;

/// A stack that has gone unused for this long gives its memory back.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// How many warm stacks of each size are kept regardless.
const KEPT: usize = 16;
/// The most stacks given back in one go, so that threads are not kept waiting.
const TRIM_BATCH: usize = 256;

pub(crate) fn round_size(bytes: usize) -> usize {
    bytes
        .clamp(32 << 10, 1 << 30)
        .next_multiple_of(rustix::param::page_size())
}

/// One guarded stack. Only the pool that made it can free it.
pub(crate) struct Stack {
    /// The lowest address of the guard.
    limit: StackPointer,
    /// Just below the block.
    base: StackPointer,
    thread_pointer: usize,
}

impl Stack {
    #[inline]
    pub(crate) fn thread_pointer(&self) -> usize {
        self.thread_pointer
    }
}

// SAFETY: a `Stack` names aligned memory with a guard at its low end, which stays mapped and
// is used for nothing else until the stack is given back.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.base
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.limit
    }
}

#[derive(Default)]
pub(crate) struct Stacks {
    pools: Vec<Pool>,
    /// When to look for stale stacks, if there may be any.
    due: Option<Nanos>,
}

/// The stacks of one size, each named by its lowest address.
struct Pool {
    blocks: &'static Blocks,
    /// The size with the guard and the block.
    stride: usize,
    /// Used before, most recent last.
    warm: Vec<usize>,
    /// The fewest that `warm` has held since the last trim.
    unused: usize,
    /// How many more to give back.
    stale: usize,
    slabs: BTreeMap<usize, Slab>,
    /// The slabs with stacks that hold no memory.
    with_room: BTreeSet<usize>,
}

impl Stacks {
    #[inline]
    pub(crate) fn take(&mut self, blocks: &'static Blocks, size: usize) -> io::Result<Stack> {
        let pool = self.pool(blocks, GUARD + size + blocks.pages());
        let warm = pool.warm.pop();
        let limit = warm.map_or_else(|| pool.take_cold(), Ok)?;
        pool.unused = pool.unused.min(pool.warm.len());
        let top = limit + pool.stride;
        if warm.is_some() {
            // SAFETY: `give` asks that its last thread has ended and dropped its thread-locals.
            unsafe { blocks.reset(blocks.pointer(top)) };
        }
        // A few stacks stay in the cache by themselves.
        if pool.warm.len() > KEPT {
            let next = pool.warm[pool.warm.len() - 2] + pool.stride;
            prefetch::below(next - blocks.size());
            blocks.prefetch_start(blocks.pointer(next));
        }
        let address = |at| StackPointer::new(at).expect("nothing is mapped at zero");
        Ok(Stack {
            limit: address(limit),
            base: address(top - blocks.size()),
            thread_pointer: blocks.pointer(top),
        })
    }

    /// Its block is reset only when it is next taken, since its memory is needed then anyway.
    ///
    /// # Safety
    ///
    /// The stack's thread has ended, and has dropped its thread-locals.
    #[inline]
    pub(crate) unsafe fn give(&mut self, blocks: &'static Blocks, stack: Stack) {
        let stride = stack.base.get() + blocks.size() - stack.limit.get();
        self.pool(blocks, stride).warm.push(stack.limit.get());
    }

    #[inline]
    fn pool(&mut self, blocks: &'static Blocks, stride: usize) -> &mut Pool {
        let index = self.pools.iter().position(|pool| pool.stride == stride);
        let index = index.unwrap_or_else(|| {
            self.pools.push(Pool::new(blocks, stride));
            self.pools.len() - 1
        });
        &mut self.pools[index]
    }

    fn has_spare(&self) -> bool {
        self.pools.iter().any(|pool| pool.warm.len() > KEPT)
    }

    pub(crate) fn next_trim(&self) -> Nanos {
        self.due.unwrap_or(if self.has_spare() {
            Nanos(0)
        } else {
            Nanos::NEVER
        })
    }

    /// Gives back some of the memory that has gone unused.
    pub(crate) fn trim(&mut self, now: Nanos) {
        if now < self.next_trim() {
            return;
        }
        if self.pools.iter().all(|pool| pool.stale == 0) {
            for pool in &mut self.pools {
                pool.stale = pool.unused.saturating_sub(KEPT);
                pool.unused = pool.warm.len();
            }
        }
        self.pools.iter_mut().for_each(Pool::release_some);
        self.due = if self.pools.iter().any(|pool| pool.stale > 0) {
            Some(now.after(Duration::from_micros(100)))
        } else {
            self.has_spare().then(|| now.after(STALE_AFTER))
        };
    }
}

impl Pool {
    #[cold]
    fn new(blocks: &'static Blocks, stride: usize) -> Self {
        Self {
            blocks,
            stride,
            warm: Vec::new(),
            unused: 0,
            stale: 0,
            slabs: BTreeMap::new(),
            with_room: BTreeSet::new(),
        }
    }

    /// The memory of the stack whose guard starts at `limit`.
    fn extent(&self, limit: usize) -> Range<usize> {
        limit + GUARD..limit + self.stride
    }

    #[cold]
    fn take_cold(&mut self) -> io::Result<usize> {
        if self.with_room.is_empty() {
            // A pool past its first slab is growing, and will soon use these too.
            let prefault = if self.slabs.is_empty() {
                0
            } else {
                self.blocks.pages()
            };
            let slab = Slab::map(self.stride, prefault)?;
            self.with_room.insert(slab.start());
            self.slabs.insert(slab.start(), slab);
        }
        let start = *self.with_room.first().expect("there is a slab with room");
        let slab = self.slabs.get_mut(&start).expect("it is listed");
        let stack = slab.take();
        if slab.is_all_taken() {
            self.with_room.remove(&start);
        }
        // SAFETY: a slab hands out unused stacks, and gets them back only after they are retired.
        unsafe { self.blocks.install(self.extent(stack)) };
        Ok(stack)
    }

    fn release_some(&mut self) {
        self.stale = self.stale.min(self.warm.len().saturating_sub(KEPT));
        let count = self.stale.min(TRIM_BATCH);
        self.stale -= count;
        // The most recent few stay. Taking from just under them moves little.
        let end = self.warm.len().saturating_sub(KEPT);
        let mut stacks: Vec<usize> = self.warm.drain(end - count..end).collect();
        self.unused = self.unused.min(self.warm.len());
        if self.stale == 0 {
            self.warm.shrink_to(4 * self.warm.len().max(KEPT));
        }
        // SAFETY: warm stacks have blocks, and no threads.
        unsafe {
            self.blocks.retire(
                stacks.iter().map(|&stack| self.extent(stack)),
                self.stale == 0,
            )
        };
        stacks.sort_unstable();
        let mut rest = &stacks[..];
        while let Some(&first) = rest.first() {
            let (&start, slab) = self
                .slabs
                .range_mut(..=first)
                .next_back()
                .expect("it has a slab");
            let within = rest.partition_point(|&stack| stack < start + self.stride * PER_SLAB);
            // SAFETY: warm stacks are not in use.
            if unsafe { slab.give(&rest[..within]) } {
                self.slabs.remove(&start);
                self.with_room.remove(&start);
            } else {
                self.with_room.insert(start);
            }
            rest = &rest[within..];
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: a pool goes when its carrier has no threads, so every block is on a warm stack.
        unsafe {
            self.blocks
                .retire(self.warm.iter().map(|&stack| self.extent(stack)), true)
        };
    }
}
