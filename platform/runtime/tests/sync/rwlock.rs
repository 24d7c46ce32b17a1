use selvage_runtime::sync::{Mutex, RwLock, WaitError};
use selvage_runtime::{thread, time};

use crate::{ms, simulate, sleep, while_cancelled};

#[test]
fn readers_share_and_neither_side_starves() {
    simulate(|| {
        let (lock, log, start) = (RwLock::new(()), Mutex::new(Vec::new()), time::now());
        let hold = |who| {
            log.lock().push(((time::now() - start).as_millis(), who));
            sleep(100);
        };
        thread::scope(|scope| {
            for who in "rrwrrw".chars() {
                let (lock, hold) = (&lock, &hold);
                scope.spawn(move || {
                    let _guards = if who == 'r' {
                        (Some(lock.read()), None)
                    } else {
                        (None, Some(lock.write()))
                    };
                    hold(who);
                })?;
                sleep(1);
            }
            anyhow::Ok(())
        })?;
        assert_eq!(
            *log.lock(),
            [
                (0, 'r'),
                (1, 'r'),
                (101, 'w'),
                (201, 'r'),
                (201, 'r'),
                (301, 'w')
            ]
        );
        Ok(())
    });
}

#[test]
fn a_writer_that_gives_up_admits_the_readers_behind_it() {
    simulate(|| {
        let (lock, start) = (RwLock::new(5), time::now());
        let _reading = lock.read();
        thread::scope(|scope| {
            let writer = scope.spawn(|| lock.write_timeout(ms(10)).err())?;
            sleep(1);
            assert!(lock.try_read().is_none());
            assert_eq!(lock.read_timeout(ms(1)).err(), Some(WaitError::TimedOut));
            assert_eq!((*lock.read(), time::now() - start), (5, ms(10)));
            assert_eq!(writer.join()?, Some(WaitError::TimedOut));
            Ok(())
        })
    });
}

#[test]
fn only_the_cancellable_forms_fail_on_a_free_lock() {
    let lock = RwLock::new(0);
    while_cancelled(|| {
        assert!(lock.read_cancellable().is_err() && lock.write_cancellable().is_err());
        *lock.write() += 1;
        assert_eq!(*lock.read(), 1);
    });
}
