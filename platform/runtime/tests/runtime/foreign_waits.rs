//! std's locks and sleeps park a virtual thread. With no spares, a wait that blocked the one
//! carrier would be a deadlock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Barrier, Condvar, Mutex, OnceLock, RwLock, mpsc};
use std::time::{Duration, Instant};

use rustix::thread::futex;
use selvage_runtime::runtime::Handle;
use selvage_runtime::wait::{self, On, Waker};
use selvage_runtime::{testing, thread, time};

use crate::support::{
    HANG_LIMIT, alone, assert_has, has_blocks, ms, on, together, until, without_spares,
};

#[test]
fn crowds_wait_on_every_kind_of_std_lock_with_no_os_thread() {
    let crowd = if has_blocks() { 10_000 } else { 100 };
    let (mutex, rwlock, once) = (Mutex::new(0), RwLock::new(0), OnceLock::new());
    let (barrier, loads) = (Barrier::new(crowd), AtomicUsize::new(0));
    let wait_everywhere = |me: usize| {
        barrier.wait();
        let slowly = |count: &mut usize| {
            let before = *count;
            std::thread::sleep(ms((before == 0).into()));
            *count = before + 1;
        };
        slowly(&mut mutex.lock().unwrap());
        match me % 2 {
            0 => slowly(&mut rwlock.write().unwrap()),
            _ => drop(rwlock.read().unwrap()),
        }
        once.get_or_init(|| time::sleep(ms(5)).map(|()| loads.fetch_add(1, SeqCst)));
        std::thread::sleep(ms(50));
    };
    without_spares(1, || {
        let wait_everywhere = &wait_everywhere;
        thread::scope(|scope| {
            (0..crowd).try_for_each(|me| scope.spawn(move || wait_everywhere(me)).map(drop))
        })?;
        Ok(())
    });
    let counts = (mutex.into_inner().unwrap(), rwlock.into_inner().unwrap());
    assert_eq!((counts, loads.into_inner()), ((crowd, crowd / 2), 1));
}

#[test]
fn timed_waits_end_no_earlier_than_asked() {
    without_spares(1, || {
        let (_sender, receiver) = mpsc::channel::<()>();
        let (lock, changed) = (Mutex::new(()), Condvar::new());
        let waits: [&dyn Fn(Duration); 3] = [
            &std::thread::sleep,
            &|limit| assert!(receiver.recv_timeout(limit).is_err()),
            &|limit| {
                assert!(
                    changed
                        .wait_timeout(lock.lock().unwrap(), limit)
                        .unwrap()
                        .1
                        .timed_out()
                )
            },
        ];
        for wait in waits {
            let (start, neighbour) = (Instant::now(), thread::spawn(|| ()));
            // Neither a stray wake nor a cancellation ends a foreign wait.
            Waker::current().wake();
            selvage_runtime::cancel::with_timeout(ms(1), || wait(ms(20)));
            assert!(start.elapsed() >= ms(20) && neighbour.is_finished());
        }
        Ok(())
    });
}

#[test]
fn virtual_and_os_threads_wake_each_other() {
    let ((ping, pings), (pong, pongs)) = (mpsc::sync_channel(0), mpsc::sync_channel(0));
    let echo = std::thread::spawn(move || pings.iter().try_for_each(|n: u32| pong.send(n)));
    without_spares(1, move || {
        for n in 0..2000 {
            ping.send(n)?;
            assert_eq!(pongs.recv()?, n);
        }
        Ok(())
    });
    echo.join().unwrap().unwrap();
}

#[test]
fn a_foreign_wait_does_not_swallow_a_wake() {
    on(1, || {
        let me = Waker::current();
        thread::spawn(move || me.wake());
        std::thread::sleep(ms(5));
        Ok(wait::park(
            On::new("the wake"),
            Some(time::after(HANG_LIMIT)),
        )?)
    });
}

#[test]
fn a_wake_that_bypasses_libc_is_noticed() {
    static WORD: AtomicU32 = AtomicU32::new(0);
    without_spares(1, || {
        let waiter = thread::spawn(|| {
            let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
            // SAFETY: the word is static, and there is no time limit.
            unsafe { libc::syscall(libc::SYS_futex, WORD.as_ptr(), wait, 0, 0_usize) }
        });
        until(|| waiter.thread().state() == thread::State::Parked);
        assert_has(&Handle::current().dump().to_string(), &["waits on futex"]);
        WORD.store(1, SeqCst);
        futex::wake(&WORD, futex::Flags::PRIVATE, 1)?;
        assert_eq!(waiter.join()?, 0);
        Ok(())
    });
}

#[test]
fn bad_arguments_get_the_kernels_errors() {
    let errors = together(1, |_| {
        let (word, wait) = (
            AtomicU32::new(1),
            libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
        );
        let invalid = libc::timespec {
            tv_sec: 0,
            tv_nsec: -1,
        };
        let error = |result: i64| {
            (
                result,
                std::io::Error::last_os_error().raw_os_error().unwrap(),
            )
        };
        // SAFETY: the pointers are valid or null.
        unsafe {
            [
                error(libc::syscall(
                    libc::SYS_futex,
                    word.as_ptr(),
                    wait,
                    0,
                    0_usize,
                )),
                error(libc::syscall(
                    libc::SYS_futex,
                    word.as_ptr(),
                    wait,
                    1,
                    &raw const invalid,
                )),
                error(libc::nanosleep(&invalid, std::ptr::null_mut()).into()),
                error(libc::syscall(libc::SYS_close, -1)),
            ]
        }
    });
    let expected = [libc::EAGAIN, libc::EINVAL, libc::EINVAL, libc::EBADF];
    assert_eq!(errors[0], expected.map(|code| (-1, code)));
}

#[test]
fn a_signal_handler_that_sleeps_does_not_park() {
    static INSIDE: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: libc::c_int) {
        let switches = || Handle::current().carriers().next().unwrap().switches();
        let before = switches();
        std::thread::sleep(ms(5));
        INSIDE.fetch_add(usize::from(switches() == before), SeqCst);
    }
    alone(&[], || {
        for flags in [0, libc::SA_ONSTACK | libc::SA_NODEFER] {
            // SAFETY: the signal comes only where this raises it.
            without_spares(1, || unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, flags);
                libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
                Ok(libc::raise(libc::SIGUSR1))
            });
        }
        assert_eq!(INSIDE.load(SeqCst), 2);
    });
}

#[test]
#[cfg(not(target_feature = "crt-static"))]
fn a_constructor_that_sleeps_leaves_the_carrier_able_to_move() {
    const SOURCE: &str = "#include <pthread.h>
        #include <time.h>
        static void *nap(void *_) { nanosleep(&(struct timespec){0, 30000000}, 0); return 0; }
        __attribute__((constructor)) static void load(void) {
            pthread_t other;
            pthread_create(&other, 0, nap, 0);
            nap(0);
            pthread_join(other, 0);
        }";
    thread_local!(static WITH_DESTRUCTOR: Vec<u8> = const { Vec::new() });
    let (_folder, library) = crate::support::c_library(SOURCE);
    alone(&[], || {
        let loaded = std::sync::atomic::AtomicBool::new(false);
        together(2, |me| {
            if me == 0 {
                // SAFETY: the library only sleeps.
                assert!(!unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW) }.is_null());
                loaded.store(true, SeqCst);
            }
            // Each of these takes the loader's lock.
            until(|| {
                thread::spawn(|| WITH_DESTRUCTOR.with(|_| ()))
                    .join()
                    .is_ok()
                    && loaded.load(SeqCst)
            });
        });
    });
}

#[test]
fn virtual_time_waits_for_a_std_mutex_that_a_busy_os_thread_holds() {
    let (lock, waiting) = (Mutex::new(()), Barrier::new(2));
    let simulation = || {
        testing::run(|| {
            let (start, hour) = (time::now(), Duration::from_secs(3600));
            waiting.wait();
            thread::spawn(move || time::sleep(hour));
            drop(lock.lock());
            Ok(time::now() - start)
        })
    };
    std::thread::scope(|scope| {
        let held = lock.lock();
        let simulation = scope.spawn(simulation);
        waiting.wait();
        let start = Instant::now();
        while start.elapsed() < ms(200) {
            std::hint::spin_loop();
        }
        drop(held);
        assert_eq!(simulation.join().unwrap().unwrap(), Duration::ZERO);
    });
}

#[test]
fn a_std_mutex_is_held_across_an_hour_of_virtual_time() {
    let count = Mutex::new(0);
    testing::run(|| {
        let (start, hour) = (time::now(), Duration::from_secs(3600));
        let hold = || {
            let mut count = count.lock().unwrap();
            time::sleep(hour).map(|()| *count += 1)
        };
        thread::scope(|scope| (0..3).try_for_each(|_| scope.spawn(hold).map(drop)))?;
        assert_eq!((time::now() - start, *count.lock().unwrap()), (3 * hour, 3));
        Ok(())
    })
    .unwrap();
}
