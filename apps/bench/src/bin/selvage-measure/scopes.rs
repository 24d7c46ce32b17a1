//! Reading a scoped value, and forking, under more and more bindings.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use selvage::{ScopedValue, scope};

static OUTERMOST: ScopedValue<u64> = ScopedValue::new();
static OTHERS: [ScopedValue<u64>; 15] = [const { ScopedValue::new() }; 15];

/// A debug build only shows that the measurements run.
const ROUNDS: u32 = if cfg!(debug_assertions) { 100 } else { 200_000 };

/// The fastest of five runs, in nanoseconds for each call.
fn nanos(calls: u32, call: impl Fn() -> Result<u64>) -> Result<f64> {
    let mut best = f64::MAX;
    for _ in 0..5 {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(call()?);
        }
        best = best.min(start.elapsed().as_secs_f64() * 1e9 / f64::from(calls));
    }
    Ok(best)
}

fn fork_three() -> Result<u64> {
    scope(|scope| {
        let forks = [1, 2, 3].map(|n| scope.fork(move || Ok(n)));
        let joined = scope.join()?;
        Ok(forks.into_iter().map(|fork| joined.take(fork)).sum())
    })
}

/// Runs `f` inside `count` more bindings.
fn under(count: usize, f: &dyn Fn() -> Result<()>) -> Result<()> {
    match count {
        0 => f(),
        _ => OTHERS[count % OTHERS.len()].bind(0, || under(count - 1, f)),
    }
}

fn report(bindings: usize) -> Result<()> {
    let key = || black_box(&OUTERMOST);
    let read = nanos(100 * ROUNDS, || Ok(key().get()))?;
    let bind = nanos(10 * ROUNDS, || Ok(key().bind(1, || black_box(1))))?;
    let fork = nanos(ROUNDS, fork_three)?;
    println!("{bindings:>8} {read:>17.1} {bind:>9.1} {fork:>26.1}");
    Ok(())
}

pub(super) fn measure() -> Result<()> {
    println!("bindings  read outermost ns   bind ns  open, fork 3 and join ns");
    for bindings in [1, 4, 16, 64, 256] {
        OUTERMOST.bind(7, || under(bindings - 1, &|| report(bindings)))?;
    }
    Ok(())
}
