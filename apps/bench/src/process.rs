//! Running other programs: commands to their end, and servers on loopback.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::figures::memory_kib;

/// Runs a command, which must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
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

/// A server process, killed when this is dropped.
pub struct Server {
    process: Child,
    /// Where it listens.
    pub address: SocketAddr,
}

impl Server {
    /// Runs `command` with `arguments`, in which `{port}` stands for a free port, and waits until
    /// it listens there. A piped `log` is read and thrown away.
    pub fn start(mut command: Command, arguments: &[&str], log: Stdio) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let port = address.port().to_string();
        command.args(arguments.iter().map(|word| word.replace("{port}", &port)));
        let process = command.stdout(Stdio::null()).stderr(log).spawn();
        let process = process.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut server = Self { process, address };
        if let Some(mut log) = server.process.stderr.take() {
            std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
        }
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            if let Some(status) = server.process.try_wait()? {
                bail!("the server ended at once: {status}");
            }
            ensure!(start.elapsed().as_secs() < 30, "the server never listened");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    /// The URL of `path` on this server.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Runs `work`. Also returns the user and system time that the server used meanwhile.
    pub fn cpu_seconds_during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        // Linux reports these in hundredths of a second, whatever its own tick.
        let used = || {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
            let (_, after_name) = stat.rsplit_once(") ").context("a stat with no name")?;
            let times = after_name.split(' ').skip(11).take(2);
            anyhow::Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
        };
        let before = used()?;
        let value = work()?;
        Ok((value, used()? - before))
    }

    /// See [`memory_kib`].
    pub fn memory_kib(&self, fields: &[&str]) -> Result<u64> {
        memory_kib(self.process.id(), fields)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
