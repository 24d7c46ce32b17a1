//! What a thread that is switched out is doing.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::unwind;
use crate::core::carrier;
use crate::core::clock::Nanos;
use crate::core::task::{self, Node, On, Task, ThreadId};

/// The unwinder runs on the thread's own stack, so one with less left than this shows no frames.
const ROOM_TO_WALK: usize = 16 << 10;
const LONGEST_SHIELD: Duration = Duration::from_secs(600);

/// A thread's own account of itself, from [`Carrier::snapshots`](super::Carrier::snapshots).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// What it is parked on. A thread that only waits for its turn has nothing here.
    pub waits_on: Option<&'static str>,
    /// The thread in its way.
    pub holder: Option<ThreadId>,
    /// How long ago it last ran.
    pub waited: Duration,
    /// The return addresses on its stack, innermost first.
    pub addresses: Vec<usize>,
    /// The names of the scopes that it has open, outermost first.
    pub scopes: Vec<String>,
    /// The longest time left on a shield that it is under, of those that end within ten minutes.
    pub shielded_for: Option<Duration>,
}

impl Snapshot {
    /// # Safety
    ///
    /// The caller is a carrier's job.
    pub(super) unsafe fn of(task: &Task) -> Option<Self> {
        let answer = Rc::new(Cell::new(None));
        let slot = answer.clone();
        let visitor = move |on: Option<&On<'_>>, waited| slot.set(Some(Self::take(on, waited)));
        // SAFETY: by the caller's promise, and `take` neither parks nor panics.
        unsafe { carrier::try_hold()?.visit(task, Box::new(visitor)) };
        answer.take()
    }

    fn take(on: Option<&On<'_>>, waited: Duration) -> Self {
        let (current, mut addresses) = (task::current(), Vec::new());
        let used = carrier::stack_depth((&raw const addresses).addr()).unwrap_or(0);
        if used + ROOM_TO_WALK < current.stack_size as usize {
            unwind::walk(|address| addresses.push(address));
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
            scopes: own_scopes(current.node()),
        }
    }
}

/// The scopes that a node's owner has open around it, outermost first.
pub(super) fn own_scopes(node: &Node) -> Vec<String> {
    scope_names(
        node.ancestry()
            .take_while(|above| above.owner == node.owner),
    )
}

pub(super) fn scope_names<'a>(ancestry: impl Iterator<Item = &'a Node>) -> Vec<String> {
    let mut names: Vec<_> = ancestry
        .filter_map(|node| Some(node.scope()?.name.to_string()))
        .collect();
    names.reverse();
    names
}
