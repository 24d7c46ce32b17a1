//! Starts the fixture and watches it from outside.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use selvage_http::{Client, Method, Reply, RequestBuilder};
use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Process {
    pub(crate) child: Child,
    /// It keeps no connection, so each request shows that the service still accepts them.
    client: Client,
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
        let defaults = [
            ("LISTEN", "127.0.0.1:0"),
            ("ADMIN_LISTEN", "127.0.0.1:0"),
            ("LOG_FORMAT", "json"),
            ("RUNTIME_CARRIERS", "2"),
        ];
        let settings = defaults.iter().chain(settings);
        // The shell lowers the soft limit on descriptors, as most init systems do.
        let mut child = Command::new("sh")
            .args(["-c", "ulimit -S -n 256 && exec \"$@\"", "sh"])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "fixture::service", "--ignored", "--nocapture"])
            .env_remove("RUST_BACKTRACE")
            .envs(
                settings.map(|(name, value)| match name.starts_with("OTEL_") {
                    true => (name.to_string(), value),
                    false => (format!("FIXTURE_{name}"), value),
                }),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = lines(child.stdout.take().unwrap());
        let unknown = SocketAddr::from(([127, 0, 0, 1], 0));
        Self {
            child,
            client: Client::builder().max_idle_per_host(0).build(),
            stdout,
            stderr: None,
            log: Vec::new(),
            addr: unknown,
            admin: unknown,
        }
    }

    fn listening(mut self) -> Self {
        loop {
            let Ok(line) = self.stdout.recv_timeout(TIME_LIMIT) else {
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
        let line = stderr.recv_timeout(TIME_LIMIT).ok()?;
        self.log.push(line.clone());
        Some(line)
    }

    /// Reads on until a JSON line has this message.
    pub(crate) fn logged(&mut self, message: &str) -> Value {
        while let Some(line) = self.next_line() {
            let event = parse(&line);
            if event["message"] == message {
                return event;
            }
        }
        let last = &self.log[self.log.len().saturating_sub(50)..];
        panic!("{message:?} was not logged: {last:#?}");
    }

    pub(crate) fn events(&self, message: &str) -> Vec<Value> {
        let all = self.log.iter().map(|line| parse(line));
        all.filter(|event| event["message"] == message).collect()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the exit status, and reads the rest of the log.
    pub(crate) fn exit(&mut self) -> Option<i32> {
        while self.next_line().is_some() {}
        until("the process exits", || self.child.try_wait().unwrap()).code()
    }

    pub(crate) fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit(), Some(0), "{:#?}", self.log);
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder<'_> {
        let url = format!("http://{}{path}", self.addr);
        self.client.request(method, url)
    }

    pub(crate) fn get(&self, path: &str) -> Reply {
        self.get_with(path, &[])
    }

    pub(crate) fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let mut request = self.request(Method::GET, path);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        request.send().unwrap()
    }

    pub(crate) fn admin(&self, path: &str) -> Reply {
        let url = format!("http://{}{path}", self.admin);
        self.client.get(url).send().unwrap()
    }

    pub(crate) fn admin_json(&self, path: &str) -> Value {
        self.admin(path).json().unwrap()
    }

    /// The HTTP status of a probe, and the word in its body.
    pub(crate) fn probe(&self, path: &str) -> (u16, String) {
        let reply = self.admin(path);
        let body: Value = reply.json().unwrap();
        let word = body["status"].as_str().unwrap();
        (reply.status().as_u16(), word.to_owned())
    }

    /// The value of one series, written as `/metrics` writes it.
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let page = self.admin("/metrics").text().into_owned();
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        let value = value.unwrap_or_else(|| panic!("no {series} in\n{page}"));
        value.parse().unwrap()
    }

    /// Opens a connection and sends these bytes.
    pub(crate) fn send(&self, bytes: &str) -> TcpStream {
        send(self.addr, bytes)
    }

    /// Sends a request with no body, such as `GET /ping`, and leaves its answer unread.
    pub(crate) fn begin(&self, line: &str) -> TcpStream {
        self.send(&head(line, "localhost"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))
}

pub(crate) fn head(line: &str, host: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n")
}

pub(crate) fn send(addr: SocketAddr, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(addr).unwrap();
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

/// All that arrives before the server closes the connection.
pub(crate) fn rest(stream: TcpStream) -> String {
    io::read_to_string(stream).unwrap()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

pub(crate) fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < TIME_LIMIT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

fn lines(output: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    let mut read = BufReader::new(output).lines().map_while(Result::ok);
    thread::spawn(move || read.try_for_each(|line| sender.send(line)));
    lines
}
