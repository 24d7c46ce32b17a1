//! Loading a server: with wrk, or with the clients of the `echo` workload.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use selvage_bench::figures::PEAK;
use selvage_bench::process::{Server, output};

use super::Sample;
use crate::workloads::echo_clients;

/// Warms the server up and then measures it. Also returns how many requests it answered in all.
pub(super) fn load(
    server: &Server,
    path: &str,
    connections: u32,
    script: Option<&Path>,
    warm_up: u32,
    seconds: u32,
) -> Result<(Sample, u64)> {
    let wrk = |seconds| {
        let mut wrk = Command::new("wrk");
        wrk.args(["--latency", "--timeout", "10s"]);
        wrk.arg(format!("-t{}", connections.min(2)));
        wrk.args([format!("-c{connections}"), format!("-d{seconds}s")]);
        if let Some(script) = script {
            wrk.arg("-s").arg(script);
        }
        parse(&output(wrk.arg(server.url(path)))?)
    };
    let warm = wrk(warm_up)?;
    let (run, cpu_seconds) = server.cpu_seconds_during(|| wrk(seconds))?;
    let sample = Sample {
        value: run.rate,
        per_cpu_second: Some(run.requests as f64 / cpu_seconds),
        p50_ms: Some(run.p50_ms),
        p99_ms: Some(run.p99_ms),
        peak_rss_kib: server.memory_kib(PEAK)?,
    };
    Ok((sample, warm.requests + run.requests))
}

/// Warms an echo server up and then measures it. Each figure is the round trips of one client.
pub(super) fn echo(server: &Server, warm_up: u32, trips: u32) -> Result<Sample> {
    const CLIENTS: u64 = 100;
    let run = |trips| {
        let start = Instant::now();
        let matched = selvage::run(|| echo_clients(server.address, CLIENTS, trips))?;
        ensure!(matched == CLIENTS * u64::from(trips), "replies were wrong");
        Ok((matched as f64, start.elapsed()))
    };
    run(warm_up)?;
    let ((requests, elapsed), cpu_seconds) = server.cpu_seconds_during(|| run(trips))?;
    Ok(Sample {
        value: requests / elapsed.as_secs_f64(),
        per_cpu_second: Some(requests / cpu_seconds),
        peak_rss_kib: server.memory_kib(PEAK)?,
        ..Sample::default()
    })
}

struct Run {
    rate: f64,
    p50_ms: f64,
    p99_ms: f64,
    requests: u64,
}

/// Reads wrk's report. A run with any failed request does not count.
fn parse(report: &str) -> Result<Run> {
    ensure!(
        !report.contains("Non-2xx") && !report.contains("Socket errors"),
        "requests failed:\n{report}"
    );
    let missing = || format!("cannot read wrk's report:\n{report}");
    let lines = || report.lines().map(str::trim);
    let after = |label| lines().find_map(|line| Some(line.strip_prefix(label)?.trim()));
    let milliseconds = |label| {
        let time = after(label)?;
        let units = [("us", 0.001), ("ms", 1.0), ("s", 1000.0)];
        units
            .iter()
            .find_map(|(unit, scale)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale))
    };
    let requests = lines().find_map(|line| Some(line.split_once(" requests in")?.0));
    Ok(Run {
        rate: after("Requests/sec:").with_context(missing)?.parse()?,
        p50_ms: milliseconds("50%").with_context(missing)?,
        p99_ms: milliseconds("99%").with_context(missing)?,
        requests: requests.with_context(missing)?.parse()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_its_figures_unless_requests_failed() {
        let report = "  Latency Distribution\n     50%  250.00us\n     99%  500.00us\n  1200 requests in 2.00s, 1MB read\nRequests/sec:  600.50\n";
        let run = parse(report).unwrap();
        assert_eq!((run.rate, run.p99_ms, run.requests), (600.5, 0.5, 1200));
        assert_eq!(run.p50_ms, 0.25);
        let slow = parse(&report.replace("500.00us", "1.50s")).unwrap();
        assert_eq!(slow.p99_ms, 1500.0);
        assert!(parse(&format!("{report}  Non-2xx or 3xx responses: 3\n")).is_err());
    }
}
