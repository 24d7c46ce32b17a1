//! Which errors have backtraces when `RUST_BACKTRACE` is set.
//!
//! std reads that variable once, so each test runs itself again in a process that has it.
#![cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]

use std::backtrace::BacktraceStatus;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow, bail};
use selvage_runtime::sync::Semaphore;
use selvage_runtime::{Runtime, cancel, time};
use selvage_structured::scope;

const HOUR: Duration = Duration::from_secs(3600);
const CHILDREN: usize = 20;

fn with_backtraces(body: impl FnOnce() + Send) {
    if env::var_os("SELVAGE_TEST_CHILD").is_some() {
        let runtime = Runtime::builder().carriers(1).build().unwrap();
        let body = || {
            body();
            Ok(())
        };
        return runtime.run(body).unwrap();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &test])
        .envs([("SELVAGE_TEST_CHILD", "1"), ("RUST_LIB_BACKTRACE", "1")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

fn is_traced(error: &anyhow::Error) -> bool {
    error.backtrace().status() == BacktraceStatus::Captured
}

/// Has a sibling's failure cancel some children, and counts those whose error has a backtrace.
fn traced_among_cancelled(child: &(dyn Fn() -> Result<()> + Sync)) -> usize {
    let (started, traced) = (Semaphore::new(0), Mutex::new(Vec::new()));
    let failed = scope(|scope| {
        for _ in 0..CHILDREN {
            scope.fork_unit(|| {
                started.add_permits(1);
                child().inspect_err(|error| traced.lock().unwrap().push(is_traced(error)))
            });
        }
        scope.fork_unit(|| {
            for _ in 0..CHILDREN {
                started.acquire()?.forget();
            }
            bail!("the cause")
        });
        scope.join_unit()
    });
    let cause = failed.unwrap_err();
    assert_eq!(cause.to_string(), "the cause");
    assert!(
        cause
            .backtrace()
            .to_string()
            .contains("traced_among_cancelled")
    );
    let traced = traced.into_inner().unwrap();
    assert_eq!(traced.len(), CHILDREN);
    traced.into_iter().filter(|&traced| traced).count()
}

/// One `?` for cancellations and real errors alike.
#[inline(never)]
fn convert(result: io::Result<()>) -> Result<()> {
    Ok(result?)
}

fn nap() -> Result<()> {
    convert(time::sleep(HOUR).map_err(io::Error::from))
}

fn broken() -> Result<()> {
    convert(Err(io::ErrorKind::BrokenPipe.into()))
}

#[test]
fn only_the_first_child_to_pass_a_cancellation_on_captures_a_backtrace() {
    with_backtraces(|| {
        let children: [&(dyn Fn() -> Result<()> + Sync); 3] = [
            &|| Ok(time::sleep(HOUR)?),
            &|| time::sleep(HOUR).context("cannot nap"),
            &nap,
        ];
        for child in children {
            assert_eq!([(); 2].map(|()| traced_among_cancelled(child)), [1, 0]);
        }
    });
}

#[test]
fn a_cancelled_child_keeps_the_backtrace_of_an_error_of_its_own() {
    with_backtraces(|| {
        assert_eq!(traced_among_cancelled(&nap), 1);
        let replaces = || time::sleep(HOUR).map_err(|_| anyhow!("cannot roll back"));
        assert_eq!(traced_among_cancelled(&replaces), CHILDREN);
        let cleans_up = || nap().or_else(|_| cancel::shield(HOUR, broken));
        assert_eq!(traced_among_cancelled(&cleans_up), CHILDREN);
    });
}

#[test]
fn an_error_that_is_only_logged_is_not_mistaken_for_the_cancellation() {
    with_backtraces(|| {
        let kept = Mutex::new(0);
        let child = || {
            let slept = time::sleep(HOUR);
            *kept.lock().unwrap() += usize::from(is_traced(&anyhow!("cannot roll back")));
            Ok(slept?)
        };
        traced_among_cancelled(&child);
        assert_eq!(kept.into_inner().unwrap(), CHILDREN);
    });
}

#[test]
fn the_same_calls_give_a_backtrace_unless_the_cancellation_is_from_outside() {
    with_backtraces(|| {
        assert_eq!(traced_among_cancelled(&nap), 1);
        assert!(is_traced(&broken().unwrap_err()));
        assert!(is_traced(
            &cancel::with_timeout(Duration::ZERO, nap).unwrap_err()
        ));
    });
}
