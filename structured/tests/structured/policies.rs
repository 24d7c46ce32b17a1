//! The six policies, and which error a scope reports.

use std::sync::Mutex;

use anyhow::Result;
use selvage_runtime::cancel::{self, Reason};
use selvage_runtime::thread::{self, ThreadId};
use selvage_runtime::{Cancelled, time};
use selvage_structured::*;

use crate::support::*;

/// A child: how long it sleeps, and what it then returns.
type Script = (u64, Result<u32, &'static str>);

/// Runs one child for each script, with a timeout of 100 ms.
fn play<P: Policy<u32>>(policy: P, scripts: &[Script]) -> Result<P::Output> {
    within(100).run_with(policy, |scope| {
        for &(millis, end) in scripts {
            scope.fork(move || succeed(millis, end)?.map_err(anyhow::Error::msg));
        }
        scope.join()
    })
}

fn show(outcomes: Vec<impl Into<Outcome<u32>>>) -> Vec<String> {
    let show = |outcome| match outcome {
        Outcome::Succeeded(value) => format!("{value}"),
        Outcome::Failed(error) => format!("{error}"),
        Outcome::Unavailable => "-".to_owned(),
    };
    outcomes.into_iter().map(Into::into).map(show).collect()
}

#[test]
fn all_succeed_gives_each_handles_value_of_any_type() {
    simulate(|| {
        let values = takes(20, || {
            scope(|scope| {
                let a = scope.fork(|| succeed(20, 1));
                let b = scope.fork(|| succeed(10, "two"));
                let joined = scope.join()?;
                Ok((joined.take(b), joined.take(a)))
            })
        })?;
        assert_eq!(values, ("two", 1));
        Ok(())
    });
}

#[test]
fn all_succeed_cancels_on_the_first_failure_and_never_reports_a_siblings_cancellation() {
    simulate(|| {
        let result = takes(10, || {
            scope(|scope| {
                scope.fork(|| succeed(HOUR, ()));
                scope.fork(|| fail::<()>(20, "second"));
                scope.fork(|| fail::<()>(10, "first"));
                scope.join_unit()
            })
        });
        assert_eq!(message(result), "first");
        Ok(())
    });
}

#[test]
fn the_first_failure_is_reported_even_if_the_owner_leaves_on_its_own_cancellation() {
    simulate(|| {
        let result = scope(|scope| {
            scope.fork(|| fail::<()>(10, "child"));
            time::sleep(ms(HOUR))?;
            scope.join_unit()
        });
        assert_eq!(message(result), "child");
        let result = scope_with(Collect, |scope| {
            scope.fork(|| fail::<()>(10, "child"));
            time::sleep(ms(HOUR))?;
            scope.join()
        });
        assert_eq!(message(result), "child");
        Ok(())
    });
}

#[test]
fn collect_gives_values_in_fork_order_or_cancels_on_the_first_failure() {
    simulate(|| {
        let scripts = [(30, Ok(1)), (10, Ok(2)), (20, Ok(3))];
        assert_eq!(play(Collect, &scripts)?, [1, 2, 3]);
        let scripts = [
            (50, Ok(1)),
            (20, Err("second")),
            (10, Err("first")),
            (5, Ok(2)),
        ];
        assert_eq!(message(takes(10, || play(Collect, &scripts))), "first");
        Ok(())
    });
}

#[test]
fn first_success_skips_failures_and_cancels_the_rest_or_gives_the_first_error() {
    simulate(|| {
        let scripts = [(50, Ok(1)), (5, Err("down")), (20, Ok(2))];
        assert_eq!(takes(20, || play(FirstSuccess, &scripts))?, 2);
        let scripts = [(20, Err("second")), (10, Err("first"))];
        assert_eq!(message(takes(20, || play(FirstSuccess, &scripts))), "first");
        Ok(())
    });
}

#[test]
fn an_owner_that_leaves_on_a_winners_cancellation_is_told_to_join() {
    simulate(|| {
        let hedge = |on_cancellation: fn(Result<()>) -> Result<()>| {
            scope_with(FirstSuccess, |scope| {
                scope.fork(|| succeed(10, 1));
                on_cancellation(succeed(50, ()))?;
                scope.fork(|| Ok(2));
                scope.join()
            })
        };
        assert!(message(hedge(|cancelled| cancelled)).contains("go on to `scope.join()`"));
        assert_eq!(message(hedge(|_| anyhow::bail!("own"))), "own");
        assert_eq!(hedge(|_| Ok(()))?, 1);
        Ok(())
    });
}

#[test]
fn await_all_never_cancels_and_gives_every_outcome() {
    simulate(|| {
        let scripts = [(50, Ok(1)), (5, Err("down")), (20, Ok(2))];
        let results = takes(50, || play(AwaitAll, &scripts))?;
        assert_eq!(show(results), ["1", "down", "2"]);
        Ok(())
    });
}

#[test]
fn until_cancels_when_the_predicate_holds_and_gives_every_outcome() {
    simulate(|| {
        let big = Until::new(|result| matches!(result, Ok(10..)));
        let scripts = [(50, Ok(99)), (5, Err("down")), (10, Ok(1)), (20, Ok(10))];
        let outcomes = takes(20, || play(big, &scripts))?;
        assert_eq!(show(outcomes), ["-", "down", "1", "10"]);
        Ok(())
    });
}

#[test]
fn at_a_timeout_until_gives_every_outcome_and_the_other_policies_fail() {
    simulate(|| {
        let scripts = [(10, Ok(1)), (HOUR, Ok(2))];
        let outcomes = takes(100, || play(Until::new(|_| false), &scripts))?;
        assert_eq!(show(outcomes), ["1", "-"]);
        assert!(timed_out(&play(Collect, &scripts)));
        assert!(timed_out(&play(AwaitAll, &scripts)));
        let scripts = [(10, Err("down")), (HOUR, Ok(2))];
        assert!(timed_out(&play(FirstSuccess, &scripts)));
        Ok(())
    });
}

#[test]
fn with_no_children_each_policy_gives_its_own_answer() {
    simulate(|| {
        scope(|scope| scope.join_unit())?;
        assert!(play(Collect, &[])?.is_empty());
        let error = play(FirstSuccess, &[]).unwrap_err().downcast()?;
        assert!(matches!(error, ScopeError::NoChildren));
        assert!(play(AwaitAll, &[])?.is_empty());
        assert!(play(Until::new(|_| true), &[])?.is_empty());
        assert_eq!(play(Custom::new(&Calls::default()), &[])?, 0);
        Ok(())
    });
}

type Calls = Mutex<Vec<(String, ThreadId)>>;

/// Allows three forks, stops at a zero, and sums what it has, even at a timeout.
struct Custom<'a> {
    calls: &'a Calls,
    sum: u32,
}

impl<'a> Custom<'a> {
    fn new(calls: &'a Calls) -> Self {
        Self { calls, sum: 0 }
    }

    fn note(&self, call: String) {
        let thread = thread::current().id();
        self.calls.lock().unwrap().push((call, thread));
    }
}

impl Policy<u32> for Custom<'_> {
    type Output = u32;

    fn on_fork(&mut self, index: usize) -> Flow {
        self.note(format!("fork {index}"));
        match index {
            ..3 => Flow::Continue,
            _ => Flow::Cancel,
        }
    }

    fn on_complete(&mut self, index: usize, result: &Result<u32>) -> Flow {
        self.note(format!("complete {index}"));
        self.sum += result.as_ref().unwrap();
        match result {
            Ok(0) => Flow::Cancel,
            _ => Flow::Continue,
        }
    }

    fn on_timeout(&mut self) -> OnTimeout {
        self.note("timeout".to_owned());
        OnTimeout::Finish
    }

    fn finish(self, _: &mut Outcomes<u32>) -> Result<u32> {
        Ok(self.sum)
    }
}

/// Checks the custom policy's result, and its calls after the first three forks. Those that ran on
/// the owner have `@owner`.
fn check_custom(millis: u64, scripts: &[Script], sum: u32, later_calls: &str) {
    simulate(|| {
        let calls = Calls::default();
        assert_eq!(takes(millis, || play(Custom::new(&calls), scripts))?, sum);
        let owner = thread::current().id();
        let show = |(call, id)| format!("{call}{}", if id == owner { "@owner" } else { "" });
        let calls: Vec<_> = calls.into_inner()?.into_iter().map(show).collect();
        assert_eq!(calls[..3], ["fork 0@owner", "fork 1@owner", "fork 2@owner"]);
        assert_eq!(calls[3..].join(", "), later_calls);
        Ok(())
    });
}

#[test]
fn a_custom_policy_cancels_from_its_completion_hook() {
    let scripts = [(10, Ok(5)), (30, Ok(7)), (20, Ok(0))];
    check_custom(20, &scripts, 5, "complete 0, complete 2");
}

#[test]
fn a_custom_policy_cancels_from_its_fork_hook() {
    check_custom(0, &[(10, Ok(1)); 5], 0, "fork 3@owner");
}

#[test]
fn a_custom_policys_timeout_hook_runs_once_on_the_owner() {
    let scripts = [(HOUR, Ok(1)), (10, Ok(5)), (HOUR, Ok(1))];
    check_custom(100, &scripts, 5, "complete 1, timeout@owner");
}

#[test]
fn a_panic_in_a_hook_resumes_on_the_owner() {
    simulate(|| {
        let run = || play(Until::new(|_| panic_with(7)), &[(10, Ok(1)), (50, Ok(2))]);
        assert_eq!(takes(10, || panic_of::<u32, _>(run)), 7);
        Ok(())
    });
}

#[test]
fn a_childs_panic_cancels_its_siblings_and_resumes_on_the_owner_after_all_have_ended() {
    simulate(|| {
        let ended = Counter::default();
        let sibling = || {
            assert_eq!(reason(&succeed(HOUR, ())), Some(Reason::SiblingFailed));
            shielded(|| succeed(20, ())).map(|()| ended.bump())
        };
        let panicker = || succeed(10, 7).map(panic_with::<usize>);
        let default = || {
            scope(|scope| {
                scope.fork(sibling);
                scope.fork(panicker);
                scope.join_unit()
            })
        };
        assert_eq!(takes(30, || panic_of::<u32, _>(default)), 7);
        let await_all = || {
            scope_with(AwaitAll, |scope| {
                scope.fork(sibling);
                scope.fork(panicker);
                time::sleep(ms(HOUR))?;
                scope.join()
            })
        };
        assert_eq!(takes(30, || panic_of::<u32, _>(await_all)), 7);
        assert_eq!(ended.get(), 2);
        cancel::check()?;
        Ok(())
    });
}

/// Implements no more than a scope asks for.
#[derive(Debug)]
enum Typed {
    Declined,
    Cancelled(#[expect(dead_code, reason = "shown by Debug")] Cancelled),
    Scope(ScopeError),
}

impl From<ScopeError> for Typed {
    fn from(error: ScopeError) -> Self {
        Self::Scope(error)
    }
}

#[test]
fn the_builder_takes_any_error_that_converts_from_a_scope_error() {
    simulate(|| {
        let sleeper = || time::sleep(ms(HOUR)).map_err(Typed::Cancelled);
        let typed = within(10).error::<Typed>();
        let declined = typed.clone().run(|scope| {
            scope.fork(sleeper);
            scope.fork_unit(|| Err(Typed::Declined));
            let failed = scope.settle().unwrap_err();
            assert!(failed.take_late_errors().is_empty());
            Err::<(), _>(failed.into_error())
        });
        assert!(matches!(declined, Err(Typed::Declined)));
        let slow = typed.map(0..3, |_| sleeper());
        assert!(matches!(slow, Err(Typed::Scope(ScopeError::TimedOut))));

        let io = within(10).error::<std::io::Error>();
        let slow = io.map([HOUR], |millis| Ok(time::sleep(ms(millis))?));
        assert_eq!(slow.unwrap_err().kind(), std::io::ErrorKind::TimedOut);

        let boxed = Builder::new().error::<Box<dyn std::error::Error + Send + Sync>>();
        let parsed = boxed.map(["1", "x"], |text| Ok(text.parse::<u8>()?));
        assert!(parsed.unwrap_err().is::<std::num::ParseIntError>());
        Ok(())
    });
}
