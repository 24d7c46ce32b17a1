//! Starting, joining and ending threads.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use selvage_runtime::runtime::{Event, Handle};
use selvage_runtime::thread::{self, Builder, Executor, JoinError, Local, SpawnError, State};
use selvage_runtime::wait::WaitError;
use selvage_runtime::{Runtime, block_on, cancel, testing, time};

use crate::support::{Counted, FOREVER, assert_has, ms, on, socket_pair, until};

#[test]
fn a_thread_goes_from_new_to_parked_to_finished() {
    on(1, || {
        let handle = thread::spawn(|| thread::park().map(|()| thread::current().state()));
        let thread = handle.thread().clone();
        assert_eq!(thread.state(), State::New);
        until(|| thread.state() == State::Parked);
        assert_eq!(handle.wait_timeout(ms(1)), Err(WaitError::TimedOut));
        thread.unpark();
        assert_eq!(handle.join()?, Ok(State::Runnable));
        assert_eq!(thread.state(), State::Finished);
        assert!(thread.spawned_at().file().ends_with("threads.rs"));
        Ok(())
    });
}

#[test]
fn an_unpark_is_kept_through_other_waits_and_used_once() {
    testing::run(|| {
        thread::current().unpark();
        time::sleep(ms(5))?;
        thread::park()?;
        assert_eq!(thread::park_timeout(ms(5)), Err(WaitError::TimedOut));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_detached_panic_reaches_the_handle_with_its_payload() {
    let Err(JoinError::Panicked(panic)) = thread::spawn(|| std::panic::panic_any(7_u8)).join()
    else {
        panic!("it should have panicked");
    };
    assert_eq!(panic.into_payload().downcast_ref(), Some(&7_u8));
}

#[test]
fn a_value_drops_once_whoever_lets_go_last() {
    let drops = AtomicUsize::new(0);
    on(2, || {
        thread::scope(|scope| {
            for round in 0..1000 {
                let child = scope.spawn(|| Counted(&drops))?;
                if round % 2 == 0 {
                    child.wait_timeout(FOREVER)?;
                }
            }
            Ok(())
        })
    });
    assert_eq!(drops.into_inner(), 1000);
}

#[test]
fn large_and_over_aligned_closures_and_values_survive() {
    #[derive(Clone, Copy)]
    #[repr(align(256))]
    struct Wide([u8; 5000]);
    let wide = Wide([7; 5000]);
    let back = on(1, || Ok(thread::spawn(move || wide).join()?));
    assert_eq!(back.0, wide.0);
}

#[test]
fn a_scope_waits_even_if_every_handle_is_forgotten() {
    testing::run(|| {
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            std::mem::forget(
                scope.spawn(|| time::sleep(ms(50)).map(|()| done.store(true, SeqCst))),
            );
        });
        assert!(done.into_inner());
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_joined_scope_refuses_children_and_drops_their_closures() {
    let drops = AtomicUsize::new(0);
    thread::scope(|scope| {
        scope.join().unwrap();
        let counted = Counted(&drops);
        assert!(matches!(
            scope.spawn(move || drop(counted)),
            Err(SpawnError::Closed)
        ));
    });
    assert_eq!(drops.into_inner(), 1);
}

#[test]
fn a_childs_panic_cancels_its_siblings_and_resumes_on_the_owner() {
    testing::run(|| {
        let drops = AtomicUsize::new(0);
        let panic = catch_unwind(AssertUnwindSafe(|| {
            thread::scope(|scope| {
                let counted = Counted(&drops);
                drop(scope.spawn(move || (time::sleep(FOREVER), counted)));
                drop(scope.spawn(|| panic!("snapped")));
            });
        }));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"snapped"));
        assert_eq!(drops.into_inner(), 1);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_neighbour_never_sees_anothers_panic() {
    struct Flush(selvage_runtime::lowlevel::Fd);
    impl Drop for Flush {
        fn drop(&mut self) {
            let sent = cancel::shield(FOREVER, || self.0.send(b"late", None));
            assert!(
                sent.is_err(),
                "a call made while unwinding must fail, not park"
            );
        }
    }
    on(1, || {
        let failing = thread::spawn(|| {
            thread::scope(|scope| {
                let _flush = Flush(socket_pair().0);
                drop(scope.spawn(|| cancel::shield(FOREVER, || time::sleep(ms(20)))));
                panic!("snapped");
            });
        });
        while !failing.is_finished() {
            assert!(!std::thread::panicking());
            thread::yield_now();
        }
        assert_eq!(
            failing.join().unwrap_err().to_string(),
            "the thread panicked: snapped"
        );
        Ok(())
    });
}

#[test]
fn a_thread_that_switches_while_unwinding_does_not_cancel_its_neighbours() {
    struct Linger(Arc<AtomicBool>);
    impl Drop for Linger {
        fn drop(&mut self) {
            while !self.0.load(SeqCst) {
                thread::yield_now();
                assert!(cancel::check().is_err());
            }
        }
    }
    on(1, || {
        let release = Arc::new(AtomicBool::new(false));
        let linger = Linger(release.clone());
        let failing = thread::spawn(move || {
            let _linger = linger;
            panic!("snapped");
        });
        time::sleep(ms(5))?;
        time::sleep(ms(1))?;
        release.store(true, SeqCst);
        assert!(failing.join().is_err());
        Ok(())
    });
}

#[test]
fn no_thread_changes_carrier_or_thread_locals() {
    thread_local!(static MINE: Rc<Cell<u32>> = Rc::default());
    on(2, || {
        let (left, right) = &socket_pair();
        thread::scope(|scope| {
            for index in 0..10_000 {
                scope.spawn(move || {
                    let (held, home) = (MINE.with(Rc::clone), thread::current().carrier());
                    time::sleep(ms(index % 7)).unwrap();
                    left.send(b"x", None).unwrap();
                    right.recv(&mut [0], None).unwrap();
                    thread::yield_now();
                    assert!(MINE.with(|mine| Rc::ptr_eq(mine, &held)));
                    assert_eq!(thread::current().carrier(), home);
                })?;
            }
            Ok(())
        })
    });
}

#[test]
fn run_cancels_and_awaits_detached_threads() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    let runtime = Runtime::builder().build().unwrap();
    let outside = Builder::new().runtime(&runtime.handle());
    let sleeper = runtime.run(|| {
        Ok(thread::spawn(|| {
            let why = time::sleep(FOREVER).unwrap_err().reason();
            // Even a thread started during shutdown is awaited.
            thread::spawn(|| (time::sleep(FOREVER), Counted(&DROPS)).0);
            why
        }))
    });
    assert_eq!(DROPS.load(SeqCst), 1);
    assert_eq!(sleeper.unwrap().join().unwrap(), cancel::Reason::Shutdown);
    assert!(matches!(outside.spawn(|| ()), Err(SpawnError::Closed)));
}

#[test]
fn a_runtime_inside_another_inherits_cancellation() {
    let name = on(1, || {
        let inner = Runtime::builder().name("inner").carriers(1).build()?;
        cancel::with_timeout(ms(500), || {
            inner.run(|| {
                assert!(time::sleep(FOREVER).is_err());
                Ok(format!("{:?}", Handle::current()))
            })
        })
    });
    assert_has(&name, &["inner"]);
}

#[test]
fn an_executor_waits_when_it_closes_and_isolates_panics() {
    testing::run(|| {
        let done = AtomicUsize::new(0);
        Executor::run(Builder::new(), |executor| {
            for _ in 0..10 {
                executor.submit(|| time::sleep(ms(100)).map(|()| done.fetch_add(1, SeqCst)))?;
            }
            let failed = executor.submit(|| panic!("snapped"))?.join()?;
            assert_eq!(failed.unwrap_err().to_string(), "snapped");
            anyhow::Ok(())
        })?;
        assert_eq!(done.into_inner(), 10);
        Ok(())
    })
    .unwrap();
}

#[test]
fn locals_are_per_thread_and_drop_before_the_join() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    static LOG: Local<(RefCell<Vec<u64>>, Counted<'static>)> =
        Local::new(|| (RefCell::default(), Counted(&DROPS)));
    testing::run(|| {
        let write = |me| {
            LOG.with(|(log, _)| {
                log.borrow_mut().push(me);
                thread::yield_now();
                log.borrow().clone()
            })
        };
        let threads: Vec<_> = (0..5)
            .map(|me| thread::spawn(move || (write(me), write(me)).1))
            .collect();
        for (me, thread) in (0..).zip(threads) {
            assert_eq!(thread.join()?, [me, me]);
        }
        assert_eq!(DROPS.load(SeqCst), 5);
        Ok(())
    })
    .unwrap();
}

#[test]
fn events_report_starts_ends_and_failed_spawns() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let seen = log.clone();
    let runtime = Runtime::builder()
        .carriers(1)
        .max_threads(2)
        .on_event(move |event| {
            seen.lock().unwrap().extend(match event {
                Event::Started(thread) => thread.name().map(|name| format!("+{name}")),
                Event::Ended(thread) => thread.name().map(|name| format!("-{name}")),
                Event::SpawnFailed(error) => Some(error.to_string()),
                _ => None,
            });
        });
    let two = || {
        let first = Builder::new().name("first").spawn(|| ())?;
        assert!(Builder::new().spawn(|| ()).is_err());
        Ok(first.join()?)
    };
    runtime.build().unwrap().run(two).unwrap();
    let refusal = "cannot start a thread: max_threads allows only 2 threads";
    assert_eq!(
        *log.lock().unwrap(),
        ["+main", refusal, "+first", "-first", "-main"]
    );
}

#[test]
fn block_on_parks_until_a_foreign_thread_wakes_the_future() {
    on(1, || {
        let ready = Arc::new(AtomicBool::new(false));
        block_on(std::future::poll_fn(|context| {
            if ready.load(SeqCst) {
                return std::task::Poll::Ready(());
            }
            let (ready, waker) = (ready.clone(), context.waker().clone());
            std::thread::spawn(move || {
                ready.store(true, SeqCst);
                waker.wake();
            });
            std::task::Poll::Pending
        }))?;
        let never = cancel::with_timeout(ms(1), || block_on(std::future::pending::<()>()));
        assert_eq!(never.unwrap_err().reason(), cancel::Reason::Deadline);
        Ok(())
    });
}

#[test]
fn bad_settings_name_their_cause() {
    let error = Runtime::builder().carriers(0).build().unwrap_err();
    assert_has(&error.to_string(), &["carriers is 0"]);
    let error = "kqueue"
        .parse::<selvage_runtime::runtime::Driver>()
        .unwrap_err();
    assert_has(&error.to_string(), &["kqueue", "epoll"]);
}

#[test]
fn block_on_keeps_a_wake_that_arrives_while_poll_is_parked() {
    testing::run(|| {
        let mut polled = false;
        Ok(block_on(std::future::poll_fn(|context| {
            if std::mem::replace(&mut polled, true) {
                return std::task::Poll::Ready(());
            }
            context.waker().wake_by_ref();
            time::sleep(ms(1)).unwrap();
            std::task::Poll::Pending
        }))?)
    })
    .unwrap();
}

#[test]
fn a_local_made_by_a_discarded_output_drops_on_its_own_thread() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    static LATE: Local<Counted<'static>> = Local::new(|| Counted(&DROPS));
    struct Output;
    impl Drop for Output {
        fn drop(&mut self) {
            LATE.with(|_| ());
        }
    }
    let _outlives_it = on(1, || Ok(thread::spawn(|| Output).thread().clone()));
    assert_eq!(DROPS.load(SeqCst), 1);
}

#[test]
fn destructors_can_wait_while_an_os_thread_exits() {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    struct Waits;
    impl Drop for Waits {
        fn drop(&mut self) {
            let (sender, receiver) = selvage_runtime::sync::bounded(0);
            thread::spawn(move || time::sleep(ms(5)).map(|()| sender.send(1)));
            DONE.fetch_add(
                selvage_runtime::offload(|| 1).unwrap() * receiver.recv().unwrap(),
                SeqCst,
            );
        }
    }
    static OURS: Local<Waits> = Local::new(|| Waits);
    thread_local! {
        static BEFORE: Waits = const { Waits };
        static AFTER: Waits = const { Waits };
    }
    std::thread::spawn(|| (BEFORE.with(|_| ()), OURS.with(|_| ()), AFTER.with(|_| ())));
    until(|| DONE.load(SeqCst) == 3);
}

#[test]
fn an_output_that_is_given_up_during_the_destructors_is_dropped_by_its_handle() {
    static STAGE: AtomicUsize = AtomicUsize::new(0);
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Lingers;
    impl Drop for Lingers {
        fn drop(&mut self) {
            STAGE.store(1, SeqCst);
            until(|| STAGE.load(SeqCst) == 2);
        }
    }
    thread_local!(static LINGERS: Lingers = const { Lingers });
    on(1, || {
        let handle = thread::spawn(|| LINGERS.with(|_| Counted(&DROPS)));
        until(|| STAGE.load(SeqCst) == 1);
        drop(handle);
        let drops = DROPS.load(SeqCst);
        STAGE.store(2, SeqCst);
        assert_eq!(drops, 1);
        Ok(())
    });
}
