//! Real carriers and OS threads together, with timeouts and deadlines short enough to race.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use selvage_runtime::sync::{Mutex, RwLock, Select, Semaphore, bounded};
use selvage_runtime::{Runtime, cancel, thread};

const VIRTUAL: u64 = 12;
const OS: u64 = 2;
const ROUNDS: u64 = 400;

/// Runs `work` on virtual and OS threads at once, giving each its number and a seeded generator.
fn crowd(work: impl Fn(u64, &mut Rng) + Sync) {
    let worker = &|number| work(number, &mut Rng::with_seed(number));
    std::thread::scope(|os| {
        for number in VIRTUAL..VIRTUAL + OS {
            os.spawn(move || worker(number));
        }
        let runtime = Runtime::builder().carriers(2).build().unwrap();
        let mut spread = thread::Builder::new();
        spread = spread.spread();
        let all = || {
            thread::scope(|scope| {
                (0..VIRTUAL)
                    .try_for_each(|n| spread.spawn_scoped(scope, move || worker(n)).map(drop))
            })
        };
        runtime.run(|| Ok(all()?)).unwrap();
    });
}

fn brief(rng: &mut Rng) -> Duration {
    Duration::from_micros(rng.u64(..200))
}

fn dawdle(rng: &mut Rng) {
    if rng.u8(..8) == 0 {
        thread::yield_now();
    }
}

#[test]
fn mutex_loses_no_update() {
    let (count, expected) = (Mutex::new(0), AtomicUsize::new(0));
    crowd(|_, rng| {
        for _ in 0..ROUNDS * 5 {
            let guard = match rng.u8(..4) {
                0 => Some(count.lock()),
                1 => count.try_lock(),
                2 => count.lock_timeout(brief(rng)).ok(),
                _ => cancel::with_timeout(brief(rng), || count.lock_cancellable()).ok(),
            };
            if let Some(mut guard) = guard {
                let seen = *guard;
                dawdle(rng);
                *guard = seen + 1;
                expected.fetch_add(1, Relaxed);
            }
        }
    });
    assert_eq!(*count.try_lock().unwrap(), expected.into_inner());
}

#[test]
fn rwlock_never_shows_half_a_write() {
    let pair = RwLock::new((0, 0));
    crowd(|_, rng| {
        for _ in 0..ROUNDS {
            if rng.bool() {
                let pair = pair.read();
                dawdle(rng);
                assert_eq!(pair.0, pair.1);
            } else if let Ok(mut pair) = pair.write_timeout(brief(rng)) {
                pair.0 += 1;
                dawdle(rng);
                pair.1 += 1;
            }
        }
    });
    assert!(pair.try_write().is_some());
}

#[test]
fn semaphore_neither_loses_nor_invents_permits() {
    let (semaphore, held) = (Semaphore::new(3), AtomicUsize::new(0));
    crowd(|_, rng| {
        for _ in 0..ROUNDS {
            let wanted = rng.usize(1..=3);
            if let Ok(_permit) = cancel::with_timeout(brief(rng), || semaphore.acquire_many(wanted))
            {
                assert!(held.fetch_add(wanted, Relaxed) + wanted <= 3);
                dawdle(rng);
                held.fetch_sub(wanted, Relaxed);
            }
        }
    });
    assert!(semaphore.try_acquire_many(3).is_some());
    assert_eq!(semaphore.available_permits(), 3);
}

#[test]
fn every_message_ends_up_in_exactly_one_place() {
    let [(to_a, a), (to_b, b)] = [bounded(0), bounded(2)];
    let (seen, received) = (Mutex::new(Vec::new()), AtomicUsize::new(0));
    crowd(|number, rng| {
        for round in 0..ROUNDS {
            let id = Box::new(number * ROUNDS + round);
            let ((sender, receiver), limit) = (
                if rng.bool() { (&to_a, &b) } else { (&to_b, &a) },
                brief(rng),
            );
            let (kept, got) = match rng.u8(..4) {
                0 => (
                    sender
                        .send_timeout(id, limit)
                        .err()
                        .map(|error| error.into_inner()),
                    None,
                ),
                1 => (
                    Some(id),
                    cancel::with_timeout(limit, || receiver.recv()).ok(),
                ),
                _ => {
                    let mut message = Some(id);
                    let select = Select::new().send(sender, &mut message, |_| None);
                    let got = select
                        .recv(&a, Result::ok)
                        .recv(&b, Result::ok)
                        .wait_timeout(limit);
                    (message, got.ok().flatten())
                }
            };
            received.fetch_add(got.iter().len(), Relaxed);
            seen.lock().extend(kept.into_iter().chain(got));
        }
    });
    let mut seen = seen.into_inner();
    seen.extend(b.try_iter());
    seen.sort();
    assert!(
        seen.into_iter()
            .map(|id| *id)
            .eq(0..(VIRTUAL + OS) * ROUNDS)
    );
    assert!(received.into_inner() > 0);
}
