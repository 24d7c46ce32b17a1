//! Parks many threads at once, and reports the time and memory that they take.
//!
//! `cargo run --release -p selvage --example sleepers` sleeps 10,000 threads for 100 ms each.
//! With `-- million` it parks 1,000,000, dumps them, and watches their memory come back.

use std::time::{Duration, Instant};

use anyhow::Context;
use selvage::runtime::Handle;
use selvage::{Runtime, scope, time};

fn main() -> anyhow::Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => selvage::run(ten_thousand),
        Some("million") => Runtime::builder()
            .stack_size(256 << 10)
            .build()?
            .run(million),
        Some(other) => anyhow::bail!("unknown argument {other:?}: give none, or `million`"),
    }
}

fn ten_thousand() -> anyhow::Result<()> {
    let start = Instant::now();
    scope(|scope| {
        for _ in 0..10_000 {
            scope.fork(|| Ok(time::sleep(Duration::from_millis(100))?));
        }
        scope.join().map(drop)
    })?;
    println!(
        "10,000 threads slept 100 ms each in {:.3?}",
        start.elapsed()
    );
    Ok(())
}

fn million() -> anyhow::Result<()> {
    const THREADS: u64 = 1_000_000;
    let before = memory_kib()?;
    scope(|scope| {
        for _ in 0..THREADS {
            scope.fork(|| Ok(time::sleep(Duration::MAX).is_err()));
        }
        while Handle::current().stats().spawned <= THREADS {
            time::sleep(Duration::from_millis(10))?;
        }
        let each = (memory_kib()? - before) as f64 / THREADS as f64;
        println!("{THREADS} threads are parked, at {each:.2} KiB each with page tables");
        anyhow::ensure!(each <= 5.5, "a parked thread costs over 5.5 KiB");
        let start = Instant::now();
        println!(
            "{}dumped in {:.1?}",
            Handle::current().dump(),
            start.elapsed()
        );
        scope.cancel();
        anyhow::ensure!(scope.join().is_err(), "the scope was cancelled");
        Ok(())
    })?;
    let start = Instant::now();
    while memory_kib()?.saturating_sub(before) > 100 << 10 {
        anyhow::ensure!(
            start.elapsed().as_secs() < 120,
            "the memory did not come back"
        );
        time::sleep(Duration::from_millis(100))?;
    }
    println!(
        "under 100 MiB is still held {:.1?} after they ended",
        start.elapsed()
    );
    Ok(())
}

/// Resident memory and page tables.
fn memory_kib() -> anyhow::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |name| {
        let mut words = status.split_whitespace().skip_while(|&word| word != name);
        anyhow::Ok(words.nth(1).context(name)?.parse::<u64>()?)
    };
    Ok(field("VmRSS:")? + field("VmPTE:")?)
}
