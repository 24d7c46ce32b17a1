//! What a process says as it dies.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;

use selvage_runtime::thread::{self, Builder};
use selvage_runtime::{Runtime, cancel, time};

use crate::support::{FOREVER, assert_says, isolated, ms};

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if black_box(true) {
        black_box(recurse(depth + 1)) + 1
    } else {
        depth
    }
}

#[inline(never)]
fn huge_frame() -> u64 {
    black_box(&mut [0_u64; 1 << 18])[7]
}

fn assert_overflows(environment: &[(&str, &str)], f: fn() -> u64) {
    let output = isolated(environment, || {
        drop(Builder::new().name("abyss").spawn(f).unwrap().join())
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert_says(
        &output,
        &[
            "\"abyss\"",
            "crashes.rs:",
            "has overflowed its stack of 1024 KiB",
        ],
    );
}

#[test]
fn endless_recursion_aborts_with_the_threads_name() {
    assert_overflows(&[], || recurse(0));
}

#[test]
fn a_frame_larger_than_the_stack_aborts_with_the_threads_name() {
    assert_overflows(&[], huge_frame);
}

#[test]
fn the_mprotect_guard_catches_an_overflow_too() {
    assert_overflows(&[("SELVAGE_STACK_GUARD", "mprotect")], || recurse(0));
}

#[test]
fn another_fault_is_not_called_an_overflow() {
    let output = isolated(&[], || {
        // SAFETY: not sound, on purpose: this process exists to fault.
        drop(thread::spawn(|| unsafe { std::ptr::dangling::<u8>().read_volatile() }).join());
    });
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_panic_names_the_thread_and_its_backtrace_has_the_users_frames() {
    #[inline(never)]
    fn price_the_cart() {
        panic!("no prices");
    }
    let output = isolated(&[("RUST_BACKTRACE", "1")], || {
        drop(
            Builder::new()
                .name("pricer")
                .spawn(price_the_cart)
                .unwrap()
                .join(),
        );
    });
    assert_says(
        &output,
        &["virtual thread \"pricer\"", "no prices", "price_the_cart"],
    );
}

#[test]
fn a_thread_that_outlasts_shutdown_is_named_and_the_process_exits() {
    let output = isolated(&[], || {
        let stubborn = || cancel::shield(FOREVER, || time::sleep(FOREVER));
        let runtime = Runtime::builder().shutdown_timeout(ms(50)).build().unwrap();
        drop(runtime.run(|| Ok(Builder::new().name("stubborn").spawn(stubborn)?)));
    });
    assert_eq!(output.status.code(), Some(1));
    assert_says(&output, &["after shutdown began", "\"stubborn\""]);
}

#[test]
fn shutdown_waits_for_a_thread_under_a_shield() {
    let output = isolated(&[], || {
        let (entering, entered) = selvage_runtime::sync::bounded(1);
        let commit = move || {
            cancel::shield(ms(60_000), || {
                entering.send(()).unwrap();
                time::sleep(ms(500)).unwrap();
                eprintln!("committed");
            });
        };
        let runtime = Runtime::builder().shutdown_timeout(ms(1)).build().unwrap();
        let main = || {
            thread::spawn(commit);
            Ok(entered.recv()?)
        };
        runtime.run(main).unwrap();
    });
    assert_says(&output, &["committed", "body returned"]);
}
