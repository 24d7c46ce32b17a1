//! Deadlines, cancellation and shields.

use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::sync::{self, Semaphore};
use selvage_runtime::{lowlevel, thread, time};
use selvage_structured::*;

use crate::support::*;

/// Runs `child` as the only child of a scope.
fn only_child<T: Send>(builder: Builder, child: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    builder.run(|scope| {
        let child = scope.fork(child);
        Ok(scope.join()?.take(child))
    })
}

#[test]
fn a_deadline_counts_from_the_opening_and_never_fires_early() {
    simulate(|| {
        let builder = within(100);
        time::sleep(ms(500))?;
        let result = takes(100, || {
            builder.run(|scope| {
                time::sleep(ms(60))?;
                scope.fork(|| succeed(HOUR, ()));
                scope.join().map(drop)
            })
        });
        assert!(timed_out(&result));
        Ok(())
    });
}

#[test]
fn a_deadline_wakes_children_before_the_owner_joins() {
    simulate(|| {
        let woken = Counter::default();
        let result = within(10).run(|scope| {
            scope.fork(|| {
                let _woken = woken.on_drop();
                takes(10, || succeed(HOUR, ()))
            });
            shielded(|| time::sleep(ms(50)))?;
            assert_eq!(woken.get(), 1);
            scope.join().map(drop)
        });
        assert!(timed_out(&result));
        Ok(())
    });
}

#[test]
fn a_deadline_that_wakes_the_owner_is_a_timeout_too() {
    simulate(|| {
        let result = takes(10, || within(10).run(|_| succeed(HOUR, ())));
        assert!(timed_out(&result));
        Ok(())
    });
}

#[test]
fn a_deadline_already_past_gives_a_timeout() {
    simulate(|| {
        let past = Builder::new().deadline(time::now());
        time::sleep(ms(1))?;
        assert!(timed_out(&past.clone().run(|scope| scope.join().map(drop))));
        assert!(timed_out(&only_child(past, || Ok(()))));
        assert!(timed_out(&only_child(within(0), || Ok(()))));
        Ok(())
    });
}

#[test]
fn work_that_beats_the_deadline_succeeds_however_late_the_join() {
    simulate(|| {
        assert_eq!(takes(99, || only_child(within(100), || succeed(99, 1)))?, 1);
        within(100).run(|scope| {
            let child = scope.fork(|| succeed(99, 1));
            shielded(|| time::sleep(ms(500)))?;
            assert_eq!(scope.join()?.take(child), 1);
            Ok(time::sleep(ms(500))?)
        })
    });
}

#[test]
fn the_longest_timeout_means_never() {
    let never = || Builder::new().timeout(std::time::Duration::MAX);
    simulate(|| only_child(never(), || succeed(HOUR, ())));
}

#[test]
fn nested_scopes_inherit_the_earliest_deadline_and_a_thread_can_ask_what_is_left() {
    simulate(|| {
        let left = || succeed(10, ()).map(|()| cancel::remaining());
        assert_eq!(only_child(Builder::new(), left)?, None);
        let nested = |inner| only_child(within(50), || only_child(within(inner), left));
        assert_eq!((nested(90)?, nested(30)?), (Some(ms(40)), Some(ms(20))));
        let both = within(50).deadline(time::after(ms(30)));
        assert_eq!(only_child(both, left)?, Some(ms(20)));

        let mut inner = None;
        let outer = only_child(within(50), || {
            inner = Some(takes(50, || only_child(within(90), || succeed(HOUR, ()))));
            Ok(())
        });
        let inner = inner.unwrap();
        assert!(timed_out(&outer) && !timed_out(&inner));
        assert_eq!(reason(&inner), Some(Reason::Deadline));
        Ok(())
    });
}

/// Parks `call` three scopes deep, fails a sibling of the outermost once `ready` returns, and
/// checks the reason that reaches it.
fn reaches(ready: fn() -> Result<()>, call: impl FnOnce() -> Result<()> + Send) {
    let (entering, entered) = sync::bounded(1);
    let mut seen = None;
    let deepest = || {
        entering.try_send(()).unwrap();
        seen = reason(&call());
        Ok(())
    };
    let result = scope(|scope| {
        scope.fork(|| only_child(Builder::new(), || only_child(Builder::new(), deepest)));
        scope.fork(|| -> Result<()> {
            entered.recv()?;
            ready()?;
            anyhow::bail!("planned")
        });
        scope.join().map(drop)
    });
    assert_eq!(message(result), "planned");
    assert_eq!(seen, Some(Reason::SiblingFailed));
}

#[test]
fn cancellation_reaches_a_child_parked_in_any_call_at_any_depth() {
    simulate(|| {
        let later = || succeed(10, ());
        let (sender, receiver) = sync::bounded::<()>(0);
        let bulkhead = Bulkhead::new("full", 1);
        let _held = bulkhead.acquire()?;
        let limiter = RateLimiter::new("empty", 1, ms(900));
        limiter.acquire()?;
        takes(70, || {
            reaches(later, || succeed(HOUR, ()));
            reaches(later, || Ok(thread::park()?));
            reaches(later, || Ok(receiver.recv()?));
            reaches(later, || Ok(sender.send(())?));
            reaches(later, || Ok(Semaphore::new(0).acquire().map(drop)?));
            reaches(later, || Ok(bulkhead.acquire().map(drop)?));
            reaches(later, || Ok(limiter.acquire()?));
        });
        Ok(())
    });
}

#[test]
fn cancellation_reaches_a_child_parked_on_a_socket_which_stays_usable() {
    in_parallel(|| {
        let (socket, mut peer) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let socket = lowlevel::Fd::new(socket.into());
        let receive = || Ok(socket.recv(&mut [0], None).map(drop)?);
        reaches(|| succeed(20, ()), receive);
        peer.write_all(b"x")?;
        assert_eq!(socket.recv(&mut [0; 2], None)?, 1);
        Ok(())
    });
}

#[test]
fn cancellation_carries_its_reason_and_stays_in_force() {
    fn seen(builder: Builder, cause: impl FnOnce(&Scope<'_, '_>)) -> Result<Option<Reason>> {
        builder.run(|scope| {
            let child = scope.fork(|| {
                let first = reason(&succeed(HOUR, ()));
                assert_eq!(takes(0, || reason(&succeed(HOUR, ()))), first);
                assert_eq!(reason(&only_child(Builder::new(), || Ok(()))), first);
                Ok(first)
            });
            cause(&scope);
            Ok(scope.settle().unwrap_err().take(child).flatten())
        })
    }

    simulate(|| {
        let failure = |scope: &Scope<'_, '_>| scope.fork_unit(|| fail(1, "planned"));
        assert_eq!(seen(Builder::new(), failure)?, Some(Reason::SiblingFailed));
        assert_eq!(seen(within(10), |_| ())?, Some(Reason::Deadline));
        let explicit = seen(Builder::new(), |scope| scope.cancel())?;
        assert_eq!(explicit, Some(Reason::Explicit));
        let token = Token::new();
        let shutdown = token.run(|| seen(Builder::new(), |_| token.cancel(Reason::Shutdown)));
        assert_eq!(shutdown?, Some(Reason::Shutdown));
        Ok(())
    });
}

#[test]
fn a_childs_failure_cancels_the_owner_until_join_returns() {
    simulate(|| {
        scope(|scope| {
            scope.fork_unit(|| fail(10, "planned"));
            assert!(!scope.is_cancelled());
            let slept = takes(10, || succeed(HOUR, ()));
            assert_eq!(reason(&slept), Some(Reason::SiblingFailed));
            assert!(scope.is_cancelled());
            assert_eq!(message(scope.join()), "planned");
            takes(5, || succeed(5, ()))
        })
    });
}

#[test]
fn a_shield_hides_outside_cancellation_from_a_whole_scope() {
    simulate(|| {
        let mut refunded = None;
        let result = only_child(within(10), || {
            let refund = || only_child(Builder::new(), || succeed(50, "refunded"));
            refunded = Some(shielded(refund)?);
            succeed(1, ())
        });
        assert!(timed_out(&result));
        assert_eq!(refunded, Some("refunded"));
        Ok(())
    });
}

#[test]
fn a_shields_own_deadline_still_works() {
    simulate(|| {
        scope(|scope| {
            scope.cancel();
            let stuck = || only_child(Builder::new(), || succeed(HOUR, ()));
            let result = takes(30, || cancel::shield(ms(30), stuck));
            assert_eq!(reason(&result), Some(Reason::Deadline));
            Ok(())
        })
    });
}

#[test]
fn an_inner_scopes_timeout_is_an_ordinary_error_to_the_outer_one() {
    simulate(|| {
        let results = scope_with(AwaitAll, |scope| {
            scope.fork(|| only_child(within(10), || succeed(HOUR, 1)));
            scope.fork(|| succeed(50, 2));
            scope.join()
        })?;
        assert!(timed_out(&results[0]));
        assert_eq!(reason(&results[0]), None);
        assert!(matches!(results[1], Ok(2)));
        Ok(())
    });
}

#[test]
fn any_mix_of_sleepers_before_and_after_a_failing_child_ends_promptly() {
    fn every_mix() -> Result<()> {
        for (before, after) in (0..16).flat_map(|before| (0..16).map(move |after| (before, after)))
        {
            let result = scope(|scope| {
                for n in 0..=before + after {
                    scope.fork(move || {
                        anyhow::ensure!(n != before, "planned");
                        succeed(HOUR, ())
                    });
                }
                scope.join().map(drop)
            });
            assert_eq!(message(result), "planned");
        }
        Ok(())
    }

    simulate(|| takes(0, every_mix));
    in_parallel(every_mix);
}
