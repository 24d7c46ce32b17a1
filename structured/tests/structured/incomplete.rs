//! Loops over a channel that a cancellation ends.

use anyhow::Result;
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::sync::{Receiver, Sender, unbounded};
use selvage_runtime::{offload, thread, time};
use selvage_structured::*;

use crate::support::*;

/// A channel that holds 1, 2 and 3, and whose sender has more to come.
fn unfinished() -> (Sender<u32>, Receiver<u32>) {
    let (sender, receiver) = unbounded();
    (1..=3).for_each(|n| sender.try_send(n).unwrap());
    (sender, receiver)
}

fn partial_sum() -> Result<u32> {
    let (_sender, numbers) = unfinished();
    Ok(numbers.into_iter().sum())
}

#[test]
fn a_timeout_or_scope_body_that_is_cut_short_times_out() {
    simulate(|| {
        assert!(timed_out(&timeout(ms(10), partial_sum)));
        assert!(timed_out(&within(10).run(|_| partial_sum())));
        Ok(())
    });
}

#[test]
fn an_outer_cancellation_fails_each_boundary_that_it_cuts_short() {
    simulate(|| {
        let after_the_join = || {
            scope(|scope| {
                scope.join()?;
                partial_sum()
            })
        };
        let (_sender, numbers) = unfinished();
        for result in [
            cancel::with_timeout(ms(10), || timeout(ms(HOUR), partial_sum)),
            cancel::with_timeout(ms(10), after_the_join),
            cancel::with_timeout(ms(10), || parallel_map(&numbers, 2, Ok).map(|_| 0)),
        ] {
            assert_eq!(reason(&result), Some(Reason::Deadline));
            assert!(!timed_out(&result));
        }
        Ok(())
    });
}

#[test]
fn a_join_fails_if_the_loop_that_forked_was_cut_short() {
    simulate(|| {
        let (_sender, numbers) = unfinished();
        within(10).run(|scope| {
            for n in &numbers {
                scope.fork(move || Ok(n));
            }
            assert!(timed_out(&scope.join()));
            Ok(())
        })
    });
}

#[test]
fn a_child_that_is_cut_short_has_no_value() {
    simulate(|| {
        let outcomes = within(10).run_with(Until::new(|_| false), |scope| {
            scope.fork(partial_sum);
            scope.join()
        })?;
        assert!(matches!(outcomes[..], [Outcome::Unavailable]));
        within(10).run(|scope| {
            let sum = scope.fork(partial_sum);
            let failed = scope.settle().unwrap_err();
            assert_eq!(failed.take(sum), None);
            assert!(failed.take_late_errors().is_empty());
            Ok(())
        })
    });
}

#[test]
fn a_loop_on_a_bare_or_offloaded_thread_counts_for_its_owner() {
    simulate(|| {
        let bare = || Ok(thread::scope(|scope| scope.spawn(partial_sum).map(drop))?);
        assert!(timed_out(&timeout(ms(10), bare)));
        assert!(timed_out(&timeout(ms(10), || offload(partial_sum)?)));
        Ok(())
    });
}

#[test]
fn a_channel_that_closes_because_its_producer_was_cancelled_is_not_whole() {
    simulate(|| {
        let sum = timeout(ms(10), || {
            let (sender, numbers) = unfinished();
            thread::scope(|scope| {
                scope.spawn(move || time::sleep(ms(HOUR)).map(|()| sender.send(4)))?;
                Ok(numbers.iter().sum::<u32>())
            })
        });
        assert!(timed_out(&sum));
        Ok(())
    });
}

#[test]
fn a_loop_that_took_every_message_succeeds_however_late() {
    simulate(|| {
        let numbers = unfinished().1;
        let slowly = |n| shielded(|| succeed(4, n));
        let sum = takes(12, || timeout(ms(10), || numbers.iter().map(slowly).sum()));
        assert!(matches!(sum, Ok::<u32, _>(6)));
        Ok(())
    });
}

#[test]
fn a_loop_that_the_work_itself_stops_does_not_fail_the_scope() {
    simulate(|| {
        let stop = Token::new();
        let sums = scope_with(Collect, |scope| {
            scope.fork(|| stop.run(partial_sum));
            scope.fork(|| cancel::with_timeout(ms(5), partial_sum));
            scope.fork(|| timeout(ms(5), partial_sum).or(Ok(0)));
            time::sleep(ms(10))?;
            stop.cancel(Reason::Shutdown);
            scope.join()
        })?;
        assert_eq!(sums, [6, 6, 0]);
        Ok(())
    });
}
