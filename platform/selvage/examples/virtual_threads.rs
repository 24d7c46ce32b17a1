//! Waiting, limiting, pinning a carrier, and `offload`.
//!
//! `cargo run -p selvage --example virtual_threads`

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use selvage::runtime::Handle;
use selvage::sync::Semaphore;
use selvage::{offload, scope, time};

fn main() -> Result<()> {
    selvage::run(|| {
        // Threads are cheap, so each task gets one. A semaphore, not a pool, limits what is scarce.
        let (permits, inside, most) =
            (Semaphore::new(50), AtomicUsize::new(0), AtomicUsize::new(0));
        scope(|scope| {
            for _ in 0..1000 {
                scope.fork(|| {
                    let _permit = permits.acquire()?;
                    most.fetch_max(inside.fetch_add(1, Relaxed) + 1, Relaxed);
                    time::sleep(Duration::from_millis(10))?;
                    Ok(inside.fetch_sub(1, Relaxed))
                });
            }
            scope.join().map(drop)
        })?;
        println!("1,000 threads behind a semaphore of 50: at most {most:?} in flight");
        ensure!(most.into_inner() <= 50);

        // A call that Selvage does not own blocks the whole carrier, and the watchdog reports it.
        let blocking_call = || std::thread::sleep(Duration::from_millis(500));
        blocking_call();
        let report = Handle::current().recent_pinning().pop();
        println!("{}", report.context("the watchdog saw nothing")?);

        // `offload` makes the same call on an OS thread, and only this thread waits for it.
        Ok(offload(blocking_call)?)
    })
}
