//! The workloads that `peers/README.md` defines, on Selvage's public API and default settings.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use selvage::lowlevel::lock;
use selvage::net::{TcpListener, TcpStream};
use selvage::sync::{self, Mutex, Semaphore};
use selvage::{Runtime, scope, time};
use selvage_bench::figures::{PEAK, memory_kib};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Workload {
    ForkJoin,
    Skynet,
    PingPong,
    Cancel,
    Echo,
    Mutex,
    #[value(name = "sleep-10k")]
    Sleep10k,
    #[value(name = "sleep-1m")]
    Sleep1m,
    StockCrates,
}

/// The line that Selvage and every peer prints.
#[derive(Serialize, Deserialize)]
pub(crate) struct Measurement {
    workload: String,
    pub(crate) seconds: f64,
    pub(crate) check: u64,
    pub(crate) peak_rss_kib: u64,
}

impl Workload {
    pub(crate) fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self);
        value.expect("none is hidden").get_name().to_owned()
    }

    /// What a correct run counts.
    pub(crate) fn expected(self) -> u64 {
        match self {
            Self::ForkJoin => 6_000_000,
            Self::Skynet => 499_999_500_000,
            Self::PingPong => 2_000_000,
            Self::Cancel => 500_000,
            Self::Echo => 300_000,
            Self::Mutex => 5_000_000,
            Self::Sleep10k => 10_000,
            Self::Sleep1m => 1_000_000,
            Self::StockCrates => 10_000,
        }
    }

    pub(crate) fn measure(self) -> Result<Measurement> {
        let runtime = match self {
            Self::Sleep1m => Runtime::builder().stack_size(256 << 10),
            _ => Runtime::builder(),
        };
        runtime.build()?.run(|| {
            let start = Instant::now();
            let check = match self {
                Self::ForkJoin => fork_join(1_000, 1_000),
                Self::Skynet => skynet(0, 1_000_000),
                Self::PingPong => ping_pong(2_000_000),
                Self::Cancel => cancel(50, 10_000),
                Self::Echo => echo(100, 3_000),
                Self::Mutex => mutex(1_000, 5_000),
                Self::Sleep10k => sleepers(10_000, Duration::from_millis(100)),
                Self::Sleep1m => sleepers(1_000_000, Duration::from_secs(1)),
                Self::StockCrates => stock_crates(1_000, 10, Duration::from_millis(200)),
            }?;
            let seconds = start.elapsed().as_secs_f64();
            Ok(Measurement {
                workload: self.name(),
                seconds,
                check,
                peak_rss_kib: memory_kib("self", PEAK)?,
            })
        })
    }
}

/// Forks `count` children in one scope, and adds up what they return.
fn sum(count: u64, child: impl Fn(u64) -> Result<u64> + Sync) -> Result<u64> {
    let child = &child;
    scope(|scope| {
        let children: Vec<_> = (0..count)
            .map(|index| scope.fork(move || child(index)))
            .collect();
        let joined = scope.join()?;
        Ok(children.into_iter().map(|child| joined.take(child)).sum())
    })
}

fn sleepers(count: u64, duration: Duration) -> Result<u64> {
    sum(count, |_| {
        time::sleep(duration)?;
        Ok(1)
    })
}

fn fork_join(parents: u64, rounds: u64) -> Result<u64> {
    let round = |_| {
        scope(|scope| {
            let children = [1, 2, 3].map(|value| scope.fork(move || Ok(value)));
            let joined = scope.join()?;
            Ok(children.map(|child| joined.take(child)).iter().sum::<u64>())
        })
    };
    sum(parents, |_| (0..rounds).map(round).sum())
}

fn skynet(first: u64, leaves: u64) -> Result<u64> {
    if leaves == 1 {
        return Ok(first);
    }
    let step = leaves / 10;
    sum(10, |index| skynet(first + index * step, step))
}

fn ping_pong(trips: u64) -> Result<u64> {
    let (ping, pings) = sync::bounded::<u64>(1);
    let (pong, pongs) = sync::bounded::<u64>(1);
    scope(|scope| {
        scope.fork(move || Ok(pings.iter().try_for_each(|ball| pong.send(ball + 1))?));
        let player = scope.fork(move || {
            (0..trips).try_fold(0, |ball, _| {
                ping.send(ball)?;
                Ok(pongs.recv()?)
            })
        });
        Ok(scope.join()?.take(player))
    })
}

fn mutex(count: u64, increments: u64) -> Result<u64> {
    let counter = Mutex::new(0);
    sum(count, |_| {
        (0..increments).for_each(|_| *counter.lock() += 1);
        Ok(0)
    })?;
    Ok(counter.into_inner())
}

/// Waits only through std, as a crate that knows nothing of Selvage does.
fn stock_crates(count: u64, rounds: u64, timeout: Duration) -> Result<u64> {
    let locks: Vec<_> = (0..100).map(|_| std::sync::Mutex::new(0)).collect();
    let silent = std::net::UdpSocket::bind("127.0.0.1:0")?;
    silent.set_read_timeout(Some(timeout))?;
    sum(count, |task| {
        for _ in 0..rounds {
            let mut held = lock(&locks[task as usize % locks.len()]);
            std::thread::sleep(Duration::from_millis(1));
            *held += 1;
        }
        ensure!(silent.recv(&mut [0]).is_err(), "a datagram arrived");
        Ok(0)
    })?;
    Ok(locks.iter().map(|count| *lock(count)).sum())
}

fn cancel(rounds: u64, children: u64) -> Result<u64> {
    const PLANNED: &str = "planned failure";
    let ended = AtomicU64::new(0);
    for _ in 0..rounds {
        let (started, all_started) = (AtomicU64::new(0), Semaphore::new(0));
        let outcome = scope(|scope| {
            for _ in 0..children {
                scope.fork(|| {
                    if started.fetch_add(1, Relaxed) + 1 == children {
                        all_started.add_permits(1);
                    }
                    let slept = time::sleep(Duration::from_secs(3600));
                    ended.fetch_add(1, Relaxed);
                    Ok(slept?)
                });
            }
            scope.fork(|| -> Result<()> {
                all_started.acquire()?.forget();
                bail!(PLANNED)
            });
            scope.join().map(drop)
        });
        ensure!(
            outcome
                .as_ref()
                .is_err_and(|error| error.to_string() == PLANNED),
            "the scope ended with {outcome:?}"
        );
    }
    Ok(ended.into_inner())
}

fn echo(clients: u64, trips: u32) -> Result<u64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    scope(|outer| {
        outer.fork(|| echo_server(&listener, clients));
        let matched = outer.fork(|| echo_clients(address, clients, trips));
        Ok(outer.join()?.take(matched))
    })
}

pub(crate) fn echo_server(listener: &TcpListener, clients: u64) -> Result<()> {
    scope(|connections| {
        for _ in 0..clients {
            let (stream, _) = listener.accept()?;
            connections.fork(|| echo_connection(stream));
        }
        connections.join().map(drop)
    })
}

/// Counts the replies that equal their request.
pub(crate) fn echo_clients(address: SocketAddr, clients: u64, trips: u32) -> Result<u64> {
    sum(clients, |_| echo_client(address, trips))
}

fn echo_connection(mut stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = [0; 1024];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            count => stream.write_all(&buffer[..count])?,
        }
    }
}

fn echo_client(address: SocketAddr, trips: u32) -> Result<u64> {
    const SIZE: usize = 64;
    let mut stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    // The same buffers as the tokio peer's: room to spare shows epoll that the socket is drained.
    let (mut sent, mut received) = ([0; SIZE], [0; 2 * SIZE]);
    let mut matched = 0;
    for trip in 1..=trips {
        sent[..4].copy_from_slice(&trip.to_le_bytes());
        stream.write_all(&sent)?;
        let mut filled = 0;
        while filled < SIZE {
            let count = stream.read(&mut received[filled..])?;
            ensure!(count > 0, "the connection closed");
            filled += count;
        }
        matched += u64::from(received[..filled] == sent);
    }
    Ok(matched)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workload_counts_correctly_at_a_small_size() {
        let counts = selvage::run(|| {
            let slept = sleepers(20, Duration::from_millis(1))?;
            Ok([
                fork_join(5, 7)?,
                skynet(0, 1000)?,
                ping_pong(30)?,
                cancel(2, 40)?,
                echo(3, 9)?,
                mutex(4, 6)?,
                slept,
                stock_crates(4, 2, Duration::from_millis(1))?,
            ])
        });
        assert_eq!(counts.unwrap(), [210, 499_500, 30, 80, 27, 24, 20, 8]);
    }
}
