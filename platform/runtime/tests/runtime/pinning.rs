//! The pinning watchdog.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use selvage_runtime::runtime::{Event, Handle, Pinning, PinningReport};
use selvage_runtime::thread::{Builder, ScopeBuilder};
use selvage_runtime::{Runtime, time};

use crate::support::{assert_has, ms, on};

/// Runs `hog`, which must go on until its flag is set, and returns the report on it.
fn report(kind: PinningReport, hog: fn(&AtomicBool)) -> Pinning {
    let seen = &*Box::leak(Box::new((
        AtomicBool::new(false),
        Mutex::new(None::<std::thread::Thread>),
    )));
    let runtime = Runtime::builder()
        .carriers(1)
        .pinning_report(kind)
        .on_event(|event| {
            if let Event::Pinned(pinning) = event
                && pinning.name == "hog"
            {
                seen.0.store(true, SeqCst);
                seen.1.lock().unwrap().as_ref().unwrap().unpark();
            }
        });
    let body = || {
        *seen.1.lock().unwrap() = Some(std::thread::current());
        // The watchdog dozes while the runtime is idle, and must notice it wake.
        time::sleep(ms(30))?;
        ScopeBuilder::new().name("checkout").run(|scope| {
            Builder::new()
                .name("hog")
                .spawn_scoped(scope, || hog(&seen.0))
                .map(drop)
        })?;
        Ok(Handle::current()
            .recent_pinning()
            .into_iter()
            .find(|pinning| pinning.name == "hog"))
    };
    runtime.build().unwrap().run(body).unwrap().unwrap()
}

#[test]
fn a_short_report_names_the_thread_its_origin_and_its_system_call() {
    let pinning = report(PinningReport::Short, |seen| {
        while !seen.load(SeqCst) {
            std::thread::park()
        }
    });
    assert!(pinning.duration >= ms(20) && pinning.stack.is_empty());
    assert_has(
        &pinning.to_string(),
        &[
            "\"hog\"",
            "blocked in futex",
            "pinning.rs:",
            "\"run/checkout\"",
        ],
    );
}

#[test]
fn a_full_report_has_the_stack() {
    #[inline(never)]
    fn crunch_numbers(seen: &AtomicBool) {
        while !seen.load(SeqCst) {}
    }
    assert_has(
        &report(PinningReport::Full, crunch_numbers).to_string(),
        &["computing", "crunch_numbers"],
    );
}

#[test]
fn parking_is_not_pinning() {
    let pinned = on(1, || {
        time::sleep(ms(100)).map(|()| Ok(Handle::current().stats().pinned))?
    });
    assert_eq!(pinned, 0);
}
