//! Measures every row for every contender. Runs are interleaved, so that drift hits all alike.

mod chart;
mod load;
mod orders;
mod report;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::workloads::{Measurement, Workload};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The folder that `peers/build` wrote.
    // Absolute, since the orders rows run their servers in another folder.
    #[arg(long, value_parser = |folder: &str| std::path::absolute(folder))]
    peers: PathBuf,
    /// Where to write results.json, results.md and results.svg.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Runs of each contender on each row.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Seconds of load in each run of a server.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// Only these rows.
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// Only these contenders.
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// A PostgreSQL server for the orders rows. Each run makes and drops a database of its own.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Contender {
    Selvage,
    SelvageEpoll,
    /// Confined to one processor, and so to one carrier.
    SelvageOne,
    Go,
    Java,
    Tokio,
    May,
}

impl Contender {
    const PEERS: [Self; 4] = [Self::Go, Self::Java, Self::Tokio, Self::May];

    fn label(self) -> &'static str {
        [
            "Selvage",
            "Selvage, epoll",
            "Selvage, 1 carrier",
            "Go",
            "Java",
            "tokio",
            "may",
        ][self as usize]
    }

    /// The peer's program, or else `ours` with this contender's settings.
    fn command(self, options: &Options, ours: &Path) -> Command {
        let mut command = match self {
            Self::Selvage | Self::SelvageEpoll => Command::new(ours),
            Self::SelvageOne => {
                let mut taskset = Command::new("taskset");
                taskset.args(["--cpu-list", "0"]).arg(ours);
                taskset
            }
            peer => Command::new(options.peers.join(peer.label().to_lowercase())),
        };
        let driver = if self == Self::SelvageEpoll {
            "epoll"
        } else {
            "io_uring"
        };
        command.env("SELVAGE_DRIVER", driver);
        // With these set, every `anyhow` error would capture a backtrace, which no peer's error does.
        command
            .env_remove("RUST_BACKTRACE")
            .env_remove("RUST_LIB_BACKTRACE");
        command
    }
}

#[derive(Clone, Copy)]
enum Task {
    Workload(Workload),
    Http {
        path: &'static str,
        connections: u32,
        body: &'static str,
    },
    Orders(orders::Shop),
}

/// One line of the comparison.
#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(skip)]
    task: Task,
    /// The speed-up to reach over the best peer.
    target: Option<f64>,
    samples: Vec<(Contender, Vec<Sample>)>,
}

#[derive(Clone, Copy, Serialize)]
struct Sample {
    /// Seconds for a workload; requests a second for a server.
    value: f64,
    p99_ms: Option<f64>,
    peak_rss_kib: u64,
}

impl Row {
    fn all() -> Vec<Self> {
        use Workload::{ForkJoin, Mutex, Sleep1m, Sleep10k};
        let row = |name: &str, task, target| Self {
            name: name.to_owned(),
            task,
            target,
            samples: Vec::new(),
        };
        let workloads = Workload::value_variants().iter().map(|&workload| {
            let target = match workload {
                ForkJoin => 2.0,
                Mutex | Sleep10k | Sleep1m => 1.0,
                _ => 1.25,
            };
            row(&workload.name(), Task::Workload(workload), Some(target))
        });
        let http = |path, connections, body| Task::Http {
            path,
            connections,
            body,
        };
        let servers = [
            row(
                "plaintext",
                http("/plaintext", 64, "Hello, World!"),
                Some(1.25),
            ),
            row("fanout", http("/fanout", 1000, r#"{"sum":6}"#), Some(1.25)),
            row("orders", Task::Orders(orders::Shop::Postgres), Some(1.5)),
            row("orders-hot", Task::Orders(orders::Shop::HotSku), None),
            row("orders-sqlite", Task::Orders(orders::Shop::Sqlite), None),
        ];
        workloads.chain(servers).collect()
    }

    fn admits(&self, contender: Contender) -> bool {
        use Contender::{May, Selvage, SelvageEpoll, Tokio};
        match self.task {
            // may runs out of memory mappings at about 32,000 stacks.
            Task::Workload(Workload::Sleep1m) => contender != May,
            Task::Orders(orders::Shop::Sqlite) => [Selvage, SelvageEpoll].contains(&contender),
            Task::Orders(_) => [Selvage, SelvageEpoll, Tokio].contains(&contender),
            _ => true,
        }
    }

    /// Whether the target is set against this peer. The sleep rows are about the cost of stacks.
    fn is_rival(&self, peer: Contender) -> bool {
        let sleeps = matches!(
            self.task,
            Task::Workload(Workload::Sleep10k | Workload::Sleep1m)
        );
        Contender::PEERS.contains(&peer) && !(sleeps && peer == Contender::Tokio)
    }

    fn is_timed(&self) -> bool {
        matches!(self.task, Task::Workload(_))
    }
}

impl Task {
    fn sample(self, contender: Contender, options: &Options) -> Result<Sample> {
        let mut command = contender.command(options, &std::env::current_exe()?);
        match self {
            Self::Workload(workload) => {
                let run: Measurement =
                    serde_json::from_str(&output(command.arg(workload.name()))?)?;
                ensure!(
                    run.check == workload.expected(),
                    "it counted {}, not {}",
                    run.check,
                    workload.expected()
                );
                Ok(Sample {
                    value: run.seconds,
                    p99_ms: None,
                    peak_rss_kib: run.peak_rss_kib,
                })
            }
            Self::Http {
                path,
                connections,
                body,
            } => {
                let port = load::free_port()?;
                let server = load::Server::start(command.args(["serve", &port.to_string()]), port)?;
                let answer = selvage::http::Client::new().get(server.url(path)).send()?;
                ensure!(
                    answer.text().trim() == body,
                    "{path} answered {:?}",
                    answer.text()
                );
                let warm_up = if contender == Contender::Java { 8 } else { 1 };
                Ok(server
                    .load(path, connections, None, warm_up, options.seconds)?
                    .0)
            }
            Self::Orders(shop) => shop.sample(contender, options),
        }
    }
}

/// Runs a command, which must succeed, and returns what it printed.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program:?}"))?;
    ensure!(
        output.status.success(),
        "{program:?}: {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn compare(options: &Options) -> Result<()> {
    let mut rows = Row::all();
    let names: Vec<_> = rows.iter().map(|row| row.name.clone()).collect();
    for wanted in &options.rows {
        ensure!(
            names.contains(wanted),
            "there is no row {wanted:?}; the rows are {}",
            names.join(", ")
        );
    }
    rows.retain(|row| options.rows.is_empty() || options.rows.contains(&row.name));
    for row in &rows {
        let needs_server = matches!(row.task, Task::Orders(shop) if shop != orders::Shop::Sqlite);
        ensure!(
            !needs_server || options.database_url.is_some(),
            "{} needs --database-url",
            row.name
        );
    }
    std::fs::create_dir_all(&options.out)?;

    for index in 0..rows.len() {
        let row = &mut rows[index];
        let chosen = |contender: &Contender| {
            options.contenders.is_empty() || options.contenders.contains(contender)
        };
        let contenders = Contender::value_variants().iter().copied().filter(chosen);
        row.samples = contenders
            .filter(|&contender| row.admits(contender))
            .map(|one| (one, Vec::new()))
            .collect();
        for run in 0..options.runs as usize {
            // Each round starts one further on, so nobody always follows the same neighbour.
            for turn in 0..row.samples.len() {
                let at = (run + turn) % row.samples.len();
                let (contender, samples) = &mut row.samples[at];
                let who = format!("{}, {}", row.name, contender.label());
                let sample = row.task.sample(*contender, options).context(who.clone())?;
                eprintln!("{who}: {:.3}", sample.value);
                samples.push(sample);
            }
        }
        // After each row, so that a later failure loses nothing.
        save(&rows[..=index], &options.out)?;
    }
    print!("{}", report::tables(&rows));
    Ok(())
}

fn save(rows: &[Row], folder: &Path) -> Result<()> {
    std::fs::write(folder.join("results.json"), serde_json::to_string(rows)?)?;
    std::fs::write(folder.join("results.md"), report::tables(rows))?;
    std::fs::write(folder.join("results.svg"), chart::chart(rows))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }

    #[test]
    fn a_relative_peers_folder_is_found_from_any_working_folder() {
        let options = Flags::parse_from(["compare", "--peers", "built"]).options;
        let command = Contender::Tokio.command(&options, Path::new("ours"));
        let here = std::env::current_dir().unwrap();
        assert_eq!(command.get_program(), here.join("built/tokio"));
    }
}
