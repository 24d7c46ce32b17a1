//! Seeing inside a runtime: dumps, statistics, events and the pinning watchdog.

mod dump;
mod event;
mod fold;
mod render;
mod stats;
mod syscall;
mod trace;
mod watchdog;

use std::io::Write;
use std::time::Duration;

pub use dump::Dump;
pub(crate) use dump::dump;
pub use event::Event;
pub use stats::{CarrierStats, Stats};
pub(crate) use watchdog::Watchdog;
pub use watchdog::{Pinning, PinningReport};

use crate::cancel;
use crate::lowlevel::{Handle, Thread, is_virtual};
use crate::offload::Pool;

impl Handle {
    /// Counters and queue lengths. Never parks.
    pub fn stats(&self) -> Stats {
        Stats::of(self)
    }

    /// The latest reports of the pinning watchdog, oldest first. It keeps 64.
    pub fn recent_pinning(&self) -> Vec<Pinning> {
        self.local::<Watchdog>().recent()
    }

    /// Lists every thread by scope, with what it waits on and its stack, while they all go on running.
    ///
    /// It parks, and is not cancellable. Threads on a carrier that does not answer within a second
    /// are listed without their waits and stacks.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::runtime::Handle;
    ///
    /// let dump = selvage::run(|| Ok(Handle::current().dump()))?;
    /// assert!(dump.to_string().contains("\"main\""));
    /// # anyhow::Ok(())
    /// ```
    pub fn dump(&self) -> Dump {
        let dump = || dump(self);
        if !is_virtual() {
            return dump();
        }
        let offloaded = || Pool::Dumps.run(dump);
        cancel::shield(Duration::MAX, offloaded).unwrap_or_else(|_| dump())
    }
}

/// Ends the process. The message goes straight to stderr, past a test harness's capture.
pub(crate) fn exit(status: i32, message: std::fmt::Arguments<'_>) -> ! {
    let _ = writeln!(std::io::stderr(), "selvage: {message}");
    std::process::exit(status)
}

fn label(thread: &Thread) -> &str {
    thread.name().unwrap_or("unnamed")
}
