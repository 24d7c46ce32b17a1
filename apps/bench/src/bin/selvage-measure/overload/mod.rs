//! Servers on default settings, offered more than they can answer by clients that give up.

mod clients;
mod servers;

use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::structured::parallel_map;
use selvage::{scope, time};
use selvage_bench::figures::{FOOTPRINT, percentile};

use self::clients::{Clients, Outcome, Sent};
pub(super) use self::servers::serve;
use self::servers::{Case, Subject};

const SECOND: Duration = Duration::from_secs(1);
/// When a client gives up.
const PATIENCE: Duration = SECOND;
const CAPACITY_RUN: Duration = Duration::from_secs(3);
const OVERLOAD_RUN: Duration = Duration::from_secs(10);
const RECOVERY_RUN: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure. The default is everything.
    cases: Vec<Case>,
    /// The load, as a multiple of the capacity.
    #[arg(long, default_value_t = 3.0)]
    times: f64,
}

pub(super) fn measure(options: &Options) -> Result<()> {
    let all = <Case as clap::ValueEnum>::value_variants();
    let cases = Some(&options.cases[..]).filter(|cases| !cases.is_empty());
    for &case in cases.unwrap_or(all) {
        let subject = Subject::start(case)?;
        let figures = match case {
            Case::Burst => all_at_once(&subject, 5_000),
            Case::Sleepers => all_at_once(&subject, 10_000),
            Case::ClosedLoop => closed_loop(&subject, 1_000),
            _ => overload(&subject, options.times),
        };
        println!("{case:?}: {}", figures?);
    }
    Ok(())
}

fn overload(subject: &Subject, times: f64) -> Result<String> {
    let clients = Clients::new(subject, 60 * SECOND);
    let unloaded = percentile(&mut all_served(&clients.repeat(1, SECOND)?)?, 50);
    let start = time::now();
    let answers = all_served(&clients.repeat(subject.connections(), CAPACITY_RUN)?)?;
    let capacity = answers.len() as f64 / (time::now() - start).as_secs_f64();
    let allowed = Duration::from_millis(250) + 2 * unloaded;

    let clients = Clients::new(subject, PATIENCE);
    let opened_before = subject.sessions_opened();
    let phases = [(times, OVERLOAD_RUN), (0.5, RECOVERY_RUN)];
    let (sent, memory) = scope(|scope| {
        let load = scope.fork(|| clients.offer(phases.map(|(times, run)| (times * capacity, run))));
        let memory = scope.fork(|| {
            let sample = |_| {
                time::sleep(OVERLOAD_RUN * 3 / 10)?;
                Ok(subject.server.memory_kib(FOOTPRINT)? / 1024)
            };
            (0..3).map(sample).collect::<Result<Vec<_>>>()
        });
        let joined = scope.join()?;
        Ok((joined.take(load), joined.take(memory)))
    })?;

    let (during, after): (Vec<_>, Vec<_>) = sent.iter().partition(|sent| sent.due < OVERLOAD_RUN);
    let mut served = Vec::from_iter(during.iter().filter_map(Sent::latency));
    ensure!(!served.is_empty(), "nothing was served");
    let goodput = 100.0 * served.len() as f64 / OVERLOAD_RUN.as_secs_f64() / capacity;
    let p99 = percentile(&mut served, 99);
    let count = |outcome| during.iter().filter(|sent| sent.outcome == outcome).count();
    let (shed, gave_up) = (count(Outcome::Shed), count(Outcome::GaveUp));
    let is_bad = |sent: &&Sent| sent.latency().is_none_or(|latency| latency > allowed);
    let last_bad = after.iter().filter(is_bad).map(|sent| sent.due).max();
    let recovery = last_bad.map_or(Duration::ZERO, |due| due - OVERLOAD_RUN);
    let opened = (subject.sessions_opened().zip(opened_before))
        .map(|(now, before)| format!("; {} database connections opened", now - before));
    Ok(format!(
        "capacity {capacity:.0}/s, unloaded {unloaded:.1?}; at {times}×: goodput {goodput:.0}%, \
         served p99 {p99:.0?} (allowed {allowed:.0?}), {shed} shed, {gave_up} given up; \
         MiB at 3, 6 and 9 s: {memory:?}; recovered in {recovery:.1?}{}",
        opened.unwrap_or_default()
    ))
}

fn all_at_once(subject: &Subject, count: usize) -> Result<String> {
    let (clients, start) = (Clients::new(subject, 60 * SECOND), time::now());
    all_served(&parallel_map(0..count, count, |_| {
        clients.send(start, Duration::ZERO)
    })?)?;
    let took = time::now() - start;
    Ok(format!("{count} at once, all served in {took:.1?}"))
}

fn closed_loop(subject: &Subject, count: usize) -> Result<String> {
    let sent = Clients::new(subject, 60 * SECOND).repeat(count, 8 * SECOND)?;
    let mut served = all_served(&sent)?;
    let [median, p99] = [50, 99].map(|percent| percentile(&mut served, percent));
    Ok(format!(
        "{count} clients, all {} requests served; median {median:.0?}, p99 {p99:.0?}",
        sent.len()
    ))
}

fn all_served(sent: &[Sent]) -> Result<Vec<Duration>> {
    let served = Vec::from_iter(sent.iter().filter_map(Sent::latency));
    let lost = sent.len() - served.len();
    ensure!(lost == 0, "{lost} of {} were not served", sent.len());
    Ok(served)
}
