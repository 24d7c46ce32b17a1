//! What virtual threads do and do not speed up, on two carriers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use selvage::runtime::Handle;
use selvage::sync::Mutex;
use selvage::{offload, scope, time};

const WAIT: Duration = Duration::from_millis(100);

pub(super) fn measure() -> Result<()> {
    waiting()?;
    locking()?;
    computing()
}

fn waiting() -> Result<()> {
    println!("10,000 waits of 100 ms");
    let pooled = offload(|| on_os_threads(200, 10_000, || std::thread::sleep(WAIT)))?;
    println!("  a pool of 200 OS threads: {pooled:.2?}");
    let forked = on_virtual_threads(10_000, || Ok(time::sleep(WAIT)?))?;
    println!("  virtual threads: {forked:.2?}");
    Ok(())
}

fn locking() -> Result<()> {
    println!("100 threads, each sleeping 100 ms inside its own lock");
    let locked = |sleep: fn() -> Result<()>| {
        on_virtual_threads(100, || {
            let lock = Mutex::new(());
            let _held = lock.lock();
            sleep()
        })
    };
    let parked = locked(|| Ok(time::sleep(WAIT)?))?;
    println!("  selvage::time::sleep: {parked:.2?}");
    let pinning = || {
        std::thread::sleep(WAIT);
        Ok(())
    };
    println!("  std::thread::sleep: {:.2?}", locked(pinning)?);
    let report = Handle::current().recent_pinning().pop();
    let report = report.context("the watchdog saw nothing")?;
    println!("  the watchdog says: {report}");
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
    let (took, late) = with_heartbeat(|| on_virtual_threads(8, in_place))?;
    println!("  virtual threads: {took:.2?}, and a neighbour woke up to {late:.2?} late");
    let (took, late) = with_heartbeat(|| on_virtual_threads(8, || Ok(offload(compute)?)))?;
    println!("  through offload: {took:.2?}, and a neighbour woke up to {late:.2?} late");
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

/// Runs `work` beside a thread that wakes each millisecond, and returns the latest that it woke.
fn with_heartbeat<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<(T, Duration)> {
    let done = AtomicBool::new(false);
    scope(|scope| {
        let work = scope.fork(|| work().inspect(|_| done.store(true, Relaxed)));
        let mut latest = Duration::ZERO;
        while !done.load(Relaxed) {
            let due = time::after(Duration::from_millis(1));
            time::sleep_until(due)?;
            latest = latest.max(due.elapsed());
        }
        Ok((scope.join()?.take(work), latest))
    })
}
