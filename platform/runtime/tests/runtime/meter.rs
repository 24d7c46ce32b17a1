//! Counting processor time.

use std::time::Duration;

use selvage_runtime::lowlevel::{OsThread, meter};
use selvage_runtime::{Runtime, offload, thread};

/// Long enough to lose the carrier.
const WORK: Duration = Duration::from_millis(20);

fn compute(length: Duration) {
    let until = OsThread::current().processor_time() + length;
    while OsThread::current().processor_time() < until {}
}

#[test]
fn a_meter_counts_forks_and_offloaded_calls_once_and_neighbours_never() -> anyhow::Result<()> {
    Runtime::builder().carriers(1).build()?.run(|| {
        let (inner, outer) = meter(|| {
            compute(WORK);
            let neighbour = thread::spawn(|| compute(10 * WORK));
            let ((), inner) = meter(|| {
                thread::scope(|scope| drop(scope.spawn(|| compute(WORK))));
                offload(|| compute(WORK)).unwrap();
                selvage_scoped::unbound(|| {
                    compute(WORK);
                    thread::yield_now();
                });
            });
            neighbour.join().map(|()| inner)
        });
        let inner = inner?;
        assert!((3 * WORK..4 * WORK).contains(&inner), "{inner:?}");
        assert!((4 * WORK..5 * WORK).contains(&outer), "{outer:?}");
        Ok(())
    })
}
