//! Letting the receivers of a batch run before the carrier waits for more.
//!
//! A receiver on the same machine, such as a proxy or a database, may be waiting for the carrier's
//! processor. If the carrier waited for input now, the first reply would wake it and push that
//! receiver aside, and the two would trade the processor every few messages. So it yields first, and
//! then finds the replies together. With nobody else to run, a yield returns at once.
//!
//! It does so only if each send answered a message at once. Threads that wait in between depend on
//! timers or on each other, and a yield would delay those wakes.
//!
//! A yield to a program that only computes costs a whole time slice. When that is common, yields stop
//! for long enough to make the loss small.

use std::cell::Cell;
use std::time::Duration;

use crate::core::clock::Nanos;
use crate::core::task::{self, ThreadId};

/// Receivers are seldom busy for this long.
const SLOW: Duration = Duration::from_millis(1);
/// A quick yield earns one credit, and a slow one costs this many.
const SLOW_COST: u32 = 8;
const MAX_CREDIT: u32 = 4 * SLOW_COST;
/// Out of credit, yields stop for this many times as long as the last one took, up to a limit.
const PAUSE_FACTOR: u32 = 128;
const MAX_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Courtesy {
    /// The last thread to receive, and in which of its runs.
    receiver: Cell<Option<(ThreadId, u32)>>,
    /// Whether every send since the last wait was an answer, if there were any.
    all_answers: Cell<Option<bool>>,
    credit: Cell<u32>,
    paused_until: Cell<Nanos>,
}

impl Courtesy {
    pub(super) fn new() -> Self {
        Self {
            receiver: Cell::new(None),
            all_answers: Cell::new(None),
            credit: Cell::new(MAX_CREDIT),
            paused_until: Cell::new(Nanos(0)),
        }
    }

    #[inline]
    pub(crate) fn note_receive(&self) {
        self.receiver.set(Some(this_run()));
    }

    /// For a send that is one of several. A lone sender gains nothing from a yield.
    #[inline]
    pub(crate) fn note_send(&self) {
        let is_answer = self.receiver.get() == Some(this_run());
        let others_were = self.all_answers.get().unwrap_or(true);
        self.all_answers.set(Some(is_answer && others_were));
    }

    /// Yields if the sends call for it, and returns for how long.
    pub(super) fn pay(&self) -> Duration {
        let start = (self.all_answers.take() == Some(true)).then(Nanos::real);
        let Some(start) = start.filter(|&start| start >= self.paused_until.get()) else {
            return Duration::ZERO;
        };
        std::thread::yield_now();
        let end = Nanos::real();
        self.record(end.since(start), end);
        end.since(start)
    }

    fn record(&self, took: Duration, now: Nanos) {
        let credit = match took < SLOW {
            true => Some(MAX_CREDIT.min(self.credit.get() + 1)),
            false => self.credit.get().checked_sub(SLOW_COST),
        };
        self.credit.set(credit.unwrap_or(0));
        if credit.is_none() {
            (self.paused_until).set(now.after(MAX_PAUSE.min(took * PAUSE_FACTOR)));
        }
    }
}

#[inline]
fn this_run() -> (ThreadId, u32) {
    let current = task::current();
    (current.id, current.own.runs.get())
}

#[cfg(all(test, not(selvage_loom)))]
mod tests {
    use super::*;

    /// Whether yields stop, if one in `period` is slow.
    fn pauses(period: u32) -> bool {
        let courtesy = Courtesy::new();
        for turn in 0..1000 {
            let took = if turn % period == 0 { SLOW } else { SLOW / 10 };
            courtesy.record(took, Nanos(0));
        }
        courtesy.paused_until.get() > Nanos(0)
    }

    #[test]
    fn yields_stop_only_when_slow_ones_are_common() {
        assert_eq!([1, 4, 16, 100].map(pauses), [true, true, false, false]);
    }

    #[test]
    fn a_yield_follows_only_answers_and_never_comes_in_a_pause() {
        let yields = |paused_until, answers: &[bool]| {
            let courtesy = Courtesy::new();
            courtesy.credit.set(SLOW_COST);
            courtesy.paused_until.set(paused_until);
            for &is_answer in answers {
                courtesy.note_receive();
                let runs = &task::current().own.runs;
                runs.set(runs.get() + u32::from(!is_answer));
                courtesy.note_send();
            }
            courtesy.pay();
            courtesy.credit.get() != SLOW_COST
        };
        assert!(yields(Nanos(0), &[true, true]));
        assert!(!yields(Nanos(0), &[]) && !yields(Nanos(0), &[false, true]));
        assert!(!yields(Nanos::NEVER, &[true, true]));
    }
}
