//! Waiting, limiting, and calls that block.
//!
//! `cargo run -p selvage --example virtual_threads`

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::runtime::Handle;
use selvage::sync::Semaphore;
use selvage::{scope, time};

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

        // A call that Selvage does not own blocks an OS thread. Its carrier moves to another, so
        // the threads that share the carrier go on, and one of them can end the wait.
        let (mut reader, mut writer) = std::io::pipe()?;
        scope(|scope| {
            scope.fork_named("reader", move || Ok(reader.read_exact(&mut [0])?));
            time::sleep(Duration::from_millis(500))?;
            for report in Handle::current().recent_pinning() {
                println!("{report}");
            }
            writer.write_all(b"x")?;
            scope.join().map(drop)
        })?;
        let hand_offs = Handle::current().stats().hand_offs;
        println!("hand-offs to a spare OS thread: {hand_offs}");
        ensure!(hand_offs > 0);
        Ok(())
    })
}
