//! The waiters of one queue, and the order in which they leave it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::admission::{Admission, Mark, Standing};
use super::trend::Trend;

/// A queue of waiters that sheds when it is overloaded, and only then.
///
/// It is plain data, for its owner to keep under a lock. No method parks or wakes anything, and it
/// needs no timer. Call [`shed`](Self::shed) until it gives `None` after each
/// [`push`](Self::push) and before each [`pop`](Self::pop), and refuse those that it gives.
///
/// | The queue | Serves | Refuses |
/// |---|---|---|
/// | is prompt, level or shrinking | in order | nobody |
/// | keeps growing, though its oldest has waited 100 ms | newest first | nobody |
/// | has grown so for 2 s, or until its waiters give up | newest first | requests that have waited 100 ms |
///
/// Newest first applies only to those that [may be refused](super). Requests that have begun go
/// ahead of them, and background jobs take turns with them. Slow service lengthens the 100 ms by
/// the time between two pops. Shedding ends a second after the overload does.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::overload::{Admission, Queue};
/// use std::time::Duration;
///
/// // Three requests arrive each millisecond, and one is served.
/// let (mut queue, start) = (Queue::new(), selvage::time::now());
/// let (mut refused, mut last_wait) = (0, Duration::MAX);
/// for now in (0..3000).map(|millis| start + Duration::from_millis(millis)) {
///     for _ in 0..3 {
///         Admission::new().run(|| queue.push(now, now));
///     }
///     while queue.shed(now).is_some() {
///         refused += 1;
///     }
///     last_wait = now - queue.pop(now).unwrap();
/// }
/// assert!(refused > 5000 && queue.len() < 300 && last_wait.is_zero());
/// ```
#[derive(Debug)]
pub struct Queue<T> {
    /// By `FRESH`, `BEGUN` and `BACKGROUND`. Each is in order of ticket.
    lanes: [VecDeque<Waiter<T>>; 3],
    last_ticket: u64,
    /// Whether a background job has the next turn that it would share with fresh requests.
    is_background_turn: bool,
    mark: Mark,
    trend: Trend,
}

const FRESH: usize = 0;
const BEGUN: usize = 1;
const BACKGROUND: usize = 2;

/// Names a waiter of one [`Queue`]. Later waiters have greater tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

#[derive(Debug)]
struct Waiter<T> {
    ticket: Ticket,
    since: Instant,
    /// Present in the fresh lane.
    request: Option<Admission>,
    item: T,
}

impl<T> Queue<T> {
    /// An empty queue.
    pub fn new() -> Self {
        Self {
            lanes: Default::default(),
            last_ticket: 0,
            is_background_turn: false,
            mark: Mark::next(),
            trend: Trend::default(),
        }
    }

    /// Adds `item` for the calling thread, whose request decides whether it may be shed.
    pub fn push(&mut self, now: Instant, item: T) -> Ticket {
        self.trend.advance(now);
        self.trend.arrive(now, self.len(), self.delay(now));
        let (lane, request) = match self.mark.standing_of_caller() {
            Standing::Fresh(request) => (FRESH, Some(request)),
            Standing::Begun => (BEGUN, None),
            Standing::Background => (BACKGROUND, None),
        };
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.lanes[lane].push_back(Waiter {
            ticket,
            since: now,
            request,
            item,
        });
        ticket
    }

    /// Notes that the calling thread was served without joining, so that this queue will not shed
    /// the rest of its request.
    pub fn pass(&self) {
        self.mark.give_to_caller();
    }

    /// Takes the next waiter to refuse, if there is one.
    pub fn shed(&mut self, now: Instant) -> Option<T> {
        self.trend.advance(now);
        let longest = self.trend.longest_wait()?;
        loop {
            let waiter = self.lanes[FRESH].pop_front_if(|waiter| waiter.waited(now) > longest)?;
            if (waiter.request.as_ref()).is_some_and(|request| request.has(self.mark)) {
                self.promote(waiter);
            } else {
                self.trend.lose(now, waiter.waited(now));
                return Some(self.leave(waiter));
            }
        }
    }

    /// Takes the next waiter to serve.
    pub fn pop(&mut self, now: Instant) -> Option<T> {
        self.trend.advance(now);
        let waiter = match self.trend.wants_newest() {
            true => self.pop_most_useful()?,
            false => self.lanes[self.lane_of_oldest()?].pop_front()?,
        };
        if let Some(request) = &waiter.request {
            request.add(self.mark);
        }
        self.trend.serve(now);
        Some(self.leave(waiter))
    }

    /// Takes out a waiter that has given up. It gives `None` if that one has already been taken.
    pub fn remove(&mut self, now: Instant, ticket: Ticket) -> Option<T> {
        let waiter = self.lanes.iter_mut().find_map(|lane| {
            let place = lane.binary_search_by_key(&ticket, |waiter| waiter.ticket);
            lane.remove(place.ok()?)
        })?;
        self.trend.advance(now);
        self.trend.lose(now, waiter.waited(now));
        Some(self.leave(waiter))
    }

    /// Takes every waiter, in no particular order, as when the owner closes.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.trend = Trend::default();
        let lanes = std::mem::take(&mut self.lanes);
        lanes.into_iter().flatten().map(|waiter| waiter.item)
    }

    /// How many wait.
    pub fn len(&self) -> usize {
        self.lanes.iter().map(VecDeque::len).sum()
    }

    /// Whether nobody waits.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How long the oldest has waited.
    fn delay(&self, now: Instant) -> Duration {
        let oldest = self.lane_of_oldest().map(|lane| &self.lanes[lane][0]);
        oldest.map_or(Duration::ZERO, |waiter| waiter.waited(now))
    }

    fn lane_of_oldest(&self) -> Option<usize> {
        let first = |lane: usize| Some((self.lanes[lane].front()?.ticket, lane));
        let firsts = [FRESH, BEGUN, BACKGROUND].into_iter().filter_map(first);
        firsts.min().map(|(_, lane)| lane)
    }

    fn pop_most_useful(&mut self) -> Option<Waiter<T>> {
        if let Some(begun) = self.lanes[BEGUN].pop_front() {
            return Some(begun);
        }
        self.is_background_turn = !self.is_background_turn;
        if (self.is_background_turn || self.lanes[FRESH].is_empty())
            && let Some(job) = self.lanes[BACKGROUND].pop_front()
        {
            return Some(job);
        }
        let newest = self.lanes[FRESH].pop_back()?;
        if let Some(request) = &newest.request
            && request.has_other_waiters()
        {
            self.promote_forks_of(request);
        }
        Some(newest)
    }

    /// A request is answered only when all of its forks are, so none may sink under newcomers.
    fn promote_forks_of(&mut self, request: &Admission) {
        let is_fork = |waiter: &Waiter<T>| waiter.request.as_ref().is_some_and(|r| r.is(request));
        let mut end = self.lanes[FRESH].len();
        while request.has_other_waiters()
            && let Some(place) = self.lanes[FRESH].range(..end).rposition(is_fork)
            && let Some(fork) = self.lanes[FRESH].remove(place)
        {
            self.promote(fork);
            end = place;
        }
    }

    fn promote(&mut self, mut waiter: Waiter<T>) {
        waiter.request = None;
        let place = self.lanes[BEGUN].partition_point(|other| other.ticket < waiter.ticket);
        self.lanes[BEGUN].insert(place, waiter);
    }

    fn leave(&mut self, waiter: Waiter<T>) -> T {
        if self.is_empty() {
            self.trend.empty();
        }
        waiter.item
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Waiter<T> {
    fn waited(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.since)
    }
}
