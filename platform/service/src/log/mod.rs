//! The process's `tracing` subscriber.

mod format;
mod writer;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    panic::PanicHookInfo,
    sync::OnceLock,
    time::Duration,
};

use tracing::{Level, Subscriber};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt};

use crate::settings::Log;
use format::Lines;
use writer::Writer;

/// The targets of the spans that name a request and a worker. They are on at any level, so a warning has its id.
pub(crate) const REQUEST_SPAN: &str = "selvage::span::request";
pub(crate) const WORKER_SPAN: &str = "selvage::span::worker";

/// A reader that has stopped reading may delay exit by this much.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

static WRITER: OnceLock<Writer> = OnceLock::new();

/// Writes out queued log lines when dropped, blocking for two seconds at most. Keep it in `main`.
#[derive(Debug)]
#[must_use = "dropping the guard is what flushes the log at exit"]
pub struct LogGuard(());

impl Drop for LogGuard {
    fn drop(&mut self) {
        flush();
    }
}

impl Log {
    /// Sends `tracing` events to standard error, for commands that do not serve:
    /// [`run`](crate::run) does this itself. A process keeps its first subscriber.
    ///
    /// ```
    /// # mod selvage { pub mod service { pub use selvage_service::*; } }
    /// let settings = selvage::service::Loader::new("tool").load::<()>()?;
    /// let _flush_at_exit = settings.log.install();
    /// assert!(tracing::enabled!(tracing::Level::INFO));
    /// # anyhow::Ok(())
    /// ```
    pub fn install(&self) -> LogGuard {
        install(self);
        LogGuard(())
    }
}

pub(crate) fn install(settings: &Log) {
    set_global(tracing_subscriber::registry().with(lines(settings).and_then(filter(settings))));
}

/// As [`install`], with a second layer that `log.level` does not filter. False if there is a subscriber already.
#[cfg(feature = "otlp")]
pub(crate) fn install_with(
    settings: &Log,
    layer: impl Layer<tracing_subscriber::Registry> + Send + Sync,
) -> bool {
    let lines = lines(settings).with_filter(filter(settings));
    set_global(tracing_subscriber::registry().with(layer).with(lines))
}

pub(crate) fn flush() {
    if let Some(writer) = WRITER.get() {
        writer.flush(FLUSH_LIMIT);
    }
}

/// How many lines were dropped because standard error was not being read.
pub(crate) fn dropped() -> u64 {
    WRITER.get().map_or(0, Writer::dropped)
}

fn filter(settings: &Log) -> Targets {
    settings
        .level
        .0
        .clone()
        .with_targets([(REQUEST_SPAN, Level::ERROR), (WORKER_SPAN, Level::ERROR)])
}

fn lines(settings: &Log) -> Lines {
    Lines::new(
        settings.format,
        WRITER.get_or_init(|| Writer::start(std::io::stderr())),
    )
}

fn set_global(subscriber: impl Subscriber + Send + Sync) -> bool {
    let installed = selvage_runtime::lowlevel::set_global_subscriber(subscriber).is_ok();
    if installed && cfg!(panic = "unwind") {
        selvage_runtime::lowlevel::report_panics_with(log_panic);
    }
    installed
}

/// The standard report is written to standard error from the carrier, and in neither of our formats.
fn log_panic(info: &PanicHookInfo<'_>) -> bool {
    if !tracing::enabled!(target: "selvage::panic", Level::ERROR) {
        return false;
    }
    let message = info.payload_as_str().unwrap_or("(no message)");
    let backtrace =
        Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
    let thread = selvage_runtime::thread::current();
    tracing::error!(
        target: "selvage::panic",
        thread = thread.name(),
        thread_id = thread.id().as_u64(),
        spawned_at = %thread.spawned_at(),
        at = info.location().map(tracing::field::display),
        backtrace = backtrace.map(tracing::field::display),
        "panicked: {message}"
    );
    // std's words for a panic that cannot unwind. The process is about to abort, queue and all.
    if message.starts_with("panic in a ") {
        flush();
    }
    true
}
