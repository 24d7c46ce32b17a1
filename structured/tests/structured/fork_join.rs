//! Forking, joining, and every way of leaving a scope.

use std::collections::HashSet;
use std::mem;

use anyhow::{Result, anyhow, bail};
use selvage_runtime::{Runtime, cancel, thread, time};
use selvage_structured::*;

use crate::support::*;

#[test]
fn every_fork_is_its_own_thread() {
    simulate(|| {
        let id = || Ok(thread::current().id());
        let ids = scope(|scope| {
            let forks = [scope.fork(id), scope.fork(id), scope.fork(id)];
            let joined = scope.join()?;
            Ok(forks.map(|fork| joined.take(fork)))
        })?;
        assert_eq!(HashSet::from([ids[0], ids[1], ids[2], id()?]).len(), 4);
        Ok(())
    });
}

#[test]
fn a_fork_can_be_named_and_knows_its_spawn_site() {
    let whoami = || {
        let me = thread::current();
        let (name, site) = (me.name().map(str::to_owned), me.spawned_at());
        Ok((name, site.file(), site.line()))
    };
    simulate(|| {
        scope(|scope| {
            let (named, line) = (scope.fork_named("fraud", whoami), line!());
            let plain = scope.fork(whoami);
            let joined = scope.join()?;
            assert_eq!(joined.take(named), (Some("fraud".into()), file!(), line));
            assert_eq!(joined.take(plain), (None, file!(), line + 1));
            Ok(())
        })?;
        scope_with(Collect, |scope| {
            let ((), line) = (scope.fork_named(format!("line {}", 7), whoami), line!());
            assert_eq!(scope.join()?, [(Some("line 7".into()), file!(), line)]);
            Ok(())
        })
    });
}

#[test]
fn a_fork_may_borrow_from_the_owners_stack_and_return_the_borrow() {
    simulate(|| {
        let (text, mut halves) = (String::from("no loose threads"), [0, 0]);
        let word = scope(|scope| {
            for (n, half) in halves.iter_mut().enumerate() {
                scope.fork(move || succeed(5, n + 1).map(|n| *half = n));
            }
            let word = scope.fork(|| Ok(&text[3..8]));
            Ok(scope.join()?.take(word))
        })?;
        assert_eq!((word, halves), ("loose", [1, 2]));
        Ok(())
    });
}

#[test]
fn a_scope_works_on_a_plain_os_thread() {
    let sum = scope(|scope| {
        let (a, b) = (scope.fork(|| succeed(1, 1)), scope.fork(|| Ok(2)));
        let joined = scope.join()?;
        Ok(joined.take(a) + joined.take(b))
    });
    assert_eq!(sum.unwrap(), 3);
}

#[test]
fn joining_an_empty_scope_returns_at_once() {
    simulate(|| takes(0, || within(50).run(|scope| scope.join_unit())));
}

/// Runs `leave` in a scope with one child that takes 30 ms to clean up after a cancellation, and
/// checks that the scope waits for it. Returns what `end` makes of the scope's ending.
fn leave_early<T>(
    leave: fn(Scope<'_, '_>) -> Result<()>,
    end: impl FnOnce(&dyn Fn() -> Result<()>) -> T,
) -> T {
    let cleaned_up = Counter::default();
    let child = || {
        let cancelled = succeed(HOUR, ());
        shielded(|| time::sleep(ms(30)))?;
        cleaned_up.bump();
        cancelled
    };
    let run = || {
        scope(|scope| {
            mem::forget(scope.fork(child));
            leave(scope)
        })
    };
    let ending = takes(30, || end(&run));
    assert_eq!(cleaned_up.get(), 1);
    ending
}

#[test]
fn no_child_outlives_an_early_return_a_question_mark_or_a_panic_of_the_owner() {
    simulate(|| {
        assert_eq!(
            message(leave_early(|_| bail!("early"), |run| run())),
            "early"
        );
        let parsed = leave_early(|_| Ok("x".parse::<u8>().map(drop)?), |run| run());
        assert!(message(parsed).contains("invalid digit"));
        let payload: u32 = leave_early(|_| panic_with(7), |run| panic_of(run));
        assert_eq!(payload, 7);
        Ok(())
    });
}

#[test]
#[expect(
    clippy::forget_non_drop,
    reason = "that nothing relies on a destructor is the point"
)]
fn no_child_outlives_forgetting_the_scope_and_its_handles() {
    let forget = |scope: Scope<'_, '_>| {
        mem::forget(scope);
        bail!("forgotten")
    };
    simulate(|| {
        assert_eq!(message(leave_early(forget, |run| run())), "forgotten");
        let ended = Counter::default();
        let result: Result<()> = scope_with(AwaitAll, |scope| {
            scope.fork(|| shielded(|| succeed(30, ())).map(|()| ended.bump()));
            mem::forget(scope);
            bail!("forgotten")
        });
        assert_eq!((message(result).as_str(), ended.get()), ("forgotten", 1));
        Ok(())
    });
}

#[test]
fn returning_ok_without_a_join_cancels_waits_and_then_panics() {
    simulate(|| {
        let message = leave_early(|_| Ok(()), |run| panic_message(run));
        assert!(message.contains("call `scope.join()?`"), "{message}");
        assert!(message.contains(file!()), "{message}");
        let message = panic_message(|| {
            Builder::new().name("prices").run_with(Collect, |scope| {
                scope.fork(|| Ok(()));
                Ok(())
            })
        });
        assert!(message.contains("`prices`"), "{message}");
        Ok(())
    });
}

#[test]
fn a_scope_that_never_forked_needs_no_join() {
    simulate(|| scope(|_| Ok(())));
}

#[test]
fn a_fork_in_a_cancelled_scope_never_runs_and_its_closure_drops_once() {
    simulate(|| {
        let (ran, dropped) = (Counter::default(), Counter::default());
        let child = || {
            let (ran, captured) = (&ran, dropped.on_drop());
            move || Ok((ran.bump(), captured))
        };
        let result = scope(|scope| {
            scope.fork_unit(|| fail(1, "first"));
            assert!(time::sleep(ms(HOUR)).is_err());
            scope.fork(child());
            scope.join().map(drop)
        });
        assert_eq!(message(result), "first");
        let result = Builder::new().limit(1).run_with(AwaitAll, |scope| {
            scope.cancel();
            scope.fork(child());
            scope.join()
        });
        assert_eq!(reason(&result), Some(cancel::Reason::Explicit));
        assert_eq!((ran.get(), dropped.get()), (0, 2));
        Ok(())
    });
}

#[test]
fn a_failure_to_create_a_thread_fails_the_scope_under_every_policy() {
    struct Stoic;

    impl Policy<()> for Stoic {
        type Output = ();

        fn on_complete(&mut self, _: usize, _: &Result<()>) -> Flow {
            Flow::Continue
        }

        fn finish(self, _: &mut Outcomes<()>) -> Result<()> {
            Ok(())
        }
    }

    fn check(open: impl FnOnce(&(dyn Fn() -> Result<()> + Sync)) -> Result<()> + Send) {
        let runtime = Runtime::builder().carriers(1).max_threads(4);
        let test = || {
            let (started, ended) = (Counter::default(), Counter::default());
            let result = open(&|| {
                let _ending = (started.bump(), ended.on_drop());
                succeed(HOUR, ())
            });
            let error = result.unwrap_err().downcast()?;
            assert!(matches!(error, ScopeError::Spawn(_)));
            assert!(started.get() < 8);
            assert_eq!(ended.get(), started.get());
            assert_eq!(race(|| Ok(1), || Ok(1))?, 1, "the threads were given back");
            Ok(())
        };
        runtime.build().unwrap().run(test).unwrap();
    }

    fn check_policy(policy: impl Policy<()>) {
        check(|child| {
            scope_with(policy, |scope| {
                (0..8).for_each(|_| scope.fork(child));
                scope.join().map(drop)
            })
        });
    }

    check(|child| {
        scope(|scope| {
            (0..8).for_each(|_| drop(scope.fork(child)));
            scope.join().map(drop)
        })
    });
    check_policy(Collect);
    check_policy(FirstSuccess);
    check_policy(AwaitAll);
    check_policy(Until::new(|_| false));
    check_policy(Stoic);
}

#[test]
fn a_scope_may_cap_how_many_children_run_at_once() {
    simulate(|| {
        let peak = Peak::default();
        takes(40, || {
            Builder::new().limit(3).run(|scope| {
                for _ in 0..10 {
                    scope.fork(|| peak.hold(|| succeed(10, ())));
                }
                scope.join().map(drop)
            })
        })?;
        assert_eq!(peak.get(), 3);
        Ok(())
    });
}

#[test]
fn a_child_that_fails_or_panics_does_not_let_the_next_one_past_the_cap() {
    in_parallel(|| {
        let ran = Counter::default();
        let after = |first: fn() -> Result<()>| {
            Builder::new().limit(1).run(|scope| {
                scope.fork(first);
                scope.fork(|| Ok(ran.bump()));
                scope.join().map(drop)
            })
        };
        for _ in 0..100 {
            assert_eq!(message(after(|| Err(anyhow!("first")))), "first");
            assert_eq!(panic_of::<u32, _>(|| after(|| panic_with(7))), 7);
        }
        assert_eq!(ran.get(), 0);
        Ok(())
    });
}

#[test]
fn a_fork_that_gives_up_waiting_at_the_cap_fails_the_scope() {
    simulate(|| {
        let result = Builder::new().limit(1).run(|scope| {
            scope.fork(|| succeed(50, ()));
            let skipped = cancel::with_timeout(ms(10), || scope.fork(|| Ok(1)));
            Ok(scope.join()?.take(skipped))
        });
        assert_eq!(reason(&result), Some(cancel::Reason::Deadline));
        Ok(())
    });
}

#[test]
fn a_cap_of_zero_is_refused() {
    assert!(panic_message(|| Builder::new().limit(0)).contains("at least 1"));
}

#[test]
fn an_outer_scope_can_be_forked_from_inside_an_inner_one() {
    simulate(|| {
        scope(|outer| {
            let mut survivor = None;
            let inner: Result<()> = scope(|_| {
                survivor = Some(outer.fork(|| succeed(10, "outer")));
                bail!("inner")
            });
            assert_eq!(message(inner), "inner");
            assert_eq!(outer.join()?.take(survivor.unwrap()), "outer");
            Ok(())
        })
    });
}

#[test]
fn racing_failures_on_two_carriers_lose_nothing() {
    in_parallel(|| {
        for _ in 0..300 {
            let (ran, mut errors) = (Counter::default(), 0);
            scope(|scope| {
                for _ in 0..8 {
                    scope.fork(|| Err::<(), _>(anyhow!("failure {}", ran.bump())));
                }
                errors = 1 + scope.settle().unwrap_err().take_late_errors().len();
                Ok(())
            })?;
            assert_eq!(errors, ran.get());
        }
        Ok(())
    });
}
