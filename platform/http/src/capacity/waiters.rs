//! The connections that are waiting for their clients, and the eviction of the one that has waited
//! longest when its memory or its place is needed.
//!
//! A connection announces a wait in one word of its [`Peer`], so a request takes no lock for it.
//! Eviction scans those words, and keeps the sorted result for the evictions that follow.
//!
//! | State   | Event                   | Who acts   | Next    | Who takes back its bytes |
//! |---------|-------------------------|------------|---------|--------------------------|
//! | busy    | a wait begins           | its thread | waiting |                          |
//! | waiting | the wait ends           | its thread | busy    | its thread               |
//! | waiting | it is the oldest waiter | any thread | evicted | the evictor              |
//! | evicted | the wait ends           | its thread | closing |                          |
//!
//! The word carries all that is shared, so every access is `Relaxed`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use selvage_runtime::cancel::Reason;
use selvage_runtime::lowlevel::lock;
use selvage_runtime::time;

use super::Peer;

const BUSY: u64 = 0;
const EVICTED: u64 = u64::MAX;
/// How long a scan that found nobody holds good.
const RESCAN_AFTER: Duration = Duration::from_millis(10);

/// A waiting connection's word: when the wait began, whether it is idle, and the KiB that it holds.
#[derive(Clone, Copy)]
struct Wait(u64);

impl Wait {
    const KIB_BITS: u32 = 24;
    const MAX_KIB: u64 = (1 << Self::KIB_BITS) - 1;
    const IDLE: u64 = 1 << Self::KIB_BITS;
    const SINCE_SHIFT: u32 = Self::KIB_BITS + 1;

    fn of(word: u64) -> Option<Self> {
        (word != BUSY && word != EVICTED).then_some(Self(word))
    }

    fn since(self) -> u64 {
        self.0 >> Self::SINCE_SHIFT
    }

    fn bytes(self) -> usize {
        (self.0 & Self::MAX_KIB) as usize * 1024
    }
}

/// How an eviction reaches a wait.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// For a request, perhaps with no thread. Closing the socket's receiving side ends it.
    Idle,
    /// Under the peer's `evicted` token.
    Cancellable,
}

pub(crate) struct Waiters {
    epoch: Instant,
    max_bytes: usize,
    pub(crate) bytes: AtomicUsize,
    pub(crate) evicted: AtomicU64,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// By address.
    peers: HashMap<usize, Weak<Peer>>,
    /// One for each `Need`.
    scans: [Scan; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Memory,
    Place,
}

#[derive(Default)]
struct Scan {
    /// When each began to wait, oldest last.
    found: Vec<(u64, Weak<Peer>)>,
    found_none_at: Option<Instant>,
}

impl Waiters {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self {
            epoch: time::now(),
            max_bytes,
            bytes: AtomicUsize::new(0),
            evicted: AtomicU64::new(0),
            table: Mutex::default(),
        }
    }

    pub(crate) fn add(&self, peer: &Arc<Peer>) {
        let key = Arc::as_ptr(peer).addr();
        lock(&self.table).peers.insert(key, Arc::downgrade(peer));
    }

    pub(crate) fn remove(&self, peer: &Arc<Peer>) {
        lock(&self.table).peers.remove(&Arc::as_ptr(peer).addr());
    }

    /// Announces a wait that holds `bytes`, and evicts others if those are over the limit.
    #[inline]
    pub(crate) fn begin(&self, peer: &Peer, kind: Kind, since: Instant, bytes: usize) {
        // One large body must neither be refused outright nor drive everyone else out.
        let kib = bytes.min(self.max_bytes / 2).div_ceil(1024) as u64;
        let idle = if kind == Kind::Idle { Wait::IDLE } else { 0 };
        let wait = Wait(self.stamp(since) << Wait::SINCE_SHIFT | idle | kib.min(Wait::MAX_KIB));
        if kib > 0 {
            self.bytes.fetch_add(wait.bytes(), Relaxed);
            while self.bytes.load(Relaxed) > self.max_bytes && self.evict(Need::Memory, u64::MAX) {}
        }
        peer.wait.store(wait.0, Relaxed);
    }

    /// Ends the wait, if there is one. Returns whether the connection was evicted meanwhile.
    #[inline]
    pub(crate) fn end(&self, peer: &Peer) -> bool {
        let word = peer.wait.swap(BUSY, Relaxed);
        if let Some(bytes @ 1..) = Wait::of(word).map(Wait::bytes) {
            self.bytes.fetch_sub(bytes, Relaxed);
        }
        word == EVICTED
    }

    /// Evicts the oldest waiter, if it has waited for `at_least`. It closes a moment later.
    pub(crate) fn evict_for_place(&self, at_least: Duration) -> bool {
        let now = self.stamp(time::now());
        self.evict(Need::Place, now.saturating_sub(at_least.as_millis() as u64))
    }

    /// How many connections, waiting or not, pass `test`.
    pub(super) fn count(&self, test: impl Fn(&Peer) -> bool) -> usize {
        let table = lock(&self.table);
        let peers = table.peers.values().filter_map(Weak::upgrade);
        peers.filter(|peer| test(peer)).count()
    }

    /// Milliseconds, from one so that no wait reads as `BUSY`. They fit for 17 years.
    #[inline]
    pub(super) fn stamp(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.epoch).as_millis() as u64 + 1
    }

    /// The time that a stamp stands for. Zero is no stamp.
    pub(super) fn instant(&self, stamp: u64) -> Option<Instant> {
        Some(self.epoch + Duration::from_millis(stamp.checked_sub(1)?))
    }

    #[cold]
    fn evict(&self, need: Need, latest: u64) -> bool {
        let Some((peer, wait)) = lock(&self.table).claim(need, latest) else {
            return false;
        };
        self.bytes.fetch_sub(wait.bytes(), Relaxed);
        self.evicted.fetch_add(1, Relaxed);
        tracing::debug!(peer = %peer.address, "a stalled connection was evicted");
        match &peer.socket {
            Some(socket) if wait.0 & Wait::IDLE != 0 => drop(socket.shutdown(Shutdown::Read)),
            _ => peer.evicted.cancel(Reason::Explicit),
        }
        true
    }
}

impl Table {
    /// Marks the oldest waiter as evicted, unless its wait began after `latest`.
    fn claim(&mut self, need: Need, latest: u64) -> Option<(Arc<Peer>, Wait)> {
        let helps = |wait: &Wait| need == Need::Place || wait.bytes() > 0;
        let scan = &mut self.scans[need as usize];
        let mut has_scanned = false;
        loop {
            while let Some((since, peer)) = scan.found.pop_if(|(since, _)| *since <= latest) {
                let is_same = |wait: &Wait| wait.since() == since && helps(wait);
                let claim = |word| Wait::of(word).filter(is_same).map(|_| EVICTED);
                if let Some(peer) = peer.upgrade()
                    && let Ok(word) = peer.wait.fetch_update(Relaxed, Relaxed, claim)
                {
                    return Some((peer, Wait(word)));
                }
            }
            let now = time::now();
            let is_fresh = scan.found_none_at.is_some_and(|at| now < at + RESCAN_AFTER);
            if !scan.found.is_empty() || has_scanned || is_fresh {
                return None;
            }
            has_scanned = true;
            scan.found.extend(self.peers.values().filter_map(|peer| {
                let wait = Wait::of(peer.upgrade()?.wait.load(Relaxed)).filter(helps)?;
                Some((wait.since(), peer.clone()))
            }));
            scan.found
                .sort_unstable_by_key(|(since, _)| Reverse(*since));
            scan.found_none_at = scan.found.is_empty().then_some(now);
        }
    }
}
