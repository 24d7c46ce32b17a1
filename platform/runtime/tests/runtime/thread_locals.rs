//! What std and the C library keep for each thread belongs to the virtual thread.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use selvage_runtime::{thread, time};

use crate::support::{Counted, alone, assert_says, has_blocks, isolated, ms, on, together, until};

#[test]
fn neighbours_share_no_thread_local_errno_or_id() {
    thread_local!(static CUSTOMER: Cell<Option<usize>> = const { Cell::new(None) });
    let arrived = AtomicUsize::new(0);
    let ids = together(8, |me| {
        assert_eq!(CUSTOMER.replace(Some(me)), None);
        let id = std::thread::current().id();
        arrived.fetch_add(1, SeqCst);
        until(|| arrived.load(SeqCst) == 8);
        // SAFETY: it is this thread's own.
        let errno = unsafe { &mut *libc::__errno_location() };
        *errno = 100 + me as c_int;
        std::thread::sleep(ms(1));
        assert_eq!((CUSTOMER.get(), *errno), (Some(me), 100 + me as c_int));
        assert_eq!(std::thread::current().id(), id);
        id
    });
    assert_eq!(HashSet::<_>::from_iter(ids).len(), 8);
}

#[test]
fn a_later_thread_finds_nothing_that_an_earlier_one_left() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static PLAIN: Cell<u32> = const { Cell::new(7) };
        static OWNED: RefCell<Option<Counted<'static>>> = const { RefCell::new(None) };
    }
    unsafe extern "C" fn count(_: *mut c_void) {
        DROPS.fetch_add(1, SeqCst);
    }
    // The later keys are in a chunk of their own.
    let keys: [libc::pthread_key_t; 40] = std::array::from_fn(|_| {
        let mut key = 0;
        // SAFETY: `key` is valid to write.
        let error = unsafe { libc::pthread_key_create(&mut key, Some(count)) };
        assert_eq!(error, 0);
        key
    });
    let request = move || {
        assert_eq!(PLAIN.replace(8), 7);
        assert!(OWNED.replace(Some(Counted(&DROPS))).is_none());
        // SAFETY: these use only this thread's own state.
        unsafe {
            for key in keys {
                assert!(libc::pthread_getspecific(key).is_null());
                libc::pthread_setspecific(key, std::ptr::dangling());
            }
            assert!(libc::dlerror().is_null());
            assert!(libc::dlsym(libc::RTLD_DEFAULT, c"no such symbol".as_ptr()).is_null());
        }
        std::thread::current().id()
    };
    on(1, || {
        let mut ids = HashSet::new();
        for round in 1..=20 {
            assert!(ids.insert(thread::spawn(request).join()?));
            assert!(!has_blocks() || DROPS.load(SeqCst) == 41 * round);
            until(|| DROPS.load(SeqCst) == 41 * round);
        }
        Ok(())
    });
}

#[test]
fn a_destructor_may_park_and_use_other_thread_locals() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Flush;
    impl Drop for Flush {
        fn drop(&mut self) {
            time::sleep(ms(1)).unwrap();
            LATE.with(|_| ());
        }
    }
    thread_local! {
        static FLUSH: Flush = const { Flush };
        static LATE: Counted<'static> = const { Counted(&DROPS) };
    }
    together(4, |_| FLUSH.with(|_| ()));
    until(|| DROPS.load(SeqCst) == 4);
}

#[test]
fn a_neighbour_does_not_see_a_panic() {
    struct Parks<'a>(&'a AtomicBool, &'a AtomicBool);
    impl Drop for Parks<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
            while !self.1.load(SeqCst) {
                std::thread::sleep(ms(1));
            }
        }
    }
    let (unwinding, seen) = (AtomicBool::new(false), AtomicBool::new(false));
    let panicking = together(2, |me| {
        if me == 0 {
            let _ = std::panic::catch_unwind(|| {
                let _parks = Parks(&unwinding, &seen);
                std::panic::resume_unwind(Box::new(()));
            });
        }
        until(|| unwinding.load(SeqCst));
        let panicking = std::thread::panicking();
        seen.store(true, SeqCst);
        panicking
    });
    assert_eq!(panicking, [false, false]);
}

#[test]
fn pthread_mutexes_admit_one_thread_at_a_time() {
    let kinds = [
        (libc::PTHREAD_MUTEX_NORMAL, libc::PTHREAD_PRIO_NONE),
        (libc::PTHREAD_MUTEX_RECURSIVE, libc::PTHREAD_PRIO_NONE),
        (libc::PTHREAD_MUTEX_ERRORCHECK, libc::PTHREAD_PRIO_NONE),
        (libc::PTHREAD_MUTEX_NORMAL, libc::PTHREAD_PRIO_INHERIT),
    ];
    for (kind, protocol) in kinds {
        let inside = AtomicUsize::new(0);
        // SAFETY: the mutex is initialised, outlives the threads, and each unlocks what it locked.
        unsafe {
            let (mut mutex, mut attributes) = (zeroed(), zeroed());
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_settype(&mut attributes, kind);
            assert_eq!(
                libc::pthread_mutexattr_setprotocol(&mut attributes, protocol),
                0
            );
            libc::pthread_mutex_init(&mut mutex, &attributes);
            let mutex = (&raw mut mutex).expose_provenance();
            together(4, |_| {
                assert_eq!(libc::pthread_mutex_lock(mutex as _), 0);
                assert_eq!(inside.fetch_add(1, SeqCst), 0);
                time::sleep(ms(5)).unwrap();
                inside.fetch_sub(1, SeqCst);
                assert_eq!(libc::pthread_mutex_unlock(mutex as _), 0);
            });
        }
    }
}

#[test]
fn the_c_library_knows_a_threads_stack_and_clock() {
    // SAFETY: each call gets valid places to write.
    on(1, || unsafe {
        let (mut attributes, mut low, mut size) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
        assert_eq!(
            libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()),
            0
        );
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        assert!((low.addr()..low.addr() + size).contains(&(&raw const size).addr()));
        assert!((1 << 20..2 << 20).contains(&size), "{size}");

        let (mut clock, mut time) = (0, zeroed());
        assert_eq!(
            libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock),
            0
        );
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        assert!(libc::sched_getcpu() >= 0);
        Ok(())
    });
}

#[test]
fn a_virtual_thread_can_change_ids_fork_and_start_os_threads() {
    alone(&[], || {
        let done = AtomicBool::new(false);
        together(2, |me| {
            // Each OS thread must take the signal, also one that never leaves its block.
            while me == 0 && !done.load(SeqCst) {
                std::hint::spin_loop();
            }
            // SAFETY: the id does not change.
            assert_eq!(unsafe { libc::setuid(libc::getuid()) }, 0);
            done.store(true, SeqCst);
            let mut command = Command::new("true");
            let sleep = || {
                std::thread::sleep(ms(1));
                Ok(())
            };
            // SAFETY: sleeping is safe after a fork. The child has no carrier to park on.
            unsafe { command.pre_exec(sleep) };
            assert!(command.status().unwrap().success());
            assert_eq!(std::thread::spawn(|| 7).join().unwrap(), 7);
        });
    });
}

#[test]
#[cfg(not(target_feature = "crt-static"))]
fn a_library_that_is_loaded_late_gets_its_own_thread_locals() {
    const SOURCE: &str = r#"
        __attribute__((tls_model("initial-exec"))) static __thread int fixed = 40;
        int bump_fixed(void) { return fixed++; }
    "#;
    let lazy = (SOURCE.replace("initial-exec", "global-dynamic")).replace(
        "= 40;",
        "= 40, room[9999]; int *keep(void) { return room; }",
    );
    // The loader keeps the first in the block, and the second on the heap.
    let libraries = [SOURCE, &lazy].map(crate::support::c_library);
    alone(&[], || {
        let loaded = std::sync::OnceLock::<[extern "C" fn() -> c_int; 2]>::new();
        // SAFETY: the libraries have a function of that name and type.
        let load = |(_, library): &(_, std::ffi::CString)| unsafe {
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
            assert!(!handle.is_null());
            std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(libc::dlsym(
                handle,
                c"bump_fixed".as_ptr(),
            ))
        };
        let count = |bumps: [extern "C" fn() -> c_int; 2]| {
            let first = bumps.map(|bump| bump());
            time::sleep(ms(1)).unwrap();
            assert_eq!((first, bumps.map(|bump| bump())), ([40; 2], [41; 2]));
        };
        // Three are parked as it loads, and their blocks are then used again.
        together(4, |me| {
            if me == 0 {
                time::sleep(ms(10)).unwrap();
                loaded.set(libraries.each_ref().map(load)).unwrap();
            }
            let bumps = *loaded.wait();
            count(bumps);
            (0..3).for_each(|_| thread::spawn(move || count(bumps)).join().unwrap());
        });
    });
}

#[test]
fn without_blocks_each_thread_gets_an_os_thread_and_the_log_says_why() {
    thread_local!(static CUSTOMER: Cell<usize> = const { Cell::new(0) });
    let output = isolated(&[("SELVAGE_THREADS", "os")], || {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        let lock = std::sync::Mutex::new(());
        let os_threads = together(3, |me| {
            assert_eq!(CUSTOMER.replace(me + 1), 0);
            let _held = lock.lock();
            time::sleep(ms(5)).unwrap();
            assert!(CUSTOMER.get() == me + 1 && thread::is_virtual());
            rustix::thread::gettid()
        });
        assert_eq!(HashSet::<_>::from_iter(os_threads).len(), 3);
    });
    assert_says(
        &output,
        &[
            "needs an OS thread",
            "SELVAGE_THREADS is os",
            "body returned",
        ],
    );
}

/// Most other tests would pass as well if a C library failed the check at start-up.
#[test]
fn only_a_c_library_that_cannot_have_blocks_falls_back() {
    let output = isolated(&[], || {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        on(1, || Ok(()));
    });
    assert_says(&output, &["body returned"]);
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(log.contains("needs an OS thread"), !has_blocks(), "{log}");
}
