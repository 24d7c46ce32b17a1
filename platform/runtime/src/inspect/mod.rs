//! Seeing inside a runtime: dumps, statistics, events, the pinning watchdog and crash reports.

mod dump;
mod event;
mod fault;
mod render;
mod stats;
mod trace;
mod watchdog;

use std::io::Write;

pub use dump::Dump;
pub(crate) use dump::{Sighting, dump};
pub use event::Event;
pub(crate) use event::{Events, Observer};
pub use fault::report_panics_with;
pub(crate) use fault::{SignalStack, install_handlers};
pub use stats::{CarrierStats, Stats};
pub(crate) use watchdog::Watchdog;
pub use watchdog::{Pinning, PinningReport};

/// Ends the process. The message goes straight to stderr, past a test harness's capture.
pub(crate) fn exit(status: i32, message: std::fmt::Arguments<'_>) -> ! {
    let _ = writeln!(std::io::stderr(), "selvage: {message}");
    std::process::exit(status)
}
