//! Folding a dump's threads into groups of those that look alike.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;

use super::label;
use crate::lowlevel::{State, Thread, ThreadId};

/// How many ids a folded group lists.
const IDS_SHOWN: usize = 8;
/// Threads nested deeper than this are listed again from the top, which bounds all recursion.
pub(super) const MAX_DEPTH: usize = 24;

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

/// One thread, before folding.
pub(super) struct Entry {
    pub(super) thread: Thread,
    /// The parent's entry, and the parent's scopes down to the one that forked this thread.
    pub(super) parent: Option<(usize, usize)>,
    pub(super) depth: usize,
    pub(super) state: State,
    pub(super) waits_on: Option<&'static str>,
    pub(super) holder: Option<ThreadId>,
    pub(super) waited: Option<Duration>,
    pub(super) stack: Option<usize>,
    /// Its own open scopes, as an index into the paths.
    pub(super) open: Option<usize>,
}

/// Gives each distinct value an index.
pub(super) struct Table<T>(pub(super) HashMap<T, usize>);

impl<T: Eq + std::hash::Hash> Table<T> {
    pub(super) fn index(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    pub(super) fn into_list(self) -> Vec<T> {
        let mut pairs: Vec<_> = self.0.into_iter().collect();
        pairs.sort_unstable_by_key(|pair| pair.1);
        pairs.into_iter().map(|pair| pair.0).collect()
    }
}

/// Folds the entries, top down: threads are alike if they look alike and their parents are alike.
pub(super) fn fold(entries: &[Entry], paths: &[Vec<String>]) -> Vec<Group> {
    let mut keys = Table(HashMap::new());
    let mut group_of = Vec::with_capacity(entries.len());
    let mut groups: Vec<(Option<(usize, usize)>, Group)> = Vec::new();
    for entry in entries {
        let thread = &entry.thread;
        let parent = entry.parent.map(|(parent, path)| (group_of[parent], path));
        let stem = label(thread).trim_end_matches(|letter: char| letter.is_ascii_digit());
        let looks = (
            stem,
            thread.spawned_at(),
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
            ids: vec![entry.thread.id()],
            name: label(&entry.thread).to_owned(),
            state: entry.state,
            carrier: entry.thread.carrier(),
            waits_on: entry.waits_on,
            holder: entry.holder,
            waited_ms: None,
            spawned_at: entry.thread.spawned_at().to_string(),
            stack: entry.stack,
            scopes: Vec::new(),
        };
        entry.open.and_then(|open| group.scope(&paths[open]));
        group
    }

    fn include(&mut self, entry: &Entry) {
        if (1..IDS_SHOWN).contains(&self.count) {
            self.ids.push(entry.thread.id());
        }
        self.count += 1;
        self.carrier = self
            .carrier
            .filter(|&carrier| entry.thread.carrier() == Some(carrier));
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
