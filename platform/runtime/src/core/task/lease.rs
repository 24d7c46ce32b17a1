//! A running thread's right to use its carrier, which the monitor can take away.
//!
//! A thread is *inside* the runtime while it uses its carrier, and while it is switched out. It can
//! lose the carrier only while it is outside.
//!
//! | State     | Event               | Who acts    | Next      |
//! |-----------|---------------------|-------------|-----------|
//! | `HELD`    | revoke              | the monitor | `ASKED`   |
//! | `ASKED`   | enter               | the thread  | `HELD`    |
//! | `ASKED`   | it is found inside  | the monitor | `HELD`    |
//! | `ASKED`   | it is found outside | the monitor | `REVOKED` |
//! | `REVOKED` | renew               | the thread  | `HELD`    |
//!
//! Each side writes its own word and then reads the other's, so at least one sees the other. That
//! takes a fence on both sides. `membarrier` lets the monitor pay for the thread's as well.

use std::sync::atomic::compiler_fence;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::primitive::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::primitive::atomic::{AtomicBool, AtomicU8, fence};

const HELD: u8 = 0;
const ASKED: u8 = 1;
const REVOKED: u8 = 2;

/// Whether `membarrier` works. It is settled before the first thread starts.
static ASYMMETRIC: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub(crate) struct Lease {
    /// Only the thread writes it.
    inside: AtomicBool,
    state: AtomicU8,
}

impl Lease {
    /// Call it before a runtime starts.
    pub(crate) fn prepare() {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            let works = membarrier(MembarrierCommand::RegisterPrivateExpedited)
                .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited));
            ASYMMETRIC.store(works.is_ok(), Relaxed);
        });
    }

    /// A task starts inside. One that has no carrier stays there.
    pub(super) fn new() -> Self {
        Self {
            inside: AtomicBool::new(true),
            state: AtomicU8::new(HELD),
        }
    }

    #[inline(always)]
    pub(crate) fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.state.load(Relaxed) == REVOKED
    }

    /// Goes inside, and returns whether the thread still has its carrier.
    #[inline(always)]
    pub(crate) fn enter(&self) -> bool {
        self.inside.store(true, Relaxed);
        // Pairs with the barrier in `revoke`.
        if ASYMMETRIC.load(Relaxed) {
            compiler_fence(SeqCst);
        } else {
            fence(SeqCst);
        }
        self.state.load(Acquire) == HELD || self.refuse()
    }

    #[cold]
    fn refuse(&self) -> bool {
        self.state.compare_exchange(ASKED, HELD, AcqRel, Acquire) != Err(REVOKED)
    }

    #[inline(always)]
    pub(crate) fn leave(&self) {
        // Release pairs with the acquire in `revoke`, and passes on the carrier's state.
        self.inside.store(false, Release);
    }

    /// For a thread that its carrier has just resumed.
    pub(crate) fn renew(&self) {
        self.state.store(HELD, Relaxed);
    }

    /// Returns whether the carrier is now the caller's. Only the runtime's one monitor calls it.
    pub(crate) fn revoke(&self) -> bool {
        let change = |from, to| {
            self.state
                .compare_exchange(from, to, AcqRel, Relaxed)
                .is_ok()
        };
        if self.is_inside() || !change(HELD, ASKED) {
            return false;
        }
        fence(SeqCst);
        let fenced =
            !ASYMMETRIC.load(Relaxed) || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        let outside = fenced && !self.inside.load(Acquire);
        change(ASKED, if outside { REVOKED } else { HELD }) && outside
    }
}

#[cfg(all(test, selvage_loom))]
#[test]
fn loom_a_carrier_has_one_user_at_a_time() {
    use loom::{cell::Cell, sync::Arc};

    loom::model(|| {
        let shared = Arc::new((Lease::new(), Cell::new(0)));
        let theirs = shared.clone();
        let monitor = loom::thread::spawn(move || {
            let (lease, uses) = &*theirs;
            let won = (0..2).any(|_| lease.revoke());
            won.then(|| uses.set(uses.get() + 1)).is_some()
        });
        let ((lease, uses), mut mine) = (&*shared, 0);
        lease.leave();
        for _ in 0..2 {
            if lease.enter() {
                uses.set(uses.get() + 1);
                mine += 1;
            }
            lease.leave();
        }
        let won = monitor.join().unwrap();
        assert_eq!(uses.get(), mine + u32::from(won));
        assert!(won == lease.is_revoked() && (won || mine == 2));
    });
}
