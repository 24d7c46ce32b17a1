//! Starts the fixture and watches it from outside.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use selvage_http::{Client, Reply};
use serde_json::Value;

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Process {
    pub(crate) child: Child,
    stdout: Receiver<String>,
    stderr: Option<Receiver<String>>,
    /// The lines of standard error that have been read so far.
    pub(crate) log: Vec<String>,
    pub(crate) addr: SocketAddr,
    pub(crate) admin: SocketAddr,
}

impl Process {
    /// Returns once the service is listening. Settings are named as variables, less their prefix.
    pub(crate) fn start(settings: &[(&str, &str)]) -> Self {
        Self::spawn(settings).listening()
    }

    pub(crate) fn spawn(settings: &[(&str, &str)]) -> Self {
        // The shell lowers the soft limit on descriptors, as most init systems do.
        let mut command = Command::new("sh");
        command
            .args(["-c", "ulimit -S -n 256 && exec \"$@\"", "sh"])
            .arg(std::env::current_exe().unwrap());
        command
            .args(["--exact", "fixture::service", "--ignored", "--nocapture"])
            .env_remove("RUST_BACKTRACE");
        let defaults = [
            ("LISTEN", "127.0.0.1:0"),
            ("ADMIN_LISTEN", "127.0.0.1:0"),
            ("LOG_FORMAT", "json"),
            ("RUNTIME_CARRIERS", "2"),
        ];
        command.envs(
            defaults
                .iter()
                .chain(settings)
                .map(|(name, value)| (format!("FIXTURE_{name}"), value)),
        );
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = lines(child.stdout.take().unwrap());
        let unknown = SocketAddr::from(([127, 0, 0, 1], 0));
        Self {
            child,
            stdout,
            stderr: None,
            log: Vec::new(),
            addr: unknown,
            admin: unknown,
        }
    }

    fn listening(mut self) -> Self {
        loop {
            let Ok(line) = self.stdout.recv_timeout(PATIENCE) else {
                let _ = self.child.kill();
                panic!("the service did not start: {:#?}", (self.exit(), &self.log));
            };
            if let ["bound", addr, admin] = line.split(' ').collect::<Vec<_>>()[..] {
                (self.addr, self.admin) = (addr.parse().unwrap(), admin.parse().unwrap());
                return self;
            }
        }
    }

    /// Standard error goes unread until this is first called.
    fn next_line(&mut self) -> Option<String> {
        let stderr = self
            .stderr
            .get_or_insert_with(|| lines(self.child.stderr.take().unwrap()));
        let line = stderr.recv_timeout(PATIENCE).ok()?;
        self.log.push(line.clone());
        Some(line)
    }

    /// Reads on until a JSON line has this message.
    pub(crate) fn logged(&mut self, message: &str) -> Value {
        while let Some(line) = self.next_line() {
            let event: Value =
                serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}"));
            if event["message"] == message {
                return event;
            }
        }
        panic!(
            "{message:?} was not logged: {:#?}",
            &self.log[self.log.len().saturating_sub(50)..]
        );
    }

    pub(crate) fn events(&self, message: &str) -> Vec<Value> {
        let all = self.log.iter().map(|line| {
            serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("not JSON: {line}"))
        });
        all.filter(|event| event["message"] == message).collect()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the exit status, and reads the rest of the log.
    pub(crate) fn exit(&mut self) -> Option<i32> {
        while self.next_line().is_some() {}
        eventually("the process exits", || self.child.try_wait().unwrap()).code()
    }

    pub(crate) fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit(), Some(0), "{:#?}", self.log);
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.addr)
    }

    pub(crate) fn get(&self, path: &str) -> Reply {
        Client::new().get(self.url(path)).send().unwrap()
    }

    pub(crate) fn admin(&self, path: &str) -> Reply {
        Client::new()
            .get(format!("http://{}{path}", self.admin))
            .send()
            .unwrap()
    }

    /// The HTTP status of a probe, and the word in its body.
    pub(crate) fn probe(&self, path: &str) -> (u16, String) {
        let reply = self.admin(path);
        (
            reply.status().as_u16(),
            reply.json::<Value>().unwrap()["status"]
                .as_str()
                .unwrap()
                .to_owned(),
        )
    }

    /// The value of one series, written as `/metrics` writes it.
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let page = self.admin("/metrics").text().into_owned();
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value
            .unwrap_or_else(|| panic!("no {series} in\n{page}"))
            .parse()
            .unwrap()
    }

    /// Opens a connection and sends these bytes.
    pub(crate) fn send(&self, bytes: &str) -> TcpStream {
        send(self.addr, bytes)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn send(addr: SocketAddr, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(addr).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

/// All that arrives before the server closes the connection.
pub(crate) fn rest(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

fn lines(output: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(output)
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.send(line))
    });
    lines
}
