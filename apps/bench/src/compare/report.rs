//! Medians, spreads and ratios, as Markdown tables.

use clap::ValueEnum;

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

    fn best_peer(&self) -> Option<Contender> {
        let rivals = Contender::PEERS
            .into_iter()
            .filter(|&peer| self.is_rival(peer));
        let speeds = rivals.filter_map(|peer| Some((peer, self.speed(peer)?)));
        speeds
            .max_by(|left, right| left.1.total_cmp(&right.1))
            .map(|(peer, _)| peer)
    }

    fn verdict(&self) -> Option<&'static str> {
        let peer = self.best_peer()?;
        Some(if self.speed_up(Contender::Selvage, peer)? < self.target? {
            "**short**"
        } else if self.p99_ms(Contender::Selvage) > self.p99_ms(peer) {
            "**short** on p99"
        } else {
            "met"
        })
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

/// Leaves out the rows and columns that are empty, and is `None` if all are.
fn table(
    title: &str,
    heads: &[&str],
    rows: &[Row],
    cells: impl Fn(&Row) -> Vec<Option<String>>,
) -> Option<String> {
    let mut rows: Vec<_> = rows.iter().map(|row| (&row.name, cells(row))).collect();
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
    let times = |ratio: Option<f64>| ratio.map(|ratio| format!("{ratio:.2}×"));
    let heads = [
        "Best peer",
        "Speed-up",
        "Target",
        "Result",
        "On epoll, over tokio",
        "2 carriers over 1",
    ];
    let ratios = table("Ratios", &heads, rows, |row| {
        let peer = row.best_peer();
        vec![
            peer.map(|peer| peer.label().to_owned()),
            times(peer.and_then(|peer| row.speed_up(Selvage, peer))),
            times(peer.and(row.target)),
            row.verdict().map(str::to_owned),
            times(row.speed_up(SelvageEpoll, Tokio)),
            times(row.speed_up(Selvage, SelvageOne)),
        ]
    });
    let heads = ["Speed", "99th percentile", "Peak memory"];
    let baseline = table("This build over the baseline", &heads, rows, |row| {
        let ratio = |figure: fn(&Row, Contender) -> Option<f64>| {
            times(Some(figure(row, Selvage)? / figure(row, Baseline)?))
        };
        [Row::speed, Row::p99_ms, Row::peak_mib].map(ratio).into()
    });
    let p99 = |row: &Row, who| row.p99_ms(who).map(|ms| format!("{ms:.1}"));
    let memory = |row: &Row, who| row.peak_mib(who).map(|mib| format!("{mib:.0}"));
    let tables = [
        ratios,
        baseline,
        each("Medians", &Row::summary),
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
            "| sleep-1m | Go | 1.50× | 1.00× | met |",
            "| skynet | tokio | 0.50× | 1.25× | **short** |",
            "| fanout | tokio | 2.00× | 1.25× | **short** on p99 |",
            "| skynet | 2.000 s ±200% |",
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
