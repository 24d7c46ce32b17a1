//! Each limit, reached.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use selvage_http::{RateLimit, Router, Server, TestClient};
use selvage_runtime::sync::Semaphore;
use selvage_runtime::{testing, time};

use crate::support::{
    Answer, BRIEF, Raw, basics, eventually, get, limit_descriptors, patient, post,
    ran_in_own_process, serving, socket,
};

#[test]
fn the_body_limit_is_exact_and_a_route_may_have_its_own() -> anyhow::Result<()> {
    let router = basics()
        .post("/large", |request| Ok(request.bytes()?))
        .route_max_body(8);
    let client = TestClient::with_server(Server::builder().max_body(4).build(), router);
    let chunked = |path| client.post(path).header("transfer-encoding", "chunked");
    for (path, len, status) in [
        ("/echo", 4, 200),
        ("/echo", 5, 413),
        ("/large", 8, 200),
        ("/large", 9, 413),
    ] {
        let sized = client.post(path).body(vec![0; len]);
        assert_eq!(sized.send()?.status(), status);
        let chunks = "1\r\na\r\n".repeat(len) + "0\r\n\r\n";
        assert_eq!(chunked(path).body(chunks).send()?.status(), status);
    }
    assert_eq!(chunked("/relay").body("5\r\n").send()?.status(), 413);
    Ok(())
}

#[test]
fn dripping_does_not_extend_a_timeout() {
    for (builder, start) in [
        (patient().head_timeout(BRIEF * 5), "GET / HTTP/1.1\r\nX: "),
        (patient().body_timeout(BRIEF), &post("/echo", 99999, "")),
    ] {
        serving(builder, basics(), |running| {
            let mut raw = running.send(start);
            let mut dripping = raw.0.get_ref().try_clone().unwrap();
            std::thread::scope(|scope| {
                scope.spawn(move || eventually(|| dripping.write_all(b"a").is_err()));
                let answer = raw.answer();
                assert_eq!((answer.status, answer.closes()), (408, true));
            });
        });
    }
}

#[test]
fn silent_and_idle_connections_time_out() {
    serving(patient().head_timeout(BRIEF), basics(), |running| {
        assert_eq!(running.connect().rest().unwrap(), "");
    });
    // The longer one is kept by the watcher, not by the connection's thread.
    for timeout in [BRIEF, BRIEF * 25] {
        serving(patient().idle_timeout(timeout), basics(), |running| {
            let start = Instant::now();
            assert!(running.ask("/").rest().unwrap().ends_with("home"));
            assert!(start.elapsed() >= timeout);
        });
    }
}

#[test]
fn a_client_that_does_not_read_is_dropped() {
    serving(patient().write_timeout(BRIEF), basics(), |running| {
        let mut raw = running.ask("/huge");
        eventually(|| running.server.stats().accepted == 1);
        eventually(|| running.server.stats().connections == 0);
        assert_eq!(raw.rest().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn requests_over_the_cap_are_shed_and_keep_their_connection() {
    let gate = Semaphore::new(0);
    let router = basics().get("/wait", |_| Ok(gate.acquire().map(drop)?));
    serving(patient().max_in_flight(2), router, |running| {
        let waiting = [running.ask("/wait"), running.ask("/wait")];
        eventually(|| gate.waiting() == 2);
        let mut extra = running.ask("/");
        let answer = extra.answer();
        assert_eq!(answer.status, 503);
        assert!(answer.head.contains("retry-after: 1"), "{answer:?}");

        gate.add_permits(2);
        assert_eq!(waiting.map(|mut raw| raw.answer().status), [204, 204]);
        extra.ask("/");
        assert_eq!(extra.answer().status, 200);
        assert_eq!(running.server.stats().shed, 1);
    });
}

#[test]
fn handlers_that_never_park_are_shed_too() {
    let router = Router::new().get("/", |_| {
        // Too short a run for its carrier to be handed off.
        let until = Instant::now() + Duration::from_micros(500);
        while Instant::now() < until {}
        Ok(())
    });
    // Two carriers could never have three of these in flight, but for those queued behind them.
    serving(patient().max_in_flight(3), router, |running| {
        let mut clients: Vec<_> = (0..40).map(|_| running.connect()).collect();
        eventually(|| {
            clients.iter_mut().for_each(|raw| raw.ask("/"));
            let answers = clients.iter_mut().map(Raw::answer);
            answers.filter(|answer| answer.status == 503).count() >= 10
        });
    });
}

#[test]
fn the_rate_limit_allows_a_burst_and_then_its_rate() {
    testing::run(|| {
        let server = Server::builder()
            .rate_limit(RateLimit::per_minute(6).burst(3))
            .build();
        let client = TestClient::with_server(server.clone(), basics());
        let statuses = |count| Answer::statuses(&client.exchange(vec![get("/"); count]));
        assert_eq!(statuses(4), [200, 200, 200, 429]);
        time::sleep(Duration::from_millis(2500))?;
        assert_eq!(client.get("/").send()?.header("retry-after"), Some("8"));
        time::sleep(Duration::from_secs(8))?;
        assert_eq!(statuses(2), [200, 429]);
        assert_eq!(server.stats().rate_limited, 3);
        Ok(())
    })
    .unwrap();
}

#[test]
fn at_the_cap_a_busy_connection_stays_and_an_idle_one_makes_way() {
    let gate = Semaphore::new(0);
    let router = basics().get("/wait", |_| Ok(gate.acquire().map(drop)?));
    serving(patient().max_connections(1), router, |running| {
        let mut first = running.ask("/wait");
        eventually(|| gate.waiting() == 1);
        let refusal = running.connect().answer();
        assert!(refusal.body.contains("too-many-connections"));
        assert_eq!(running.server.stats().refused, 1);

        gate.add_permits(1);
        assert_eq!(first.answer().status, 204);
        eventually(|| {
            Answer::read(&mut running.ask("/").0).is_ok_and(|answer| answer.status == 200)
        });
        assert_eq!(first.rest().unwrap(), "");
    });
}

#[test]
fn idle_connections_hold_no_thread_and_still_answer() {
    serving(patient(), basics(), |running| {
        let mut idle: Vec<_> = (0..50).map(|_| running.connect()).collect();
        for _ in 0..2 {
            running.await_suspension();
            idle.iter_mut().for_each(|raw| raw.ask("/"));
            assert!(idle.iter_mut().all(|raw| raw.answer().body == "home"));
        }
        drop(idle);
        eventually(|| running.server.stats().connections == 0);
    });
}

#[test]
fn running_out_of_descriptors_only_pauses_accepting() {
    if ran_in_own_process() {
        return;
    }
    serving(patient(), basics(), |running| {
        assert_eq!(running.ask("/").answer().status, 200);
        eventually(|| running.server.stats().connections == 0);
        limit_descriptors(128);
        let socket = socket();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        rustix::net::connect(&socket, &running.address).unwrap();
        let mut raw = Raw(std::io::BufReader::new(socket.into()));
        raw.ask("/");

        let start = Instant::now();
        eventually(|| running.server.stats().accept_errors >= 7);
        assert!(start.elapsed() >= BRIEF, "the accept loop spins");
        drop(hoard);
        assert_eq!(raw.answer().status, 200);
    });
}
