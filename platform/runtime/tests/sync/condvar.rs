use selvage_runtime::sync::{Condvar, Mutex, WaitError};
use selvage_runtime::{cancel, thread, time};

use crate::{ms, simulate, sleep};

#[test]
fn notifies_one_in_order_or_all() {
    simulate(|| {
        let (woken, changed) = (&Mutex::new(Vec::new()), &Condvar::new());
        thread::scope(|scope| {
            for n in 0..5 {
                scope.spawn(move || {
                    let mut woken = woken.lock();
                    changed.wait(&mut woken).unwrap();
                    woken.push(n);
                })?;
                sleep(1);
            }
            for _ in 0..2 {
                changed.notify_one();
                sleep(1);
            }
            assert_eq!(*woken.lock(), [0, 1]);
            changed.notify_all();
            anyhow::Ok(())
        })?;
        assert_eq!(woken.lock().len(), 5);
        Ok(())
    });
}

#[test]
fn a_failed_wait_holds_the_lock_again() {
    simulate(|| {
        let (value, changed) = (Mutex::new(0), Condvar::new());
        let mut guard = value.lock();
        assert_eq!(
            changed.wait_timeout(&mut guard, ms(5)),
            Err(WaitError::TimedOut)
        );
        assert!(value.try_lock().is_none());
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut value = value.lock();
                sleep(50);
                *value = 1;
            })?;
            assert!(cancel::with_timeout(ms(5), || changed.wait(&mut guard)).is_err());
            assert_eq!(*guard, 1);
            Ok(())
        })
    });
}

#[test]
fn one_timeout_covers_every_wait_of_the_loop() {
    simulate(|| {
        let (value, changed, start) = (Mutex::new(()), Condvar::new(), time::now());
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..20 {
                    sleep(3);
                    changed.notify_all();
                }
            })?;
            let waited = changed.wait_timeout_while(&mut value.lock(), ms(10), |()| true);
            assert_eq!(
                (waited, time::now() - start),
                (Err(WaitError::TimedOut), ms(10))
            );
            Ok(())
        })
    });
}

#[test]
fn a_notification_is_not_lost_to_a_cancelled_waiter() {
    simulate(|| {
        let (value, changed) = (Mutex::new(()), Condvar::new());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| changed.wait(&mut value.lock()))?;
            sleep(1);
            waiter.cancel();
            changed.notify_one();
            assert_eq!(waiter.join()?, Ok(()));
            Ok(())
        })
    });
}
