//! The two shapes of background work. Both keep their state in the database, so any replica can
//! carry on where another died.

use std::{iter, num::NonZeroUsize, time::Duration};

use anyhow::Result;
use selvage::{
    cancel,
    structured::{Builder, Bulkhead},
    time,
};

const POLL: Duration = Duration::from_millis(200);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Runs each claimed job on its own thread, `limit` at a time, until cancelled.
///
/// It claims only what it has room for. A backlog waits in the database, and no lease runs out
/// in a queue.
pub(crate) fn run<Job: Send>(
    name: &str,
    limit: NonZeroUsize,
    claim: impl Fn(usize) -> Result<Vec<Job>>,
    work: impl Fn(Job) -> Result<()> + Sync,
) -> Result<()> {
    let bulkhead = Bulkhead::new(name, limit.get()).max_wait(Duration::MAX);
    let work = &work;
    Builder::new().name(name.to_owned()).run(|scope| {
        loop {
            let mut permits = vec![bulkhead.acquire()?];
            permits.extend(iter::from_fn(|| bulkhead.try_acquire()));
            let Some(jobs) = survive(claim(permits.len())) else {
                time::sleep(PAUSE_AFTER_ERROR)?;
                continue;
            };
            let caught_up = jobs.len() < permits.len();
            for (job, permit) in jobs.into_iter().zip(permits) {
                scope.fork(move || {
                    // One job's failure must not cancel the others. Its lease brings it back.
                    survive(work(job));
                    drop(permit);
                    Ok(())
                });
            }
            if caught_up {
                time::sleep(POLL)?;
            }
        }
    })
}

/// Calls `step` with a batch size until it handles less than that, then rests, until cancelled.
pub(crate) fn sweep(rest: Duration, step: impl Fn(u32) -> Result<usize>) -> Result<()> {
    const BATCH: u32 = 200;
    loop {
        match survive(step(BATCH)) {
            Some(handled) if handled == BATCH as usize => cancel::check()?,
            Some(_) => time::sleep(rest.max(POLL))?,
            None => time::sleep(PAUSE_AFTER_ERROR)?,
        }
    }
}

/// The wait after a failed attempt, counting from 1: doubling from `first`, with jitter.
pub(crate) fn backoff(first: Duration, attempt: u32, longest: Duration) -> Duration {
    let doubled = first.saturating_mul(2_u32.saturating_pow(attempt.saturating_sub(1)));
    doubled.min(longest).mul_f64(0.75 + fastrand::f64() / 4.0)
}

/// Logs an error, unless it only reports that the service is stopping.
fn survive<T>(result: Result<T>) -> Option<T> {
    if let (Err(error), Ok(())) = (&result, cancel::check()) {
        tracing::warn!("background work failed and will be repeated: {error:#}");
    }
    result.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_limit() {
        for (attempt, most) in [(1, 4.0), (2, 8.0), (4, 32.0), (5, 60.0), (u32::MAX, 60.0)] {
            let wait = backoff(Duration::from_secs(4), attempt, Duration::from_mins(1));
            assert!((most * 0.75..=most).contains(&wait.as_secs_f64()));
        }
    }
}
