//! Runtimes with one carrier, and crowds of threads that meet there.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use selvage::runtime::{Builder, Handle};
use selvage::{Runtime, thread, time};
use selvage_http::{Router, Server};
use selvage_io::net::TcpListener;
use tracing_subscriber::prelude::*;

pub const CROWD: usize = 20;
/// Only a test that has already failed waits this long.
pub const HANG_LIMIT: Duration = Duration::from_secs(60);

/// Runs `test` with default settings on one carrier, so that all its threads share an OS thread.
pub fn run(test: impl Fn() + Sync) {
    run_on(Runtime::builder(), test);
}

/// As [`run`], and then again with no spare OS threads, where a wait must park or deadlock.
pub fn parks(test: impl Fn() + Sync) {
    run(&test);
    run_on(Runtime::builder().spare_threads(0), test);
}

/// As [`run`], for a test in which a crowd's calls each block an OS thread.
pub fn takes_os_threads(test: impl Fn() + Sync) {
    run(|| {
        test();
        assert!(Handle::current().stats().hand_offs >= CROWD as u64 - 1);
    });
}

fn run_on(runtime: Builder, test: impl Fn() + Sync) {
    static SUBSCRIBER: Once = Once::new();
    SUBSCRIBER.call_once(|| {
        let errors = tracing_error::ErrorLayer::default();
        tracing_subscriber::registry().with(errors).init();
    });

    let _watch = exit_if_stuck();
    let runtime = runtime.carriers(1).build().unwrap();
    let test = || {
        test();
        Ok(())
    };
    runtime.run(test).unwrap();
}

/// Ends the process unless the result is dropped in time, since a deadlock cannot be cancelled.
fn exit_if_stuck() -> impl Drop {
    let test = std::thread::current();
    let (running, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if finished.recv_timeout(HANG_LIMIT) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost.
            let name = test.name().unwrap_or("a test");
            _ = writeln!(std::io::stderr(), "{name} is stuck");
            std::process::exit(1);
        }
    });
    Box::new(running)
}

/// Runs `work` on `count` threads at once, and returns their values in order.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let start = |me| scope.spawn(move || work(me)).unwrap();
        let threads: Vec<_> = (0..count).map(start).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// Runs `work` on a crowd of threads, which have a place to meet.
pub fn crowd<T: Send>(work: impl Fn(usize, &Meeting) -> T + Sync) -> Vec<T> {
    let meeting = Meeting::default();
    together(CROWD, |me| work(me, &meeting))
}

/// Counts a crowd in. To get past it proves that the whole crowd was under way at once.
#[derive(Default)]
pub struct Meeting(AtomicUsize);

impl Meeting {
    pub fn arrive(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn is_full(&self) -> bool {
        self.0.load(SeqCst) >= CROWD
    }

    pub fn wait(&self) {
        until(|| self.is_full());
    }

    pub fn meet(&self) {
        self.arrive();
        self.wait();
    }
}

/// Parks at least once, and until `condition` holds.
pub fn until(mut condition: impl FnMut() -> bool) {
    loop {
        time::sleep(Duration::from_millis(1)).unwrap();
        if condition() {
            return;
        }
    }
}

/// Serves `router` on this runtime while `client` runs with its URL.
pub fn serving(router: &Router, client: impl FnOnce(&str)) {
    let server = Server::builder().build();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| server.serve(listener, router)).unwrap();
        client(&url);
        server.shutdown(HANG_LIMIT);
    });
}

/// Has a crowd `get` a URL each, from a server that answers none until it has all the requests.
pub fn requests_overlap(get: impl Fn(&str) -> String + Sync) {
    let meeting = Meeting::default();
    let router = Router::new().get("/{id}", |request| {
        meeting.meet();
        Ok(request.param::<String>("id")?)
    });
    serving(&router, |url| {
        crowd(|me, _| assert_eq!(get(&format!("{url}/{me}")), me.to_string()));
    });
}
