use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use selvage_runtime::sync::{Once, OnceLock};
use selvage_runtime::thread;

use crate::{simulate, sleep};

#[test]
fn one_initialiser_runs_while_the_rest_park() {
    simulate(|| {
        let (cell, runs) = (OnceLock::new(), AtomicUsize::new(0));
        let init = || {
            sleep(10);
            runs.fetch_add(1, Relaxed)
        };
        let read = || assert_eq!(*cell.get_or_init(init), 0);
        thread::scope(|scope| (0..20).try_for_each(|_| scope.spawn(read).map(drop)))?;
        assert_eq!((cell.set(9), runs.load(Relaxed)), (Err(9), 1));
        Ok(())
    });
}

#[test]
fn a_waiter_takes_over_from_a_panic() {
    simulate(|| {
        let once = Once::new();
        thread::scope(|scope| {
            let failing = || {
                sleep(10);
                resume_unwind(Box::new("planned"));
            };
            let once = &once;
            scope.spawn(move || {
                catch_unwind(AssertUnwindSafe(|| once.call_once(failing))).unwrap_err()
            })?;
            sleep(1);
            assert!(!once.is_completed());
            let mut ran = false;
            once.call_once(|| ran = true);
            assert!(ran && once.is_completed());
            Ok(())
        })
    });
}
