//! A real thread on a stack of ours, which shows what glibc gives a thread at birth.
//!
//! It is never joined, so its record stays on glibc's list of threads for good.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::glibc::Glibc;
use super::{read, register};

pub(super) struct Donor {
    pub(super) low: usize,
    pub(super) top: usize,
    pub(super) pointer: usize,
    pub(super) record: usize,
    /// The words asked for: at birth, and after the thread's first use of malloc.
    pub(super) at_birth: Vec<usize>,
    pub(super) after_malloc: Vec<usize>,
}

struct Job<'a> {
    glibc: &'a Glibc,
    offsets: &'a [isize],
    donor: Donor,
    done: AtomicBool,
}

impl Donor {
    /// Reads the words at `offsets` from its thread pointer.
    ///
    /// # Safety
    ///
    /// Every thread has a word at each of `offsets`.
    pub(super) unsafe fn run(glibc: &Glibc, offsets: &[isize]) -> Result<Self, String> {
        // An unusual size, so that the word that records it can be told from the others.
        let size = glibc.static_size.next_multiple_of(1 << 16) + (19 << 16);
        let low = map(size)?;
        let mut job = Job {
            glibc,
            offsets,
            donor: Self {
                low,
                top: low + size,
                pointer: 0,
                record: 0,
                at_birth: Vec::with_capacity(offsets.len()),
                after_malloc: Vec::with_capacity(offsets.len()),
            },
            done: AtomicBool::new(false),
        };
        let shared = &raw mut job;
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the stack is never freed, and this waits until the thread is done with the job.
        unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstack(attributes, ptr::with_exposed_provenance_mut(low), size);
            let error = libc::pthread_create(thread.as_mut_ptr(), attributes, look, shared.cast());
            libc::pthread_attr_destroy(attributes);
            if error != 0 {
                let error = std::io::Error::from_raw_os_error(error);
                return Err(format!("cannot start a thread: {error}"));
            }
            // Acquire pairs with the release in `look`.
            while !(*shared).done.load(Acquire) {
                std::thread::yield_now();
            }
        }
        Ok(job.donor)
    }
}

/// It allocates nothing before it has read the words at birth.
extern "C" fn look(job: *mut c_void) -> *mut c_void {
    let job = job.cast::<Job<'_>>();
    // SAFETY: `run` leaves the donor to this thread until `done`, and vouches for the offsets.
    unsafe {
        let (glibc, offsets, donor) = ((*job).glibc, (*job).offsets, &mut (*job).donor);
        let pointer = register::get();
        let words = || (offsets.iter()).map(|&at| read::<usize>(pointer.wrapping_add_signed(at)));
        donor.at_birth.extend(words());
        let errno = *libc::__errno_location();
        (0..2).for_each(|_| (glibc.free)((glibc.malloc)(64)));
        *libc::__errno_location() = errno;
        donor.after_malloc.extend(words());
        donor.pointer = pointer;
        donor.record = libc::pthread_self() as usize;
        (*job).done.store(true, Release);
    }
    ptr::null_mut()
}

pub(super) fn map(size: usize) -> Result<usize, String> {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping overlaps nothing.
    unsafe {
        mmap_anonymous(
            ptr::null_mut(),
            size,
            access,
            MapFlags::PRIVATE | MapFlags::STACK,
        )
    }
    .map(|start| start.expose_provenance())
    .map_err(|error| format!("cannot map a stack: {error}"))
}
