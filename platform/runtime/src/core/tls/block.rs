//! Making, using, resetting and freeing a block.
//!
//! A block outlives its threads. Between them, every module but libc gets its initial values back.
//! libc keeps what it has cached for the block, such as the resolver's settings. Only a real thread's
//! exit can free that, so a block that is retired leaves it to a later one.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::donor::Donor;
use super::glibc::Glibc;
use super::{modules, read, register, write};
use crate::core::prefetch;
use crate::primitive::lock;

const WORD: usize = size_of::<usize>();
/// Where the ABI keeps the table of modules, from the thread pointer.
const TABLE: isize = if cfg!(target_arch = "x86_64") { 8 } else { 0 };
/// Recursive pthread mutexes know their owner by its id, so each block has one. These are above any
/// `pid_max`, and fit the 30 bits that a futex has for them. They start at random, since processes
/// may share a mutex.
const FIRST_TID: Range<i32> = 1 << 22..1 << 29;
/// `RSEQ_CPU_ID_REGISTRATION_FAILED`, which makes `sched_getcpu` ask the kernel.
const NO_RSEQ: i32 = -2;
/// Each block's table of modules comes from malloc, which keeps freed memory unless it is trimmed.
/// This many tables take some megabytes.
const TRIM_AFTER: usize = 16_384;

/// One of libc's words, in a form that can move to another block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Word {
    Plain(usize),
    /// A pointer into the block, from its thread pointer.
    Inner(isize),
    StackLow,
    StackSize,
}

/// Each word's place, from the thread pointer, and its value.
type Words = Vec<(isize, Word)>;

pub(crate) struct Blocks {
    pub(super) glibc: Glibc,
    /// From the thread pointer: the block's start up to the top of the stack, and libc's record.
    extent: Range<isize>,
    record: isize,
    pages: usize,
    /// libc's thread-locals and record in a new thread, without the words that no two share.
    at_birth: Words,
    /// The two words in which malloc keeps a thread's cache and arena.
    lent: [isize; 2],
    /// The place and initial values of each other module that was loaded at start-up.
    images: Vec<(isize, Box<[u8]>)>,
    /// It is 0 until `dlopen` loads a module that has thread-locals.
    late_module: &'static AtomicUsize,
    /// Blocks are listed between two donors, whose links to each other glibc only ever reads. Off
    /// the list, `dlopen` would not initialise them, nor wait for their symbol look-ups.
    first_donor: usize,
    retired: Mutex<Retired>,
}

struct Retired {
    next_tid: i32,
    tids: Vec<i32>,
    /// What libc had changed in each block. Changes that own something all differ.
    leftovers: BTreeSet<Words>,
    /// How many have been retired since malloc was last trimmed.
    untrimmed: usize,
}

impl Blocks {
    pub(super) fn learn(glibc: Glibc) -> Result<Self, String> {
        let here = register::get();
        let offset = |address: usize| address.wrapping_sub(here) as isize;
        // SAFETY: these only give addresses.
        let (record, errno) = unsafe { (libc::pthread_self(), libc::__errno_location().addr()) };
        let record = offset(record as usize);
        let start = if cfg!(target_arch = "x86_64") {
            glibc.record.size as isize - glibc.static_size as isize
        } else {
            record
        };

        let mut modules = modules::list();
        if modules
            .iter()
            .any(|module| module.id + 1 >= glibc.module_ids)
        {
            return Err("too many modules have thread-locals".to_owned());
        }
        // SAFETY: the ids were checked against the first array of modules, which is never freed.
        let generation = |id| unsafe { atomic(glibc.generations.at(id)) };
        modules.retain(|module| generation(module.id).load(Relaxed) <= 1);
        let late_module = generation(modules.iter().map(|module| module.id).max().unwrap_or(0) + 1);
        let libc = modules
            .iter()
            .position(|module| module.values.contains(&errno));
        let libc = modules.remove(libc.ok_or("errno is in no module")?).values;
        if !(libc.start | libc.end).is_multiple_of(WORD) {
            return Err("libc's thread-locals are not whole words".to_owned());
        }

        let field = |at: usize| record + at as isize;
        let tid = field(glibc.record.tid - glibc.record.tid % WORD);
        let links = field(glibc.record.list)..field(glibc.record.list + 2 * WORD);
        let rseq = glibc.rseq.map_or(0..0, |area| area..area + 32);
        let offsets: Vec<isize> = (offset(libc.start)..offset(libc.end))
            .step_by(WORD)
            .chain((record..field(glibc.record.size)).step_by(WORD))
            .filter(|at| *at != TABLE && *at != tid && !links.contains(at) && !rseq.contains(at))
            .collect();
        // SAFETY: the calling thread has those words, and static thread-locals are alike in all.
        let (older, donor) = unsafe { (Donor::run(&glibc, &[])?, Donor::run(&glibc, &offsets)?) };
        let extent = start..(donor.top - donor.pointer) as isize;
        let first_donor = donor.record + glibc.record.list;
        let inside = |module: &modules::Module| extent.contains(&offset(module.values.start));
        // SAFETY: a donor's record is never freed.
        let next_donor = unsafe { atomic(first_donor) }.load(Relaxed);
        if donor.pointer.wrapping_add_signed(record) != donor.record
            || glibc.alignment > rustix::param::page_size()
            || !modules.iter().all(inside)
            || next_donor != older.record + glibc.record.list
        {
            return Err("glibc lays out or lists its threads in an unknown way".to_owned());
        }

        let (mut at_birth, mut lent) = (Words::new(), Vec::new());
        for ((&at, &value), &later) in offsets.iter().zip(&donor.at_birth).zip(&donor.after_malloc)
        {
            let from_pointer = value.wrapping_sub(donor.pointer) as isize;
            let word = match value {
                _ if value != later && libc.contains(&here.wrapping_add_signed(at)) => {
                    lent.push(at);
                    continue;
                }
                _ if extent.contains(&from_pointer) => Word::Inner(from_pointer),
                _ if value == donor.low => Word::StackLow,
                _ if value == donor.top - donor.low => Word::StackSize,
                // A frame of the donor's, which `pthread_exit` would return to.
                _ if (donor.low..donor.top).contains(&value) => Word::Plain(0),
                _ => Word::Plain(value),
            };
            at_birth.push((at, word));
        }
        let image = |module: &modules::Module| {
            let mut bytes = vec![0; module.values.len()];
            let initial = ptr::with_exposed_provenance(module.image.start);
            // SAFETY: a module that was loaded at start-up stays mapped, and its image fits.
            unsafe { bytes.as_mut_ptr().copy_from(initial, module.image.len()) };
            (offset(module.values.start), bytes.into())
        };
        Ok(Self {
            pages: extent.len().next_multiple_of(rustix::param::page_size()),
            extent,
            record,
            at_birth,
            lent: (lent.try_into()).map_err(|lent: Vec<_>| {
                format!("malloc keeps {} words for a thread", lent.len())
            })?,
            images: modules.iter().map(image).collect(),
            late_module,
            first_donor,
            retired: Mutex::new(Retired {
                next_tid: fastrand::Rng::with_seed(RandomState::new().hash_one(())).i32(FIRST_TID),
                tids: Vec::new(),
                leftovers: BTreeSet::new(),
                untrimmed: 0,
            }),
            glibc,
        })
    }

    /// How much of a stack's top a block takes.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.extent.len().next_multiple_of(64)
    }

    /// That, in bytes of whole pages.
    #[inline]
    pub(crate) fn pages(&self) -> usize {
        self.pages
    }

    /// The thread pointer of the block whose stack ends at `top`.
    #[inline]
    pub(crate) fn pointer(&self, top: usize) -> usize {
        top - self.extent.end as usize
    }

    /// Fetches the words that every switch to the block uses.
    #[inline]
    pub(crate) fn prefetch_switch(&self, pointer: usize) {
        prefetch::range(pointer.wrapping_add_signed(self.lent[0]), 1);
        prefetch::range(pointer, 1);
    }

    /// Fetches what [`Self::reset`] and a new thread write.
    #[inline]
    pub(crate) fn prefetch_start(&self, pointer: usize) {
        self.prefetch_switch(pointer);
        if let Some((at, image)) = self.images.first() {
            prefetch::range(
                pointer.wrapping_add_signed(*at),
                image.len().min(prefetch::FRAMES),
            );
        }
    }

    /// Where libc's thread-locals start, from the thread pointer.
    #[inline]
    pub(super) fn libc_start(&self) -> isize {
        self.at_birth.first().map_or(0, |&(at, _)| at)
    }

    /// The top of the stack under the block.
    #[inline]
    pub(crate) fn stack_base(&self, pointer: usize) -> usize {
        pointer + self.extent.end as usize - self.size()
    }

    /// The address of the field at `offset` in a block's record.
    pub(super) fn field(&self, pointer: usize, offset: usize) -> usize {
        pointer.wrapping_add_signed(self.record) + offset
    }

    /// Makes a block at the top of `stack`.
    ///
    /// # Safety
    ///
    /// The stack is unused, larger than a block, and ends on a page boundary. It stays mapped until
    /// it is retired.
    pub(crate) unsafe fn install(&self, stack: Range<usize>) {
        let pointer = self.pointer(stack.end);
        let node = self.field(pointer, self.glibc.record.list);
        let mut retired = lock(&self.retired);
        let tid = retired.tids.pop().unwrap_or_else(|| {
            retired.next_tid += 1;
            retired.next_tid
        });
        let leftovers = retired.leftovers.pop_first().unwrap_or_default();
        // SAFETY: by the caller's promise and invariant 1. The lock guards our part of the list,
        // and the donors keep glibc's writes out of it. glibc walks it only forwards, and the release
        // shows it a whole node.
        unsafe {
            // Listed first, so that a `dlopen` either finds the block or ends before it is filled.
            let next = atomic(self.first_donor).load(Relaxed);
            write(node, [next, self.first_donor]);
            write(next + WORD, node);
            atomic(self.first_donor).store(node, Release);
            drop(retired);
            self.allocate(pointer);
            for &(at, word) in self.at_birth.iter().chain(&leftovers) {
                write(pointer.wrapping_add_signed(at), word.at(pointer, &stack));
            }
            write(self.field(pointer, self.glibc.record.tid), tid);
            if let Some(area) = self.glibc.rseq {
                write(pointer.wrapping_add_signed(area + 4), NO_RSEQ);
            }
        }
    }

    /// # Safety
    ///
    /// The block has no table of modules, and nothing runs on it.
    unsafe fn allocate(&self, pointer: usize) {
        // SAFETY: by the caller's promise.
        if unsafe { (self.glibc.allocate)(pointer) } == 0 {
            std::alloc::handle_alloc_error(std::alloc::Layout::new::<[usize; 32]>());
        }
    }

    /// Calls `f` with another thread's thread-locals.
    ///
    /// # Safety
    ///
    /// Nothing else runs on `pointer`, and the caller is not inside malloc. `f` does not unwind. It
    /// reaches thread-locals only through a call that the compiler cannot see into.
    #[inline(always)]
    pub(crate) unsafe fn run_on<T>(&self, pointer: usize, f: impl FnOnce() -> T) -> T {
        let (own, lent) = (register::get(), self.lent);
        // SAFETY: by the caller's promise, and invariants 2 and 4.
        unsafe {
            let lend = |from: usize, to: usize| {
                for at in lent {
                    write::<usize>(
                        to.wrapping_add_signed(at),
                        read(from.wrapping_add_signed(at)),
                    );
                }
            };
            lend(own, pointer);
            let value = Self::switch(own, pointer, f);
            lend(pointer, own);
            value
        }
    }

    /// As [`Self::run_on`], for code that does not use malloc. It is safe in a signal handler.
    ///
    /// # Safety
    ///
    /// As there, and `own` is the caller's thread pointer.
    // Inlined, the compiler could read the thread pointer for its caller between the two writes.
    #[inline(never)]
    pub(crate) unsafe fn switch<T>(own: usize, pointer: usize, f: impl FnOnce() -> T) -> T {
        // SAFETY: by the caller's promise.
        unsafe {
            register::set(pointer);
            let value = f();
            register::set(own);
            value
        }
    }

    /// Readies a block for another thread.
    ///
    /// # Safety
    ///
    /// The block is installed, and its thread has ended after [`Self::run_destructors`].
    #[inline]
    pub(crate) unsafe fn reset(&self, pointer: usize) {
        // SAFETY: by the caller's promise nothing uses these bytes.
        unsafe {
            if self.late_module.load(Relaxed) != 0 {
                return self.rebuild(pointer);
            }
            for (at, image) in &self.images {
                ptr::with_exposed_provenance_mut::<u8>(pointer.wrapping_add_signed(*at))
                    .copy_from_nonoverlapping(image.as_ptr(), image.len());
            }
        }
    }

    /// Only the loader knows where a late module's thread-locals are, and it resets libc's too.
    ///
    /// # Safety
    ///
    /// As for [`Self::reset`].
    #[cold]
    unsafe fn rebuild(&self, pointer: usize) {
        let places = (self.at_birth.iter())
            .take_while(|(at, _)| *at != self.record)
            .map(|(at, _)| pointer.wrapping_add_signed(*at));
        // SAFETY: by the caller's promise.
        unsafe {
            let kept: Vec<(usize, usize)> = places.map(|place| (place, read(place))).collect();
            (self.glibc.deallocate)(pointer, false);
            self.allocate(pointer);
            kept.into_iter()
                .for_each(|(place, word)| write(place, word));
        }
    }

    /// Frees the blocks of `stacks`, whose memory may then go. `is_last` says that no more are due.
    ///
    /// # Safety
    ///
    /// Each is installed, and has no thread.
    pub(crate) unsafe fn retire(&self, stacks: impl Iterator<Item = Range<usize>>, is_last: bool) {
        let mut retired = lock(&self.retired);
        let before = retired.untrimmed;
        for stack in stacks {
            let pointer = self.pointer(stack.end);
            // SAFETY: by the caller's promise. The lock guards our part of the list.
            unsafe {
                let [next, previous]: [usize; 2] =
                    read(self.field(pointer, self.glibc.record.list));
                atomic(previous).store(next, Release);
                write(next + WORD, previous);
                (retired.tids).push(read(self.field(pointer, self.glibc.record.tid)));
                retired.leftovers.insert(self.changes(pointer, &stack));
                (self.glibc.deallocate)(pointer, false);
            }
            retired.untrimmed += 1;
        }
        let any = retired.untrimmed > before;
        let trim = any && is_last && retired.untrimmed >= TRIM_AFTER;
        if trim {
            retired.untrimmed = 0;
        }
        drop(retired);
        if any {
            await_list_walkers(trim);
        }
    }

    /// # Safety
    ///
    /// The block is installed, and has no thread.
    unsafe fn changes(&self, pointer: usize, stack: &Range<usize>) -> Words {
        let changed = |&(at, born): &(isize, Word)| {
            // SAFETY: by the caller's promise.
            let value: usize = unsafe { read(pointer.wrapping_add_signed(at)) };
            let from_pointer = value.wrapping_sub(pointer) as isize;
            let word = match self.extent.contains(&from_pointer) {
                true => Word::Inner(from_pointer),
                false => Word::Plain(value),
            };
            (value != born.at(pointer, stack)).then_some((at, word))
        };
        self.at_birth.iter().filter_map(changed).collect()
    }

    /// The id by which libc knows the caller.
    ///
    /// # Safety
    ///
    /// The caller runs on a block.
    pub(crate) unsafe fn tid(&self) -> i32 {
        // SAFETY: by the caller's promise this is its own record.
        unsafe { read(self.field(register::get(), self.glibc.record.tid)) }
    }

    /// Calls `f` with the kernel's id for this OS thread in place of the block's own.
    ///
    /// # Safety
    ///
    /// The caller runs on a block, and `f` neither switches nor unwinds.
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    pub(crate) unsafe fn with_real_tid<T>(&self, f: impl FnOnce() -> T) -> T {
        let place = self.field(register::get(), self.glibc.record.tid);
        // SAFETY: by the caller's promise this is its own record.
        unsafe {
            let own: i32 = read(place);
            write(place, rustix::thread::gettid().as_raw_pid());
            let value = f();
            write(place, own);
            value
        }
    }
}

impl Word {
    fn at(self, pointer: usize, stack: &Range<usize>) -> usize {
        match self {
            Self::Plain(value) => value,
            Self::Inner(offset) => pointer.wrapping_add_signed(offset),
            Self::StackLow => stack.start,
            Self::StackSize => stack.len(),
        }
    }
}

/// glibc walks its list under a lock that it also takes to look for a new thread's stack, even if
/// it then cannot make the thread. That thread is also the place for a trim, which may be slow.
fn await_list_walkers(trim: bool) {
    extern "C" fn run(_trim: *mut libc::c_void) -> *mut libc::c_void {
        #[cfg(target_env = "gnu")]
        if !_trim.is_null() {
            // SAFETY: it only gives free memory back.
            unsafe { libc::malloc_trim(0) };
        }
        ptr::null_mut()
    }
    let trim = ptr::without_provenance_mut(trim.into());
    let mut thread = std::mem::MaybeUninit::uninit();
    // SAFETY: the thread uses nothing of ours.
    unsafe {
        if libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, trim) == 0 {
            libc::pthread_detach(thread.assume_init());
        }
    }
}

/// # Safety
///
/// The word at `address` is aligned, and stays mapped while the result is used.
unsafe fn atomic(address: usize) -> &'static AtomicUsize {
    // SAFETY: by the caller's promise.
    unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)) }
}
