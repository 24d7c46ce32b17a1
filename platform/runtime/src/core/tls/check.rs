//! The test at start-up that a block gives a thread all that it may rely on.

use std::cell::Cell;
use std::ffi::c_void;
use std::hint::black_box;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Blocks, donor, read};

static DESTROYED: AtomicUsize = AtomicUsize::new(0);

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        DESTROYED.fetch_add(1, Relaxed);
    }
}

unsafe extern "C" fn count(_: *mut c_void) {
    drop(Counted);
}

thread_local! {
    static NUMBER: Cell<u32> = const { Cell::new(7) };
    static COUNTED: Counted = const { Counted };
}

/// Runs two threads, one after the other, on one block.
pub(super) fn run(blocks: &Blocks) -> Result<(), String> {
    let size = blocks.size().next_multiple_of(1 << 16);
    let low = donor::map(size)?;
    let (stack, mut key, mut failed) = (low..low + size, 0, Vec::new());
    let pointer = blocks.pointer(stack.end);
    let mut ids = vec![std::thread::current().id()];
    // SAFETY: the mapping is new, and is freed only after it is retired. Each thread is called
    // through a pointer that the compiler cannot see into, and does not unwind.
    unsafe {
        // glibc's offset for the id must be right before one is written there.
        let own = blocks.field(super::register::get(), blocks.glibc.record.tid);
        if read::<i32>(own) != rustix::thread::gettid().as_raw_pid() {
            return Err("a thread's id is not where glibc says".to_owned());
        }
        if libc::pthread_key_create(&raw mut key, Some(count)) != 0 {
            return Err("there is no free pthread key".to_owned());
        }
        blocks.install(stack.clone());
        for _ in 0..2 {
            let mut thread = || {
                failed.extend(faults(&stack, key));
                ids.push(std::thread::current().id());
                blocks.run_destructors();
                blocks.clear_libc();
            };
            blocks.run_on(pointer, black_box(&mut thread as &mut dyn FnMut()));
            blocks.reset(pointer);
        }
        blocks.retire([stack].into_iter(), true);
        libc::pthread_key_delete(key);
        libc::munmap(ptr::with_exposed_provenance_mut(low), size);
    }
    ids.dedup();
    failed.extend((ids.len() != 3).then_some("std's thread id"));
    failed.extend((DESTROYED.load(Relaxed) != 4).then_some("destructors"));
    match failed[..] {
        [] => Ok(()),
        _ => Err(format!("these failed a test: {}", failed.join(", "))),
    }
}

/// What is wrong with the calling thread, which is new and should be on a block in `stack`.
fn faults(stack: &Range<usize>, key: libc::pthread_key_t) -> Vec<&'static str> {
    COUNTED.with(|_| ());
    // SAFETY: these use only the calling thread's own state, and the key is live.
    let checks = unsafe {
        let errno = libc::__errno_location();
        [
            ("errno", stack.contains(&errno.addr())),
            ("initial values", NUMBER.replace(8) == 7),
            (
                "pthread_self",
                stack.contains(&(libc::pthread_self() as usize)),
            ),
            (
                "the locale",
                libc::toupper(black_box(b'a').into()) == b'A'.into(),
            ),
            ("sched_getcpu", libc::sched_getcpu() >= 0),
            ("new keys", libc::pthread_getspecific(key).is_null()),
            ("keys", libc::pthread_setspecific(key, errno.cast()) == 0),
        ]
    };
    let failed = checks.into_iter().filter(|(_, passed)| !passed);
    failed.map(|(name, _)| name).collect()
}
