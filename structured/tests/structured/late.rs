//! Errors and values that arrive after a scope is decided.

use std::io;

use anyhow::{Context, Result, bail};
use selvage_runtime::cancel::{self, Reason};
use selvage_runtime::{Cancelled, sync, time};
use selvage_structured::*;

use crate::support::*;

#[test]
fn the_owner_can_read_late_successes_and_later_errors() {
    simulate(|| {
        scope(|scope| {
            let early = scope.fork(|| succeed(5, "early"));
            let late = scope.fork(|| shielded(|| succeed(20, "late")));
            let cancelled = scope.fork(|| succeed(HOUR, "cancelled"));
            scope.fork(|| shielded(|| fail::<()>(40, "third")));
            scope.fork(|| shielded(|| fail::<()>(30, "second")));
            let first = scope.fork(|| fail(10, "first"));

            let failed = scope.settle().unwrap_err();
            let values = [early, late, cancelled, first].map(|fork| failed.take(fork));
            assert_eq!(values, [Some("early"), Some("late"), None, None]);
            let late = failed.take_late_errors().into_iter();
            assert!(late.map(|error| error.to_string()).eq(["second", "third"]));
            assert_eq!(failed.error().to_string(), "first");
            Ok(time::sleep(ms(1))?)
        })
    });
}

#[test]
fn a_success_after_the_deadline_is_late_and_not_lost() {
    simulate(|| {
        Builder::new().timeout(ms(10)).run(|scope| {
            let slow = scope.fork(|| shielded(|| succeed(20, "charged")));
            let failed = scope.settle().unwrap_err();
            assert_eq!(failed.take(slow), Some("charged"));
            assert!(timed_out::<()>(&Err(failed.into_error())));
            Ok(())
        })
    });
}

#[test]
fn the_owner_can_read_what_a_policy_did_not_use() {
    /// The values and errors that are left, each after the index of its child.
    fn rest<P: Policy<u32>>(policy: P) -> Result<Vec<String>> {
        scope_with(policy, |scope| {
            scope.fork(|| fail(5, "early"));
            scope.fork(|| shielded(|| succeed(10, 1)));
            scope.fork(|| shielded(|| succeed(20, 2)));
            scope.fork(|| shielded(|| fail(30, "late")));
            scope.fork(|| succeed(HOUR, 3));
            let (_, mut rest) = scope.settle();
            assert_eq!(rest.as_slice().len(), 5);
            let (values, errors) = (rest.take_values(), rest.take_errors());
            let values = values.iter().map(|(n, value)| format!("{n} = {value}"));
            let errors = errors.iter().map(|(n, error)| format!("{n} {error}"));
            Ok(values.chain(errors).collect())
        })
    }

    simulate(|| {
        assert_eq!(rest(Collect)?, ["1 = 1", "2 = 2", "3 late"]);
        assert_eq!(rest(FirstSuccess)?, ["2 = 2", "0 early", "3 late"]);
        Ok(())
    });
}

/// Asserts that there is one line for each list of `parts`, which holds them all.
#[track_caller]
fn assert_lines(lines: &[String], parts: &[&[&str]]) {
    assert_eq!(lines.len(), parts.len(), "{lines:?}");
    for (line, parts) in lines.iter().zip(parts) {
        assert!(parts.iter().all(|part| line.contains(part)), "{line}");
    }
}

#[test]
fn unread_errors_are_logged_and_read_ones_are_not() {
    let lines = logged("unread-errors", || {
        let builder = || Builder::new().name("unread-errors");
        for read in [false, true] {
            let result: Result<()> = builder().run(|scope| {
                scope.fork_unit(|| fail(10, "reported"));
                scope.fork(|| shielded(|| fail::<()>(20, "refused")).context("refund"));
                let failed = scope.settle().unwrap_err();
                if read {
                    failed.take_late_errors();
                }
                Err(failed.into_error())
            });
            assert_eq!(message(result), "reported");
        }
        builder().run_with(FirstSuccess, |scope| {
            scope.fork(|| fail(10, "mirror down"));
            scope.fork(|| succeed(20, ()));
            scope.join()
        })
    });
    let refund = ["WARN", file!(), r#"fork=1 error="refund: refused""#];
    assert_lines(&lines, &[&refund, &[r#"fork=0 error="mirror down""#]]);
}

#[test]
fn errors_are_logged_when_a_panic_or_an_earlier_error_takes_their_place() {
    let lines = logged("displaced-errors", || {
        let after_a_failure = |leave: fn() -> Result<()>| {
            Builder::new().name("displaced-errors").run(|scope| {
                scope.fork_unit(|| fail(10, "child"));
                assert!(time::sleep(ms(HOUR)).is_err());
                leave()
            })
        };
        assert_eq!(panic_of::<u32, _>(|| after_a_failure(|| panic_with(7))), 7);
        assert_eq!(message(after_a_failure(|| bail!("owner"))), "child");
        Ok(())
    });
    assert_lines(&lines, &[&[r#"error="child""#], &[r#"error="owner""#]]);
}

#[derive(Debug, thiserror::Error)]
enum Wrapper {
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Scope(#[from] ScopeError),
    #[error("the order is cancelled")]
    OrderCancelled,
}

#[test]
fn cancelled_siblings_are_not_logged_however_they_wrap_the_cancellation() {
    let nap = || time::sleep(ms(HOUR));
    let lines = logged("quiet-siblings", || {
        let builder = || Builder::new().name("quiet-siblings");
        let result = builder().map(0..=1000, |n| match n % 5 {
            _ if n == 1000 => fail(1, "planned"),
            0 => Ok(nap()?),
            1 => nap().context("in context"),
            2 => Ok(nap().map_err(io::Error::from)?),
            3 => Ok(nap().map_err(Wrapper::from)?),
            _ => race(|| Ok(nap()?), || Ok(nap()?)),
        });
        assert_eq!(message(result), "planned");

        let result = builder().error::<Wrapper>().timeout(ms(10)).run(|scope| {
            scope.fork(|| Ok(nap()?));
            scope.fork(|| Ok(nap().map_err(io::Error::from)?));
            scope.fork(|| nap().map_err(|_| Wrapper::OrderCancelled));
            scope.join().map(drop)
        });
        assert!(matches!(result, Err(Wrapper::Scope(ScopeError::TimedOut))));
        Ok(())
    });
    assert_lines(&lines, &[&["OrderCancelled"]]);
}

/// Outlasts a cancellation, then runs out of a time limit of its own.
fn undo_too_slowly() -> Result<()> {
    assert!(time::sleep(ms(HOUR)).is_err());
    Ok(cancel::shield(ms(5), || time::sleep(ms(HOUR)))?)
}

#[test]
fn an_inner_timeout_is_not_taken_for_the_scopes_own() {
    simulate(|| {
        let result = timeout(ms(10), undo_too_slowly);
        assert!(!timed_out(&result));
        assert_eq!(reason(&result), Some(Reason::Deadline));
        Ok(())
    });
    let lines = logged("inner-timeout", || {
        let builder = || Builder::new().name("inner-timeout").timeout(ms(10));
        assert!(timed_out(&builder().map([()], |()| undo_too_slowly())));
        let typed = builder().error::<Wrapper>().map([()], |()| {
            let cancelled = undo_too_slowly().unwrap_err().downcast().unwrap();
            Err::<(), _>(Wrapper::Cancelled(cancelled))
        });
        assert!(matches!(typed, Err(Wrapper::Scope(ScopeError::TimedOut))));
        Ok(())
    });
    assert_eq!(lines.len(), 2, "{lines:?}");
}

#[test]
fn what_an_error_adds_to_the_scopes_cancellation_can_be_read() {
    let annotated = || succeed(HOUR, ()).context("seat 4 is still held");
    simulate(|| {
        let result = timeout(ms(10), annotated);
        assert!(timed_out(&result));
        assert!(format!("{:#}", result.unwrap_err()).contains("seat 4"));

        within(10).run(|scope| {
            scope.fork(annotated);
            scope.fork(|| succeed(HOUR, ()));
            scope.fork(|| {
                let (sender, _receiver) = sync::bounded(0);
                Ok(sender.send(7)?)
            });
            let late = scope.settle().unwrap_err().take_late_errors();
            assert_eq!(late.len(), 1, "{late:?}");
            assert_eq!(late[0].to_string(), "seat 4 is still held");
            Ok(())
        })?;
        within(10).run_with(Until::new(|_| false), |scope| {
            scope.fork(annotated);
            let (outcomes, mut rest) = scope.settle();
            assert!(matches!(outcomes?[..], [Outcome::Unavailable]));
            assert!(matches!(rest.take_errors()[..], [(0, _)]));
            Ok(())
        })
    });
}

#[test]
fn a_token_that_gives_a_deadline_as_its_reason_is_not_the_scopes_timeout() {
    simulate(|| {
        let token = cancel::Token::new();
        token.cancel(Reason::Deadline);
        let result = token.run(|| within(HOUR).run(|_| succeed(1, ())));
        assert!(!timed_out(&result));
        Ok(())
    });
}
