use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use selvage_runtime::cancel::{self, Reason};
use selvage_runtime::runtime::Handle;
use selvage_runtime::sync::{Mutex, WaitError};
use selvage_runtime::{Runtime, thread, time};

use crate::{ms, simulate, sleep, while_cancelled};

#[test]
fn excludes_across_a_park() {
    simulate(|| {
        let count = Mutex::new(0);
        thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| {
                    let mut count = count.lock();
                    let seen = *count;
                    sleep(1);
                    *count = seen + 1;
                })?;
            }
            anyhow::Ok(())
        })?;
        assert_eq!(count.into_inner(), 20);
        Ok(())
    });
}

#[test]
fn sleeping_under_separate_locks_overlaps() {
    simulate(|| {
        let start = time::now();
        let sleeper = || {
            let lock = Mutex::new(());
            let _held = lock.lock();
            sleep(100);
        };
        thread::scope(|scope| (0..100).try_for_each(|_| scope.spawn(sleeper).map(drop)))?;
        assert_eq!(time::now() - start, ms(100));
        Ok(())
    });
}

#[test]
fn cancelling_a_sleeping_holder_frees_the_lock() {
    simulate(|| {
        let lock = Mutex::new(0);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut held = lock.lock();
                *held = 1;
                time::sleep(ms(3_600_000)).unwrap_err();
            })?;
            sleep(1);
            assert!(lock.try_lock().is_none());
            scope.cancel(Reason::Explicit);
            anyhow::Ok(())
        })?;
        assert_eq!(lock.try_lock().as_deref(), Some(&1));
        Ok(())
    });
}

#[test]
fn a_panic_frees_the_lock_without_poison() {
    simulate(|| {
        let lock = Arc::new(Mutex::new(0));
        let shared = Arc::clone(&lock);
        let holder = thread::spawn(move || {
            let mut held = shared.lock();
            *held = 1;
            sleep(5);
            std::panic::resume_unwind(Box::new("planned"));
        });
        sleep(1);
        assert_eq!(*lock.lock(), 1);
        assert!(holder.join().is_err());
        Ok(())
    });
}

#[test]
fn timed_and_cancellable_forms_give_up_and_strand_no_one() {
    simulate(|| {
        let lock = Mutex::new(());
        let held = lock.lock();
        let start = time::now();
        thread::scope(|scope| {
            let timed = scope.spawn(|| (lock.lock_timeout(ms(10)).err(), time::now()))?;
            let bounded =
                scope.spawn(|| cancel::with_timeout(ms(20), || lock.lock_cancellable().err()))?;
            sleep(1);
            let patient = scope.spawn(|| cancel::with_timeout(ms(1), || drop(lock.lock())))?;
            assert_eq!(timed.join()?, (Some(WaitError::TimedOut), start + ms(10)));
            assert_eq!(
                bounded.join()?.map(|error| error.reason()),
                Some(Reason::Deadline)
            );
            assert!(!patient.is_finished());
            drop(held);
            Ok(patient.join()?)
        })
    });
}

#[test]
fn only_the_cancellable_forms_fail_on_a_free_lock() {
    let lock = Mutex::new(());
    while_cancelled(|| {
        assert!(lock.lock_cancellable().is_err());
        assert!(matches!(
            lock.lock_timeout(ms(1)),
            Err(WaitError::Cancelled(_))
        ));
        drop(lock.lock());
        assert!(lock.try_lock().is_some());
    });
}

#[test]
fn a_holder_that_relocks_at_once_cannot_starve_a_waiter() {
    simulate(|| {
        let (lock, served) = (Mutex::new(()), AtomicBool::new(false));
        thread::scope(|scope| {
            let greedy = scope.spawn(|| {
                let turn = |_: &u32| {
                    let _held = lock.lock();
                    sleep(10);
                    !served.load(Relaxed)
                };
                (0..100).take_while(turn).count()
            })?;
            sleep(1);
            let held = lock.lock();
            served.store(true, Relaxed);
            drop(held);
            assert!(greedy.join()? <= 3);
            Ok(())
        })
    });
}

#[test]
fn a_holder_that_never_parks_cannot_starve_a_waiter_on_its_carrier() {
    simulate(|| {
        let served = Mutex::new(false);
        thread::scope(|scope| {
            let held = served.lock();
            scope.spawn(|| *served.lock() = true)?;
            sleep(1);
            drop(held);
            assert!((0..20_000).any(|_| *served.lock()));
            Ok(())
        })
    });
}

#[test]
fn waiters_are_served_in_order() {
    simulate(|| {
        let order = Mutex::new(Vec::new());
        thread::scope(|scope| {
            let (_held, order) = (order.lock(), &order);
            for n in 0..10 {
                scope.spawn(move || order.lock().push(n))?;
                sleep(1);
            }
            anyhow::Ok(())
        })?;
        assert_eq!(order.into_inner(), Vec::from_iter(0..10));
        Ok(())
    });
}

#[test]
fn a_dump_names_the_holder() -> anyhow::Result<()> {
    Runtime::builder().carriers(1).build()?.run(|| {
        let lock = Mutex::new(());
        thread::scope(|scope| {
            let _held = lock.lock();
            scope.spawn(|| drop(lock.lock()))?;
            let holder = format!("\"holder\":{}", thread::current().id().as_u64());
            let shows_holder = |_| {
                sleep(1);
                let dump = serde_json::to_string(&Handle::current().dump()).unwrap();
                dump.contains("\"waits_on\":\"mutex\"") && dump.contains(&holder)
            };
            assert!((0..20).any(shows_holder));
            Ok(())
        })
    })
}

#[test]
fn holds_unsized_values_and_formats_without_waiting() {
    let lock: &Mutex<[u8]> = &Mutex::new([1, 2]);
    assert_eq!(format!("{lock:?}"), "Mutex([1, 2])");
    let _held = lock.lock();
    assert_eq!(format!("{lock:?}"), "Mutex(<locked>)");
}
