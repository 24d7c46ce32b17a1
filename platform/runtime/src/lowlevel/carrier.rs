//! One carrier, as any thread can see it.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Snapshot, Thread};
use crate::core::carrier::Remote;
use crate::core::clock::Nanos;
use crate::primitive::contain;

/// One of a runtime's carriers, from [`Handle::carriers`](super::Handle::carriers). No method parks.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::{Runtime, thread};
///
/// let runtime = Runtime::builder().carriers(1).build()?;
/// let handle = runtime.handle();
/// let parked = thread::Builder::new().runtime(&handle).spawn(thread::park)?;
/// while parked.thread().state() != thread::State::Parked {
///     thread::yield_now();
/// }
/// let (reply, replies) = std::sync::mpsc::channel();
/// let carrier = handle.carriers().next().unwrap();
/// carrier.snapshots(vec![parked.thread().clone()], move |seen| drop(reply.send(seen)));
/// assert_eq!(replies.recv()?[0].as_ref().unwrap().waits_on, Some("unpark"));
/// assert_eq!((carrier.started(), carrier.live()), (1, 1));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct Carrier<'a>(pub(super) &'a Remote);

impl Carrier<'_> {
    /// How many threads have ever started on it.
    pub fn started(self) -> u64 {
        self.0.started.load(Relaxed)
    }

    /// How many of those have not ended.
    pub fn live(self) -> usize {
        self.0.live()
    }

    /// How many threads it has, started or not.
    pub fn load(self) -> usize {
        self.0.load()
    }

    /// How many of its threads wait for a turn.
    pub fn queued(self) -> usize {
        let awake = !self.0.mailbox.inbox.is_asleep();
        let ready = if awake { self.0.ready.load(Relaxed) } else { 0 };
        ready.max(self.0.incoming()) + self.0.fresh.len()
    }

    /// How often it has switched to a thread.
    pub fn switches(self) -> u64 {
        self.0.switches.load(Relaxed)
    }

    /// How many unstarted threads it has taken from other carriers.
    pub fn steals(self) -> u64 {
        self.0.steals.load(Relaxed)
    }

    /// The total time that it has been awake.
    pub fn busy(self) -> Duration {
        let (total, since) = *self.0.busy.lock();
        let awake = (since != 0).then(|| Nanos::real().since(Nanos(since)));
        Duration::from_nanos(total) + awake.unwrap_or_default()
    }

    /// The thread that is on it now.
    pub fn running(self) -> Option<Thread> {
        self.0.with_running(|task| Thread(task.retain()))
    }

    /// Has the carrier describe `threads` between its other work, and call `reply` there. A thread
    /// that has ended, or is not this carrier's, gets `None`. A pinned carrier replies late,
    /// and one that has stopped drops `reply`. No thread of the carrier runs until `reply` returns,
    /// so it must not wait for one.
    pub fn snapshots(
        self,
        threads: Vec<Thread>,
        reply: impl FnOnce(Vec<Option<Snapshot>>) + Send + 'static,
    ) {
        self.0.mailbox.ask(Box::new(move || {
            // SAFETY: this is a job.
            let snapshots = threads
                .iter()
                .map(|thread| unsafe { Snapshot::of(&thread.0) });
            contain(|| reply(snapshots.collect()));
        }));
    }
}

impl fmt::Debug for Carrier<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Carrier").field(&self.0.os_thread()).finish()
    }
}
