//! What the hot path allocates. Timings are in `selvage-measure scopes`.
//!
//! The count covers the whole process, so this test has a binary to itself.

use std::alloc::System;
use std::time::Duration;

use selvage_runtime::Runtime;
use selvage_scoped::ScopedValue;
use selvage_structured::Builder;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn binding_opening_forking_three_and_joining_allocate_nothing_when_warm() {
    static ID: ScopedValue<u64> = ScopedValue::new();
    let round = |builder: Builder| {
        let sum = ID.bind(3, || {
            builder.run(|scope| {
                let forks = [
                    scope.fork(|| Ok(1)),
                    scope.fork(|| Ok(2)),
                    scope.fork(|| Ok(ID.get())),
                ];
                let joined = scope.join()?;
                Ok(forks.into_iter().map(|fork| joined.take(fork)).sum::<u64>())
            })
        });
        assert_eq!(sum.unwrap(), 6);
    };
    let allocations = |_| {
        let region = Region::new(ALLOCATOR);
        for _ in 0..5 {
            round(Builder::new());
            round(Builder::new().name("quote").timeout(Duration::from_mins(1)));
        }
        let change = region.change();
        change.allocations + change.reallocations
    };
    let runtime = Runtime::builder().carriers(1).build().unwrap();
    // Queues grow and the monitor allocates now and then, but a scope's cost would be in every batch.
    let batches = || (0..400).map(allocations);
    assert_eq!(runtime.run(|| Ok(batches().min())).unwrap(), Some(0));
}
