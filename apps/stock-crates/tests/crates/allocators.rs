//! Allocators keep a heap for each thread, and tear it down in a thread-local's destructor.

use std::process::Command;
use std::sync::Barrier;

use stock_crates::ALLOCATORS;

use crate::support::{run, together};

#[test]
fn memory_outlives_its_thread_and_is_freed_by_another() {
    const THREADS: usize = 500;
    let blocks = |mark: usize| [8, 100, 1000, 20_000].map(|size| vec![mark as u8; size]);
    run(|| {
        let mut left = Vec::new();
        for round in 0..3 {
            let (everyone, earlier) = (Barrier::new(THREADS), std::sync::Mutex::new(left));
            left = together(THREADS, |me| {
                let mine = blocks(me + round);
                everyone.wait();
                if let Some((mark, theirs)) = earlier.lock().unwrap().pop() {
                    assert!(theirs == blocks(mark));
                }
                (me + round, mine)
            });
        }
    });
}

#[test]
fn every_other_test_passes_with_each_allocator() {
    for allocator in &ALLOCATORS[1..] {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--skip", "every_other_test_passes_with_each_allocator"])
            .env("ALLOCATOR", allocator)
            .output()
            .unwrap();
        let [report, errors] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
        let passed = output.status.success() && report.contains("freed_by_another ... ok");
        assert!(passed, "{allocator}: {}\n{report}{errors}", output.status);
    }
}

#[test]
fn the_measuring_program_runs() {
    let mut crowd = Command::new(env!("CARGO_BIN_EXE_crowd"));
    let output = crowd.arg("--quick").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
