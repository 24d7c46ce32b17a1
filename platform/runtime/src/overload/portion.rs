//! How many requests to serve at once, so that one batch does not make them all late.
//!
//! Shedding bounds the wait for a batch, but not the batch itself. Where each item adds to its time,
//! a smaller batch is quicker and serves as many a second. Where a fixed cost dominates, such as a slow
//! commit, a smaller one is no quicker. Only trying tells which it is.

use std::time::Duration;

/// Batches take up to twice this, since their size doubles for as long as they take less.
const PROMPT: Duration = Duration::from_millis(50);

pub(crate) struct Portion {
    size: usize,
    allowed: Duration,
    /// The last batch's size and time, if it took too long.
    too_slow: Option<(usize, Duration)>,
}

impl Portion {
    pub(crate) fn new() -> Self {
        Self {
            size: usize::MAX,
            allowed: PROMPT,
            too_slow: None,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// A batch of `count` has taken `took`.
    pub(crate) fn learn(&mut self, count: usize, took: Duration) {
        if count == 0 {
            return;
        }
        let fitting = (count as f64 * self.allowed.div_duration_f64(took)) as usize;
        let cut_in_vain = (self.too_slow.take()).filter(|(_, before)| took > *before * 3 / 4);
        if took <= self.allowed {
            self.size = fitting.max(2 * count);
            self.allowed = PROMPT.max(self.allowed * 31 / 32);
        } else if count == 1 || cut_in_vain.is_some() {
            self.size = 2 * cut_in_vain.map_or(count, |(count, _)| count);
            self.allowed = 2 * took;
        } else {
            self.size = fitting.clamp(count.div_ceil(4), count / 2);
            self.too_slow = Some((count, took));
        }
    }
}
