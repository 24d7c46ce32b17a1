//! loom models of the shipped batcher. A stranded caller or a lost wake-up is a deadlock.

use std::sync::{Arc, Mutex};

use loom::thread::{JoinHandle, spawn};

use super::{BatchError, Batcher};
use crate::cancel::{Reason, Token};
use crate::wait::{self, On};

type Seen = Arc<Mutex<Vec<u32>>>;

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(body);
}

/// Doubles its items and notes them. Its mutex makes two batches at once a failure.
fn doubler() -> (Arc<Batcher<u32, u32>>, Seen) {
    let (seen, alone) = (Seen::default(), crate::sync::Mutex::new(()));
    let noted = seen.clone();
    let batcher = Batcher::new("double", move |items: Vec<u32>| {
        let _alone = alone.try_lock().expect("one batch at a time");
        noted.lock().unwrap().extend(&items);
        items.iter().map(|n| n * 2).collect()
    });
    (Arc::new(batcher), seen)
}

fn call<R: Send + 'static>(
    batcher: &Arc<Batcher<u32, R>>,
    item: u32,
) -> (Token, JoinHandle<Result<R, BatchError>>) {
    let (batcher, token) = (batcher.clone(), Token::new());
    (
        token.clone(),
        spawn(move || token.run(|| batcher.call(item))),
    )
}

fn sorted(seen: &Seen) -> Vec<u32> {
    let mut seen = seen.lock().unwrap().clone();
    seen.sort_unstable();
    seen
}

#[test]
fn loom_each_caller_runs_once_and_gets_its_own_result() {
    model(2, || {
        let (batcher, seen) = doubler();
        let others = [2, 3].map(|item| call(&batcher, item).1);
        assert_eq!(batcher.call(1), Ok(2));
        assert_eq!(others.map(|other| other.join().unwrap()), [Ok(4), Ok(6)]);
        assert_eq!(sorted(&seen), [1, 2, 3]);
    });
}

#[test]
fn loom_a_cancelled_caller_is_withdrawn_or_told_its_result() {
    model(3, || {
        let (batcher, seen) = doubler();
        let (token, quitter) = call(&batcher, 2);
        assert_eq!(batcher.call(1), Ok(2));
        token.cancel(Reason::Explicit);
        match quitter.join().unwrap() {
            Ok(result) => assert_eq!((result, sorted(&seen)), (4, vec![1, 2])),
            Err(BatchError::Cancelled(_)) => assert_eq!(sorted(&seen), [1]),
            Err(error) => panic!("{error}"),
        }
        assert_eq!(batcher.stats().waiting, 0);
    });
}

#[test]
fn loom_a_batch_is_cancelled_once_all_of_its_callers_are() {
    model(2, || {
        let batcher = Arc::new(Batcher::new("endless", |items: Vec<u32>| {
            while wait::park(On::new("cancellation"), None).is_ok() {}
            items
        }));
        let callers = [1, 2].map(|item| call(&batcher, item));
        (callers.iter()).for_each(|(token, _)| token.cancel(Reason::Explicit));
        for ((_, caller), item) in callers.into_iter().zip([1, 2]) {
            match caller.join().unwrap() {
                Ok(result) => assert_eq!(result, item),
                Err(error) => assert!(matches!(error, BatchError::Cancelled(_))),
            }
        }
    });
}

#[test]
fn loom_a_further_turn_strands_no_one() {
    model(2, || {
        let batcher = Arc::new(Batcher::new("echo", |items: Vec<u32>| items).concurrency(2));
        let other = call(&batcher, 2).1;
        let shared = batcher.clone();
        // loom has no clock, so this stands for a caller that is late at any moment.
        let late = spawn(move || shared.overtake());
        assert_eq!(batcher.call(1), Ok(1));
        assert_eq!(other.join().unwrap(), Ok(2));
        late.join().unwrap();
        assert_eq!(batcher.stats().items, 2);
    });
}
