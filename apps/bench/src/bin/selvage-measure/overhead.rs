//! What the shell adds to a request: its id, span, metrics and, if on, its line in the log.
//!
//! One connection pipelines requests at a bare server and at the same router in the shell, in turns.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvage::http::{Router, Server};
use selvage::net::TcpListener;
use selvage::service::{self, Loader};
use selvage::{offload, thread};
use selvage_bench::figures::in_turns;

const DEPTH: usize = 64;
const ROUNDS: u32 = 9;

pub(super) fn measure(settings: Vec<String>) -> Result<()> {
    let defaults = [
        "--listen=127.0.0.1:0",
        "--admin-listen=127.0.0.1:0",
        "--runtime-carriers=1",
    ];
    let settings = Loader::new("overhead")
        .args(defaults)
        .args(settings)
        .load::<()>()?;
    let router = || Router::new().get("/", |_| Ok("~"));
    service::run(&settings, |service| {
        let (bare, listener) = (Server::new(), TcpListener::bind("127.0.0.1:0")?);
        let (bare_addr, stopper) = (listener.local_addr()?, service.stopper());
        thread::scope(|scope| {
            scope.spawn(|| bare.serve(listener, &router()))?;
            let measure = |bound: &service::Bound| {
                offload(|| compare(bare_addr, bound.addr()))
                    .expect("stopped early")
                    .expect("a request failed");
                stopper.stop();
            };
            let served = service.on_listening(measure).serve(router());
            bare.shutdown(Duration::ZERO);
            served
        })
    })
}

fn compare(bare: SocketAddr, shell: SocketAddr) -> Result<()> {
    let [without, with] = in_turns(ROUNDS, &[bare, shell], |&addr| time_per_request(addr))?;
    println!(
        "per request, median of {ROUNDS}: bare {without:?}, in the shell {with:?}, added {:?}",
        with.saturating_sub(without)
    );
    Ok(())
}

fn time_per_request(addr: SocketAddr) -> Result<Duration> {
    let mut stream = TcpStream::connect(addr)?;
    let batch = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".repeat(DEPTH);
    let (mut buffer, mut sent, start) = (vec![0; 1 << 16], 0, Instant::now());
    while start.elapsed() < Duration::from_millis(200) {
        stream.write_all(batch.as_bytes())?;
        let mut answered = 0;
        while answered < DEPTH {
            let read = stream.read(&mut buffer)?;
            ensure!(read > 0, "the server closed the connection");
            answered += buffer[..read].iter().filter(|byte| **byte == b'~').count();
        }
        sent += DEPTH as u32;
    }
    Ok(start.elapsed() / sent)
}
