//! The pinning watchdog.

use std::io::{PipeReader, Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use selvage_runtime::runtime::{Event, Handle, Pinning, PinningReport};
use selvage_runtime::thread::{Builder, ScopeBuilder};
use selvage_runtime::{Runtime, time};

use crate::support::{assert_has, ms, on};

/// Runs `hog`, which must go on until it is told that it was seen, and returns the report on it.
fn report(kind: PinningReport, hog: fn(&AtomicBool, &PipeReader)) -> Pinning {
    let seen = &*Box::leak(Box::new(AtomicBool::new(false)));
    let (reader, writer) = std::io::pipe().unwrap();
    let runtime = Runtime::builder()
        .carriers(1)
        .pinning_report(kind)
        .on_event(move |event| {
            if let Event::Pinned(pinning) = event
                && pinning.name == "hog"
            {
                seen.store(true, SeqCst);
                (&writer).write_all(b"x").unwrap();
            }
        });
    let body = || {
        // The monitor sleeps while the runtime is idle, and must notice it wake.
        time::sleep(ms(30))?;
        ScopeBuilder::new().name("checkout").run(|scope| {
            Builder::new()
                .name("hog")
                .spawn_scoped(scope, || hog(seen, &reader))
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
    let pinning = report(PinningReport::Short, |_, mut pipe| {
        pipe.read_exact(&mut [0]).unwrap()
    });
    assert!(pinning.duration >= ms(20) && pinning.stack.is_empty());
    assert_has(
        &pinning.to_string(),
        &[
            "\"hog\"",
            "kept a spare OS thread",
            "blocked in read",
            "pinning.rs:",
            "\"run/checkout\"",
        ],
    );
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "musl's signal frames cannot be unwound")]
fn a_full_report_has_the_stack() {
    #[inline(never)]
    fn crunch_numbers(seen: &AtomicBool, _: &PipeReader) {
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
