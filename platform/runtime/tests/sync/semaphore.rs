use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use selvage_runtime::sync::{Mutex, Semaphore, WaitError};
use selvage_runtime::{thread, time};

use crate::{ms, simulate, sleep, while_cancelled};

#[test]
fn caps_the_work_in_flight() {
    simulate(|| {
        let (limit, start) = (Semaphore::new(50), time::now());
        let (in_flight, peak) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            let _permit = limit.acquire().unwrap();
            peak.fetch_max(in_flight.fetch_add(1, Relaxed) + 1, Relaxed);
            sleep(10);
            in_flight.fetch_sub(1, Relaxed);
        };
        thread::scope(|scope| (0..500).try_for_each(|_| scope.spawn(work).map(drop)))?;
        assert_eq!((peak.into_inner(), time::now() - start), (50, ms(100)));
        Ok(())
    });
}

#[test]
fn nothing_overtakes_a_waiter() {
    simulate(|| {
        let (semaphore, order) = (&Semaphore::new(1), &Mutex::new(Vec::new()));
        thread::scope(|scope| {
            for wanted in [3, 1, 2] {
                scope.spawn(move || {
                    semaphore.acquire_many(wanted).unwrap().forget();
                    order.lock().push(wanted);
                })?;
                sleep(1);
            }
            assert_eq!((semaphore.waiting(), semaphore.available_permits()), (3, 1));
            assert!(semaphore.try_acquire().is_none());
            for _ in 0..5 {
                semaphore.add_permits(1);
                sleep(1);
            }
            anyhow::Ok(())
        })?;
        assert_eq!(*order.lock(), [3, 1, 2]);
        assert_eq!(semaphore.available_permits(), 0);
        Ok(())
    });
}

#[test]
fn a_permit_granted_before_the_waiter_sees_its_cancellation_is_kept() {
    simulate(|| {
        let semaphore = Semaphore::new(0);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| semaphore.acquire().is_ok())?;
            sleep(1);
            waiter.cancel();
            semaphore.add_permits(1);
            assert!(waiter.join()?);
            assert_eq!(semaphore.available_permits(), 1);
            Ok(())
        })
    });
}

#[test]
fn failed_waits_take_nothing() {
    simulate(|| {
        let semaphore = Arc::new(Semaphore::new(1));
        assert!(while_cancelled(|| semaphore.acquire().is_err()));
        let permit = semaphore.acquire_owned()?;
        assert_eq!(
            semaphore.acquire_owned_timeout(ms(5)).err(),
            Some(WaitError::TimedOut)
        );
        assert_eq!(
            semaphore.acquire_until(time::now()).err(),
            Some(WaitError::TimedOut)
        );
        assert_eq!(semaphore.waiting(), 0);
        thread::spawn(move || drop(permit)).join()?;
        semaphore.try_acquire_owned().unwrap().forget();
        assert_eq!(
            (semaphore.available_permits(), Arc::strong_count(&semaphore)),
            (0, 1)
        );
        Ok(())
    });
}

#[test]
fn extreme_counts_do_not_overflow() {
    let semaphore = Semaphore::new(usize::MAX);
    semaphore.add_permits(usize::MAX);
    assert_eq!(semaphore.available_permits(), Semaphore::MAX_PERMITS);
    assert!(semaphore.try_acquire_many(usize::MAX).is_none());
    assert!(Semaphore::new(0).acquire_many(0).is_ok());
}
