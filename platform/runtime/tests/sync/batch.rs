//! `Batcher`, in virtual time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use selvage_runtime::batch::{BatchError, Batcher};
use selvage_runtime::cancel::{self, Cancelled, Reason, Token};
use selvage_runtime::{Runtime, thread, time};
use selvage_scoped::ScopedValue;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

use crate::{ms, simulate, sleep, while_cancelled};

type Doubler = Batcher<u64, Result<u64, Cancelled>>;
type Batches = Arc<Mutex<Vec<Vec<u64>>>>;

/// Takes 10 ms to double a batch, and notes its items.
fn doubler() -> (Doubler, Batches) {
    let batches = Batches::default();
    let noted = batches.clone();
    let batcher = Batcher::new("double", move |items: Vec<u64>| {
        noted.lock().unwrap().push(items.clone());
        assert!(!items.contains(&13), "unlucky");
        let slept = time::sleep(ms(10));
        items.iter().map(|n| slept.map(|()| n * 2)).collect()
    });
    (batcher, batches)
}

/// Runs `call` for each number on a thread of its own, that many milliseconds from now.
fn at<T: Send>(times: &[u64], call: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let call = &call;
    thread::scope(|scope| {
        let spawn = |&n| scope.spawn(move || (sleep(n), call(n)).1).unwrap();
        let threads: Vec<_> = times.iter().map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_ran(batches: &Batches, expected: &[&[u64]]) {
    assert_eq!(*batches.lock().unwrap(), expected);
}

#[test]
fn a_batch_is_whatever_arrived_during_the_last_and_waits_for_no_timer() {
    simulate(|| {
        let ((batcher, batches), start) = (doubler(), time::now());
        let ends = at(&[1, 2, 3, 12, 50], |n| {
            assert_eq!(batcher.call(n), Ok(Ok(n * 2)));
            (time::now() - start).as_millis()
        });
        assert_eq!(ends, [11, 21, 21, 31, 60]);
        assert_ran(&batches, &[&[1], &[2, 3], &[12], &[50]]);
        let stats = batcher.stats();
        let counts = (stats.batches, stats.items, stats.waiting, stats.running);
        assert_eq!(counts, (4, 5, 0, 0));
        Ok(())
    });
}

#[test]
fn batches_keep_to_their_size() {
    simulate(|| {
        let (batcher, batches) = doubler();
        let batcher = batcher.max_batch(2);
        at(&[1, 2, 3, 4], |n| batcher.call(n).unwrap());
        assert_ran(&batches, &[&[1], &[2, 3], &[4]]);
        Ok(())
    });
}

#[test]
fn a_late_caller_overtakes_a_stuck_batch_within_the_limit() {
    simulate(|| {
        let start = time::now();
        let batcher = Batcher::new("slow", move |items: Vec<u64>| {
            let left = (time::now() - start).as_millis();
            sleep(if items == [1] { 1000 } else { 30 });
            vec![left; items.len()]
        });
        let batcher = batcher.concurrency(2).max_batch(2);
        let left = at(&[1, 2, 3, 4, 20, 21, 200], |n| batcher.call(n).unwrap());
        assert_eq!(left, [1, 12, 12, 42, 42, 72, 210]);
        Ok(())
    });
}

#[test]
fn a_full_queue_and_a_long_wait_are_refused_and_never_run() {
    simulate(|| {
        let (batcher, batches) = doubler();
        let batcher = batcher.max_waiters(2).max_wait(ms(7));
        let answers = at(&[1, 2, 5, 6], |n| batcher.call(n));
        let (late, full) = (BatchError::TimedOut, BatchError::Overloaded);
        let name = || "double".into();
        let expected = [Ok(Ok(2)), Err(late(name())), Ok(Ok(10)), Err(full(name()))];
        assert_eq!(answers, expected);
        assert_ran(&batches, &[&[1], &[5]]);
        assert_eq!(batcher.stats().rejected, 2);
        Ok(())
    });
}

#[test]
fn a_deadline_withdraws_a_caller_only_until_its_batch_leaves() {
    simulate(|| {
        let ((batcher, batches), start) = (doubler(), time::now());
        let answers = at(&[1, 2, 3, 4], |n| {
            let limit = ms([100, 5, 12, 100][n as usize - 1]);
            let answer = cancel::with_timeout(limit, || batcher.call(n));
            (answer, (time::now() - start).as_millis())
        });
        let withdrawn = Err(Cancelled::new(Reason::Deadline).into());
        let told = [(Ok(Ok(6)), 21), (Ok(Ok(8)), 21)];
        assert_eq!(answers[1], (withdrawn, 7));
        assert_eq!(answers[2..], told);
        assert_ran(&batches, &[&[1], &[3, 4]]);
        assert!(while_cancelled(|| batcher.call(5)).is_err());
        Ok(())
    });
}

#[test]
fn a_caller_that_has_not_yet_woken_to_its_cancellation_is_withdrawn() {
    simulate(|| {
        let token = Token::new();
        let canceller = token.clone();
        let batcher = Batcher::new("first", move |items: Vec<u64>| {
            assert!(!items.contains(&2));
            sleep(10);
            canceller.cancel(Reason::Explicit);
            items
        });
        let answers = at(&[1, 2, 3], |n| match n {
            2 => token.run(|| batcher.call(n)),
            _ => batcher.call(n),
        });
        let withdrawn = Err(Cancelled::new(Reason::Explicit).into());
        assert_eq!(answers, [Ok(1), withdrawn, Ok(3)]);
        Ok(())
    });
}

#[test]
fn a_scope_that_the_caller_has_joined_neither_cancels_nor_shields_it() {
    simulate(|| {
        let (batcher, _) = doubler();
        let answers = at(&[1, 2], |n| {
            thread::scope(|scope| {
                scope.cancel(Reason::Explicit);
                scope.join().unwrap();
                batcher.call(n)
            })
        });
        assert_eq!(answers, [Ok(Ok(2)), Ok(Ok(4))]);

        let token = Token::new();
        let seen = token.run(|| {
            thread::scope(|scope| {
                scope.join().unwrap();
                cancel::watch(|watch| (token.cancel(Reason::Shutdown), watch.cancelled()).1)
            })
        });
        assert_eq!(seen, Some(Cancelled::new(Reason::Shutdown)));
        Ok(())
    });
}

#[test]
fn a_batch_has_the_latest_deadline_and_ends_with_its_last_caller() {
    simulate(|| {
        let start = time::now();
        let batcher = Batcher::new("endless", move |items: Vec<u64>| {
            let left = cancel::deadline().map(|deadline| (deadline - start).as_millis());
            let reason = time::sleep(Duration::MAX).unwrap_err().reason();
            vec![(left, reason, (time::now() - start).as_millis()); items.len()]
        });
        let limited = |n| cancel::with_timeout(ms(10 * n), || batcher.call(n).unwrap());
        let [alone, shared] = [11, 33].map(|end| (Some(end), Reason::Deadline, end));
        assert_eq!(at(&[1, 2, 3], limited), [alone, shared, shared]);

        let tokens = [(); 3].map(|()| Token::new());
        let answers = at(&[0, 1, 2, 10, 20, 30], |n| match n {
            0..3 => tokens[n as usize].run(|| batcher.call(n).ok()),
            _ => {
                tokens[n as usize / 10 - 1].cancel(Reason::Shutdown);
                None
            }
        });
        let [alone, shared] = [43, 63].map(|end| Some((None, Reason::Shutdown, end)));
        assert_eq!(answers[..3], [alone, shared, shared]);
        Ok(())
    });
}

#[test]
fn a_panic_ends_its_own_batch_and_no_other() {
    simulate(|| {
        let (batcher, _) = doubler();
        let answers = at(&[5, 6, 13, 16], |n| batcher.call(n));
        let panicked = Err(BatchError::Panicked("unlucky".into()));
        assert_eq!(
            answers,
            [Ok(Ok(10)), panicked.clone(), panicked, Ok(Ok(32))]
        );
        assert!(catch_unwind(AssertUnwindSafe(|| batcher.call(13))).is_err());
        assert_eq!(batcher.call(1), Ok(Ok(2)));

        let short = Batcher::new("short", |_: Vec<u64>| Vec::<u64>::new());
        assert!(catch_unwind(AssertUnwindSafe(|| short.call(1))).is_err());
        Ok(())
    });
}

#[test]
fn no_batch_sees_a_callers_scoped_values() {
    static USER: ScopedValue<u64> = ScopedValue::new();
    simulate(|| {
        let batcher = Batcher::new("spy", |items: Vec<u64>| {
            sleep(10);
            vec![USER.is_bound(); items.len()]
        });
        let call = |n| USER.bind(n, || (batcher.call(n).unwrap(), USER.get()));
        assert_eq!(at(&[1, 2, 3], call), [(false, 1), (false, 2), (false, 3)]);
        Ok(())
    });
}

/// Notes each span's link to another, by their names.
struct Links(Arc<Mutex<Vec<[&'static str; 2]>>>);

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Links {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        assert!(span.metadata().name() != "batch" || span.is_root());
    }

    fn on_follows_from(&self, span: &Id, follows: &Id, context: Context<'_, S>) {
        let names = [span, follows].map(|id| context.span(id).unwrap().name());
        self.0.lock().unwrap().push(names);
    }
}

#[test]
fn traces_and_dumps_lead_from_a_caller_to_its_batch() -> anyhow::Result<()> {
    let links = Arc::default();
    let subscriber = Registry::default().with(Links(Arc::clone(&links)));
    selvage_runtime::lowlevel::set_global_subscriber(subscriber)?;
    let runtime = Runtime::builder().carriers(2).build()?;
    let (open, gate) = selvage_runtime::sync::unbounded();
    let batcher = Batcher::new("gated", move |items: Vec<u64>| {
        gate.recv().unwrap();
        items
    });
    let until = |running, waiting, batches| loop {
        let stats = batcher.stats();
        if (stats.running, stats.waiting, stats.batches) == (running, waiting, batches) {
            break;
        }
        sleep(1);
    };
    runtime.run(|| {
        thread::scope(|scope| {
            scope.spawn(|| batcher.call(0))?;
            until(1, 0, 1);
            for _ in 0..2 {
                scope.spawn(|| tracing::info_span!("buyer").in_scope(|| batcher.call(1)))?;
            }
            until(1, 2, 1);
            open.send(())?;
            until(1, 0, 2);
            let dump = selvage_runtime::lowlevel::Handle::current()
                .dump()
                .to_string();
            open.send(())?;
            assert!(dump.contains("batch gated"), "{dump}");
            Ok(())
        })
    })?;
    assert_eq!(*links.lock().unwrap(), [["batch", "buyer"]; 2]);
    Ok(())
}

#[test]
fn every_item_runs_once_or_is_withdrawn_on_real_carriers() -> anyhow::Result<()> {
    let ran = Arc::new(Mutex::new(Vec::new()));
    let noted = ran.clone();
    let batcher = Batcher::new("stress", move |items: Vec<Arc<u64>>| {
        noted.lock().unwrap().extend(items.iter().map(|n| **n));
        thread::yield_now();
        items
    });
    let batcher = batcher.concurrency(2).max_batch(7).max_wait(Duration::MAX);
    let caller = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let answered = |n: &u64| {
            let (item, limit) = (Arc::new(*n), Duration::from_micros(random.u64(..200)));
            let answer = cancel::with_timeout(limit, || batcher.call(item.clone()));
            answer.is_ok_and(|own| Arc::ptr_eq(&own, &item))
        };
        Vec::from_iter((seed * 500..seed * 500 + 500).filter(answered))
    };
    let runtime = Runtime::builder().carriers(2).build()?;
    let answered = runtime.run(|| Ok(at(&Vec::from_iter(0..24), caller).concat()))?;
    ran.lock().unwrap().sort_unstable();
    assert!(!answered.is_empty() && *ran.lock().unwrap() == answered);
    Ok(())
}
