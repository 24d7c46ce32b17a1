//! Percentiles, alternating rounds and memory readings, which the benchmarks share.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result};

/// Resident memory and page tables.
pub const FOOTPRINT: &[&str] = &["VmRSS:", "VmPTE:"];
/// The most memory that was ever resident.
pub const PEAK: &[&str] = &["VmHWM:"];

/// Adds up these fields of the status of `process`, which is an id or `self`.
pub fn memory_kib(process: impl Display, fields: &[&str]) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let figure = |field| {
        let mut words = status.split_whitespace().skip_while(|word| word != field);
        let missing = || format!("the process's status has no {field}");
        Ok(words.nth(1).with_context(missing)?.parse::<u64>()?)
    };
    fields.iter().map(figure).sum()
}

/// The time that `percent` of the others are below. 0 gives the least, and 100 the greatest.
pub fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort();
    times[(times.len() * percent / 100).min(times.len() - 1)]
}

/// Times two subjects in turn, so that a noisy machine slows both. Returns the median of each.
pub fn in_turns<T>(
    rounds: u32,
    subjects: &[T; 2],
    time: impl Fn(&T) -> Result<Duration>,
) -> Result<[Duration; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for side in (0..rounds).flat_map(|_| [0, 1]) {
        times[side].push(time(&subjects[side])?);
    }
    Ok(times.map(|mut times| percentile(&mut times, 50)))
}

#[test]
fn percentiles_run_from_the_least_to_the_greatest() {
    let mut times: Vec<_> = (0..200).rev().map(Duration::from_secs).collect();
    let picked = [0, 50, 99, 100].map(|percent| percentile(&mut times, percent).as_secs());
    assert_eq!(picked, [0, 100, 198, 199]);
}
