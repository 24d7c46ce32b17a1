//! Lets `tracing-subscriber` serve any number of threads.
//!
//! Its registry keeps spans in a `sharded-slab`, which numbers each thread that opens or closes one,
//! and panics past 4,096. So the global subscriber is wrapped, and a thread borrows a number only
//! for the length of such a call. Everything else that a subscriber sees is the thread's own.

use std::any::TypeId;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use tracing::dispatcher::{self, DefaultGuard, SetGlobalDefaultError};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{Interest, NoSubscriber};
use tracing::{Dispatch, Event, Metadata, Span, Subscriber};

use super::tls::{modules, register};
use crate::primitive::SpinLock;

const WORD: usize = size_of::<usize>();
/// Carriers start at different shelves, so that they seldom share a lock.
const SHELVES: usize = 16;
/// This leaves a quarter of the numbers to threads that get one for themselves.
const PER_SHELF: usize = 192;

thread_local! {
    static FIRST_SHELF: Cell<usize> = const { Cell::new(0) };
}

#[inline]
fn in_use() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

/// The span that a fork inherits.
#[inline]
pub(crate) fn current() -> Option<Span> {
    in_use().then(Span::current)
}

/// Makes `subscriber` the process's `tracing` subscriber, as `set_global_default` does.
///
/// A subscriber that is installed in any other way works too. Each virtual thread then makes it its
/// own default as it starts, which makes a fork slower.
///
/// ```
/// # use selvage_runtime as selvage;
/// selvage::lowlevel::set_global_subscriber(tracing_subscriber::fmt().finish())?;
/// assert!(selvage::run(|| Ok(!tracing::info_span!("order").is_disabled()))?);
/// # anyhow::Ok(())
/// ```
pub fn set_global_subscriber(
    subscriber: impl Subscriber + Send + Sync,
) -> Result<(), SetGlobalDefaultError> {
    dispatcher::set_global_default(Dispatch::new(Lender::new(Box::new(subscriber))))
}

/// Has a new thread of `carrier` reach the global subscriber through a wrapper.
#[inline]
pub(crate) fn wrap_default(carrier: usize) -> Option<DefaultGuard> {
    static WRAPPED: OnceLock<Option<Dispatch>> = OnceLock::new();
    if !in_use() {
        return None;
    }
    FIRST_SHELF.set(carrier);
    let wrapped = WRAPPED.get().or_else(|| {
        // A new thread has no default of its own.
        let global = Dispatch::default();
        let wrap = || subscriber_of(&global).map(|inner| Dispatch::new(Lender::new(inner)));
        let is_set = !global.is::<NoSubscriber>();
        is_set.then(|| WRAPPED.get_or_init(|| (!global.is::<Wrapped>()).then(wrap)?))
    });
    wrapped?.as_ref().map(dispatcher::set_default)
}

/// The subscriber behind the global dispatch. A wrapper needs it to pass on a downcast, by which
/// `tracing-opentelemetry` and others find their layer, and `Dispatch` does not offer it.
fn subscriber_of(global: &Dispatch) -> Option<&'static (dyn Subscriber + Send + Sync)> {
    type Reference = &'static (dyn Subscriber + Send + Sync);
    type Words = [*const (); 3];
    let none = Dispatch::none();
    let known = ptr::from_ref(none.downcast_ref::<NoSubscriber>()?).cast();
    // SAFETY: a dispatch is a tag and then a wide pointer, with no padding. `none` shows that this
    // is still so, and which tag means a `&'static` subscriber.
    let found = (size_of::<Dispatch>() == size_of::<Words>()).then(|| unsafe {
        let [none, global] =
            [&none, global].map(|dispatch| ptr::from_ref(dispatch).cast::<Words>());
        let ([tag, data, _], [its_tag, ..]) = (none.read(), global.read());
        (data == known && tag == its_tag).then(|| global.byte_add(WORD).cast::<Reference>().read())
    });
    found.flatten().or_else(unsupported)
}

fn unsupported<T>() -> Option<T> {
    use std::io::Write;
    // This may be inside the subscriber, so it cannot be logged.
    let warning = "selvage: this version of tracing may fail with over 4,096 threads in spans";
    let _ = writeln!(std::io::stderr(), "{warning}");
    None
}

/// What a [`Lender`] answers a downcast to.
struct Wrapped;

struct Lender<S> {
    inner: S,
    slot: Option<&'static Slot>,
}

impl<S> Lender<S> {
    fn new(inner: S) -> Self {
        static SLOT: LazyLock<Option<Slot>> = LazyLock::new(|| Slot::find().or_else(unsupported));
        let slot = SLOT.as_ref();
        Self { inner, slot }
    }
}

impl<S> Subscriber for Lender<S>
where
    S: std::ops::Deref<Target: Subscriber> + 'static,
{
    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let _loan = self.slot.and_then(Slot::borrow);
        self.inner.new_span(span)
    }

    fn try_close(&self, span: Id) -> bool {
        let _loan = self.slot.and_then(Slot::borrow);
        self.inner.try_close(span)
    }

    fn on_register_dispatch(&self, dispatch: &Dispatch) {
        self.inner.on_register_dispatch(dispatch);
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.inner.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.inner.max_level_hint()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.inner.enabled(metadata)
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        self.inner.record(span, values);
    }

    fn record_follows_from(&self, span: &Id, follows: &Id) {
        self.inner.record_follows_from(span, follows);
    }

    fn event_enabled(&self, event: &Event<'_>) -> bool {
        self.inner.event_enabled(event)
    }

    fn event(&self, event: &Event<'_>) {
        self.inner.event(event);
    }

    fn enter(&self, span: &Id) {
        self.inner.enter(span);
    }

    fn exit(&self, span: &Id) {
        self.inner.exit(span);
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.inner.clone_span(span)
    }

    fn current_span(&self) -> tracing_core::span::Current {
        self.inner.current_span()
    }

    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        if id == TypeId::of::<Wrapped>() {
            return Some(ptr::from_ref(&Wrapped).cast());
        }
        // SAFETY: the caller's contract is the same.
        unsafe { self.inner.downcast_raw(id) }
    }
}

/// The value of the thread-local in which `sharded-slab` keeps a thread's number.
type Number = [usize; 3];

/// Where that thread-local is, and the values that no thread is using.
struct Slot {
    offset: usize,
    /// A thread with this value gets a new number when it first needs one.
    blank: Number,
    shelves: [CachePadded<SpinLock<Vec<Number>>>; SHELVES],
    blanks_left: AtomicUsize,
}

/// The calling thread has a number from this shelf.
struct Loan(&'static Slot, usize);

impl Slot {
    /// Compares the thread-locals of new threads before and after they get a number.
    fn find() -> Option<Self> {
        let spawn = |f: fn() -> Option<Vec<(usize, usize)>>| {
            std::thread::Builder::new().spawn(f).ok()?.join().ok()?
        };
        // Two at once, since the number 0 does not show.
        let changes = std::thread::Builder::new()
            .spawn(move || Some([changes_on_numbering()?, spawn(changes_on_numbering)?]));
        let changes = changes.ok()?.join().ok()??;
        let mut changes = changes.concat();
        changes.sort_by_key(|&(offset, _)| offset as isize);
        changes.dedup_by_key(|&mut (offset, _)| offset);
        let [(offset, first), (_, second), (last, third)] = changes[..] else {
            return None;
        };
        (last.wrapping_sub(offset) == 2 * WORD).then(|| Self {
            offset,
            blank: [first, second, third],
            shelves: Default::default(),
            blanks_left: AtomicUsize::new(SHELVES * PER_SHELF),
        })
    }

    fn place(&self) -> *mut Number {
        ptr::with_exposed_provenance_mut(register::get().wrapping_add(self.offset))
    }

    /// Lends the calling thread a number, unless it has one. It waits while all are in use.
    fn borrow(&'static self) -> Option<Loan> {
        // SAFETY: it is the calling thread's own, and `find` has seen that it is these words.
        // The compiler allows for this access, since the address escapes to its destructor.
        if unsafe { self.place().read_volatile() } != self.blank {
            return None;
        }
        let first = FIRST_SHELF.get();
        let take = |shelf: usize| self.shelves[shelf % SHELVES].lock().pop();
        let take_blank = || {
            let taken =
                (self.blanks_left).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            taken.is_ok().then_some(self.blank)
        };
        let number = loop {
            match (first..first + SHELVES).find_map(take).or_else(take_blank) {
                Some(number) => break number,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        // SAFETY: as above. The value holds no pointer, and no other thread has this number.
        unsafe { self.place().write_volatile(number) };
        Some(Loan(self, first % SHELVES))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Self(slot, shelf) = *self;
        // SAFETY: it is the calling thread's own. If a blank got its number here, its destructor
        // will find it blank again, and free nothing.
        let number = unsafe {
            let number = slot.place().read_volatile();
            slot.place().write_volatile(slot.blank);
            number
        };
        slot.shelves[shelf].lock().push(number);
    }
}

/// Gets the calling thread a number. Returns each word that this changed, as its place from the
/// thread pointer and its old value.
fn changes_on_numbering() -> Option<Vec<(usize, usize)>> {
    thread_local! {
        static FIRST: Vec<u8> = const { Vec::new() };
        static SECOND: Vec<u8> = const { Vec::new() };
    }
    let ours = FIRST.with(|first| ptr::from_ref(first).addr());
    let mut modules = modules::list().into_iter().map(|module| module.values);
    let module = modules.find(|values| values.contains(&ours))?;
    let places =
        (module.start.next_multiple_of(WORD)..module.end.next_multiple_of(WORD)).step_by(WORD);
    let mut seen = [(); 3].map(|()| Vec::with_capacity(places.len()));
    let pool = sharded_slab::Pool::<String>::new();
    // SAFETY: these are the calling thread's own thread-locals, read as the loader made them.
    let word = |place| unsafe { ptr::with_exposed_provenance::<usize>(place).read_volatile() };
    // Registering any destructor changes some words, as of an allocator, and those do not count.
    seen[0].extend(places.clone().map(word));
    SECOND.with(|second| _ = std::hint::black_box(second));
    seen[1].extend(places.clone().map(word));
    std::hint::black_box(pool.clear(0));
    seen[2].extend(places.clone().map(word));
    let changed = places.enumerate().filter_map(|(index, place)| {
        let [start, before, after] = seen.each_ref().map(|words| words[index]);
        (start == before && before != after).then(|| (place.wrapping_sub(register::get()), before))
    });
    Some(changed.collect())
}
