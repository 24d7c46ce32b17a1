//! Times a contended mutex and a pair of channels.
//!
//! `cargo run --release -p selvage --no-default-features --example contention`

use std::time::Instant;

use anyhow::{Result, ensure};
use selvage::sync::{Mutex, bounded};
use selvage::thread;

const LOCKERS: u64 = 1_000;
const INCREMENTS: u64 = 5_000;
const ROUND_TRIPS: u64 = 2_000_000;

/// Many threads increment one counter as fast as they can.
fn mutex() -> Result<u64> {
    let counter = Mutex::new(0);
    let increment = || (0..INCREMENTS).for_each(|_| *counter.lock() += 1);
    thread::scope(|scope| (0..LOCKERS).try_for_each(|_| scope.spawn(increment).map(drop)))?;
    Ok(counter.into_inner())
}

/// Two threads pass a counter back and forth through channels that hold one message.
fn ping_pong() -> Result<u64> {
    let ((ping, pings), (pong, pongs)) = (bounded(1), bounded(1));
    thread::scope(|scope| {
        scope.spawn(move || pings.iter().try_for_each(|ball| pong.send(ball + 1)))?;
        let server = scope.spawn(move || {
            (0..ROUND_TRIPS).try_fold(0, |ball, _| {
                ping.send(ball)?;
                Ok(pongs.recv()?)
            })
        })?;
        server.join()?
    })
}

fn measure(name: &str, operations: u64, workload: fn() -> Result<u64>) -> Result<()> {
    let start = Instant::now();
    let counted = workload()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(counted == operations, "{name} counted {counted}");
    let each = seconds * 1e9 / operations as f64;
    println!("{name}: {operations} in {seconds:.3} s, {each:.1} ns each");
    Ok(())
}

fn main() -> Result<()> {
    selvage::run(|| {
        measure("mutex", LOCKERS * INCREMENTS, mutex)?;
        measure("ping-pong", ROUND_TRIPS, ping_pong)
    })
}
