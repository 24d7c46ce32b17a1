//! Clients that keep their connections alive, and close them when they give up.

use std::io::{Read, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use selvage::lowlevel::lock;
use selvage::net::TcpStream;
use selvage::structured::parallel_map;
use selvage::{Cancelled, cancel, scope, time};

use super::servers::Subject;

/// Requests leave in clumps, since waking for each would take the processors from the server.
const TICK: Duration = Duration::from_millis(2);

pub(super) struct Clients<'a> {
    subject: &'a Subject,
    patience: Duration,
    idle: Mutex<Vec<TcpStream>>,
}

#[derive(Clone, Copy)]
pub(super) struct Sent {
    /// When it should have been sent, from the start of the run.
    pub(super) due: Duration,
    pub(super) outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// With the time since it was due.
    Served(Duration),
    Shed,
    GaveUp,
}

impl Sent {
    pub(super) fn latency(&self) -> Option<Duration> {
        match self.outcome {
            Outcome::Served(latency) => Some(latency),
            _ => None,
        }
    }
}

impl<'a> Clients<'a> {
    pub(super) fn new(subject: &'a Subject, patience: Duration) -> Self {
        Self {
            subject,
            patience,
            idle: Mutex::default(),
        }
    }

    /// A closed loop: each of `count` clients asks again as soon as it has an answer.
    pub(super) fn repeat(&self, count: usize, length: Duration) -> Result<Vec<Sent>> {
        let start = time::now();
        let client = |_| {
            let next_due = || Some(time::now() - start).filter(|due| *due < length);
            let sent = std::iter::from_fn(next_due).map(|due| self.send(start, due));
            sent.collect::<Result<Vec<_>>>()
        };
        Ok(parallel_map(0..count, count, client)?.concat())
    }

    /// An open loop: requests come at random, at each rate for its time, whatever the server does.
    pub(super) fn offer(&self, phases: [(f64, Duration); 2]) -> Result<Vec<Sent>> {
        let (start, sent) = (time::now(), &Mutex::new(Vec::new()));
        scope(|scope| {
            let (mut due, mut end) = (Duration::ZERO, Duration::ZERO);
            for (rate, length) in phases {
                end += length;
                while due < end {
                    if start + due > time::now() {
                        time::sleep_until((start + due).max(time::after(TICK)))?;
                    }
                    scope.fork(move || self.send(start, due).map(|one| lock(sent).push(one)));
                    due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
                }
            }
            scope.join()?;
            Ok(())
        })?;
        Ok(std::mem::take(&mut lock(sent)))
    }

    pub(super) fn send(&self, start: Instant, due: Duration) -> Result<Sent> {
        let answer = cancel::with_deadline(start + due + self.patience, || self.exchange());
        let outcome = match answer {
            Ok(true) => Outcome::Served(time::now() - start - due),
            Ok(false) => Outcome::Shed,
            Err(error) if Cancelled::find(error.as_ref()).is_some() => Outcome::GaveUp,
            Err(error) => return Err(error.context("a request failed; is `ulimit -n` 20000?")),
        };
        Ok(Sent { due, outcome })
    }

    /// Returns whether the request was served rather than shed.
    fn exchange(&self) -> Result<bool> {
        let idle = lock(&self.idle).pop();
        let mut stream =
            idle.map_or_else(|| TcpStream::connect(self.subject.server.address), Ok)?;
        stream.write_all(self.subject.request().as_bytes())?;
        let head = read_answer(&mut stream)?;
        if !head.contains("connection: close") {
            lock(&self.idle).push(stream);
        }
        match head.get(9..12) {
            Some("200" | "201" | "204") => Ok(true),
            Some("503") if head.contains("retry-after: ") => Ok(false),
            _ => bail!("unexpected answer: {head}"),
        }
    }
}

/// Returns the head, and drops the body.
fn read_answer(stream: &mut TcpStream) -> Result<String> {
    let mut bytes = [0; 2048];
    let len = stream.read(&mut bytes)?;
    let end = bytes[..len].windows(4).position(|four| four == b"\r\n\r\n");
    let end = end.context("a head did not come whole")?;
    let head = String::from_utf8_lossy(&bytes[..end]).into_owned();
    let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
    let left = length.map_or(Ok(0), str::parse::<u64>)? - (len - end - 4) as u64;
    let read = std::io::copy(&mut stream.take(left), &mut std::io::sink())?;
    ensure!(read == left, "a body was cut off");
    Ok(head)
}
