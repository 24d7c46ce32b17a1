//! The application's own metrics.

use std::{
    any::Any,
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter, gauge, histogram},
};
use selvage_runtime::lowlevel::lock;

/// Names that start like this are the shell's.
const RESERVED: [&str; 3] = ["selvage_", "http_server_", "process_"];

/// Adds metrics to `/metrics`. Clones share them.
///
/// Asking again for a name and labels gives the same metric, at the cost of a look-up: on a hot path, keep the handle.
///
/// ```
/// # mod selvage { pub mod service { pub use selvage_service::*; } pub use selvage_http as http; }
/// # use selvage::{http::Router, service};
/// # let settings = service::Loader::new("shop").args(["--admin-listen=off"]).load::<()>()?;
/// service::run(&settings, |service| {
///     let metrics = service.metrics();
///     let placed = metrics.counter("orders_placed", "Orders that were placed", &[("channel", "web")]);
///     let value = metrics.histogram("order_cents", "What orders cost", &[], &[1e3, 1e4, 1e5]);
///     placed.inc();
///     value.observe(1500.0);
///     assert_eq!(placed.get(), 1);
///     Ok(())
/// })?;
/// # anyhow::Ok(())
/// ```
///
/// # Panics
///
/// Each method panics if a name or label is not one that Prometheus allows, if the name starts with `selvage_`,
/// `http_server_` or `process_`, or if it already belongs to another kind of metric.
#[derive(Clone, Debug)]
pub struct Metrics(Arc<Mutex<BTreeMap<String, Family>>>);

#[derive(Clone, Debug)]
struct Family {
    help: String,
    kind: MetricType,
    series: BTreeMap<Vec<(String, String)>, Arc<dyn Instrument>>,
}

/// A counter, a gauge or a histogram.
trait Instrument: EncodeMetric + Any + fmt::Debug + Send + Sync {}
impl<T: EncodeMetric + Any + fmt::Debug + Send + Sync> Instrument for T {}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// A count that only grows. It is exposed as `name_total`, whether or not `name` has that ending.
    #[track_caller]
    pub fn counter(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Counter {
        let name = name.strip_suffix("_total").unwrap_or(name);
        Counter(self.register(name, help, labels, Default::default()))
    }

    /// A value that goes up and down.
    #[track_caller]
    pub fn gauge(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Gauge {
        Gauge(self.register(name, help, labels, Default::default()))
    }

    /// A distribution, counted in buckets with these upper `bounds`, which must be finite and ascending.
    #[track_caller]
    pub fn histogram(
        &self,
        name: &str,
        help: &str,
        labels: &[(&str, &str)],
        bounds: &[f64],
    ) -> Histogram {
        let ascending =
            bounds.is_sorted_by(|a, b| a < b) && bounds.iter().all(|bound| bound.is_finite());
        assert!(
            ascending,
            "the bounds of metric {name:?} must be finite and ascending"
        );
        assert!(
            labels.iter().all(|(label, _)| *label != "le"),
            "a histogram's buckets use the label \"le\""
        );
        let fresh = histogram::Histogram::new(bounds.iter().copied());
        Histogram(self.register(name, help, labels, fresh))
    }

    #[track_caller]
    fn register<I: Instrument + Clone>(
        &self,
        name: &str,
        help: &str,
        labels: &[(&str, &str)],
        fresh: I,
    ) -> I {
        for word in labels.iter().map(|(label, _)| *label).chain([name]) {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let valid =
                word.starts_with(|c: char| !c.is_ascii_digit()) && word.chars().all(is_allowed);
            assert!(
                valid,
                "{word:?} cannot name a metric or label: use letters, digits and _, and no digit first"
            );
        }
        assert!(
            !RESERVED.iter().any(|prefix| name.starts_with(prefix)),
            "metric {name:?} has a prefix of the shell's"
        );
        let owned = |&(label, value): &(&str, &str)| (label.to_owned(), value.to_owned());
        let labels: BTreeMap<_, _> = labels.iter().map(owned).collect();

        let mut families = lock(&self.0);
        // The encoder writes help as it is given.
        let help = help
            .replace('\\', "\\\\")
            .replace('\n', "\\n")
            .replace('"', "\\\"");
        let (kind, series) = (fresh.metric_type(), BTreeMap::new());
        let family = families.entry(name.to_owned());
        let family = family.or_insert(Family { help, kind, series });
        assert!(
            family.kind == kind,
            "metric {name:?} already exists as another kind"
        );
        let entry = family.series.entry(labels.into_iter().collect());
        let known: &dyn Any = &**entry.or_insert_with(|| Arc::new(fresh));
        I::clone(known.downcast_ref().expect("a family has one kind"))
    }

    pub(crate) fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let families = lock(&self.0).clone();
        for (name, Family { help, kind, series }) in families {
            let mut family = encoder.encode_descriptor(&name, &help, None, kind)?;
            for (labels, instrument) in &series {
                instrument.encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

/// A count that only grows, from [`Metrics::counter`]. Clones share it, and no method parks.
#[derive(Clone, Debug)]
pub struct Counter(counter::Counter);

impl Counter {
    /// Adds one.
    pub fn inc(&self) {
        self.0.inc();
    }

    /// Adds `amount`.
    pub fn add(&self, amount: u64) {
        self.0.inc_by(amount);
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// A value that goes up and down, from [`Metrics::gauge`]. Clones share it, and no method parks.
#[derive(Clone, Debug)]
pub struct Gauge(gauge::Gauge<f64, AtomicU64>);

impl Gauge {
    /// Replaces the value.
    pub fn set(&self, value: f64) {
        self.0.set(value);
    }

    /// Adds `amount`, which may be negative.
    pub fn add(&self, amount: f64) {
        self.0.inc_by(amount);
    }

    /// The value now.
    pub fn get(&self) -> f64 {
        self.0.get()
    }
}

/// A distribution, from [`Metrics::histogram`]. Clones share it, and no method parks.
#[derive(Clone, Debug)]
pub struct Histogram(histogram::Histogram);

impl Histogram {
    /// Counts one value.
    pub fn observe(&self, value: f64) {
        self.0.observe(value);
    }
}
