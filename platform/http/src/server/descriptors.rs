//! How many of the process's descriptors its servers' clients may take.

use rustix::process::{Resource, getrlimit};

#[derive(Clone, Copy)]
pub(super) struct Share {
    /// For all the servers of the process together. The rest is a reserve for the program's
    /// files, database connections and calls.
    pub(super) together: usize,
    /// What each server may have from the reserve, so that one port's crowd cannot shut another.
    pub(super) each: usize,
    /// How many evicted connections may still be closing while others take their places.
    pub(super) closing: usize,
}

impl Share {
    pub(super) fn current() -> Self {
        let limit = getrlimit(Resource::Nofile).current;
        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let reserve = (limit / 16).clamp(256, 4096).min(limit / 2);
        Self {
            together: limit - reserve,
            each: (reserve / 8).max(1),
            closing: (reserve / 16).clamp(1, 64),
        }
    }
}
