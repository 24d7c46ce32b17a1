//! Children with scripted endings, a stopwatch and a log.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, Once};
use std::time::Duration;

use anyhow::{Result, anyhow};
use selvage_runtime::cancel::{self, Cancelled, Reason};
use selvage_runtime::{Runtime, testing, time};
use selvage_structured::{Builder, ScopeError};

pub(crate) const HOUR: u64 = 3_600_000;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Runs `test` on virtual time, in several orders.
pub(crate) fn simulate(test: impl Fn() -> Result<()> + Sync) {
    for seed in 0..4 {
        testing::run_seeded(seed, &test).unwrap();
    }
}

/// Runs `test` on real time and two carriers.
pub(crate) fn in_parallel(test: impl FnOnce() -> Result<()> + Send) {
    on_carriers(2, test);
}

pub(crate) fn on_carriers(carriers: usize, test: impl FnOnce() -> Result<()> + Send) {
    let runtime = Runtime::builder().carriers(carriers).build().unwrap();
    runtime.run(test).unwrap();
}

pub(crate) fn within(millis: u64) -> Builder {
    Builder::new().timeout(ms(millis))
}

/// Runs `f` and checks how much virtual time it took.
#[track_caller]
pub(crate) fn takes<T>(millis: u64, f: impl FnOnce() -> T) -> T {
    let start = time::now();
    let value = f();
    assert_eq!(time::now() - start, ms(millis));
    value
}

pub(crate) fn succeed<T>(millis: u64, value: T) -> Result<T> {
    time::sleep(ms(millis))?;
    Ok(value)
}

pub(crate) fn fail<T>(millis: u64, message: &'static str) -> Result<T> {
    time::sleep(ms(millis))?;
    Err(anyhow!(message))
}

/// Runs `f` out of any cancellation's reach.
pub(crate) fn shielded<T>(f: impl FnOnce() -> T) -> T {
    cancel::shield(ms(HOUR), f)
}

/// Panics without printing.
pub(crate) fn panic_with<T>(payload: u32) -> T {
    resume_unwind(Box::new(payload))
}

#[track_caller]
pub(crate) fn panic_of<P: 'static, T>(f: impl FnOnce() -> T) -> P {
    let payload = catch_unwind(AssertUnwindSafe(f)).err().expect("a panic");
    *payload.downcast().expect("another payload")
}

#[track_caller]
pub(crate) fn panic_message<T>(f: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(f)).err().expect("a panic");
    match payload.downcast::<&str>() {
        Ok(literal) => literal.to_string(),
        Err(payload) => *payload.downcast().expect("a message"),
    }
}

#[track_caller]
pub(crate) fn message<T>(result: Result<T>) -> String {
    result.err().expect("an error").to_string()
}

pub(crate) fn timed_out<T>(result: &Result<T>) -> bool {
    let error = result.as_ref().err().and_then(|error| error.downcast_ref());
    matches!(error, Some(ScopeError::TimedOut))
}

pub(crate) fn reason<T>(result: &Result<T>) -> Option<Reason> {
    Cancelled::find(result.as_ref().err()?.as_ref()).map(|cancelled| cancelled.reason())
}

#[derive(Default)]
pub(crate) struct Counter(AtomicUsize);

impl Counter {
    /// Adds one, and returns the new count.
    pub(crate) fn bump(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// A value that adds one when it is dropped.
    pub(crate) fn on_drop(&self) -> BumpOnDrop<'_> {
        BumpOnDrop(self)
    }
}

pub(crate) struct BumpOnDrop<'a>(&'a Counter);

impl Drop for BumpOnDrop<'_> {
    fn drop(&mut self) {
        self.0.bump();
    }
}

/// The most calls that were ever inside `hold` at once.
#[derive(Default)]
pub(crate) struct Peak {
    now: AtomicUsize,
    most: AtomicUsize,
}

impl Peak {
    pub(crate) fn hold<T>(&self, f: impl FnOnce() -> T) -> T {
        self.most
            .fetch_max(self.now.fetch_add(1, SeqCst) + 1, SeqCst);
        let value = f();
        self.now.fetch_sub(1, SeqCst);
        value
    }

    pub(crate) fn get(&self) -> usize {
        self.most.load(SeqCst)
    }
}

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOG.lock()
            .unwrap()
            .push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines containing `marker` that are logged while `test` runs on virtual time. All tests share
/// the log, so each needs a marker of its own.
pub(crate) fn logged(marker: &str, test: impl FnOnce() -> Result<()> + Send) -> Vec<String> {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        tracing_subscriber::fmt()
            .without_time()
            .with_writer(|| LogWriter)
            .init();
        // Another test may have reached a call site just now, and found no subscriber to want it.
        tracing::callsite::rebuild_interest_cache();
    });
    testing::run(test).unwrap();
    LOG.lock()
        .unwrap()
        .extract_if(.., |line| line.contains(marker))
        .collect()
}
