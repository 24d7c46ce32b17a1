//! Scoped values and `tracing` spans, across forks, parks and `offload`.

use selvage_runtime::{offload, thread, time};
use selvage_scoped::ScopedValue;
use selvage_structured::*;

use crate::support::*;

static ID: ScopedValue<u64> = ScopedValue::new();
static USER: ScopedValue<str> = ScopedValue::new();

#[test]
fn children_and_grandchildren_see_the_owners_bindings() {
    simulate(|| {
        let user = String::from("ada");
        let read = || Ok((ID.get(), USER.get()));
        let seen = ID.to(7).and(USER.to_ref(&user)).run(|| {
            parallel_map([false, true], 2, |deep| {
                if deep { race(read, read) } else { read() }
            })
        })?;
        assert_eq!(seen, [(7, user.clone()), (7, user)]);
        Ok(())
    });
}

#[test]
fn a_childs_rebinding_reaches_only_its_own_subtree() {
    simulate(|| {
        let read = || succeed(10, ()).map(|()| ID.get());
        ID.bind(1, || {
            scope(|scope| {
                let rebound = scope.fork(|| Ok((ID.bind(2, || race(read, read))?, ID.get())));
                let sibling = scope.fork(|| succeed(5, ()).map(|()| ID.get()));
                time::sleep(ms(5))?;
                assert_eq!(ID.get(), 1);
                let joined = scope.join()?;
                assert_eq!((joined.take(rebound), joined.take(sibling)), ((2, 1), 1));
                Ok(())
            })
        })
    });
}

#[test]
fn bindings_survive_parking_and_neighbours_on_one_carrier_never_see_each_others() {
    simulate(|| {
        let watch = |expected| {
            for round in 0..10 {
                time::sleep(ms(round % 3))?;
                thread::yield_now();
                assert_eq!(ID.try_get().ok(), expected);
            }
            Ok(())
        };
        let neighbour = |n| match n % 2 {
            0 => ID.bind(n, || watch(Some(n))),
            _ => watch(None),
        };
        parallel_map(0..50, 50, neighbour).map(drop)
    });
}

#[test]
fn offloaded_work_sees_the_callers_bindings_and_keeps_none() {
    in_parallel(|| {
        let read = || Ok(offload(|| (thread::is_virtual(), ID.try_get().ok()))?);
        assert_eq!(ID.bind(7, || race(read, read))?, (false, Some(7)));
        assert_eq!(read()?, (false, None));
        Ok(())
    });
}

#[test]
fn a_detached_thread_inherits_nothing() {
    simulate(|| {
        assert!(!ID.bind(7, || thread::spawn(|| ID.is_bound()).join().unwrap()));
        Ok(())
    });
}

#[test]
fn forking_under_a_binding_made_after_the_opening_panics_and_says_what_to_do() {
    simulate(|| {
        let message = panic_message(|| {
            scope(|scope| {
                ID.bind(7, || scope.fork(|| Ok(ID.get())));
                scope.join().map(drop)
            })
        });
        assert!(message.contains("bind"), "{message}");
        Ok(())
    });
}

#[test]
fn spans_follow_forks_and_parks_so_a_log_line_carries_its_own_request() {
    let lines = logged("span-check", || {
        let log = |id: u64| {
            for round in 0..2 {
                time::sleep(ms(1 + (id + round) % 3))?;
                tracing::info!("span-check {id}");
            }
            Ok(())
        };
        let request = |id| {
            let _request = tracing::info_span!("request", id).entered();
            log(id)?;
            parallel_map(0..2, 2, |_| parallel_map([id], 1, log))?;
            log(id)
        };
        scope(|scope| {
            scope.fork(|| parallel_map(1..=5, 5, request));
            scope.fork(|| log(0));
            scope.join().map(drop)
        })
    });
    assert_eq!(lines.len(), 5 * 8 + 2);
    for line in lines {
        let id = line.split_whitespace().last().unwrap();
        let expected = usize::from(id != "0");
        assert_eq!(line.matches("request{").count(), expected, "{line}");
        let own = format!("request{{id={id}}}");
        assert_eq!(line.matches(&own).count(), expected, "{line}");
    }
}
