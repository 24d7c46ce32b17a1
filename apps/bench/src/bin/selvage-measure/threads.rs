//! What virtual threads do and do not speed up, on two carriers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvage::lowlevel::lock;
use selvage::runtime::Handle;
use selvage::{offload, scope, thread, time};

const WAIT: Duration = Duration::from_millis(100);

pub(super) fn measure() -> Result<()> {
    // First, while the process has no OS threads left over from the others.
    waiting_in_std()?;
    waiting()?;
    computing()?;
    fairness()
}

fn waiting() -> Result<()> {
    println!("10,000 waits of 100 ms");
    let pooled = offload(|| on_os_threads(200, 10_000, || std::thread::sleep(WAIT)))?;
    println!("  a pool of 200 OS threads: {pooled:.2?}");
    let forked = on_virtual_threads(10_000, || Ok(time::sleep(WAIT)?))?;
    println!("  virtual threads: {forked:.2?}");
    Ok(())
}

fn waiting_in_std() -> Result<()> {
    println!("10,000 threads that wait through std");
    let report = |what: &str, took: Duration| {
        let os_threads = std::fs::read_dir("/proc/self/task")?.count();
        println!("  {what}: {took:.2?}, with {os_threads} OS threads");
        anyhow::Ok(())
    };
    let sleep = || {
        std::thread::sleep(WAIT);
        Ok(())
    };
    report("a sleep of 100 ms", on_virtual_threads(10_000, sleep)?)?;
    let is_first = std::sync::Mutex::new(true);
    let take = || match &mut *lock(&is_first) {
        first @ true => sleep().map(|()| *first = false),
        false => Ok(()),
    };
    report(
        "a lock that is held for 100 ms",
        on_virtual_threads(10_000, take)?,
    )
}

fn fairness() -> Result<()> {
    const FOR: Duration = Duration::from_secs(2);
    println!(
        "A 1 ms ticker on each carrier, beside 2 s of other work: median, p99 and worst lateness"
    );
    let spin = |time: Duration| {
        let start = Instant::now();
        while start.elapsed() < time {}
        Ok(())
    };
    let silent = std::net::UdpSocket::bind("127.0.0.1:0")?;
    silent.set_read_timeout(Some(Duration::from_millis(200)))?;
    let block = || {
        ensure!(silent.recv(&mut [0]).is_err(), "a datagram arrived");
        Ok(())
    };
    let burst = || spin(Duration::from_millis(20));
    type Work<'a> = &'a (dyn Fn() -> Result<()> + Sync);
    let cases: [(&str, usize, Work); 6] = [
        ("threads that never park", 2, &|| spin(FOR)),
        ("threads that compute for 20 ms at a time", 2, &burst),
        ("threads that compute for 20 ms at a time", 8, &burst),
        ("threads that compute for 20 ms at a time", 32, &burst),
        ("threads that offload the same", 32, &|| offload(burst)?),
        ("threads in foreign calls of 200 ms", 1000, &block),
    ];
    for (what, count, work) in cases {
        let until = Instant::now() + FOR;
        let repeat = || {
            while Instant::now() < until {
                work()?;
                time::sleep(Duration::from_micros(1))?;
            }
            Ok(())
        };
        let late = with_tickers(|| on_virtual_threads(count, repeat))?;
        let [median, p99, worst] = [50, 99, 100].map(|rank| late[(late.len() - 1) * rank / 100]);
        println!("  {count} {what}: {median:.1?}, {p99:.1?}, {worst:.1?}");
    }
    Ok(())
}

fn computing() -> Result<()> {
    println!("8 long computations");
    let took = offload(|| on_os_threads(2, 8, compute))?;
    println!("  2 OS threads: {took:.2?}");
    let in_place = || {
        compute();
        Ok(())
    };
    println!(
        "  virtual threads: {:.2?}",
        on_virtual_threads(8, in_place)?
    );
    let took = on_virtual_threads(8, || Ok(offload(compute)?))?;
    println!("  through offload: {took:.2?}");
    Ok(())
}

/// Not inlined, so that every case times the same machine code.
#[inline(never)]
fn compute() {
    (0..100_000_000_u64).fold(1_u64, |hash, next| {
        std::hint::black_box(hash.rotate_left(5) ^ next)
    });
}

fn on_virtual_threads(count: usize, task: impl Fn() -> Result<()> + Sync) -> Result<Duration> {
    let start = Instant::now();
    scope(|scope| {
        for _ in 0..count {
            scope.fork_named("task", &task);
        }
        scope.join().map(|_| start.elapsed())
    })
}

fn on_os_threads(threads: usize, tasks: usize, task: impl Fn() + Sync) -> Duration {
    let (start, taken) = (Instant::now(), AtomicUsize::new(0));
    std::thread::scope(|pool| {
        for _ in 0..threads {
            pool.spawn(|| {
                while taken.fetch_add(1, Relaxed) < tasks {
                    task();
                }
            });
        }
    });
    start.elapsed()
}

/// Runs `work` beside threads that wake each millisecond, and returns how late each wake was, sorted.
fn with_tickers<T>(work: impl FnOnce() -> Result<T>) -> Result<Vec<Duration>> {
    let (done, late) = (AtomicBool::new(false), std::sync::Mutex::new(Vec::new()));
    let tick = || {
        while !done.load(Relaxed) {
            let due = time::after(Duration::from_millis(1));
            time::sleep_until(due)?;
            let lateness = due.elapsed();
            lock(&late).push(lateness);
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        // The carrier with the fewest threads is the one that has no ticker yet.
        for _ in 0..=Handle::current().carriers().len() {
            thread::Builder::new().spread().spawn_scoped(scope, tick)?;
        }
        let worked = work();
        done.store(true, Relaxed);
        worked
    })?;
    let mut late = late.into_inner()?;
    late.sort();
    Ok(late)
}
