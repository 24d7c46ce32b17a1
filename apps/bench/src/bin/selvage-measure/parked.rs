//! The memory of many parked threads, the time to dump them, and how soon the memory comes back.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvage::runtime::Handle;
use selvage::{Runtime, scope, time};
use selvage_bench::figures::{FOOTPRINT, memory_kib};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many threads to park.
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    threads: u64,
    /// The size of each stack. A runtime's own default is 1024.
    #[arg(long, default_value_t = 256)]
    stack_kib: u32,
}

pub(super) fn measure(options: &Options) -> Result<()> {
    let runtime = Runtime::builder().stack_size((options.stack_kib as usize) << 10);
    // Page tables take 8 bytes for each 4 KiB of a stack, used or not.
    let limit_kib = 10.0 + f64::from(options.stack_kib) / 512.0;
    runtime.build()?.run(|| park(options.threads, limit_kib))
}

fn park(threads: u64, limit_kib: f64) -> Result<()> {
    let footprint = || memory_kib("self", FOOTPRINT);
    let before = footprint()?;
    scope(|scope| {
        for _ in 0..threads {
            scope.fork(|| Ok(time::sleep(Duration::MAX).is_err()));
        }
        while Handle::current().stats().spawned <= threads {
            time::sleep(Duration::from_millis(10))?;
        }
        let each = (footprint()? - before) as f64 / threads as f64;
        println!("{threads} threads are parked, at {each:.2} KiB each with page tables");
        ensure!(
            each <= limit_kib,
            "a parked thread costs over {limit_kib} KiB"
        );
        let start = Instant::now();
        println!(
            "{}dumped in {:.1?}",
            Handle::current().dump(),
            start.elapsed()
        );
        scope.cancel();
        ensure!(scope.join().is_err(), "the scope was cancelled");
        Ok(())
    })?;
    let start = Instant::now();
    while footprint()?.saturating_sub(before) > 100 << 10 {
        ensure!(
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
