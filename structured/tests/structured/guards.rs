//! The bulkhead, the rate limiter and retry.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use selvage_runtime::cancel::{self, Reason};
use selvage_runtime::time;
use selvage_structured::*;

use crate::support::*;

/// Calls `call` from `callers` threads that arrive 1 ms apart, and returns each one's result and
/// the millisecond at which it had it.
fn arrivals(callers: u64, call: impl Fn(u64) -> Result<()> + Sync) -> Result<Vec<(bool, u128)>> {
    let start = time::now();
    Builder::new().map(0..callers, |n| {
        time::sleep(ms(n))?;
        Ok((call(n).is_ok(), (time::now() - start).as_millis()))
    })
}

#[test]
fn a_bulkhead_admits_its_permits_and_serves_the_rest_in_order() {
    simulate(|| {
        let bulkhead = Bulkhead::new("fraud", 2);
        let ends = arrivals(5, |_| bulkhead.run(|| succeed(10, ())))?;
        assert_eq!(ends, [10, 11, 20, 21, 30].map(|at| (true, at)));
        assert_eq!((bulkhead.in_use(), bulkhead.waiting()), (0, 0));
        Ok(())
    });
}

#[test]
fn a_bulkhead_bounds_the_wait_and_the_queue() {
    simulate(|| {
        let bulkhead = Bulkhead::new("fraud", 1)
            .acquire_timeout(ms(20))
            .max_waiters(2);
        let ends = arrivals(4, |n| {
            assert_eq!(bulkhead.waiting() as u64, n.saturating_sub(1));
            bulkhead.run(|| succeed(100, ()))
        })?;
        assert_eq!(ends, [(true, 100), (false, 21), (false, 22), (false, 3)]);

        let _held = bulkhead.acquire()?;
        assert!(bulkhead.try_acquire().is_none());
        let error = bulkhead.acquire().unwrap_err();
        assert_eq!(error.to_string(), "`fraud` is overloaded");
        assert!(matches!(error, AdmitError::Overloaded(by) if by.name() == "fraud"));
        Ok(())
    });
}

#[test]
fn a_bulkhead_loses_no_permit_to_a_deadline_a_failure_or_a_panic() {
    simulate(|| {
        let bulkhead = Bulkhead::new("fraud", 1);
        let nested = || bulkhead.run(|| bulkhead.run(|| Ok(())));
        assert!(timed_out(&takes(5, || timeout(ms(5), nested))));
        assert!(timed_out(&timeout(ms(0), || bulkhead.run(|| Ok(())))));
        assert_eq!(message(bulkhead.run(|| fail::<()>(1, "down"))), "down");
        let panicking = || bulkhead.run::<()>(|| panic_with(7));
        assert_eq!(panic_of::<u32, _>(panicking), 7);
        assert_eq!((bulkhead.in_use(), bulkhead.waiting()), (0, 0));
        Ok(())
    });
}

#[test]
fn a_rate_limiter_allows_a_burst_then_spaces_callers_in_order() {
    simulate(|| {
        let limiter = RateLimiter::new("emails", 10, ms(1000)).burst(2);
        for _ in 0..2 {
            let starts = arrivals(5, |_| Ok(limiter.acquire()?))?;
            assert_eq!(starts, [0, 1, 100, 200, 300].map(|at| (true, at)));
            assert!(!limiter.try_acquire());
            time::sleep(ms(HOUR))?;
        }
        Ok(())
    });
}

#[test]
fn a_rate_limiter_refuses_callers_whose_turn_is_past_the_longest_wait() {
    simulate(|| {
        let limiter = RateLimiter::new("emails", 1, ms(100)).acquire_timeout(ms(150));
        let ends = arrivals(5, |_| Ok(limiter.acquire()?))?;
        assert_eq!(ends[..2], [(true, 0), (true, 100)]);
        assert_eq!(ends[2..], [(false, 100), (false, 100), (false, 4)]);

        let impatient = RateLimiter::new("emails", 1, ms(100)).acquire_timeout(Duration::ZERO);
        impatient.acquire()?;
        time::sleep(ms(30))?;
        let refused = takes(0, || impatient.acquire());
        assert!(matches!(refused, Err(AdmitError::Overloaded(by)) if by.retry_after() == ms(70)));
        Ok(())
    });
}

#[test]
fn a_cancelled_caller_uses_none_of_the_rate() {
    simulate(|| {
        let limiter = RateLimiter::new("emails", 1, ms(100));
        let ends = arrivals(3, |n| {
            let limit = if n == 1 { 10 } else { HOUR };
            timeout(ms(limit), || Ok(limiter.acquire()?))
        })?;
        assert_eq!(ends, [(true, 0), (false, 11), (true, 100)]);
        Ok(())
    });
}

#[test]
fn guards_refuse_settings_that_could_never_work() {
    assert!(panic_message(|| Bulkhead::new("x", 0)).contains("at least 1"));
    assert!(panic_message(|| RateLimiter::new("x", 0, ms(1))).contains("at least 1"));
    assert!(panic_message(|| RateLimiter::new("x", 1, ms(0))).contains("longer than zero"));
    assert!(panic_message(|| RateLimiter::new("x", 1, ms(1)).burst(0)).contains("at least 1"));
    assert!(panic_message(|| RateLimiter::new("x", 1, Duration::MAX)).contains("100 years"));
    assert!(panic_message(|| Retry::new().attempts(0)).contains("at least 1"));
}

/// The pauses that `retry` makes between calls that all fail.
fn pauses(retry: Retry) -> Vec<Duration> {
    let mut calls = Vec::new();
    let result = retry.run::<()>(|| {
        calls.push(time::now());
        bail!("call {}", calls.len())
    });
    let last = format!("call {}", calls.len());
    assert_eq!(message(result), last, "the last error is returned");
    let pause = time::now() - *calls.last().unwrap();
    assert!(pause.is_zero(), "no pause follows the last call");
    calls.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn retry_doubles_its_backoff_up_to_the_longest_and_jitters_it() {
    simulate(|| {
        let retry = Retry::new().attempts(6).backoff(ms(1000), ms(5000));
        let runs: Vec<_> = (0..20).map(|_| pauses(retry.clone())).collect();
        for run in &runs {
            assert_eq!(run.len(), 5);
            for (pause, backoff) in run.iter().zip([1000, 2000, 4000, 5000, 5000]) {
                assert!((ms(backoff / 2)..=ms(backoff)).contains(pause), "{run:?}");
            }
        }
        assert!(runs.iter().any(|run| *run != runs[0]));
        assert!(pauses(Retry::new().attempts(1)).is_empty());
        Ok(())
    });
}

#[test]
fn retry_gives_up_rather_than_sleep_past_the_deadline() {
    simulate(|| {
        let retry = Retry::new()
            .attempts(u32::MAX)
            .backoff(ms(100), Duration::MAX);
        cancel::with_timeout(ms(1000), || {
            assert!((3..=4).contains(&pauses(retry.clone()).len()));
            assert!(pauses(retry.backoff(Duration::MAX, Duration::MAX)).is_empty());
            Ok(cancel::check()?)
        })
    });
}

#[test]
fn retry_stops_when_it_is_cancelled() {
    simulate(|| {
        let calls = Counter::default();
        let retry = Retry::new().backoff(ms(HOUR), ms(HOUR));
        let doomed = || retry.run(|| Err(anyhow!("call {}", calls.bump())));
        takes(10, || race(doomed, || succeed(10, ())))?;
        assert_eq!(calls.get(), 1);

        scope(|scope| {
            scope.cancel();
            let result = retry.backoff(ms(0), ms(0)).run(|| succeed(1, calls.bump()));
            assert_eq!((reason(&result), calls.get()), (Some(Reason::Explicit), 2));
            Ok(())
        })
    });
}

#[test]
fn retry_stops_at_a_success_or_a_permanent_error() {
    simulate(|| {
        let play = |script: [Result<u16, u16>; 3]| {
            let mut script = script.into_iter();
            Retry::new().run_if(|| script.next().unwrap(), |status| *status == 503)
        };
        assert_eq!(play([Err(503), Ok(200), Ok(201)]), Ok(200));
        assert_eq!(play([Err(503), Err(422), Ok(200)]), Err(422));
        Ok(())
    });
}
