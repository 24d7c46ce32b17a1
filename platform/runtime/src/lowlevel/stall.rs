//! Threads that block or compute without parking.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::snapshot::scope_names;
use super::{Handle, OsThread, Thread};
use crate::core::clock::Nanos;
use crate::core::task::Task;

/// A virtual thread that has kept an OS thread for a millisecond or more, in a foreign call or a
/// computation.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::runtime::Handle;
/// use std::io::{Read, Write};
///
/// let (mut reader, mut writer) = std::io::pipe()?;
/// selvage::run(|| {
///     let blocked = selvage::thread::spawn(move || reader.read(&mut [0]));
///     let is_it = |stall: &selvage::lowlevel::Stall| stall.thread.id() == blocked.thread().id();
///     while !Handle::current().stalls().iter().any(|stall| is_it(stall) && stall.handed_off) {
///         selvage::thread::yield_now();
///     }
///     writer.write_all(b"x")?;
///     assert_eq!(blocked.join()??, 1);
///     Ok(())
/// })?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stall {
    /// The virtual thread.
    pub thread: Thread,
    /// The OS thread that it keeps.
    pub os_thread: OsThread,
    /// When it was first seen there, by the real clock.
    pub since: Instant,
    /// Whether its carrier has moved to another OS thread. If not, its neighbours wait for it.
    pub handed_off: bool,
}

impl Handle {
    /// The threads that are keeping an OS thread.
    pub fn stalls(&self) -> Vec<Stall> {
        let stall = |task: &Task, os_thread, since: Nanos, handed_off| Stall {
            thread: Thread(task.retain()),
            os_thread,
            since: since.to_instant(),
            handed_off,
        };
        let pinning = self.0.carriers.iter().filter_map(|carrier| {
            let since = Some(carrier.pinned_since.load(Relaxed)).filter(|&since| since != 0)?;
            carrier.with_running(|task| stall(task, carrier.os_thread(), Nanos(since), false))
        });
        let mut stalls: Vec<_> = pinning.collect();
        let detours = self.0.spares.detours();
        stalls.extend(
            detours
                .iter()
                .map(|at| stall(&at.task, at.os_thread, at.since, true)),
        );
        stalls
    }

    /// The scopes that a stalled thread was forked in, outermost first, unless it has moved on.
    pub fn scopes_of(&self, stall: &Stall) -> Option<Vec<String>> {
        let id = stall.thread.id();
        let scopes = |task: &Task| (task.id == id).then(|| scope_names(task.root.ancestry()));
        let carrier = self.0.carriers.get(stall.thread.carrier()?)?;
        (carrier.with_running(scopes).flatten())
            .or_else(|| self.0.spares.with_detour(id, scopes)?)
    }
}
