//! Work on the pool of OS threads.

use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc;

use selvage_runtime::cancel::{self, Reason};
use selvage_runtime::runtime::Handle;
use selvage_runtime::{Runtime, offload, thread, time};

use crate::support::{Counted, FOREVER, ms, on, until};

#[test]
fn the_carrier_goes_on_while_offloaded_work_blocks() {
    on(1, || {
        let (send, receive) = std::sync::mpsc::channel();
        thread::spawn(move || time::sleep(ms(5)).map(|()| send.send(7)));
        assert_eq!(
            offload(move || (thread::is_virtual(), receive.recv()))?,
            (false, Ok(7))
        );
        Ok(())
    });
}

#[test]
fn started_work_is_awaited_and_queued_work_is_withdrawn() {
    let runtime = Runtime::builder()
        .carriers(1)
        .offload_threads(1)
        .build()
        .unwrap();
    let (started, drops) = (AtomicBool::new(false), AtomicUsize::new(0));
    let body = || {
        thread::scope(|scope| {
            let running = scope.spawn(|| {
                offload(|| {
                    started.store(true, SeqCst);
                    time::sleep(FOREVER).unwrap_err().reason()
                })
            })?;
            until(|| started.load(SeqCst));
            let counted = Counted(&drops);
            let queued = scope.spawn(|| offload(move || unreachable!("{:?}", drop(counted))))?;
            until(|| Handle::current().stats().offload_queued == 1);
            queued.cancel();
            assert!(queued.join()?.is_err());
            assert_eq!(drops.load(SeqCst), 1);
            running.cancel();
            assert_eq!(running.join()?, Ok(Reason::Explicit));
            Ok(())
        })
    };
    runtime.run(body).unwrap();
}

#[test]
fn detached_work_is_left_behind_at_the_deadline_or_withdrawn_before_it_starts() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    let runtime = Runtime::builder().offload_threads(1).build().unwrap();
    let ((finish, finished), (started, has_started)) = (mpsc::channel::<()>(), mpsc::channel());
    let body = move || {
        let stuck = move || {
            started.send(cancel::deadline()).unwrap();
            assert!(finished.recv().is_err() && cancel::check().is_err());
            Counted(&DROPS)
        };
        let deadline = time::after(ms(100_000));
        let caller = thread::spawn(move || {
            cancel::with_deadline(deadline, || offload::detached(stuck).is_err())
        });
        assert_eq!(has_started.recv()?, Some(deadline));
        caller.cancel();
        assert!(caller.join()?);

        let counted = Counted(&DROPS);
        let queued = || offload::detached(move || unreachable!("{:?}", drop(counted)));
        let late = cancel::with_timeout(ms(5), queued).unwrap_err();
        assert_eq!((late.reason(), DROPS.load(SeqCst)), (Reason::Deadline, 1));
        drop(finish);
        assert_eq!(offload::detached(|| offload::detached(|| 7))?, Ok(7));
        assert!(catch_unwind(|| offload::detached(|| panic!("snapped"))).is_err());
        Ok(())
    };
    runtime.run(body).unwrap();
    assert_eq!(DROPS.load(SeqCst), 2);
}

#[test]
fn offloaded_work_has_the_priority_of_the_process() {
    let niceness = || rustix::process::getpriority_process(Some(rustix::thread::gettid())).unwrap();
    assert_eq!(on(1, || Ok(offload(niceness)?)), niceness());
}

#[test]
fn nested_work_runs_in_place_and_can_fork_back() {
    let runtime = Runtime::builder().offload_threads(1).build().unwrap();
    let body = || {
        let me = thread::current().id();
        let fork = || {
            thread::scope(|scope| {
                scope
                    .spawn(|| thread::descends_from(me))
                    .unwrap()
                    .join()
                    .unwrap()
            })
        };
        let deadline = time::after(ms(100_000));
        let seen = cancel::with_deadline(deadline, || {
            offload(|| offload(|| (fork(), cancel::deadline())))
        })??;
        assert_eq!(seen, (true, Some(deadline)));
        Ok(())
    };
    runtime.run(body).unwrap();
}

#[test]
fn a_panic_resumes_on_the_caller() {
    let caller = thread::spawn(|| offload(|| panic!("snapped")));
    assert_eq!(
        caller.join().unwrap_err().to_string(),
        "the thread panicked: snapped"
    );
    assert_eq!(offload(|| 1), Ok(1));
}

#[test]
fn work_nested_through_a_fork_does_not_deadlock_a_full_pool() {
    let runtime = Runtime::builder().offload_threads(1).build().unwrap();
    let through_fork =
        || thread::scope(|scope| anyhow::Ok(scope.spawn(|| offload(|| 7))?.join()??));
    assert_eq!(runtime.run(|| offload(through_fork)?).unwrap(), 7);
}

#[test]
fn a_runnable_that_is_dropped_or_misused_drops_its_closure_and_frees_its_scope() {
    on(1, || {
        let (drops, runtime) = (AtomicUsize::new(0), Handle::current());
        thread::scope(|scope| {
            let prepare = || {
                let counted = Counted(&drops);
                scope.prepare(&runtime, "child", Location::caller(), move || drop(counted))
            };
            let (dropped, runnable) = prepare()?;
            drop(runnable);
            let (misused, runnable) = prepare()?;
            assert!(catch_unwind(AssertUnwindSafe(|| runnable.run())).is_err());
            for child in [dropped, misused] {
                assert!(matches!(
                    child.join(),
                    Err(thread::JoinError::NotStarted(_))
                ));
            }
            anyhow::Ok(())
        })?;
        assert_eq!(drops.load(SeqCst), 2);
        Ok(())
    });
}

#[test]
fn a_runnable_does_not_unwind_even_if_a_panics_payload_panics() {
    struct Bomb(u8);
    impl Drop for Bomb {
        fn drop(&mut self) {
            if let Some(left) = self.0.checked_sub(1) {
                std::panic::panic_any(Bomb(left));
            }
        }
    }
    let runtime = Runtime::builder().carriers(1).build().unwrap();
    let finished = AtomicBool::new(false);
    let body = || {
        thread::scope(|scope| {
            let (handle, site) = (runtime.handle(), Location::caller());
            let (_, first) = scope
                .prepare(&handle, "first", site, || panic!("first"))
                .unwrap();
            let (_, second) = scope.prepare(&handle, "second", site, || Bomb(2)).unwrap();
            first.run();
            second.run();
            finished.store(Handle::try_current().is_none(), SeqCst);
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(body)).is_err() && finished.load(SeqCst));
}

#[test]
fn a_stopped_carrier_drops_a_request_for_snapshots() {
    let handle = Runtime::builder().carriers(1).build().unwrap().handle();
    let (reply, replies) = std::sync::mpsc::channel();
    let carrier = handle.carriers().next().unwrap();
    carrier.snapshots(Vec::new(), move |seen| drop(reply.send(seen)));
    assert_eq!(
        replies.try_recv().unwrap_err(),
        std::sync::mpsc::TryRecvError::Disconnected
    );
}
