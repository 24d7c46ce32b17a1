//! Loading a server with wrk.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use selvage_bench::figures::PEAK;
use selvage_bench::process::{Server, output};

use super::Sample;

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
        wrk.args(["-t2", "--latency", "--timeout", "10s"]);
        wrk.args([format!("-c{connections}"), format!("-d{seconds}s")]);
        if let Some(script) = script {
            wrk.arg("-s").arg(script);
        }
        parse(&output(wrk.arg(server.url(path)))?)
    };
    let (warm, run) = (wrk(warm_up)?, wrk(seconds)?);
    let sample = Sample {
        value: run.rate,
        p99_ms: Some(run.p99_ms),
        peak_rss_kib: server.memory_kib(PEAK)?,
    };
    Ok((sample, warm.requests + run.requests))
}

struct Run {
    rate: f64,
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
    let p99 = after("99%").with_context(missing)?;
    let units = [("us", 0.001), ("ms", 1.0), ("s", 1000.0)];
    let (number, scale) = units
        .iter()
        .find_map(|(unit, scale)| Some((p99.strip_suffix(unit)?, scale)))
        .with_context(missing)?;
    let requests = lines().find_map(|line| Some(line.split_once(" requests in")?.0));
    Ok(Run {
        rate: after("Requests/sec:").with_context(missing)?.parse()?,
        p99_ms: number.parse::<f64>()? * scale,
        requests: requests.with_context(missing)?.parse()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_its_figures_unless_requests_failed() {
        let report = "  Latency Distribution\n     99%  500.00us\n  1200 requests in 2.00s, 1MB read\nRequests/sec:  600.50\n";
        let run = parse(report).unwrap();
        assert_eq!((run.rate, run.p99_ms, run.requests), (600.5, 0.5, 1200));
        let slow = parse(&report.replace("500.00us", "1.50s")).unwrap();
        assert_eq!(slow.p99_ms, 1500.0);
        assert!(parse(&format!("{report}  Non-2xx or 3xx responses: 3\n")).is_err());
    }
}
