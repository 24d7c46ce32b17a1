//! A server, in a child process on loopback, under a crowd and under overload.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use selvage::http::{self, Router};
use selvage::net::{TcpListener, TcpStream};
use selvage::structured::parallel_map;
use selvage::sync::Semaphore;
use selvage::{scope, time};
use selvage_bench::figures::{FOOTPRINT, percentile};
use selvage_bench::process::Server;

const IDLE: usize = 10_000;
const DRIPPING: usize = 1_000;
const MAX_IN_FLIGHT: usize = 32;
/// An answer that takes longer than this is not counted as goodput.
const TOO_LATE: Duration = Duration::from_millis(250);
const SECOND: Duration = Duration::from_secs(1);

fn start_server() -> Result<Server> {
    let command = Command::new(std::env::current_exe()?);
    Server::start(command, &["serve-limited", "{port}"], Stdio::inherit())
}

pub(super) fn serve(port: u16) -> Result<()> {
    let pool = Semaphore::new(8);
    let router = Router::new()
        .get("/", |_| Ok("Hello, World!"))
        .get("/pool", |_| {
            let _connection = pool.acquire()?;
            Ok(time::sleep(Duration::from_millis(8))?)
        })
        .get("/compute", |_| {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(1) {}
            Ok(())
        });
    // The head timeout is lifted so that the dripping clients stay for the whole measurement.
    let server = http::Server::builder()
        .max_in_flight(MAX_IN_FLIGHT)
        .head_timeout(Duration::MAX);
    let listener = TcpListener::bind(format!("127.0.0.1:{port}"))?;
    Ok(server.build().serve(listener, &router)?)
}

pub(super) fn crowd() -> Result<()> {
    let server = start_server()?;
    let alone = normal_client(&server)?;
    let footprint = || server.memory_kib(FOOTPRINT).map(|kib| kib as f64);
    let before = footprint()?;
    let per_connection = || anyhow::Ok((footprint()? - before) / IDLE as f64);

    let mut idle = Vec::new();
    for _ in 0..IDLE {
        let mut connection = connect(&server)?;
        ensure!(get(&mut connection, "/")?, "a request was shed");
        idle.push(connection);
    }
    let fresh = per_connection()?;
    let mut dripping = connect_many(&server, DRIPPING)?;
    for connection in &mut dripping {
        connection.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nX: ")?;
    }
    time::sleep(3 * SECOND)?;
    let settled = per_connection()?;

    let crowded = scope(|scope| {
        let normal = scope.fork(|| normal_client(&server));
        scope.fork(|| {
            // One byte a second from each, for as long as the normal client runs.
            for turn in 0..3 * DRIPPING {
                dripping[turn % DRIPPING].write_all(b"a")?;
                time::sleep(SECOND / DRIPPING as u32)?;
            }
            Ok(())
        });
        Ok(scope.join()?.take(normal))
    })?;
    for connection in &mut idle {
        ensure!(get(connection, "/")?, "an idle connection was not served");
    }

    println!("normal client alone: {alone}");
    println!("beside {IDLE} idle and {DRIPPING} dripping connections: {crowded}");
    println!("KiB per idle connection: {fresh:.1} at once, {settled:.1} after 3 s with the drips");
    ensure!(settled <= 24.0, "an idle connection costs over 24 KiB");
    Ok(())
}

/// One request after another for three seconds.
fn normal_client(server: &Server) -> Result<String> {
    let (mut connection, mut times) = (connect(server)?, Vec::new());
    let end = time::after(3 * SECOND);
    while let start = time::now()
        && start < end
    {
        ensure!(get(&mut connection, "/")?, "a request was shed");
        times.push(time::now() - start);
    }
    let [median, p99] = [50, 99].map(|percent| percentile(&mut times, percent));
    let rate = times.len() / 3;
    Ok(format!(
        "{rate} requests/s, median {median:.1?}, p99 {p99:.1?}"
    ))
}

pub(super) fn overload() -> Result<()> {
    for path in ["/pool", "/compute"] {
        let server = start_server()?;
        let (peak, _) = offer(&server, path, MAX_IN_FLIGHT / 2, Duration::ZERO, 3 * SECOND)?;
        // Each client sends on a timetable, so a slow server does not thin the load.
        let period = 2 * TOO_LATE;
        let clients = (3.0 * peak * period.as_secs_f64()) as usize;
        let ((good, shed), memory) = scope(|scope| {
            let load = scope.fork(|| offer(&server, path, clients, period, 10 * SECOND));
            let memory = scope.fork(|| {
                let sample = |_| {
                    time::sleep(3 * SECOND)?;
                    server.memory_kib(FOOTPRINT)
                };
                (0..3).map(sample).collect::<Result<Vec<_>>>()
            });
            let joined = scope.join()?;
            Ok((joined.take(load), joined.take(memory)))
        })?;
        println!(
            "{path}: peak {peak:.0}/s; at three times that, {good:.0}/s good ({:.0}%) and \
             {shed:.0}/s shed; KiB at 3, 6 and 9 s: {memory:?}",
            100.0 * good / peak
        );
    }
    Ok(())
}

/// Each client asks once a `period`, or without pause if that is zero. Returns the timely answers
/// and the refusals, a second.
fn offer(
    server: &Server,
    path: &str,
    clients: usize,
    period: Duration,
    length: Duration,
) -> Result<(f64, f64)> {
    let connections = connect_many(server, clients)?.into_iter().enumerate();
    let start = time::now();
    let counts = parallel_map(connections, clients, |(index, mut connection)| {
        let mut due = start + period * index as u32 / clients as u32;
        let (mut good, mut shed) = (0, 0);
        while due.max(time::now()) < start + length {
            time::sleep_until(due)?;
            match get(&mut connection, path)? {
                true => good += u32::from(time::now() - due < TOO_LATE),
                false => shed += 1,
            }
            due = match period {
                Duration::ZERO => time::now(),
                _ => due + period,
            };
        }
        Ok([good, shed])
    })?;
    let total = |kind: usize| counts.iter().map(|count| count[kind]).sum::<u32>();
    let rate = |kind| f64::from(total(kind)) / length.as_secs_f64();
    Ok((rate(0), rate(1)))
}

fn connect(server: &Server) -> Result<TcpStream> {
    TcpStream::connect(server.address).context("cannot connect; is `ulimit -n` high enough?")
}

fn connect_many(server: &Server, count: usize) -> Result<Vec<TcpStream>> {
    (0..count).map(|_| connect(server)).collect()
}

/// Returns whether the request was served rather than shed. Answers this small come whole.
fn get(stream: &mut TcpStream, path: &str) -> Result<bool> {
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes())?;
    let mut answer = [0; 512];
    let len = stream.read(&mut answer)?;
    match answer[..len].get(9..12) {
        Some(b"200" | b"204") => Ok(true),
        Some(b"503") => Ok(false),
        _ => bail!("unexpected answer: {}", answer[..len].escape_ascii()),
    }
}
