//! A server, in a child process on loopback, under a crowd.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use selvage::http::{self, Router};
use selvage::net::{TcpListener, TcpStream};
use selvage::{scope, time};
use selvage_bench::figures::{FOOTPRINT, percentile};
use selvage_bench::process::Server;

const IDLE: usize = 10_000;
const DRIPPING: usize = 1_000;
const SECOND: Duration = Duration::from_secs(1);

fn start_server() -> Result<Server> {
    let command = Command::new(std::env::current_exe()?);
    Server::start(command, &["serve-crowd", "{port}"], Stdio::inherit())
}

pub(super) fn serve(port: u16) -> Result<()> {
    let router = Router::new().get("/", |_| Ok("Hello, World!"));
    // The head timeout is lifted so that the dripping clients stay for the whole measurement.
    let server = http::Server::builder().head_timeout(Duration::MAX);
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
