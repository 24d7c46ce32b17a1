//! Parking, cancellation and the locks on plain OS threads. With no runtime, Miri can run these.

use std::thread::scope;
use std::time::Duration;

use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::sync::{self, Mutex, RwLock, Semaphore};
use selvage_runtime::thread;

#[test]
fn contended_locks_lose_no_update() {
    let (mutex, rwlock, permits) = (Mutex::new(0), RwLock::new(0), Semaphore::new(1));
    let add = || {
        for _ in 0..20 {
            let mut count = mutex.lock();
            thread::yield_now();
            *count += 1;
            drop(count);
            *rwlock.write() += 1;
            let _permit = permits.acquire().unwrap();
            assert!(*rwlock.read() > 0);
        }
    };
    scope(|scope| {
        [(); 3]
            .map(|()| scope.spawn(add))
            .map(|adder| adder.join().unwrap())
    });
    assert_eq!((mutex.into_inner(), rwlock.into_inner()), (60, 60));
}

#[test]
fn a_channel_hands_over_every_message() {
    for capacity in [0, 2] {
        let (sender, receiver) = sync::bounded(capacity);
        scope(|scope| {
            scope.spawn(move || (0..20).for_each(|n| sender.send(Box::new(n)).unwrap()));
            assert!(receiver.iter().map(|n| *n).eq(0..20));
        });
    }
}

#[test]
fn a_token_ends_a_wait_under_a_deadline_and_a_scope() {
    let (token, (_sender, receiver)) = (Token::new(), sync::unbounded::<()>());
    let wait = || thread::scope(|_| receiver.recv().is_err().then(cancel::check));
    scope(|scope| {
        let waiter = scope.spawn(|| token.run(|| cancel::with_timeout(Duration::MAX, wait)));
        token.cancel(Reason::Shutdown);
        let cancelled = waiter.join().unwrap().unwrap().unwrap_err();
        assert_eq!(cancelled.reason(), Reason::Shutdown);
    });
}
