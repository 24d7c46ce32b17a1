//! Crates that keep something in a thread-local. It must stay with its thread, and end with it.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;

use rand::{Rng, RngCore};
use tracing_error::{SpanTrace, SpanTraceStatus};

use crate::support::{CROWD, crowd, run, until};

/// `with` sets a value and calls back. `get` must see only the value that its own thread set.
///
/// The later crowds run on the stacks that the earlier ones left.
fn is_private(with: impl Fn(usize, &dyn Fn()) + Sync, get: impl Fn() -> Option<usize> + Sync) {
    run(|| {
        for _ in 0..3 {
            crowd(|me, meeting| {
                assert_eq!(get(), None);
                with(me, &|| {
                    meeting.meet();
                    assert_eq!(get(), Some(me));
                });
            });
        }
    });
}

#[test]
fn scoped_tls_binds_for_one_thread() {
    scoped_tls::scoped_thread_local!(static REQUEST: usize);
    is_private(
        |id, inside| REQUEST.set(&id, inside),
        || REQUEST.is_set().then(|| REQUEST.with(|id| *id)),
    );
}

#[test]
fn opentelemetry_context_stays_with_its_thread_even_if_never_detached() {
    use opentelemetry::Context;
    is_private(
        |id, inside| {
            std::mem::forget(Context::current_with_value(id).attach());
            inside();
        },
        || Context::current().get().copied(),
    );
}

#[test]
fn log_mdc_entries_stay_with_their_thread_even_if_never_removed() {
    is_private(
        |id, inside| {
            log_mdc::insert("request", id.to_string());
            inside();
        },
        || log_mdc::get("request", |id| id?.parse().ok()),
    );
}

#[test]
fn tracing_error_finds_its_layer_and_the_threads_own_span() {
    is_private(
        |id, inside| tracing::info_span!("request", id).in_scope(inside),
        || {
            let (trace, mut ids) = (SpanTrace::capture(), Vec::new());
            assert_ne!(trace.status(), SpanTraceStatus::UNSUPPORTED);
            trace.with_spans(|_, fields| {
                ids.extend(fields.strip_prefix("id=").map(|id| id.parse::<usize>()));
                true
            });
            assert!(ids.len() <= 1, "{trace}");
            ids.pop()?.ok()
        },
    );
}

/// This crate gives a finished thread's slot to a later thread by design, as it does on OS threads.
#[test]
fn thread_local_has_a_slot_for_each_live_thread() {
    run(|| {
        let slots = thread_local::ThreadLocal::<Cell<usize>>::new();
        crowd(|me, meeting| {
            slots.get_or_default().set(me);
            meeting.meet();
            assert_eq!(slots.get().map(Cell::get), Some(me));
        });
        assert_eq!(slots.into_iter().count(), CROWD);
    });
}

#[test]
fn arc_swap_guards_keep_their_values_across_a_park() {
    run(|| {
        let current = arc_swap::ArcSwap::from_pointee(0);
        let first = Arc::downgrade(&current.load_full());
        crowd(|me, meeting| {
            let guard = current.load();
            let seen = **guard;
            current.store(Arc::new(me + 1));
            meeting.meet();
            assert_eq!(**guard, seen);
        });
        until(|| first.strong_count() == 0);
    });
}

#[test]
fn rand_gives_each_thread_its_own_generator() {
    run(|| {
        let draw = |_| {
            crowd(|_, meeting| {
                let mut generator = rand::rng();
                let first = generator.next_u64();
                meeting.meet();
                [first, generator.random()]
            })
        };
        // A block that was copied, or reset with its seed, would repeat numbers.
        let numbers: HashSet<u64> = (0..3).flat_map(draw).flatten().collect();
        assert_eq!(numbers.len(), 3 * CROWD * 2);
    });
}

#[test]
fn regex_keeps_each_search_apart_across_a_park() {
    run(|| {
        let number = regex::Regex::new("[0-9]+").unwrap();
        crowd(|me, meeting| {
            let text = format!("{me} and {me}00");
            // The iterator holds a cache from a pool that knows its owner by a thread-local.
            let mut found = number.find_iter(&text).map(|found| found.as_str());
            assert_eq!(found.next(), Some(&*me.to_string()));
            meeting.meet();
            assert_eq!(found.next(), Some(&*format!("{me}00")));
        });
    });
}
