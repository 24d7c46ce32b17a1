//! The figures that the console shows. Five minutes are kept, so the page opens with its plots full.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Mutex,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use selvage_runtime::{lowlevel::lock, time};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    exposition::resident_bytes,
    health::{Liveness, Readiness},
};
use crate::{metrics::Latencies, state::State};

const MAX_SAMPLES: usize = 300;
/// The routes table is of about this many seconds.
const ROUTE_WINDOW: usize = 10;

pub(super) struct History {
    samples: VecDeque<Sample>,
    /// The newest readings, oldest first; never empty.
    readings: VecDeque<Reading>,
}

/// One second of traffic. Rates are per second, and latencies in milliseconds.
#[derive(Serialize)]
struct Sample {
    at: u64,
    requests: f64,
    errors: f64,
    rejected: f64,
    p50: Option<f64>,
    p99: Option<f64>,
    /// Each carrier's busy share, from 0 to 1.
    load: Vec<f64>,
}

/// The running totals at one moment.
struct Reading {
    at: Instant,
    routes: BTreeMap<(&'static str, &'static str), Traffic>,
    rejected: u64,
    busy: Vec<Duration>,
}

#[derive(Clone, Copy, Default)]
struct Traffic {
    latencies: Latencies,
    errors: u64,
}

pub(super) fn sample(state: &State, history: &Mutex<History>) {
    while time::sleep(Duration::from_secs(1)).is_ok() {
        let reading = Reading::take(state);
        lock(history).push(reading);
    }
}

pub(super) fn report(state: &State, history: &Mutex<History>) -> Value {
    let (runtime, server) = (state.runtime.stats(), state.server.stats());
    let mut stalls = state.runtime.stalls();
    stalls.retain(|stall| !stall.handed_off);
    let carriers = runtime.carriers.iter().enumerate().map(|(index, carrier)| {
        let pinned_ms = carrier.pinned_for.map(|time| time.as_millis() as u64);
        let pinned_by = (stalls.iter().map(|stall| &stall.thread))
            .find(|thread| pinned_ms.is_some() && thread.carrier() == Some(index))
            .map(|thread| json!({"thread": thread.id().as_u64(), "spawned_at": thread.spawned_at().to_string()}));
        json!({"threads": carrier.threads, "queued": carrier.queued, "pinned_ms": pinned_ms, "pinned_by": pinned_by})
    });
    let pools = state.pool_usage().into_iter().map(|(name, pool)| {
        json!({
            "name": name, "limit": pool.max_size, "in_use": pool.in_use, "idle": pool.idle, "waiting": pool.waiting,
            "acquired": pool.acquired, "timeouts": pool.timeouts, "rejected": pool.rejected,
            "wait_ms": pool.wait_time.as_secs_f64() * 1e3,
        })
    });
    let pinning = state.runtime.recent_pinning().into_iter().map(|pin| {
        json!({
            "at": unix_millis(pin.at), "thread": pin.thread.as_u64(), "name": pin.name, "scope_path": pin.scope_path,
            "spawned_at": pin.spawned_at, "carrier": pin.carrier, "duration_ms": pin.duration.as_secs_f64() * 1e3,
            "syscall": pin.syscall, "stack": pin.stack, "handed_off": pin.handed_off,
        })
    });
    let mut report = json!({
        "name": state.name,
        "now": unix_millis(SystemTime::now()),
        "uptime_ms": state.started.elapsed().as_millis() as u64,
        "driver": runtime.driver.to_string(),
        "liveness": Liveness::of(state),
        "readiness": Readiness::of(state),
        "threads": runtime.threads,
        "connections": server.connections,
        "in_flight": server.in_flight,
        "resident_bytes": resident_bytes(),
        "carriers": carriers.collect::<Value>(),
        "pools": pools.collect::<Value>(),
        "workers": lock(&state.workers).clone(),
        "spare_threads": runtime.spare_threads,
        "hand_offs": runtime.hand_offs,
        "pinned": runtime.pinned,
        "pinning": pinning.collect::<Value>(),
    });
    let history = lock(history);
    report["samples"] = json!(history.samples);
    report["routes"] = history.routes();
    report
}

impl History {
    pub(super) fn new(state: &State) -> Self {
        Self {
            samples: VecDeque::new(),
            readings: [Reading::take(state)].into(),
        }
    }

    fn push(&mut self, reading: Reading) {
        let previous = &self.readings[self.readings.len() - 1];
        let seconds = (reading.at - previous.at).as_secs_f64();
        let total = reading
            .since(previous)
            .fold(Traffic::default(), |sum, (_, traffic)| sum.plus(&traffic));
        let load = |(now, before): (&Duration, &Duration)| {
            (now.saturating_sub(*before).as_secs_f64() / seconds).min(1.0)
        };
        self.samples.push_back(Sample {
            at: unix_millis(SystemTime::now()),
            requests: total.latencies.count() as f64 / seconds,
            errors: total.errors as f64 / seconds,
            rejected: (reading.rejected - previous.rejected) as f64 / seconds,
            p50: total.latencies.quantile(0.5),
            p99: total.latencies.quantile(0.99),
            load: reading.busy.iter().zip(&previous.busy).map(load).collect(),
        });
        self.readings.push_back(reading);
        self.samples
            .drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        self.readings
            .drain(..self.readings.len().saturating_sub(ROUTE_WINDOW + 1));
    }

    fn routes(&self) -> Value {
        let (oldest, newest) = (&self.readings[0], &self.readings[self.readings.len() - 1]);
        let seconds = (newest.at - oldest.at).as_secs_f64().max(1.0);
        let row = |(key @ (route, method), recent): ((&'static str, &'static str), Traffic)| {
            json!({
                "route": route, "method": method, "total": newest.routes[&key].latencies.count(),
                "requests": recent.latencies.count() as f64 / seconds, "errors": recent.errors as f64 / seconds,
                "p50": recent.latencies.quantile(0.5), "p99": recent.latencies.quantile(0.99),
            })
        };
        newest.since(oldest).map(row).collect()
    }
}

impl Reading {
    fn take(state: &State) -> Self {
        let mut routes = BTreeMap::<_, Traffic>::new();
        for (labels, latencies) in state.routes.snapshot() {
            let errors = if labels.status >= 500 {
                latencies.count()
            } else {
                0
            };
            let traffic = routes.entry((labels.route, labels.method)).or_default();
            *traffic = traffic.plus(&Traffic { latencies, errors });
        }
        let server = state.server.stats();
        Self {
            at: Instant::now(),
            routes,
            rejected: server.shed + server.rate_limited,
            busy: state
                .runtime
                .stats()
                .carriers
                .iter()
                .map(|carrier| carrier.busy)
                .collect(),
        }
    }

    fn since(
        &self,
        earlier: &Self,
    ) -> impl Iterator<Item = ((&'static str, &'static str), Traffic)> {
        self.routes.iter().map(|(key, now)| {
            let before = earlier.routes.get(key).copied().unwrap_or_default();
            (
                *key,
                Traffic {
                    latencies: now.latencies.since(&before.latencies),
                    errors: now.errors - before.errors,
                },
            )
        })
    }
}

impl Traffic {
    fn plus(self, other: &Self) -> Self {
        Self {
            latencies: self.latencies.plus(&other.latencies),
            errors: self.errors + other.errors,
        }
    }
}

fn unix_millis(at: SystemTime) -> u64 {
    at.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as u64
}
