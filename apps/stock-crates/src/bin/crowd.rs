//! Measures what crates with state for each thread cost at 1 and at 10,000 live threads.
//!
//! Every thread uses the crate once, and all but one then park. That one repeats the operation, and
//! then starts and joins threads that use the crate once. Times are the whole process's CPU time,
//! so they include clean-up on other OS threads. Each case has a process of its own.
//!
//! `crowd --quick` only shows that the program works.

use std::hint::black_box;
use std::process::Command;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use selvage::{Runtime, thread};
use stock_crates::{ALLOCATORS, ChosenAllocator};

#[global_allocator]
static ALLOCATOR: ChosenAllocator = ChosenAllocator;

const OPERATIONS: [&str; 4] = ["arc-swap-load", "arc-swap-store", "moka-get", "moka-insert"];
const SIZES: [usize; 8] = [16, 32, 64, 128, 256, 512, 1024, 4096];
const KEYS: usize = 1000;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => table(10_000, 100),
        ["--quick"] => table(100, 1),
        ["--case", operation, threads, millis] => case(
            operation,
            threads.parse()?,
            Duration::from_millis(millis.parse()?),
        ),
        _ => bail!("usage: crowd [--quick]"),
    }
}

fn table(crowd: usize, millis: u64) -> Result<()> {
    println!(
        "| Case | KiB a thread | ns an operation, 1 | {crowd} | µs a short thread, 1 | {crowd} |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let allocators = ALLOCATORS.map(|name| (name, name, "allocate"));
    let operations = OPERATIONS.map(|name| (name, ALLOCATORS[0], name));
    for (row, allocator, operation) in allocators.into_iter().chain(operations) {
        let [one, many] = [1, crowd].map(|threads| {
            let output = Command::new(std::env::current_exe()?)
                .args(["--case", operation])
                .args([threads.to_string(), millis.to_string()])
                .env("ALLOCATOR", allocator)
                .output()?;
            let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
            ensure!(status.success(), "{row} at {threads}: {status}\n{errors}");
            Ok(String::from_utf8(output.stdout)?)
        });
        let (one, many) = (one?, many?);
        let mut figures = one.split_whitespace().zip(many.split_whitespace());
        // One thread's share of the process's memory would say nothing.
        let (_, memory) = figures.next().context("no figures")?;
        print!("| {row} | {memory} |");
        for (one, many) in figures {
            print!(" {one} | {many} |");
        }
        println!();
    }
    Ok(())
}

fn case(name: &str, threads: usize, sample: Duration) -> Result<()> {
    let swap = ArcSwap::from_pointee(0);
    let cache = moka::sync::Cache::new(2 * KEYS as u64);
    (0..KEYS).for_each(|key| cache.insert(key, key));

    let allocate = |turn: usize| drop(black_box(Vec::<u8>::with_capacity(SIZES[turn % 8])));
    let load = |_| _ = black_box(**swap.load());
    let store = |turn| swap.store(Arc::new(turn));
    let get = |turn| _ = black_box(cache.get(&(turn % KEYS)));
    let insert = |turn| cache.insert(turn % KEYS, turn);
    let every_size = |_| (0..SIZES.len()).for_each(allocate);
    let (first_use, operation): (Work, Work) = match name {
        "allocate" => (&every_size, &allocate),
        "arc-swap-load" => (&load, &load),
        "arc-swap-store" => (&load, &store),
        "moka-get" => (&get, &get),
        "moka-insert" => (&get, &insert),
        _ => bail!("no case is called {name}"),
    };
    let runtime = Runtime::builder().carriers(1).build()?;
    runtime.run(|| measure(threads, sample, first_use, operation))
}

type Work<'a> = &'a (dyn Fn(usize) + Sync);

fn measure(threads: usize, sample: Duration, first_use: Work, operation: Work) -> Result<()> {
    let short_thread = |turn| {
        thread::scope(|scope| drop(scope.spawn(move || first_use(turn)).expect("a thread")));
    };
    let (arrived, finished) = (Barrier::new(threads), Barrier::new(threads));
    let member = |me| {
        first_use(me);
        arrived.wait();
        let figures = (me == 0).then(|| {
            let (after, each) = (resident_kib(), seconds_each(sample, operation));
            (after, each, seconds_each(sample, &short_thread))
        });
        finished.wait();
        figures
    };

    first_use(0);
    let before = resident_kib()?;
    let figures = thread::scope(|scope| {
        let start = |me| scope.spawn(move || member(me)).expect("a thread");
        let first = start(0);
        (1..threads).map(start).for_each(drop);
        first.join()
    })?;
    let (after, operation, short_thread) = figures.context("no figures")?;
    let memory = (after? - before) / threads as f64;
    let (operation, short_thread) = (operation * 1e9, short_thread * 1e6);
    println!("{memory:.1} {operation:.0} {short_thread:.1}");
    Ok(())
}

/// The median of five samples, each of which lasts at least `sample`.
fn seconds_each(sample: Duration, work: Work) -> f64 {
    let mut samples = [(); 5].map(|()| {
        let (start, mut done) = (cpu_time(), 0);
        while done == 0 || cpu_time() - start < sample {
            let batch = done / 4 + 1;
            (done..done + batch).for_each(work);
            done += batch;
        }
        (cpu_time() - start).as_secs_f64() / done as f64
    });
    samples.sort_by(f64::total_cmp);
    samples[2]
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec::default();
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The process's anonymous memory and page tables.
fn resident_kib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |name| {
        let value = status.lines().find_map(|line| line.strip_prefix(name));
        let number = value.and_then(|value| value.split_whitespace().next());
        anyhow::Ok(number.context(name)?.parse::<f64>()?)
    };
    Ok(field("RssAnon:")? + field("VmPTE:")?)
}
