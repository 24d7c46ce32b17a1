//! Medians, spreads and ratios, as Markdown tables.

use clap::ValueEnum;

use super::rows::{Measure, Target};
use super::{Contender, Row, Sample};

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

impl Row {
    fn figures(&self, contender: Contender, figure: impl Fn(&Sample) -> Option<f64>) -> Vec<f64> {
        let samples = self.samples.iter().filter(|(who, _)| *who == contender);
        samples
            .flat_map(|(_, samples)| samples)
            .filter_map(figure)
            .collect()
    }

    /// The median, turned so that more is better.
    pub(super) fn speed(&self, contender: Contender) -> Option<f64> {
        let value = median(self.figures(contender, |sample| Some(sample.value)))?;
        Some(if self.is_timed() {
            value.recip()
        } else {
            value
        })
    }

    fn per_cpu_second(&self, contender: Contender) -> Option<f64> {
        median(self.figures(contender, |sample| sample.per_cpu_second))
    }

    fn p50_ms(&self, contender: Contender) -> Option<f64> {
        median(self.figures(contender, |sample| sample.p50_ms))
    }

    fn p99_ms(&self, contender: Contender) -> Option<f64> {
        median(self.figures(contender, |sample| sample.p99_ms))
    }

    fn peak_mib(&self, contender: Contender) -> Option<f64> {
        median(self.figures(contender, |sample| Some(sample.peak_rss_kib as f64)))
            .map(|kib| kib / 1024.0)
    }

    fn speed_up(&self, ours: Contender, theirs: Contender) -> Option<f64> {
        Some(self.speed(ours)? / self.speed(theirs)?)
    }

    /// The best of `rivals` by `measure`, and Selvage's speed-up over it.
    fn over_best(&self, rivals: &[Contender], measure: Measure) -> Option<(Contender, f64)> {
        let score = |who| match measure {
            Measure::Speed | Measure::SpeedAndP99 => self.speed(who),
            Measure::Efficiency => self.per_cpu_second(who),
            Measure::MedianLatency => self.p50_ms(who).map(f64::recip),
        };
        let ours = score(Contender::Selvage)?;
        let speed_ups = rivals
            .iter()
            .filter_map(|&rival| Some((rival, ours / score(rival)?)));
        speed_ups.min_by(|left, right| left.1.total_cmp(&right.1))
    }

    /// The cells of a line in the table of targets, if the target's contenders ran.
    fn verdict(&self, target: &Target) -> Option<Vec<Option<String>>> {
        let (rival, speed_up) = self.over_best(target.rivals, target.measure)?;
        let p99_is_worse = self.p99_ms(Contender::Selvage) > self.p99_ms(rival);
        let result = if speed_up < target.speed_up {
            "**short**"
        } else if target.measure == Measure::SpeedAndP99 && p99_is_worse {
            "**short** on p99"
        } else {
            "met"
        };
        let measure = match target.measure {
            Measure::Speed => "speed",
            Measure::SpeedAndP99 => "speed, with no worse p99",
            Measure::Efficiency => "requests per CPU second",
            Measure::MedianLatency => "median latency",
        };
        let (reached, wanted) = (times(speed_up), times(target.speed_up));
        let cells = [measure, rival.label(), &reached, &wanted, result];
        Some(cells.map(|cell| Some(cell.to_owned())).into())
    }

    /// The median, and half the range as a share of it.
    fn summary(&self, contender: Contender) -> Option<String> {
        let values = self.figures(contender, |sample| Some(sample.value));
        let range =
            values.iter().copied().reduce(f64::max)? - values.iter().copied().reduce(f64::min)?;
        let middle = median(values)?;
        let spread = 50.0 * range / middle;
        Some(if self.is_timed() {
            format!("{middle:.3} s ±{spread:.0}%")
        } else {
            format!("{middle:.0}/s ±{spread:.0}%")
        })
    }
}

fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

/// A table with one line for each row.
fn table(
    title: &str,
    heads: &[&str],
    rows: &[Row],
    cells: impl Fn(&Row) -> Vec<Option<String>>,
) -> Option<String> {
    let lines = rows.iter().map(|row| (&*row.name, cells(row)));
    markdown(title, heads, lines.collect())
}

/// Leaves out the rows and columns that are empty, and is `None` if all are.
fn markdown(
    title: &str,
    heads: &[&str],
    mut rows: Vec<(&str, Vec<Option<String>>)>,
) -> Option<String> {
    rows.retain(|(_, cells)| cells.iter().any(Option::is_some));
    let filled = |&column: &usize| rows.iter().any(|(_, cells)| cells[column].is_some());
    let columns: Vec<_> = (0..heads.len()).filter(filled).collect();
    let line = |name: &str, cells: &[&str]| {
        let cells: Vec<_> = columns.iter().map(|&column| cells[column]).collect();
        format!("| {name} | {} |\n", cells.join(" | "))
    };
    let rule = "--:|".repeat(columns.len());
    let mut text = format!("### {title}\n\n{}|---|{rule}\n", line("Row", heads));
    for (name, cells) in &rows {
        let cells = cells.iter().map(|cell| cell.as_deref().unwrap_or("–"));
        text += &line(name, &cells.collect::<Vec<_>>());
    }
    (!rows.is_empty()).then_some(text)
}

pub(super) fn tables(rows: &[Row]) -> String {
    use Contender::{Baseline, Selvage, SelvageEpoll, SelvageOne, Tokio};
    let everyone = Contender::value_variants();
    let labels: Vec<_> = everyone.iter().map(|contender| contender.label()).collect();
    let each = |title, cell: &dyn Fn(&Row, Contender) -> Option<String>| {
        table(title, &labels, rows, |row| {
            everyone
                .iter()
                .map(|&contender| cell(row, contender))
                .collect()
        })
    };
    let verdicts = rows.iter().flat_map(|row| {
        let targets = row.targets.iter();
        targets.filter_map(|target| Some((&*row.name, row.verdict(target)?)))
    });
    let heads = ["Measure", "Over", "Speed-up", "Target", "Result"];
    let targets = markdown("Targets", &heads, verdicts.collect());
    let heads = [
        "Best peer",
        "Speed-up",
        "On epoll, over tokio",
        "2 carriers over 1",
    ];
    let ratios = table("Ratios", &heads, rows, |row| {
        let best = row.over_best(&Contender::PEERS, Measure::Speed);
        vec![
            best.map(|(peer, _)| peer.label().to_owned()),
            best.map(|(_, speed_up)| times(speed_up)),
            row.speed_up(SelvageEpoll, Tokio).map(times),
            row.speed_up(Selvage, SelvageOne).map(times),
        ]
    });
    let heads = [
        "Speed",
        "99th percentile",
        "Peak memory",
        "Requests per CPU second",
    ];
    let baseline = table("This build over the baseline", &heads, rows, |row| {
        let ratio = |figure: fn(&Row, Contender) -> Option<f64>| {
            Some(times(figure(row, Selvage)? / figure(row, Baseline)?))
        };
        [Row::speed, Row::p99_ms, Row::peak_mib, Row::per_cpu_second]
            .map(ratio)
            .into()
    });
    let per_cpu = |row: &Row, who| row.per_cpu_second(who).map(|rate| format!("{rate:.0}"));
    let p50 = |row: &Row, who| row.p50_ms(who).map(|ms| format!("{ms:.2}"));
    let p99 = |row: &Row, who| row.p99_ms(who).map(|ms| format!("{ms:.1}"));
    let memory = |row: &Row, who| row.peak_mib(who).map(|mib| format!("{mib:.0}"));
    let tables = [
        targets,
        ratios,
        baseline,
        each("Medians", &Row::summary),
        each("Requests per second of the server's CPU time", &per_cpu),
        each("Median latency, ms", &p50),
        each("99th percentile, ms", &p99),
        each("Peak memory, MiB", &memory),
    ];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(name: &str, results: &[(Contender, &[f64], Option<f64>)]) -> Row {
        let mut row = Row::all().into_iter().find(|row| row.name == name).unwrap();
        for &(contender, values, p99_ms) in results {
            let samples = values.iter().map(|&value| Sample {
                value,
                p99_ms,
                peak_rss_kib: 2048,
                ..Sample::default()
            });
            row.samples.push((contender, samples.collect()));
        }
        row
    }

    #[test]
    fn ratios_use_medians_and_the_best_rival() {
        use Contender::{Go, Java, Selvage, Tokio};
        let timed = [
            (Selvage, &[1.0, 9.0, 2.0][..], None),
            (Go, &[3.0], None),
            (Java, &[4.0], None),
            (Tokio, &[1.0], None),
        ];
        let served = [
            (Selvage, &[200.0][..], Some(5.0)),
            (Tokio, &[100.0], Some(4.0)),
        ];
        let text = tables(&[
            row("sleep-1m", &timed),
            row("skynet", &timed),
            row("fanout", &served),
        ]);
        for line in [
            "| sleep-1m | speed | Go | 1.50× | 1.00× | met |",
            "| skynet | speed | tokio | 0.50× | 1.25× | **short** |",
            "| fanout | speed, with no worse p99 | tokio | 2.00× | 1.25× | **short** on p99 |",
            "| skynet | 2.000 s ±200% |",
        ] {
            assert!(text.contains(line), "{line} is missing from\n{text}");
        }
    }

    #[test]
    fn each_target_has_its_own_rivals_and_measure() {
        use Contender::{Baseline, Go, Selvage, Tokio, TokioPostgres};
        let served = |name, results: &[(Contender, f64, f64)]| {
            let mut row = row(name, &[]);
            for &(contender, value, other) in results {
                let (per_cpu_second, p50_ms) = (Some(other), Some(other));
                let sample = Sample {
                    value,
                    per_cpu_second,
                    p50_ms,
                    ..Sample::default()
                };
                row.samples.push((contender, vec![sample]));
            }
            row
        };
        let shops = [
            (Selvage, 8.0),
            (Tokio, 2.0),
            (Go, 3.0),
            (TokioPostgres, 4.0),
        ];
        let text = tables(&[
            served("orders", &shops.map(|(who, rate)| (who, rate, 1.0))),
            served(
                "plaintext",
                &[(Selvage, 1.0, 6.0), (Go, 9.0, 4.0), (Tokio, 2.0, 5.0)],
            ),
            served("orders-lone", &[(Selvage, 9.0, 2.0), (Baseline, 1.0, 1.0)]),
        ]);
        for line in [
            "| orders | speed | tokio | 4.00× | 4.00× | met |",
            "| orders | speed, with no worse p99 | tokio-postgres | 2.00× | 2.50× | **short** |",
            "| plaintext | requests per CPU second | tokio | 1.20× | 1.15× | met |",
            "| orders-lone | median latency | Baseline | 0.50× | 1.00× | **short** |",
        ] {
            assert!(text.contains(line), "{line} is missing from\n{text}");
        }
    }

    #[test]
    fn a_build_slower_than_its_baseline_is_below_one_whether_timed_or_served() {
        use Contender::{Baseline, Selvage};
        let timed = [(Selvage, &[2.0][..], None), (Baseline, &[1.0], None)];
        let served = [
            (Selvage, &[80.0][..], Some(6.0)),
            (Baseline, &[100.0], Some(4.0)),
        ];
        let text = tables(&[row("skynet", &timed), row("orders-sqlite", &served)]);
        for line in [
            "| skynet | 0.50× | – | 1.00× |",
            "| orders-sqlite | 0.80× | 1.50× | 1.00× |",
            "| Row | Selvage | Baseline |",
        ] {
            assert!(text.contains(line), "{line} is missing from\n{text}");
        }
        assert!(!text.contains("Ratios"), "no peer ran:\n{text}");
    }
}
