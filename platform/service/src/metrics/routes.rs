//! A latency histogram for each method, route and status.
//!
//! Recording takes no lock and, after a series' first request, allocates nothing: series hang in
//! append-only chains of `OnceLock`, and each carrier adds to a cache line of its own.

use std::{
    array, iter,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use selvage_http::Method;
use selvage_runtime::lowlevel::carrier_index;

/// Upper bounds in microseconds. One more bucket holds the rest.
const BOUNDS: [u64; 17] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000,
];
const BUCKETS: usize = BOUNDS.len() + 1;
const CHAINS: usize = 256;
const SHARDS: usize = 16;

/// Clients choose methods and paths, so only these methods and the router's patterns become labels.
const METHODS: [&str; 9] = [
    "GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "CONNECT", "TRACE",
];
const OTHER_METHOD: &str = "OTHER";
const NO_ROUTE: &str = "unmatched";

pub(crate) struct Routes {
    chains: Box<[Link; CHAINS]>,
}

type Link = OnceLock<Box<Series>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Labels {
    pub(crate) route: &'static str,
    pub(crate) method: &'static str,
    pub(crate) status: u16,
}

struct Series {
    labels: Labels,
    next: Link,
    shards: [Shard; SHARDS],
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    micros: AtomicU64,
    counts: [AtomicU64; BUCKETS],
}

impl Routes {
    pub(crate) fn new() -> Self {
        Self {
            chains: Box::new(array::from_fn(|_| Link::new())),
        }
    }

    pub(crate) fn record(
        &self,
        method: &Method,
        route: Option<&'static str>,
        status: u16,
        elapsed: Duration,
    ) {
        let method = METHODS
            .into_iter()
            .find(|known| *known == method.as_str())
            .unwrap_or(OTHER_METHOD);
        let series = self.series(Labels {
            route: route.unwrap_or(NO_ROUTE),
            method,
            status,
        });
        let shard = &series.shards[carrier_index().unwrap_or(0) % SHARDS];
        let micros = elapsed.as_micros() as u64;
        shard.counts[BOUNDS.iter().take_while(|bound| **bound < micros).count()]
            .fetch_add(1, Relaxed);
        shard.micros.fetch_add(micros, Relaxed);
    }

    fn series(&self, labels: Labels) -> &Series {
        let seed = usize::from(labels.status) + labels.method.len();
        let hash = labels.route.bytes().fold(seed, |hash, byte| {
            hash.wrapping_mul(31).wrapping_add(byte.into())
        });
        let mut link = &self.chains[hash % CHAINS];
        loop {
            let series = link.get_or_init(|| {
                Box::new(Series {
                    labels,
                    next: Link::new(),
                    shards: Default::default(),
                })
            });
            if series.labels == labels {
                return series;
            }
            link = &series.next;
        }
    }

    /// Every series so far, in order of route, method and status.
    pub(crate) fn snapshot(&self) -> Vec<(Labels, Latencies)> {
        let all = self
            .chains
            .iter()
            .flat_map(|link| iter::successors(link.get(), |series| series.next.get()));
        let mut snapshot: Vec<_> = all
            .map(|series| (series.labels, series.latencies()))
            .collect();
        snapshot.sort_by_key(|(labels, _)| *labels);
        snapshot
    }
}

impl Series {
    fn latencies(&self) -> Latencies {
        let read = |shard: &Shard| Latencies {
            micros: shard.micros.load(Relaxed),
            counts: shard.counts.each_ref().map(|count| count.load(Relaxed)),
        };
        let shards = self.shards.iter().map(read);
        shards.fold(Latencies::default(), |sum, shard| sum.plus(&shard))
    }
}

/// A histogram at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Latencies {
    micros: u64,
    counts: [u64; BUCKETS],
}

impl Latencies {
    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.micros as f64 / 1e6
    }

    /// Each bucket's upper bound in seconds, and its own count.
    pub(crate) fn buckets(&self) -> Vec<(f64, u64)> {
        BOUNDS
            .iter()
            .map(|bound| *bound as f64 / 1e6)
            .chain([f64::INFINITY])
            .zip(self.counts)
            .collect()
    }

    pub(crate) fn plus(self, other: &Self) -> Self {
        Self {
            micros: self.micros + other.micros,
            counts: array::from_fn(|at| self.counts[at] + other.counts[at]),
        }
    }

    pub(crate) fn since(self, earlier: &Self) -> Self {
        Self {
            micros: self.micros - earlier.micros,
            counts: array::from_fn(|at| self.counts[at] - earlier.counts[at]),
        }
    }

    /// In milliseconds, interpolated within its bucket as Prometheus's `histogram_quantile` does.
    pub(crate) fn quantile(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for (bucket, count) in self.counts.into_iter().enumerate() {
            let count = count as f64;
            if count > 0.0 && rank <= count {
                let low = bucket.checked_sub(1).map_or(0, |below| BOUNDS[below]);
                let high = BOUNDS.get(bucket).copied().unwrap_or(low);
                return Some((low as f64 + (high - low) as f64 * rank / count) / 1e3);
            }
            rank -= count;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_lose_no_count_and_make_no_series_twice() {
        let routes = Routes::new();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    (100..700).for_each(|status| {
                        routes.record(&Method::GET, Some("/"), status, Duration::ZERO)
                    })
                });
            }
        });
        let snapshot = routes.snapshot();
        assert_eq!(snapshot.len(), 600);
        assert!(snapshot.iter().all(|(_, latencies)| latencies.count() == 4));
    }

    #[test]
    fn quantiles_interpolate_and_a_bound_belongs_to_its_bucket() {
        let routes = Routes::new();
        for millis in [10, 10, 10, 60_000] {
            routes.record(&Method::GET, None, 200, Duration::from_millis(millis));
        }
        let (_, latencies) = routes.snapshot()[0];
        assert_eq!(latencies.quantile(0.375), Some(7.5));
        assert_eq!(latencies.quantile(0.99), Some(30_000.0));
        assert_eq!(latencies.since(&latencies).quantile(0.5), None);
    }
}
