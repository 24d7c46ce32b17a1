//! Sockets, TLS, files and processes, on the driver that `SELVAGE_DRIVER` selects.

mod buffered;
mod datagram;
mod fairness;
mod fs;
mod process;
mod races;
mod resolve;
mod stdio;
mod stream;
#[cfg(feature = "tls")]
mod tls;

use std::fmt::Debug;
use std::io::{self, ErrorKind::*};
use std::time::Duration;

use selvage_io::net::{TcpListener, TcpStream};
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::{Cancelled, Runtime, thread};

type Result<T = ()> = anyhow::Result<T>;

const BRIEF: Duration = Duration::from_millis(10);

/// Runs `body` on a single carrier with no spare OS thread, where a call that blocked it would stop the test.
fn on_one_carrier(body: impl FnOnce() -> Result + Send) -> Result {
    let runtime = Runtime::builder().carriers(1).spare_threads(0).build()?;
    runtime.run(|| cancel::with_timeout(Duration::from_secs(120), body))
}

/// Runs `body` on a virtual thread and then on a plain OS thread.
fn on_both_kinds_of_thread(body: impl Fn() -> Result + Sync) -> Result {
    on_one_carrier(&body)?;
    body()
}

fn tcp_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    Ok((client, listener.accept()?.0))
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

#[track_caller]
fn assert_fails<T: Debug>(result: io::Result<T>, kind: io::ErrorKind) {
    assert_eq!(result.unwrap_err().kind(), kind);
}

#[track_caller]
fn assert_stopped<T: Debug>(result: io::Result<T>, reason: Reason) {
    let (error, expected) = (result.unwrap_err(), Cancelled::new(reason));
    assert_eq!(Cancelled::find(&error), Some(expected), "{error}");
}

/// Asserts that `call` is still waiting when a short deadline passes, and says so.
#[track_caller]
fn assert_waits<T: Debug>(call: impl FnOnce() -> io::Result<T>) {
    assert_stopped(cancel::with_timeout(BRIEF, call), Reason::Deadline);
}

fn while_cancelled<T>(body: impl FnOnce() -> T) -> T {
    let token = Token::new();
    token.cancel(Reason::Explicit);
    token.run(body)
}

/// Asserts that `call` fails in a scope that is cancelled already.
#[track_caller]
fn assert_cancels<T: Debug>(call: impl FnOnce() -> io::Result<T>) {
    assert_stopped(while_cancelled(call), Reason::Explicit);
}

/// Asserts that `write`, on the only thread of its carrier, waits without using the processor.
#[track_caller]
fn assert_idles(mut write: impl FnMut() -> io::Result<usize>) {
    use rustix::time::{ClockId, clock_gettime};
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let busy = loop {
        let before = used();
        if cancel::with_timeout(Duration::from_secs(1), &mut write).is_err() {
            break used() - before;
        }
    };
    assert!(busy < Duration::from_millis(100), "it ran for {busy:?}");
}

/// In the test runner, a command that runs the calling test again, alone. In that run, `None`.
fn rerun() -> Option<std::process::Command> {
    const MARK: &str = "SELVAGE_TEST_RERUN";
    std::env::var_os(MARK).is_none().then(|| {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let test = std::thread::current().name().unwrap().to_owned();
        command
            .args([&test, "--exact", "--nocapture"])
            .env(MARK, "1");
        command
    })
}

/// Runs the calling test's `body` in a process that no other test shares.
fn in_own_process(body: impl FnOnce() -> Result) -> Result {
    rerun().map_or_else(body, assert_passes)
}

fn assert_passes(mut rerun: std::process::Command) -> Result {
    let output = rerun.output()?;
    let report = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(report.contains("1 passed"), "{report}");
    Ok(())
}
