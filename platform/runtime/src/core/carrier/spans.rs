//! Carries `tracing` spans across a park. A subscriber keeps them per OS thread, so without this a
//! parked request's span would cover whichever thread ran next.

use tracing::Span;
use tracing::level_filters::LevelFilter;

/// Bounds the loop for a subscriber that does not track exits.
const DEEPEST: usize = 256;

#[inline]
pub(super) fn in_use() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

/// The span that a fork inherits.
#[inline]
pub(crate) fn current() -> Span {
    if in_use() {
        Span::current()
    } else {
        Span::none()
    }
}

/// The spans that a thread was in, innermost first.
#[derive(Default)]
pub(super) struct Entered {
    /// Most threads are in one span at most, which this holds without allocating.
    first: Option<Span>,
    rest: Vec<Span>,
}

impl Entered {
    pub(super) fn exit_all(&mut self) {
        let mut spans = (0..DEEPEST).map_while(|_| {
            let span = Span::current();
            span.with_subscriber(|(id, subscriber)| subscriber.exit(id))?;
            Some(span)
        });
        self.first = spans.next();
        if self.first.is_some() {
            self.rest.extend(spans);
        }
    }

    pub(super) fn enter_again(&mut self) {
        for span in self.rest.drain(..).rev().chain(self.first.take()) {
            span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
        }
    }
}
