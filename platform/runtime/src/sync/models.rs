//! loom models of the shipped locks and channels. Every value sits in one of loom's cells, so a
//! missing exclusion or ordering is a failure, and so is a lost wake-up, as a deadlock.

use std::sync::Arc;

use loom::thread::{JoinHandle, spawn};

use super::{Condvar, Mutex, RecvError, RwLock, Select, Semaphore, SendError, bounded};
use crate::cancel::{Reason, Token};

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(body);
}

fn spawn_with<S: 'static, T: 'static>(shared: &Arc<S>, f: fn(&S) -> T) -> JoinHandle<T> {
    let shared = Arc::clone(shared);
    spawn(move || f(&shared))
}

fn spawn_cancellable<T: 'static>(f: impl FnOnce() -> T + 'static) -> (Token, JoinHandle<T>) {
    let token = Token::new();
    (token.clone(), spawn(move || token.run(f)))
}

#[test]
fn loom_mutex_excludes_and_wakes() {
    model(2, || {
        let count = Arc::new(Mutex::new(0));
        let others = [(); 2].map(|()| spawn_with(&count, |count| *count.lock() += 1));
        *count.lock() += 1;
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(*count.try_lock().unwrap(), 3);
    });
}

#[test]
fn loom_mutex_hands_off_to_an_overtaken_waiter() {
    model(3, || {
        let count = Arc::new(Mutex::new(0));
        let other = spawn_with(&count, |count| *count.lock() += 1);
        (0..3).for_each(|_| *count.lock() += 1);
        other.join().unwrap();
        assert_eq!(*count.try_lock().unwrap(), 4);
    });
}

#[test]
fn loom_cancelled_locker_strands_no_one() {
    model(2, || {
        let count = Arc::new(Mutex::new(0));
        let held = count.lock();
        let shared = Arc::clone(&count);
        let (token, quitter) =
            spawn_cancellable(move || shared.lock_cancellable().map(|mut n| *n += 1));
        let stayer = spawn_with(&count, |count| *count.lock() += 1);
        token.cancel(Reason::Explicit);
        drop(held);
        let locked = quitter.join().unwrap().is_ok();
        stayer.join().unwrap();
        assert_eq!(*count.try_lock().unwrap(), 1 + i32::from(locked));
    });
}

#[test]
fn loom_rwlock_orders_readers_and_writers() {
    model(2, || {
        let value = Arc::new(RwLock::new(0));
        let reader = spawn_with(&value, |value| *value.read());
        let writer = spawn_with(&value, |value| *value.write() += 1);
        *value.write() += 1;
        assert!(reader.join().unwrap() <= 2);
        writer.join().unwrap();
        assert_eq!(*value.try_write().unwrap(), 2);
    });
}

#[test]
fn loom_cancelled_acquirer_loses_no_permit() {
    model(2, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let shared = Arc::clone(&semaphore);
        let (token, greedy) = spawn_cancellable(move || shared.acquire_many(2).map(drop));
        let modest = spawn_with(&semaphore, |semaphore| drop(semaphore.acquire().unwrap()));
        token.cancel(Reason::Explicit);
        semaphore.add_permits(1);
        let _either_way = greedy.join().unwrap();
        modest.join().unwrap();
        assert!(semaphore.try_acquire_many(2).is_some());
        assert_eq!((semaphore.available_permits(), semaphore.waiting()), (2, 0));
    });
}

#[test]
fn loom_condvar_loses_no_notification() {
    model(4, || {
        let pair = Arc::new((Mutex::new(false), Condvar::new()));
        let waiter = spawn_with(&pair, |(ready, changed)| {
            changed
                .wait_while(&mut ready.lock(), |ready| !*ready)
                .unwrap();
        });
        *pair.0.lock() = true;
        pair.1.notify_one();
        waiter.join().unwrap();
    });
}

#[test]
fn loom_channel_delivers_in_order_then_closes() {
    for capacity in [0, 1] {
        model(3, move || {
            let (sender, receiver) = bounded(capacity);
            let producer = spawn(move || (0..2).for_each(|n| sender.send(n).unwrap()));
            assert_eq!([receiver.recv(), receiver.recv()], [Ok(0), Ok(1)]);
            assert_eq!(receiver.recv(), Err(RecvError::Closed));
            producer.join().unwrap();
        });
    }
}

#[test]
fn loom_cancelled_receiver_loses_no_message() {
    model(3, || {
        let (sender, receiver) = bounded(1);
        let shared = receiver.clone();
        let (token, quitter) = spawn_cancellable(move || shared.recv().ok());
        token.cancel(Reason::Explicit);
        sender.send(7).unwrap();
        assert_eq!(
            quitter.join().unwrap().xor(receiver.try_recv().ok()),
            Some(7)
        );
    });
}

#[test]
fn loom_cancelled_sender_keeps_or_sends_its_message() {
    model(3, || {
        let (sender, receiver) = bounded(0);
        let (token, quitter) = spawn_cancellable(move || sender.send(7));
        token.cancel(Reason::Explicit);
        let received = receiver.try_recv().ok();
        let kept = quitter.join().unwrap().err().map(SendError::into_inner);
        assert_eq!(received.xor(kept), Some(7));
    });
}

#[test]
fn loom_crossed_selects_agree_on_one_channel() {
    model(3, || {
        let ((to_left, from_right), (to_right, from_left)) = (bounded(0), bounded(0));
        let _open = (to_left.clone(), from_left.clone());
        let right = spawn(move || {
            let mut message = Some(1);
            let select = Select::new().send(&to_left, &mut message, |_| None);
            select.recv(&from_left, Result::ok).wait().unwrap()
        });
        let mut message = Some(2);
        let select = Select::new().send(&to_right, &mut message, |_| None);
        let left = select.recv(&from_right, Result::ok).wait().unwrap();
        let outcome = (left, right.join().unwrap(), message);
        assert!(
            matches!(outcome, (Some(1), None, Some(2)) | (None, Some(2), None)),
            "{outcome:?}"
        );
    });
}
