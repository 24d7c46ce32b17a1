//! Taking a thread dump.
//!
//! The tree comes from each task's list of children, one short lock at a time. Waits and stacks
//! come from the carriers, which resume a batch of parked threads between their other work. So
//! nothing stops the world, and a thread may have moved on by the time that the dump is read.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::Duration;

use serde::Serialize;

use super::fold::{Entry, Group, MAX_DEPTH, Table, fold};
use super::syscall::blocking_call;
use super::{Watchdog, trace};
use crate::lowlevel::{Handle, State, Thread, current_id};
use crate::offload::Pools;

/// How many threads a carrier describes in one go: about a millisecond's work.
const BATCH: usize = 128;
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Every thread of a runtime, by scope. `Display` gives text, and `Serialize` gives JSON.
///
/// Sibling threads that differ only in id, numbered name, carrier and time waited are folded into
/// one group, as are the scopes that they own.
///
/// A thread that is running shows the system call that it is blocked in, if any. It shows its frames
/// only with [`PinningReport::Full`](super::PinningReport::Full), since that interrupts it. A thread
/// with under 16 KiB of stack left shows none.
#[derive(Clone, Debug, Serialize)]
pub struct Dump {
    pub(super) runtime: String,
    pub(super) threads: usize,
    pub(super) carriers: Vec<CarrierState>,
    pub(super) stacks: Vec<Vec<String>>,
    pub(super) groups: Vec<Group>,
    #[serde(skip)]
    shielded_for: Option<Duration>,
}

impl Dump {
    /// The longest time left on a [shield](crate::cancel::shield) that a thread was under, which is
    /// how long a stop should wait for commits. A shield with over ten minutes left only hides work
    /// from a deadline, and does not count.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::{cancel, runtime::Handle};
    /// use std::time::Duration;
    ///
    /// let left = |limit| selvage::run(|| Ok(cancel::shield(limit, || Handle::current().dump()).shielded_for()));
    /// assert!(left(Duration::from_secs(300))?.is_some());
    /// assert_eq!(left(Duration::MAX)?, None);
    /// # anyhow::Ok(())
    /// ```
    pub fn shielded_for(&self) -> Option<Duration> {
        self.shielded_for
    }
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct CarrierState {
    pub(super) index: usize,
    pub(super) responsive: bool,
    pub(super) pinned_ms: Option<u128>,
}

struct Collector {
    entries: Vec<Entry>,
    paths: Table<Vec<String>>,
    stacks: Table<Vec<usize>>,
    shielded_for: Option<Duration>,
}

/// Takes a dump. It blocks the OS thread, so a carrier that calls it does not answer.
pub(crate) fn dump(runtime: &Handle) -> Dump {
    let mut collector = Collector {
        entries: Vec::new(),
        paths: Table(HashMap::new()),
        stacks: Table(HashMap::new()),
        shielded_for: None,
    };
    collector.list_threads(runtime);
    let responsive = collector.ask_carriers(runtime);
    collector.look_at_os_threads(runtime);
    // Stacks that differ only in frames that are not shown, such as the carrier's, count as one.
    let mut named = Table(HashMap::new());
    let walked = collector.stacks.into_list();
    let shown: Vec<_> = walked
        .iter()
        .map(|stack| named.index(trace::name(stack)))
        .collect();
    for entry in &mut collector.entries {
        entry.stack = entry.stack.map(|stack| shown[stack]);
    }
    let carriers = responsive
        .into_iter()
        .enumerate()
        .map(|(index, responsive)| {
            let pinned_ms = runtime
                .local::<Watchdog>()
                .pinned_for(index)
                .map(|time| time.as_millis());
            CarrierState {
                index,
                responsive,
                pinned_ms,
            }
        });
    Dump {
        runtime: runtime.name().to_owned(),
        threads: collector.entries.len(),
        carriers: carriers.collect(),
        groups: fold(&collector.entries, &collector.paths.into_list()),
        stacks: named.into_list(),
        shielded_for: collector.shielded_for,
    }
}

impl Collector {
    /// Lists parents before their children.
    fn list_threads(&mut self, runtime: &Handle) {
        for root in runtime.roots() {
            self.add(root, None);
        }
        let mut next = 0;
        while let Some(entry) = self.entries.get(next) {
            for (scopes, children) in runtime.children(&entry.thread) {
                let path = self.paths.index(scopes);
                for child in children
                    .into_iter()
                    .filter(|child| child.id() != current_id())
                {
                    self.add(child, Some((next, path)));
                }
            }
            next += 1;
        }
    }

    fn add(&mut self, thread: Thread, parent: Option<(usize, usize)>) {
        let state = thread.state();
        if state == State::Finished {
            return;
        }
        let depth = parent.map_or(0, |(parent, _)| self.entries[parent].depth + 1) % MAX_DEPTH;
        let parent = parent.filter(|_| depth > 0);
        let (waits_on, holder, waited, stack, open) = Default::default();
        self.entries.push(Entry {
            thread,
            parent,
            depth,
            state,
            waits_on,
            holder,
            waited,
            stack,
            open,
        });
    }

    /// Fills in waits and stacks, and returns which carriers answered.
    fn ask_carriers(&mut self, runtime: &Handle) -> Vec<bool> {
        let carriers: Vec<_> = runtime.carriers().collect();
        let mut unasked = vec![Vec::new(); carriers.len()];
        for (index, entry) in self.entries.iter().enumerate() {
            if let Some(carrier) = entry.thread.carrier() {
                unasked[carrier].push(index);
            }
        }
        let (reply, replies) = mpsc::channel();
        let mut ask = |carrier: usize, entries: &[Entry], first: bool| {
            let rest = unasked[carrier].len().saturating_sub(BATCH);
            let batch = unasked[carrier].split_off(rest);
            if batch.is_empty() && !first {
                return false;
            }
            let threads = batch
                .iter()
                .map(|&at: &usize| entries[at].thread.clone())
                .collect();
            let reply = reply.clone();
            carriers[carrier].snapshots(threads, move |snapshots| {
                let seen = batch.into_iter().zip(snapshots);
                let seen: Vec<_> = seen.filter_map(|(at, seen)| Some((at, seen?))).collect();
                let _ = reply.send((carrier, seen));
            });
            true
        };
        let mut awaited: Vec<bool> = (0..carriers.len())
            .map(|carrier| ask(carrier, &self.entries, true))
            .collect();
        while awaited.contains(&true) {
            let Ok((carrier, seen)) = replies.recv_timeout(REPLY_TIMEOUT) else {
                break;
            };
            awaited[carrier] = ask(carrier, &self.entries, false);
            for (at, snapshot) in seen {
                self.shielded_for = self.shielded_for.max(snapshot.shielded_for);
                let entry = &mut self.entries[at];
                entry.state = if snapshot.waits_on.is_some() {
                    State::Parked
                } else {
                    State::Runnable
                };
                (entry.waits_on, entry.holder) = (snapshot.waits_on, snapshot.holder);
                entry.waited = Some(snapshot.waited);
                entry.stack = Some(self.stacks.index(snapshot.addresses));
                entry.open = Some(self.paths.index(snapshot.scopes));
            }
        }
        awaited.into_iter().map(|awaited| !awaited).collect()
    }

    /// Describes the threads that no carrier could, because they are on an OS thread.
    fn look_at_os_threads(&mut self, runtime: &Handle) {
        let on_carriers = runtime.carriers().filter_map(|carrier| carrier.running());
        let mut running: HashMap<_, _> = on_carriers.map(|thread| (thread.id(), None)).collect();
        let stalls = runtime.stalls().into_iter();
        let stalls = stalls.map(|stall| (stall.thread.id(), (stall.os_thread, stall.since)));
        let offloaded = runtime.local::<Pools>().running();
        running.extend(stalls.chain(offloaded).map(|(id, place)| (id, Some(place))));
        let takes_stacks = runtime.local::<Watchdog>().takes_stacks();
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.stack.is_none())
        {
            let Some(place) = running.get(&entry.thread.id()) else {
                continue;
            };
            if entry.state != State::Parked {
                entry.state = State::Running;
            }
            if let Some((os_thread, since)) = *place {
                entry.waits_on = blocking_call(os_thread);
                entry.waited = Some(since.elapsed());
                entry.stack = takes_stacks.then(|| self.stacks.index(os_thread.backtrace()));
            }
        }
    }
}
