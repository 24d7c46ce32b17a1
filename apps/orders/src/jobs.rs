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
/// A database that vanishes sends no reset, so each piece of work on it needs a deadline.
const DATABASE_TIME: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Runs each claimed job on its own thread, `limit` at a time, until cancelled. A job makes one
/// outside call, which takes at most `call_time`.
///
/// It claims only what it has room for. A backlog waits in the database, and no lease runs out
/// in a queue.
pub(crate) fn run<Job: Send>(
    name: &str,
    limit: NonZeroUsize,
    call_time: Duration,
    claim: impl Fn(usize) -> Result<Vec<Job>>,
    work: impl Fn(Job) -> Result<()> + Sync,
) -> Result<()> {
    let bulkhead = Bulkhead::new(name, limit.get()).acquire_timeout(Duration::MAX);
    let work = &work;
    Builder::new().name(name.to_owned()).run(|scope| {
        loop {
            let mut permits = vec![bulkhead.acquire()?];
            permits.extend(iter::from_fn(|| bulkhead.try_acquire()));
            let Some(jobs) = attempt(DATABASE_TIME, || claim(permits.len())) else {
                time::sleep(PAUSE_AFTER_ERROR)?;
                continue;
            };
            let caught_up = jobs.len() < permits.len();
            for (job, permit) in jobs.into_iter().zip(permits) {
                scope.fork(move || {
                    // One job's failure must not cancel the others. Its lease brings it back.
                    attempt(call_time.saturating_add(DATABASE_TIME), || work(job));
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
        match attempt(DATABASE_TIME, || step(BATCH)) {
            Some(handled) if handled == BATCH as usize => cancel::check()?,
            Some(_) => time::sleep(rest.max(POLL))?,
            None => time::sleep(PAUSE_AFTER_ERROR)?,
        }
    }
}

/// The wait after a failed attempt, counting from 1: doubling from `first`, with jitter.
pub(crate) fn backoff(first: Duration, attempt: u32, longest: Duration) -> Duration {
    let backoff = time::Backoff::new(first, longest).jitter(0.25);
    backoff.delay(attempt)
}

/// Gives `work` a deadline, and logs its error unless that only says that the service is stopping.
fn attempt<T>(limit: Duration, work: impl FnOnce() -> Result<T>) -> Option<T> {
    let result = cancel::with_timeout(limit, work);
    if let (Err(error), Ok(())) = (&result, cancel::check()) {
        tracing::warn!("background work failed and will be repeated: {error:#}");
    }
    result.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_outlive_a_database_that_never_answers() {
        use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

        // Returns how many calls began in time for three.
        let calls = |worker: fn(&(dyn Fn() -> Result<()> + Sync)) -> Result<()>| {
            let calls = AtomicUsize::new(0);
            let hang = || {
                calls.fetch_add(1, Relaxed);
                Ok(time::sleep(Duration::MAX)?)
            };
            let stopped =
                selvage::testing::run(|| cancel::with_timeout(3 * DATABASE_TIME, || worker(&hang)));
            assert!(stopped.is_err());
            calls.into_inner()
        };
        const ONE: NonZeroUsize = NonZeroUsize::MIN;
        let sweeps = calls(|hang| sweep(POLL, |_| hang().map(|()| 0)));
        let claims = calls(|hang| run("claims", ONE, POLL, |_| hang().map(|()| vec![()]), Ok));
        let jobs = calls(|hang| run("jobs", ONE, POLL, |_| Ok(vec![()]), |()| hang()));
        assert_eq!([sweeps, claims, jobs], [3; 3]);
    }
}
