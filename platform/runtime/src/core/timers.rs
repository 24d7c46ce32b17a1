//! A hierarchical timing wheel: insertion and removal take constant time.
//!
//! Time is cut into ticks. Read as base-64 digits, a timer sits at the level of the highest digit
//! in which its tick differs from the wheel's, in the slot of that digit. When the wheel reaches a
//! slot, each timer in it fires or moves down. Each slot is a ring through `entries`, whose first
//! [`SLOTS`] elements are the rings' heads.

use super::clock::Nanos;

/// A tick is 2^16 ns, about 66 µs.
const TICK_BITS: u32 = 16;
const LEVELS: usize = 8;
const SLOTS: usize = LEVELS * 64;

pub(super) struct Wheel<T> {
    entries: Vec<Entry<T>>,
    /// The unused entries, linked through `next`; 0 ends the list.
    vacant: u32,
    in_use: usize,
    occupied: [u64; LEVELS],
    tick: u64,
}

#[derive(Clone, Copy)]
struct Entry<T> {
    deadline: Nanos,
    /// `None` once it has fired.
    value: Option<T>,
    prev: u32,
    next: u32,
}

pub(super) struct Key(u32);

impl<T: Copy> Wheel<T> {
    pub(super) fn new(now: Nanos) -> Self {
        let head = |at| Entry {
            deadline: Nanos::NEVER,
            value: None,
            prev: at,
            next: at,
        };
        Self {
            entries: (0..SLOTS as u32).map(head).collect(),
            vacant: 0,
            in_use: 0,
            occupied: [0; LEVELS],
            tick: now.0 >> TICK_BITS,
        }
    }

    #[inline(never)]
    pub(super) fn insert(&mut self, deadline: Nanos, value: T) -> Key {
        let entry = Entry {
            deadline,
            value: Some(value),
            prev: 0,
            next: 0,
        };
        let mut at = self.vacant;
        if at == 0 {
            at = self.entries.len() as u32;
            self.entries.push(entry);
        } else {
            self.vacant = std::mem::replace(self.entry(at), entry).next;
        }
        self.in_use += 1;
        self.link(at);
        Key(at)
    }

    /// Frees a timer, and returns whether it had fired.
    #[inline(never)]
    pub(super) fn remove(&mut self, Key(at): Key) -> bool {
        let Entry {
            value, prev, next, ..
        } = *self.entry(at);
        if value.is_some() {
            self.entry(prev).next = next;
            self.entry(next).prev = prev;
            if prev == next {
                self.occupied[prev as usize / 64] &= !(1 << (prev % 64));
            }
        }
        self.entry(at).next = self.vacant;
        self.vacant = at;
        self.in_use -= 1;
        if self.in_use == 0 && self.entries.len() > 64 * SLOTS {
            *self = Self::new(Nanos(self.tick << TICK_BITS));
        }
        value.is_none()
    }

    /// Fires every timer that is due, earlier ticks first.
    pub(super) fn expire(&mut self, now: Nanos, mut fire: impl FnMut(T)) {
        let target = now.0 >> TICK_BITS;
        while let Some((slot, start)) = self.first_slot().filter(|&(_, start)| start <= target) {
            self.tick = start;
            self.occupied[slot as usize / 64] &= !(1 << (slot % 64));
            let head = self.entry(slot);
            let mut at = std::mem::replace(&mut head.next, slot);
            head.prev = slot;
            while at != slot {
                let Entry { deadline, next, .. } = *self.entry(at);
                if slot < 64 && deadline <= now {
                    self.entry(at).value.take().into_iter().for_each(&mut fire);
                } else {
                    self.link(at);
                }
                at = next;
            }
            if slot < 64 && start == target {
                break;
            }
        }
        self.tick = self.tick.max(target);
    }

    /// When to call [`Self::expire`] next. Timers in one tick share a wake.
    pub(super) fn next_wake(&self) -> Nanos {
        self.first_slot().map_or(Nanos::NEVER, |(slot, start)| {
            Nanos((start + u64::from(slot < 64)).saturating_mul(1 << TICK_BITS))
        })
    }

    /// The exact time of the first timer.
    pub(super) fn earliest(&self) -> Nanos {
        let Some((slot, _)) = self.first_slot() else {
            return Nanos::NEVER;
        };
        let next = |&at: &u32| Some(self.entries[at as usize].next).filter(|&next| next != slot);
        let ring = std::iter::successors(Some(slot), next);
        ring.fold(Nanos::NEVER, |first, at| {
            first.min(self.entries[at as usize].deadline)
        })
    }

    /// The slot that the wheel reaches first, and the tick at which it does.
    fn first_slot(&self) -> Option<(u32, u64)> {
        let level = self.occupied.iter().position(|&slots| slots != 0)? as u32;
        let digit = self.occupied[level as usize].trailing_zeros();
        let above = self.tick >> (6 * (level + 1)) << (6 * (level + 1));
        Some((level * 64 + digit, above | u64::from(digit) << (6 * level)))
    }

    fn link(&mut self, at: u32) {
        let tick = (self.entry(at).deadline.0 >> TICK_BITS).max(self.tick);
        let level = ((tick ^ self.tick) | 1).ilog2() / 6;
        let digit = (tick >> (6 * level)) as u32 % 64;
        self.occupied[level as usize] |= 1 << digit;
        let head = level * 64 + digit;
        let tail = std::mem::replace(&mut self.entry(head).prev, at);
        self.entry(tail).next = at;
        let entry = self.entry(at);
        (entry.prev, entry.next) = (tail, head);
    }

    #[inline]
    fn entry(&mut self, at: u32) -> &mut Entry<T> {
        &mut self.entries[at as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wheel_fires_exactly_what_a_list_would() {
        for seed in 0..if cfg!(miri) { 1 } else { 50 } {
            let mut random = fastrand::Rng::with_seed(seed);
            let span = |random: &mut fastrand::Rng| {
                let bits = random.u32(1..50);
                random.u64(..1 << bits)
            };
            let mut now = Nanos(span(&mut random));
            let mut wheel = Wheel::new(now);
            let mut model: Vec<(Nanos, u32, Key)> = Vec::new();
            for id in 0..400 {
                let deadline = Nanos(now.0 + span(&mut random));
                model.push((deadline, id, wheel.insert(deadline, id)));
                if random.u8(..4) == 0 {
                    assert!(!wheel.remove(model.swap_remove(random.usize(..model.len())).2));
                }
                let first = model
                    .iter()
                    .map(|timer| timer.0)
                    .min()
                    .unwrap_or(Nanos::NEVER);
                assert_eq!(wheel.earliest(), first);
                assert!(wheel.next_wake().0 <= first.0.saturating_add(1 << TICK_BITS));

                now.0 += span(&mut random) >> 8;
                let mut fired = Vec::new();
                wheel.expire(now, |id| fired.push(id));
                for (_, id, key) in model.extract_if(.., |timer| timer.0 <= now) {
                    fired.swap_remove(fired.iter().position(|&fired| fired == id).unwrap());
                    assert!(wheel.remove(key));
                }
                assert!(fired.is_empty(), "seed {seed}: {fired:?} fired early");
            }
        }
    }
}
