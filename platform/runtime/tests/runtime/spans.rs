//! `tracing-subscriber` serves more threads than its registry can number.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use selvage_runtime::{lowlevel, thread};
use tracing::span::Id;
use tracing::{Event, Span, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::support::{alone, has_blocks, on};

static EVENTS: AtomicUsize = AtomicUsize::new(0);
static CLOSED: AtomicUsize = AtomicUsize::new(0);

thread_local!(static MINE: std::cell::Cell<Option<Id>> = const { std::cell::Cell::new(None) });

/// Checks that it runs as the thread that logs, and parks where a writer might.
struct Counting;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Counting {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if event.metadata().target() == "order" {
            assert_eq!(context.event_span(event).map(|span| span.id()), MINE.take());
            EVENTS.fetch_add(1, SeqCst);
        }
    }

    fn on_close(&self, _: Id, _: Context<'_, S>) {
        thread::yield_now();
        CLOSED.fetch_add(1, SeqCst);
    }
}

fn subscriber() -> impl Subscriber + Send + Sync {
    tracing_subscriber::registry().with(Counting)
}

fn crowd_in_spans() -> anyhow::Result<()> {
    // OS threads are dear, so there are only a few more than the registry can number.
    let threads = if has_blocks() { 10_000 } else { 4_200 };
    let all_inside = Barrier::new(threads);
    let request = || {
        let _outer = tracing::info_span!("request").entered();
        let inner = tracing::info_span!("order").entered();
        all_inside.wait();
        MINE.set(inner.id());
        tracing::info!(target: "order", "placed");
        let layer = |(_, dispatch): (&Id, &tracing::Dispatch)| dispatch.is::<Counting>();
        assert_eq!(Span::current().with_subscriber(layer), Some(true));
    };
    let small = thread::Builder::new().stack_size(128 << 10);
    thread::scope(|scope| {
        (0..threads).try_for_each(|_| small.spawn_scoped(scope, request).map(drop))
    })?;
    assert_eq!(
        (EVENTS.load(SeqCst), CLOSED.load(SeqCst)),
        (threads, 2 * threads)
    );
    Ok(())
}

#[test]
fn with_a_subscriber_that_main_installed() {
    alone(&[], || {
        tracing::subscriber::set_global_default(subscriber()).unwrap();
        on(2, crowd_in_spans);
    });
}

#[test]
fn with_a_subscriber_that_a_virtual_thread_installed() {
    alone(&[], || {
        on(2, || {
            tracing::subscriber::set_global_default(subscriber())?;
            crowd_in_spans()
        });
    });
}

#[test]
fn with_a_subscriber_that_was_installed_through_selvage() {
    alone(&[], || {
        lowlevel::set_global_subscriber(subscriber()).unwrap();
        on(2, crowd_in_spans);
    });
}
