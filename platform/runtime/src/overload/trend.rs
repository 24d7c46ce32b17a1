//! Tells overload from a burst, by whether a queue that is already late goes on growing.
//!
//! Delay alone cannot tell them apart. A burst makes a long queue that then shrinks, and clients
//! that wait for each answer make a long queue that stays level. Serving everyone in order is right
//! for both.
//!
//! | Phase    | Event                                                     | Next     |
//! |----------|-----------------------------------------------------------|----------|
//! | steady   | the backlog reaches a new peak while the oldest is late   | growing  |
//! | growing  | the queue empties, or the peaks stop                      | steady   |
//! | growing  | it has grown for `LONGEST_BURST`, or late waiters give up | shedding |
//! | shedding | a `WINDOW` passes in which few were refused               | steady   |
//!
//! Growth is served newest first. That refuses nobody and keeps answers prompt, so the verdict can
//! wait until it is sure.

use std::time::{Duration, Instant};

/// A wait longer than this is late.
pub(super) const LATE: Duration = Duration::from_millis(100);
/// The longest wait that slow service can excuse.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_BURST: Duration = Duration::from_secs(2);
/// Growth is over after this long and this many served with no new peak, or after a `WINDOW`.
const LULL: (Duration, u64) = (Duration::from_millis(250), 128);
/// This many late waiters that give up show that the queue is longer than its callers can bear.
const TOO_MANY_LOST: u64 = 8;
/// A queue is young until it has served more than this.
const YOUNG: u64 = 8;
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Trend {
    phase: Phase,
    /// Those who wait, and those who have left unserved since the queue became late.
    backlog: u64,
    /// The highest backlog that counted, since the queue was empty.
    peak: u64,
    /// How many have been served since then.
    served: u64,
    /// When one was last served, or the queue began.
    moved_at: Option<Instant>,
    /// The longest time between two such moves, in this growth or window.
    pause: Duration,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Steady,
    Growing(Growth),
    Shedding(Window),
}

#[derive(Debug)]
struct Growth {
    since: Instant,
    backlog_then: u64,
    served: u64,
    lost: u64,
    /// The time of the last peak, and `served` then.
    peaked: (Instant, u64),
    /// Whether it has been more than chance would explain.
    is_clear: bool,
}

#[derive(Debug)]
struct Window {
    since: Instant,
    /// Allows for slow service, under which a queue with room to spare still has long waits.
    longest_wait: Duration,
    served: u64,
    refused: u64,
    refused_at: Instant,
    was_empty: bool,
}

impl Trend {
    /// One of `count` arrivals has joined `waiting` others, of whom the oldest has `waited`.
    pub(super) fn arrive(&mut self, now: Instant, count: u64, waiting: usize, waited: Duration) {
        if waiting == 0 {
            self.moved_at = Some(now);
        }
        self.backlog += count;
        if waited <= LATE && matches!(self.phase, Phase::Steady) {
            self.backlog = waiting as u64 + 1;
            self.peak = self.peak.max(self.backlog);
        } else if self.backlog > self.peak + self.step() {
            self.peak = self.backlog;
            self.grow(now, 0);
        }
    }

    pub(super) fn serve(&mut self, now: Instant) {
        self.backlog = self.backlog.saturating_sub(1);
        self.served += 1;
        let last = self.moved_at.replace(now).unwrap_or(now);
        self.pause = self.pause.max(now.saturating_duration_since(last));
        match &mut self.phase {
            Phase::Steady => {}
            Phase::Growing(growth) => growth.served += 1,
            Phase::Shedding(window) => window.served += 1,
        }
    }

    /// One that has `waited` leaves unserved.
    pub(super) fn lose(&mut self, now: Instant, waited: Duration) {
        let is_near_peak = self.backlog + 2 * self.step() >= self.peak;
        match &mut self.phase {
            Phase::Shedding(window) if waited > window.longest_wait => {
                window.refused += 1;
                window.refused_at = now;
            }
            _ if waited <= LATE => self.backlog = self.backlog.saturating_sub(1),
            // A burst that is draining may lose its impatient callers and still serve the others.
            _ if is_near_peak => self.grow(now, 1),
            _ => {}
        }
    }

    pub(super) fn empty(&mut self) {
        (self.backlog, self.peak, self.served) = (0, 0, 0);
        match &mut self.phase {
            Phase::Shedding(window) => window.was_empty = true,
            phase => *phase = Phase::Steady,
        }
    }

    /// Ends a phase that has run out. Call it before each of the others.
    pub(super) fn advance(&mut self, now: Instant) {
        let since = |then| now.saturating_duration_since(then);
        match &self.phase {
            Phase::Steady => {}
            Phase::Growing(growth) => {
                let (lull, served) = (since(growth.peaked.0), growth.served - growth.peaked.1);
                if lull >= WINDOW || lull >= LULL.0 && served >= LULL.1 {
                    self.phase = Phase::Steady;
                }
            }
            Phase::Shedding(window) => {
                let has_room = window.was_empty && window.refused * 16 < window.served;
                let is_over = since(window.since) >= WINDOW;
                if since(window.refused_at) >= WINDOW || is_over && has_room {
                    (self.phase, self.backlog, self.peak) = (Phase::Steady, 0, 0);
                } else if is_over {
                    self.shed_from(now, window.refused_at);
                }
            }
        }
    }

    pub(super) fn wants_newest(&self) -> bool {
        match &self.phase {
            Phase::Steady => false,
            Phase::Growing(growth) => growth.is_clear,
            Phase::Shedding(_) => true,
        }
    }

    /// The wait past which a request is refused, if any is.
    pub(super) fn longest_wait(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Shedding(window) => Some(window.longest_wait),
            _ => None,
        }
    }

    /// The jitter of a level queue, which makes no new peak.
    fn step(&self) -> u64 {
        self.peak / 32
    }

    fn grow(&mut self, now: Instant, lost: u64) {
        if let Phase::Steady = self.phase {
            self.pause = Duration::ZERO;
            // Slow service gives little evidence, so a young queue's whole life counts.
            let (backlog_then, served) = match self.served {
                ..=YOUNG => (0, self.served),
                _ => (self.backlog, 0),
            };
            self.phase = Phase::Growing(Growth {
                since: now,
                backlog_then,
                served,
                lost: 0,
                peaked: (now, served),
                is_clear: false,
            });
        }
        let Phase::Growing(growth) = &mut self.phase else {
            return;
        };
        growth.peaked = (now, growth.served);
        growth.lost += lost;
        // By chance alone, a full queue wanders by about the root of the number served.
        let rise = self.backlog.saturating_sub(growth.backlog_then);
        let exceeds_chance = |times: u64| rise >= times * (growth.served + 4).isqrt();
        let is_lasting = now >= growth.since + LONGEST_BURST && exceeds_chance(4);
        growth.is_clear |= exceeds_chance(2);
        if is_lasting || growth.lost >= TOO_MANY_LOST {
            self.shed_from(now, now);
        }
    }

    fn shed_from(&mut self, now: Instant, refused_at: Instant) {
        self.phase = Phase::Shedding(Window {
            since: now,
            longest_wait: (std::mem::take(&mut self.pause) * 5 / 4).clamp(LATE, LONGEST_WAIT),
            served: 0,
            refused: 0,
            refused_at,
            was_empty: false,
        });
    }
}
