//! What the hot path allocates. Timings are in `selvage-measure scopes`.

use selvage_runtime::Runtime;
use selvage_scoped::ScopedValue;
use selvage_structured::Builder;

use crate::support::ms;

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
    let rounds = || {
        for _ in 0..200 {
            round(Builder::new());
            round(Builder::new().name("quote").timeout(ms(60_000)));
        }
    };
    // The count is kept per OS thread, so one carrier's covers the children too.
    let runtime = Runtime::builder().carriers(1).build().unwrap();
    // The carrier's queues grow now and then, but a cost of the scope would show in every batch.
    let batches = || (0..10).map(|_| allocation_counter::measure(rounds).count_total);
    assert_eq!(runtime.run(|| Ok(batches().min())).unwrap(), Some(0));
}
