//! Cancellation, deadlines, shields and tokens.

use std::io::Read;

use selvage_runtime::cancel::{self, Cancelled, Reason, Token};
use selvage_runtime::thread::{self, JoinError, ScopeBuilder, SpawnError};
use selvage_runtime::{offload, sync, testing, time};

use crate::support::{FOREVER, ms, socket_pair};

fn reason(slept: Result<(), Cancelled>) -> Reason {
    slept.unwrap_err().reason()
}

fn sleep_at_depth(depth: u32) -> Result<(), Cancelled> {
    match depth {
        0 => time::sleep(FOREVER),
        _ => thread::scope(
            |scope| match scope.spawn(move || sleep_at_depth(depth - 1)) {
                Ok(child) => (scope.join(), child.join().unwrap()).1,
                Err(_) => cancel::check(),
            },
        ),
    }
}

#[test]
fn cancellation_reaches_any_depth_and_keeps_its_first_reason() {
    testing::run(|| {
        ScopeBuilder::new()
            .deadline(time::after(ms(20)))
            .run(|scope| {
                let child = scope.spawn(|| {
                    let first = sleep_at_depth(30);
                    cancel::shield(FOREVER, || time::sleep(ms(50))).unwrap();
                    (reason(first), reason(time::sleep(ms(1))))
                })?;
                time::sleep(ms(1))?;
                scope.cancel(Reason::Shutdown);
                scope.cancel(Reason::Explicit);
                assert!(matches!(scope.spawn(|| ()), Err(SpawnError::Cancelled(_))));
                scope.join()?;
                assert_eq!(child.join()?, (Reason::Shutdown, Reason::Shutdown));
                Ok(())
            })
    })
    .unwrap();
}

#[test]
fn joining_frees_the_owner_from_the_scope_but_not_from_outer_ones() {
    testing::run(|| {
        let start = time::now();
        cancel::with_timeout(ms(100), || {
            ScopeBuilder::new()
                .deadline(time::after(ms(10)))
                .run(|scope| {
                    assert_eq!(reason(time::sleep(FOREVER)), Reason::Deadline);
                    assert_eq!(time::now() - start, ms(10));
                    scope.join()?;
                    assert_eq!(scope.cancelled(), Some(Cancelled::new(Reason::Deadline)));
                    assert_eq!(reason(time::sleep(FOREVER)), Reason::Deadline);
                    assert_eq!(time::now() - start, ms(100));
                    Ok(())
                })
        })
    })
    .unwrap();
}

#[test]
fn a_shield_hides_cancellation_from_its_forks_and_has_its_own_limit() {
    testing::run(|| {
        thread::current().cancel();
        let start = time::now();
        assert_eq!(
            reason(cancel::shield(ms(30), || sleep_at_depth(2))),
            Reason::Deadline
        );
        assert_eq!(time::now() - start, ms(30));
        assert_eq!(reason(cancel::check()), Reason::Explicit);
        Ok(())
    })
    .unwrap();
}

#[test]
fn cancelling_an_inner_scope_spares_the_outer_ones_children() {
    testing::run(|| {
        thread::scope(|outer| {
            let spared = outer.spawn(|| time::sleep(ms(10)))?;
            thread::scope(|inner| inner.cancel(Reason::Explicit));
            Ok(spared.join()??)
        })
    })
    .unwrap();
}

#[test]
fn a_token_cancels_every_region_now_and_later_and_nothing_else() {
    testing::run(|| {
        let token = Token::new();
        thread::scope(|scope| {
            let work = || (reason(token.run(|| sleep_at_depth(2))), cancel::check());
            let early = [scope.spawn(work)?, scope.spawn(work)?];
            time::sleep(ms(1))?;
            token.cancel(Reason::Shutdown);
            for thread in early.into_iter().chain([scope.spawn(work)?]) {
                assert_eq!(thread.join()?, (Reason::Shutdown, Ok(())));
            }
            Ok(())
        })
    })
    .unwrap();
}

#[test]
fn a_computation_sees_its_deadline_without_parking() {
    selvage_runtime::run(|| {
        let start = time::now();
        cancel::with_timeout(ms(3), || while cancel::check().is_ok() {});
        assert!(time::now() - start >= ms(3));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_plain_os_thread_is_cancelled_in_a_read_and_std_does_not_retry() {
    struct Reader(selvage_runtime::lowlevel::Fd);
    impl Read for Reader {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.recv(buffer, None)
        }
    }
    let (silent, _peer) = socket_pair();
    let (token, me) = (Token::new(), thread::current());
    thread::scope(|scope| {
        drop(scope.spawn(|| {
            crate::support::until(|| me.state() == thread::State::Parked);
            token.cancel(Reason::Explicit);
        }));
        let error = token
            .run(|| Reader(silent).read_exact(&mut [0]))
            .unwrap_err();
        assert_eq!(
            Cancelled::find(&error),
            Some(Cancelled::new(Reason::Explicit))
        );
    });
}

#[test]
fn the_origin_is_the_call_whose_deadline_or_cancel_it_was() {
    let line = |slept: Result<(), Cancelled>| {
        let location = slept.unwrap_err().origin().unwrap().location();
        assert_eq!(location.file(), file!());
        location.line()
    };
    testing::run(|| {
        let (deep, here) = (|| sleep_at_depth(3), line!());
        let inner = || cancel::with_timeout(ms(20), deep);
        assert_eq!(line(cancel::with_timeout(ms(10), inner)), here + 2);
        assert_eq!(line(cancel::with_timeout(ms(20), inner)), here + 3);
        assert_eq!(line(cancel::with_timeout(ms(30), inner)), here + 1);
        let shielded = || cancel::shield(ms(10), deep);
        assert_eq!(line(cancel::with_timeout(ms(10), shielded)), here + 5);

        thread::scope(|scope| {
            let child = scope.spawn(deep)?;
            time::sleep(ms(1))?;
            scope.cancel(Reason::Explicit);
            let seen = cancel::check().unwrap_err();
            assert!(seen.is_in_force() && !cancel::shield(FOREVER, || seen.is_in_force()));
            scope.join()?;
            assert!(!seen.is_in_force());
            assert_eq!(child.join()?.unwrap_err().origin(), Some(scope.origin()));
            Ok(())
        })
    })
    .unwrap();
}

fn count_an_open_channel() -> usize {
    let (_sender, receiver) = sync::unbounded::<()>();
    receiver.iter().count()
}

#[test]
fn complete_fails_for_a_loop_cut_short_anywhere_inside_it_and_only_there() {
    let cut_short = || cancel::with_timeout(ms(1), count_an_open_channel);
    let fails = |f: &dyn Fn() -> usize| cancel::complete(|| anyhow::Ok(f())).is_err();
    testing::run(|| {
        assert!(fails(&cut_short));
        assert!(fails(&|| offload(cut_short).unwrap()));
        assert!(fails(&|| cut_short() + usize::from(fails(&|| 0))));
        assert!(!fails(&|| cancel::track(cut_short).0));
        cut_short();
        assert!(!fails(&|| 0));
        let own = cancel::complete::<(), _>(|| Err(anyhow::anyhow!("own {}", cut_short())));
        assert_eq!(own.unwrap_err().to_string(), "own 0");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_join_gives_no_value_that_was_cut_short_unless_the_handle_stopped_it() {
    testing::run(|| {
        let builder = ScopeBuilder::new().deadline(time::after(ms(10)));
        builder.run(|scope| {
            let counter = scope.spawn(count_an_open_channel)?;
            scope.join()?;
            assert!(matches!(counter.join(), Err(JoinError::Incomplete(_))));
            anyhow::Ok(())
        })?;
        for depth in [
            || offload(count_an_open_channel),
            || offload(|| offload(count_an_open_channel))?,
        ] {
            assert!(cancel::with_timeout(ms(10), depth).is_err());
        }
        let worker = thread::spawn(count_an_open_channel);
        worker.cancel();
        assert_eq!(worker.join()?, 0);
        Ok(())
    })
    .unwrap();
}
