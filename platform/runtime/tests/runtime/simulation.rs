//! The test runtime.

use std::sync::Mutex;
use std::time::Duration;

use selvage_runtime::{offload, sync, testing, thread, time};

use crate::support::{assert_has, assert_says, isolated, ms};

fn order(seed: u64) -> Vec<u32> {
    let log = Mutex::new(Vec::new());
    let work = |me| {
        for _ in 0..3 {
            log.lock().unwrap().push(me);
            time::sleep(ms(1)).unwrap();
        }
    };
    let all = || {
        Ok(thread::scope(|scope| {
            (0..8).try_for_each(|me| scope.spawn(move || work(me)).map(drop))
        })?)
    };
    testing::run_seeded(seed, all).unwrap();
    log.into_inner().unwrap()
}

#[test]
fn the_seed_fixes_the_order() {
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn time_is_exact_and_waits_for_offloaded_work() {
    testing::run(|| {
        let start = time::now();
        let timer = thread::spawn(|| time::sleep(Duration::new(86_400, 1)).map(|()| time::now()));
        offload(|| std::thread::sleep(ms(20)))?;
        assert_eq!(time::now(), start);
        assert_eq!(timer.join()?? - start, Duration::new(86_400, 1));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_deadlock_is_an_error_that_says_who_waits_on_what() {
    let report = testing::run_seeded(3, || {
        let (_sender, receiver) = sync::bounded::<()>(1);
        Ok(thread::Builder::new()
            .name("reader")
            .spawn(move || receiver.recv())?
            .join()??)
    });
    let report = report.unwrap_err().to_string();
    assert_has(
        &report,
        &[
            "deadlock with seed 3",
            "\"reader\"",
            "waits on channel",
            "waits on join held by #",
        ],
    );
}

#[test]
fn a_cycle_of_mutexes_is_reported_and_ends_the_process() {
    let output = isolated(&[], || {
        let locks = [sync::Mutex::new(()), sync::Mutex::new(())];
        let both = |first: usize| {
            let _first = locks[first].lock();
            time::sleep(ms(1)).unwrap();
            drop(locks[1 - first].lock());
        };
        let cross = || thread::scope(|scope| scope.spawn(|| both(0)).map(|_| both(1)));
        testing::run(|| Ok(cross()?)).unwrap();
    });
    assert_eq!(output.status.code(), Some(101));
    assert_says(
        &output,
        &["deadlock", "waits on mutex held by #", "did not free"],
    );
}
