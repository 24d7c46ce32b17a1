//! The application's own metrics.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{counter, gauge, histogram},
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
    series: BTreeMap<Vec<(String, String)>, Instrument>,
}

#[derive(Clone, Debug)]
enum Instrument {
    Counter(Counter),
    Gauge(Gauge),
    Histogram(Histogram),
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// A count that only grows. It is exposed as `name_total`, whether or not `name` has that ending.
    #[track_caller]
    pub fn counter(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Counter {
        let name = name.strip_suffix("_total").unwrap_or(name);
        match self.register(
            name,
            help,
            labels,
            Instrument::Counter(Counter(Default::default())),
        ) {
            Instrument::Counter(counter) => counter,
            _ => unreachable!("a family has one kind"),
        }
    }

    /// A value that goes up and down.
    #[track_caller]
    pub fn gauge(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Gauge {
        match self.register(
            name,
            help,
            labels,
            Instrument::Gauge(Gauge(Default::default())),
        ) {
            Instrument::Gauge(gauge) => gauge,
            _ => unreachable!("a family has one kind"),
        }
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
        let fresh = Histogram(histogram::Histogram::new(bounds.iter().copied()));
        match self.register(name, help, labels, Instrument::Histogram(fresh)) {
            Instrument::Histogram(histogram) => histogram,
            _ => unreachable!("a family has one kind"),
        }
    }

    #[track_caller]
    fn register(
        &self,
        name: &str,
        help: &str,
        labels: &[(&str, &str)],
        fresh: Instrument,
    ) -> Instrument {
        for word in labels.iter().map(|(label, _)| *label).chain([name]) {
            let valid = word.starts_with(|first: char| !first.is_ascii_digit())
                && word
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            assert!(
                valid,
                "{word:?} cannot name a metric or label: use letters, digits and _, and no digit first"
            );
        }
        assert!(
            !RESERVED.iter().any(|prefix| name.starts_with(prefix)),
            "metric {name:?} has a prefix of the shell's"
        );
        let labels: BTreeMap<_, _> = labels
            .iter()
            .map(|&(label, value)| (label.to_owned(), value.to_owned()))
            .collect();

        let mut families = lock(&self.0);
        // The encoder writes help as it is given.
        let help = help
            .replace('\\', "\\\\")
            .replace('\n', "\\n")
            .replace('"', "\\\"");
        let family = families.entry(name.to_owned()).or_insert(Family {
            help,
            series: BTreeMap::new(),
        });
        let same_kind = family
            .series
            .values()
            .take(1)
            .all(|old| std::mem::discriminant(old) == std::mem::discriminant(&fresh));
        assert!(same_kind, "metric {name:?} already exists as another kind");
        family
            .series
            .entry(labels.into_iter().collect())
            .or_insert(fresh)
            .clone()
    }

    pub(crate) fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let families = lock(&self.0).clone();
        for (name, family) in families {
            let Some(first) = family.series.values().next() else {
                continue;
            };
            let mut encoder = encoder.encode_descriptor(
                &name,
                &family.help,
                None,
                first.metric().metric_type(),
            )?;
            for (labels, instrument) in &family.series {
                instrument.metric().encode(encoder.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

impl Instrument {
    fn metric(&self) -> &dyn EncodeMetric {
        match self {
            Self::Counter(Counter(metric)) => metric,
            Self::Gauge(Gauge(metric)) => metric,
            Self::Histogram(Histogram(metric)) => metric,
        }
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
