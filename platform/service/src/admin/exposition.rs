//! One scrape, in the OpenMetrics text format.

use std::{
    fmt, fs,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use rustix::{
    process::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};
use selvage_runtime::lowlevel::lock;

use super::health::Readiness;
use crate::{log, metrics::PoolUsage, state::State, worker::WorkerState};
use Number::{Count, Level, Seconds};

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn encode(state: &Arc<State>) -> Result<String, fmt::Error> {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Scrape(Arc::clone(state))));
    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}

pub(super) fn resident_bytes() -> Option<usize> {
    let pages: usize = fs::read_to_string("/proc/self/statm")
        .ok()?
        .split(' ')
        .nth(1)?
        .parse()
        .ok()?;
    Some(pages * rustix::param::page_size())
}

struct Scrape(Arc<State>);

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scrape").field(&self.0.name).finish()
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut page = Page(encoder);
        for section in [requests, server, scheduler, pools, health, process] {
            section(&mut page, &self.0)?;
        }
        self.0.metrics.encode(&mut page.0)
    }
}

fn requests(page: &mut Page, state: &State) -> fmt::Result {
    let help = "Time from a request's arrival to its handler's return";
    let mut family = page.0.encode_descriptor(
        "http_server_request_duration_seconds",
        help,
        None,
        MetricType::Histogram,
    )?;
    for (labels, latencies) in state.routes.snapshot() {
        let labels = (
            [("method", labels.method), ("route", labels.route)],
            [("status", labels.status)],
        );
        let mut series = family.encode_family(&labels)?;
        series.encode_histogram::<NoLabelSet>(
            latencies.seconds(),
            latencies.count(),
            &latencies.buckets(),
            None,
        )?;
    }
    Ok(())
}

fn server(page: &mut Page, state: &State) -> fmt::Result {
    let stats = state.server.stats();
    page.singles([
        (
            "http_server_connections",
            "Open connections",
            Level(stats.connections),
        ),
        (
            "http_server_requests_in_flight",
            "Requests being handled",
            Level(stats.in_flight),
        ),
        (
            "http_server_in_flight_bytes",
            "Bytes held by large requests that are being handled",
            Level(stats.in_flight_bytes),
        ),
        (
            "http_server_waiting_bytes",
            "Memory held while waiting for clients",
            Level(stats.waiting_bytes),
        ),
        (
            "http_server_connections_accepted",
            "Connections accepted",
            Count(stats.accepted),
        ),
        (
            "http_server_connections_refused",
            "Connections refused at the limit",
            Count(stats.refused),
        ),
        (
            "http_server_connections_evicted",
            "Idle or stalled connections closed to make room",
            Count(stats.evicted),
        ),
        (
            "http_server_accept_errors",
            "Failures to accept, as for want of descriptors",
            Count(stats.accept_errors),
        ),
    ])?;
    let reasons = [
        ("shed", stats.shed),
        ("rate_limited", stats.rate_limited),
        ("malformed", stats.malformed),
    ];
    let help = "Requests answered without reaching a route";
    page.family(
        "http_server_requests_rejected",
        help,
        "reason",
        &reasons,
        |count| Count(*count),
    )
}

fn scheduler(page: &mut Page, state: &State) -> fmt::Result {
    let stats = state.runtime.stats();
    page.singles([
        (
            "selvage_threads",
            "Live virtual threads",
            Level(stats.threads),
        ),
        (
            "selvage_threads_spawned",
            "Virtual threads spawned",
            Count(stats.spawned),
        ),
        (
            "selvage_pinnings",
            "Times that a thread held its carrier past the threshold",
            Count(stats.pinned),
        ),
        (
            "selvage_offload_threads",
            "OS threads that run offloaded work",
            Level(stats.offload_threads),
        ),
        (
            "selvage_offload_queued",
            "Offloaded calls that wait for an OS thread",
            Level(stats.offload_queued),
        ),
    ])?;
    page.family(
        "selvage_driver",
        "The I/O driver in use",
        "driver",
        &[(stats.driver.to_string(), ())],
        |()| Level(1),
    )?;
    let carriers: Vec<_> = stats
        .carriers
        .iter()
        .enumerate()
        .map(|(index, stats)| (index.to_string(), stats))
        .collect();
    let mut each = |name, help, read: fn(&selvage_runtime::runtime::CarrierStats) -> Number| {
        page.family(name, help, "carrier", &carriers, |carrier| read(carrier))
    };
    each(
        "selvage_carrier_threads",
        "Live threads on the carrier",
        |c| Level(c.threads),
    )?;
    each(
        "selvage_carrier_queued",
        "Threads that wait for the carrier",
        |c| Level(c.queued),
    )?;
    each("selvage_carrier_switches", "Switches into a thread", |c| {
        Count(c.switches)
    })?;
    each(
        "selvage_carrier_steals",
        "Unstarted threads taken from other carriers",
        |c| Count(c.steals),
    )?;
    each("selvage_carrier_busy_seconds", "Time not spent idle", |c| {
        Seconds(c.busy)
    })?;
    each(
        "selvage_carrier_pinned_seconds",
        "How long the carrier has now been pinned, or 0",
        |c| Number::Real(c.pinned_for.unwrap_or_default().as_secs_f64()),
    )
}

fn pools(page: &mut Page, state: &State) -> fmt::Result {
    let pools = state.pool_usage();
    let mut each =
        |name, help, read: fn(&PoolUsage) -> Number| page.family(name, help, "pool", &pools, read);
    each(
        "selvage_pool_limit",
        "The most items that the pool may hold",
        |p| Level(p.max_size),
    )?;
    each("selvage_pool_in_use", "Items lent out", |p| Level(p.in_use))?;
    each("selvage_pool_idle", "Items ready to lend", |p| {
        Level(p.idle)
    })?;
    each(
        "selvage_pool_waiting",
        "Threads that wait for an item",
        |p| Level(p.waiting),
    )?;
    each("selvage_pool_acquired", "Loans", |p| Count(p.acquired))?;
    each("selvage_pool_timeouts", "Waits that ran out of time", |p| {
        Count(p.timeouts)
    })?;
    each(
        "selvage_pool_rejected",
        "Borrowers who found the queue full",
        |p| Count(p.rejected),
    )?;
    each("selvage_pool_opened", "Items made", |p| Count(p.opened))?;
    each(
        "selvage_pool_wait_seconds",
        "Time spent waiting for items",
        |p| Seconds(p.wait_time),
    )?;
    each(
        "selvage_pool_use_seconds",
        "Time that items spent lent out",
        |p| Seconds(p.use_time),
    )
}

fn health(page: &mut Page, state: &State) -> fmt::Result {
    let readiness = Readiness::of(state);
    page.singles([
        (
            "selvage_ready",
            "1 while /readyz passes",
            Level(readiness.is_ready().into()),
        ),
        (
            "selvage_log_lines_dropped",
            "Log lines that could not be written in time",
            Count(log::dropped()),
        ),
    ])?;
    let checks: Vec<_> = readiness.checks.into_iter().collect();
    page.family(
        "selvage_check_passing",
        "1 while the check passes",
        "check",
        &checks,
        |c| Level(c.ok.into()),
    )?;
    let workers: Vec<_> = lock(&state.workers)
        .iter()
        .map(|worker| (worker.name.clone(), worker.clone()))
        .collect();
    page.family(
        "selvage_worker_running",
        "1 while the worker runs",
        "worker",
        &workers,
        |worker| Level((worker.state == WorkerState::Running).into()),
    )?;
    page.family(
        "selvage_worker_failures",
        "Errors and panics",
        "worker",
        &workers,
        |worker| Count(worker.failures),
    )
}

fn process(page: &mut Page, state: &State) -> fmt::Result {
    let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok();
    let started = state
        .started_at
        .duration_since(UNIX_EPOCH)
        .ok()
        .map(|since| Number::Real(since.as_secs_f64()));
    let open = fs::read_dir("/proc/self/fd")
        .ok()
        .map(|entries| Level(entries.count()));
    let limit = getrlimit(Resource::Nofile)
        .current
        .map(|limit| Level(limit as usize));
    let known = [
        (
            "process_cpu_seconds",
            "User and system time",
            cpu.map(Seconds),
        ),
        (
            "process_resident_memory_bytes",
            "Resident memory",
            resident_bytes().map(Level),
        ),
        ("process_open_fds", "Open descriptors", open),
        ("process_max_fds", "The limit on open descriptors", limit),
        (
            "process_start_time_seconds",
            "When the service started, in Unix time",
            started,
        ),
    ];
    page.singles(
        known
            .into_iter()
            .filter_map(|(name, help, number)| Some((name, help, number?))),
    )
}

/// `Count` and `Seconds` are counters; the others are gauges.
enum Number {
    Count(u64),
    Seconds(Duration),
    Level(usize),
    Real(f64),
}

impl Number {
    fn metric(self) -> Box<dyn EncodeMetric> {
        match self {
            Count(count) => Box::new(ConstCounter::new(count)),
            Seconds(time) => Box::new(ConstCounter::new(time.as_secs_f64())),
            Level(level) => Box::new(ConstGauge::new(level)),
            Self::Real(value) => Box::new(ConstGauge::new(value)),
        }
    }
}

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn singles(
        &mut self,
        rows: impl IntoIterator<Item = (&'static str, &'static str, Number)>,
    ) -> fmt::Result {
        rows.into_iter().try_for_each(|(name, help, number)| {
            let metric = number.metric();
            metric.encode(
                self.0
                    .encode_descriptor(name, help, None, metric.metric_type())?,
            )
        })
    }

    /// One series for each row, whose first half is the value of `label`.
    fn family<T>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        rows: &[(impl AsRef<str>, T)],
        read: impl Fn(&T) -> Number,
    ) -> fmt::Result {
        let Some((_, first)) = rows.first() else {
            return Ok(());
        };
        let mut family =
            self.0
                .encode_descriptor(name, help, None, read(first).metric().metric_type())?;
        rows.iter().try_for_each(|(value, row)| {
            read(row)
                .metric()
                .encode(family.encode_family(&[(label, value.as_ref())])?)
        })
    }
}
