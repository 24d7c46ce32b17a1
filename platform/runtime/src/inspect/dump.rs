//! Taking a thread dump.
//!
//! The tree comes from each task's list of children, one short lock at a time. Waits and stacks
//! come from the carriers, which resume a batch of parked threads between their other work. So
//! nothing stops the world, and a thread may have moved on by the time that the dump is read.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use serde::Serialize;

use super::trace;
use crate::cancel::Node;
use crate::context;
use crate::runtime::Shared;
use crate::task::{Task, TaskRef};
use crate::thread::{State, ThreadId};
use crate::time::Nanos;
use crate::wait::On;

/// How many threads a carrier describes in one go: about a millisecond's work.
const BATCH: usize = 128;
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_SHIELD: Duration = Duration::from_secs(600);
/// How many ids a folded group lists.
const IDS_SHOWN: usize = 8;
/// Threads nested deeper than this are listed again from the top, which bounds all recursion.
const MAX_DEPTH: usize = 24;

/// Every thread of a runtime, by scope. `Display` gives text, and `Serialize` gives JSON.
///
/// Sibling threads that differ only in id, numbered name, carrier and time waited are folded into
/// one group, as are the scopes that they own.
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

#[derive(Clone, Debug, Serialize)]
pub(super) struct Group {
    pub(super) count: usize,
    pub(super) ids: Vec<ThreadId>,
    /// That of the first thread.
    pub(super) name: String,
    pub(super) state: State,
    /// Set if they all share it.
    pub(super) carrier: Option<usize>,
    pub(super) waits_on: Option<&'static str>,
    pub(super) holder: Option<ThreadId>,
    /// The longest.
    pub(super) waited_ms: Option<u128>,
    pub(super) spawned_at: String,
    pub(super) stack: Option<usize>,
    pub(super) scopes: Vec<Scope>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Scope {
    pub(super) name: String,
    pub(super) owner: ThreadId,
    pub(super) groups: Vec<Group>,
    pub(super) scopes: Vec<Scope>,
}

/// The unwinder runs on the thread's own stack, so one with less left than this shows no frames.
const ROOM_TO_WALK: usize = 16 << 10;

/// A switched-out thread's own account of itself.
pub(crate) struct Sighting {
    waits_on: Option<&'static str>,
    holder: Option<ThreadId>,
    waited: Duration,
    addresses: Vec<usize>,
    scopes: Vec<String>,
    shielded_for: Option<Duration>,
}

impl Sighting {
    pub(crate) fn take(current: &Task, on: Option<&On<'_>>, waited: Duration) -> Self {
        let mut addresses = Vec::new();
        // The yielder is at the base of this stack.
        let used = current.own.yielder.get().addr() - (&raw const addresses).addr();
        if used + ROOM_TO_WALK < current.stack_size as usize {
            trace::walk(|address| addresses.push(address));
        }
        let now = Nanos::now();
        let shielded_until = current.node().shielded_until(now.after(LONGEST_SHIELD));
        Self {
            shielded_for: shielded_until
                .filter(|&end| end > now)
                .map(|end| end.since(now)),
            waits_on: on.map(|on| on.what),
            holder: on.and_then(On::holder),
            waited,
            addresses,
            scopes: scope_names(current.node()),
        }
    }
}

/// The scopes that a node's owner has open around it, outermost first.
fn scope_names(node: &Node) -> Vec<String> {
    let own = node
        .ancestry()
        .take_while(|above| above.owner == node.owner);
    let mut names: Vec<_> = own
        .filter_map(|node| Some(node.scope_name()?.to_string()))
        .collect();
    names.reverse();
    names
}

/// One thread, before folding.
struct Entry {
    task: TaskRef,
    /// The parent's entry, and the parent's scopes down to the one that forked this thread.
    parent: Option<(usize, usize)>,
    depth: usize,
    state: State,
    waits_on: Option<&'static str>,
    holder: Option<ThreadId>,
    waited: Option<Duration>,
    stack: Option<usize>,
    /// Its own open scopes, as an index into the paths.
    open: Option<usize>,
}

/// Gives each distinct value an index.
struct Table<T>(HashMap<T, usize>);

impl<T: Eq + std::hash::Hash> Table<T> {
    fn index(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn into_list(self) -> Vec<T> {
        let mut pairs: Vec<_> = self.0.into_iter().collect();
        pairs.sort_unstable_by_key(|pair| pair.1);
        pairs.into_iter().map(|pair| pair.0).collect()
    }
}

struct Survey {
    entries: Vec<Entry>,
    paths: Table<Vec<String>>,
    stacks: Table<Vec<usize>>,
    shielded_for: Option<Duration>,
}

/// Takes a dump. It blocks the OS thread, so a carrier that calls it does not answer.
pub(crate) fn dump(runtime: &Shared) -> Dump {
    let mut survey = Survey {
        entries: Vec::new(),
        paths: Table(HashMap::new()),
        stacks: Table(HashMap::new()),
        shielded_for: None,
    };
    survey.list_threads(runtime);
    let responsive = survey.ask_carriers(runtime);
    // Stacks that differ only in frames that are not shown, such as the carrier's, count as one.
    let mut named = Table(HashMap::new());
    let walked = survey.stacks.into_list();
    let shown: Vec<_> = walked
        .iter()
        .map(|stack| named.index(trace::name(stack)))
        .collect();
    for entry in &mut survey.entries {
        entry.stack = entry.stack.map(|stack| shown[stack]);
    }
    let carriers = responsive
        .into_iter()
        .enumerate()
        .map(|(index, responsive)| {
            let pinned_ms = runtime
                .watchdog
                .pinned_for(index)
                .map(|time| time.as_millis());
            CarrierState {
                index,
                responsive,
                pinned_ms,
            }
        });
    Dump {
        runtime: runtime.name.clone(),
        threads: survey.entries.len(),
        carriers: carriers.collect(),
        groups: fold(&survey.entries, &survey.paths.into_list()),
        stacks: named.into_list(),
        shielded_for: survey.shielded_for,
    }
}

impl Survey {
    /// Lists parents before their children.
    fn list_threads(&mut self, runtime: &Shared) {
        let me = context::current().id;
        for root in runtime.roots() {
            self.add(root, None);
        }
        let mut next = 0;
        while let Some(entry) = self.entries.get(next) {
            let mut children = Vec::new();
            let mut last = (std::ptr::null(), 0);
            for child in entry.task.family.lock().children() {
                // SAFETY: a listed child cannot finish while the lock is held.
                let Some(scope) = (unsafe { child.scope() }) else {
                    continue;
                };
                if !std::ptr::eq(last.0, scope) {
                    last = (scope, self.paths.index(scope_names(scope)));
                }
                if child.is_on(runtime) && child.id != me {
                    children.push((child.retain(), last.1));
                }
            }
            for (child, path) in children.into_iter().rev() {
                self.add(child, Some((next, path)));
            }
            next += 1;
        }
    }

    fn add(&mut self, task: TaskRef, parent: Option<(usize, usize)>) {
        let state = State::of(&task);
        if state == State::Finished {
            return;
        }
        let depth = parent.map_or(0, |(parent, _)| self.entries[parent].depth + 1) % MAX_DEPTH;
        let parent = parent.filter(|_| depth > 0);
        let (waits_on, holder, waited, stack, open) = Default::default();
        self.entries.push(Entry {
            task,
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
    fn ask_carriers(&mut self, runtime: &Shared) -> Vec<bool> {
        let mut unasked = vec![Vec::new(); runtime.carriers.len()];
        for (index, entry) in self.entries.iter().enumerate() {
            if let Some(carrier) = entry.task.carrier() {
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
            let batch: Vec<_> = batch
                .into_iter()
                .map(|at| (at, entries[at].task.clone()))
                .collect();
            let reply = reply.clone();
            runtime.carriers[carrier].ask(Box::new(move |me| {
                let seen = batch
                    .iter()
                    .filter_map(|(at, task)| Some((*at, me.inspect(task)?)));
                let _ = reply.send((carrier, seen.collect::<Vec<_>>()));
            }));
            true
        };
        let mut awaited: Vec<bool> = (0..runtime.carriers.len())
            .map(|carrier| ask(carrier, &self.entries, true))
            .collect();
        while awaited.contains(&true) {
            let Ok((carrier, seen)) = replies.recv_timeout(PATIENCE) else {
                break;
            };
            awaited[carrier] = ask(carrier, &self.entries, false);
            for (at, sighting) in seen {
                self.shielded_for = self.shielded_for.max(sighting.shielded_for);
                let entry = &mut self.entries[at];
                entry.state = if sighting.waits_on.is_some() {
                    State::Parked
                } else {
                    State::Runnable
                };
                (entry.waits_on, entry.holder) = (sighting.waits_on, sighting.holder);
                entry.waited = Some(sighting.waited);
                entry.stack = Some(self.stacks.index(sighting.addresses));
                entry.open = Some(self.paths.index(sighting.scopes));
            }
        }
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.stack.is_none())
        {
            let running = entry
                .task
                .carrier()
                .map(|index| runtime.carriers[index].running.load(Relaxed));
            if running == Some(entry.task.ptr().as_ptr()) {
                entry.state = State::Running;
            }
        }
        awaited.into_iter().map(|awaited| !awaited).collect()
    }
}

/// Folds the entries, top down: threads are alike if they look alike and their parents are alike.
fn fold(entries: &[Entry], paths: &[Vec<String>]) -> Vec<Group> {
    let mut keys = Table(HashMap::new());
    let mut group_of = Vec::with_capacity(entries.len());
    let mut groups: Vec<(Option<(usize, usize)>, Group)> = Vec::new();
    for entry in entries {
        let task = &entry.task;
        let parent = entry.parent.map(|(parent, path)| (group_of[parent], path));
        let stem = task
            .label()
            .trim_end_matches(|letter: char| letter.is_ascii_digit());
        let looks = (
            stem,
            task.spawned_at(),
            entry.state,
            entry.waits_on,
            entry.holder,
            entry.stack,
            entry.open,
        );
        let index = keys.index((parent, looks));
        group_of.push(index);
        if index == groups.len() {
            groups.push((parent, Group::new(entry, paths)));
        }
        groups[index].1.include(entry);
    }
    // Children come after their parents, so from the end each group is whole when it is attached.
    let mut top = Vec::new();
    while let Some((parent, group)) = groups.pop() {
        let siblings = parent.and_then(|(parent, path)| groups[parent].1.scope(&paths[path]));
        siblings
            .map_or(&mut top, |scope| &mut scope.groups)
            .push(group);
    }
    put_in_order(&mut top, &mut []);
    top
}

fn put_in_order(groups: &mut [Group], scopes: &mut [Scope]) {
    groups.reverse();
    groups
        .iter_mut()
        .for_each(|group| put_in_order(&mut [], &mut group.scopes));
    scopes
        .iter_mut()
        .for_each(|scope| put_in_order(&mut scope.groups, &mut scope.scopes));
}

impl Group {
    fn new(entry: &Entry, paths: &[Vec<String>]) -> Self {
        let mut group = Self {
            count: 0,
            ids: vec![entry.task.id],
            name: entry.task.label().to_owned(),
            state: entry.state,
            carrier: entry.task.carrier(),
            waits_on: entry.waits_on,
            holder: entry.holder,
            waited_ms: None,
            spawned_at: entry.task.spawned_at().to_string(),
            stack: entry.stack,
            scopes: Vec::new(),
        };
        entry.open.and_then(|open| group.scope(&paths[open]));
        group
    }

    fn include(&mut self, entry: &Entry) {
        if (1..IDS_SHOWN).contains(&self.count) {
            self.ids.push(entry.task.id);
        }
        self.count += 1;
        self.carrier = self
            .carrier
            .filter(|&carrier| entry.task.carrier() == Some(carrier));
        self.waited_ms = self
            .waited_ms
            .max(entry.waited.map(|waited| waited.as_millis()));
    }

    /// The scope at the end of `path`, made if need be.
    fn scope(&mut self, path: &[String]) -> Option<&mut Scope> {
        fn within<'a>(scopes: &'a mut Vec<Scope>, name: &str, owner: ThreadId) -> &'a mut Scope {
            let at = scopes
                .iter()
                .position(|scope| scope.name == name)
                .unwrap_or_else(|| {
                    scopes.push(Scope {
                        name: name.to_owned(),
                        owner,
                        groups: Vec::new(),
                        scopes: Vec::new(),
                    });
                    scopes.len() - 1
                });
            &mut scopes[at]
        }
        let (owner, (outermost, inner)) = (self.ids[0], path.split_first()?);
        let outermost = within(&mut self.scopes, outermost, owner);
        Some(inner.iter().take(MAX_DEPTH).fold(outermost, |scope, name| {
            within(&mut scope.scopes, name, owner)
        }))
    }
}
