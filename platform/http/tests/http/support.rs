//! A server on loopback, and a raw client that shares no code with it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use selvage_http::{Reply, RequestBuilder, Response, Router, Server, ServerBuilder};
use selvage_io::net::TcpListener;
use selvage_runtime::runtime::{Handle, Runtime};

/// Longer than anything should take, even on a loaded machine.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(25);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const BRIEF: Duration = Duration::from_millis(100);

/// Limits that no test reaches by being slow, so that only the one it sets can end a wait.
pub(crate) fn patient() -> ServerBuilder {
    let builder = Server::builder()
        .head_timeout(HOUR)
        .body_timeout(HOUR)
        .idle_timeout(HOUR);
    builder.write_timeout(HOUR).request_timeout(HOUR)
}

pub(crate) fn basics<'a>() -> Router<'a> {
    Router::new()
        .get("/", |_| Ok("home"))
        .get("/port", |request| Ok(request.peer().port().to_string()))
        .post("/echo", |request| Ok(request.bytes()?))
        .get("/huge", |_| Ok(vec![0; 32 << 20]))
        .get("/threads", |_| {
            Ok(Handle::current().stats().threads.to_string())
        })
        .post("/ignore", |_| Ok("ignored"))
        .post("/relay", |request| {
            request.stream(Response::text(""), |body| {
                let mut buffer = [0; 4096];
                while let len @ 1.. = body.read(&mut buffer)? {
                    body.write_all(&buffer[..len])?;
                    body.flush()?;
                }
                Ok(())
            })
        })
}

pub(crate) struct Running<'a> {
    pub(crate) server: Server,
    pub(crate) address: SocketAddr,
    thread: std::thread::ScopedJoinHandle<'a, ()>,
}

/// Runs `test` on this OS thread while `router` is served.
pub(crate) fn serving(builder: ServerBuilder, router: Router, test: impl FnOnce(&Running)) {
    let server = builder.build();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            let runtime = Runtime::builder().carriers(2).build().unwrap();
            let serve = || Ok(server.serve(listener, &router)?);
            runtime.run(serve).unwrap();
        });
        test(&Running {
            server: server.clone(),
            address,
            thread,
        });
    });
    let stats = server.stats();
    assert_eq!((stats.connections, stats.in_flight), (0, 0));
    assert_eq!((stats.waiting_bytes, stats.in_flight_bytes), (0, 0));
}

impl Running<'_> {
    pub(crate) fn connect(&self) -> Raw {
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Raw(BufReader::new(socket))
    }

    /// A new connection that has sent `bytes`.
    pub(crate) fn send(&self, bytes: impl AsRef<[u8]>) -> Raw {
        let mut raw = self.connect();
        raw.send(bytes);
        raw
    }

    /// A new connection that has sent a GET.
    pub(crate) fn ask(&self, path: &str) -> Raw {
        self.send(get(path))
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until no connection has a thread, given a router with the [`basics`].
    pub(crate) fn await_suspension(&self) {
        // The root, the watcher and the connection that asks.
        eventually(|| self.ask("/threads").answer().body == "3");
    }
}

/// The bytes of a GET.
pub(crate) fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n")
}

/// The bytes of a POST, whose `body` may fall short of its `length`.
pub(crate) fn post(path: &str, length: usize, body: &str) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n{body}")
}

/// Makes a call, and returns the reply's body.
#[track_caller]
pub(crate) fn text(call: RequestBuilder) -> String {
    call.send().unwrap().text().into_owned()
}

/// Every value that a reply has for a header.
pub(crate) fn values<'a>(reply: &'a Reply, name: &str) -> Vec<&'a str> {
    let named = reply.headers().filter(|(found, _)| *found == name);
    Vec::from_iter(named.map(|(_, value)| str::from_utf8(value).unwrap()))
}

/// A listener for a scripted server, and its URL.
pub(crate) fn listen() -> (std::net::TcpListener, String) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    (listener, url)
}

/// Reads one request, with a body if it has a length. It is empty if the client closed instead.
pub(crate) fn read_request(socket: impl Read) -> String {
    let (mut input, mut text) = (BufReader::new(socket), String::new());
    while !text.ends_with("\r\n\r\n") && input.read_line(&mut text).unwrap() > 0 {}
    let length = field(&text, "content-length").map_or(0, |length| length.parse().unwrap());
    input.take(length).read_to_string(&mut text).unwrap();
    text
}

/// The value of a header, which `head` must spell as `name` does.
pub(crate) fn field<'h>(head: &'h str, name: &str) -> Option<&'h str> {
    let value = |line: &'h str| line.strip_prefix(name)?.strip_prefix(": ");
    head.lines().find_map(value)
}

/// A socket that is neither bound nor connected.
pub(crate) fn socket() -> OwnedFd {
    rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap()
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.server.shutdown(Duration::ZERO);
    }
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs the calling test in a process of its own, unless this is that process.
pub(crate) fn ran_in_own_process() -> bool {
    const INSIDE: &str = "SELVAGE_TEST_OWN_PROCESS";
    if std::env::var_os(INSIDE).is_some() {
        return false;
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
    true
}

/// The limit belongs to the process; see [`ran_in_own_process`].
pub(crate) fn limit_descriptors(limit: u64) {
    let limit = Rlimit {
        current: Some(limit),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
}

pub(crate) struct Raw(pub(crate) BufReader<TcpStream>);

impl Raw {
    pub(crate) fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub(crate) fn ask(&mut self, path: &str) {
        self.send(get(path));
    }

    #[track_caller]
    pub(crate) fn answer(&mut self) -> Answer {
        Answer::read(&mut self.0).unwrap()
    }

    /// Reads until `marker` has come, and returns it with all before it.
    pub(crate) fn until(&mut self, marker: &str) -> String {
        let mut text = String::new();
        while !text.contains(marker) {
            text += &line(&mut self.0).expect(&text);
        }
        text
    }

    /// Everything up to an orderly close.
    pub(crate) fn rest(&mut self) -> io::Result<String> {
        io::read_to_string(&mut self.0)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    /// Without its `Date`.
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Answer {
    pub(crate) fn read(input: &mut impl BufRead) -> io::Result<Self> {
        let mut head = String::new();
        while let text = line(input)?
            && text != "\r\n"
        {
            if !text.starts_with("date: ") {
                head += &text;
            }
        }
        let mut body = Vec::new();
        if let Some(length) = field(&head, "content-length") {
            body.resize(length.parse().unwrap(), 0);
            input.read_exact(&mut body)?;
        } else if head.contains("transfer-encoding: chunked") {
            loop {
                let size = u64::from_str_radix(line(input)?.trim_end(), 16).unwrap();
                input.take(size).read_to_end(&mut body)?;
                assert_eq!(line(input)?, "\r\n");
                if size == 0 {
                    break;
                }
            }
        }
        let body = String::from_utf8_lossy(&body).into_owned();
        Ok(Self {
            status: head[9..12].parse().unwrap(),
            head,
            body,
        })
    }

    pub(crate) fn all(mut output: &[u8]) -> Vec<Self> {
        std::iter::from_fn(|| (!output.is_empty()).then(|| Self::read(&mut output).unwrap()))
            .collect()
    }

    pub(crate) fn statuses(output: &[u8]) -> Vec<u16> {
        Vec::from_iter(Self::all(output).iter().map(|answer| answer.status))
    }

    pub(crate) fn bodies(output: &[u8]) -> Vec<String> {
        Vec::from_iter(Self::all(output).into_iter().map(|answer| answer.body))
    }

    pub(crate) fn closes(&self) -> bool {
        self.head.contains("connection: close")
    }
}

fn line(input: &mut impl BufRead) -> io::Result<String> {
    let mut text = String::new();
    match input.read_line(&mut text)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(text),
    }
}
