//! Clients that stall cannot use up what the others need.

use std::fs::File;
use std::io::{ErrorKind, Write};

use selvage_runtime::sync::Semaphore;

use crate::support::{
    Answer, BRIEF, Raw, Running, basics, eventually, get, limit_descriptors, patient, post,
    ran_in_own_process, serving, socket,
};

const KIB: usize = 1024;
const MIB: usize = KIB * KIB;

fn upload(path: &str, length: usize, sent: usize) -> String {
    post(path, length, &"a".repeat(sent))
}

/// A connection that has sent `bytes`, unless the server closed it first.
fn stalled(running: &Running, bytes: &str) -> Raw {
    let mut raw = running.connect();
    let _ = raw.0.get_mut().write_all(bytes.as_bytes());
    raw
}

fn is_served(running: &Running) -> bool {
    let mut raw = stalled(running, &get("/"));
    Answer::read(&mut raw.0).is_ok_and(|answer| answer.status == 200)
}

#[test]
fn a_request_that_waits_for_its_client_gives_up_its_place_in_flight() {
    let router = basics().get("/endless", |request| {
        request.stream("", |body| {
            loop {
                body.write_all(&[0; KIB])?;
            }
        })
    });
    serving(patient().max_in_flight(1), router, |running| {
        let mut slow = stalled(running, &upload("/echo", 2, 1));
        eventually(|| running.server.stats().in_flight == 1);
        eventually(|| is_served(running));
        let mut deaf = running.ask("/endless");
        assert!(deaf.until("\r\n").contains("200"));
        eventually(|| is_served(running));
        drop(deaf);
        eventually(|| running.server.stats().in_flight == 1);
        slow.send("b");
        assert_eq!(slow.answer().body, "ab");
    });
}

#[test]
fn a_read_that_timed_out_can_be_finished() {
    let gate = Semaphore::new(0);
    let router = basics().post("/twice", |request| {
        assert!(selvage_runtime::cancel::with_timeout(BRIEF, || request.bytes()).is_err());
        gate.acquire()?.forget();
        Ok(std::io::read_to_string(request)?)
    });
    serving(patient(), router, |running| {
        let mut raw = stalled(running, &upload("/twice", 50 * KIB + 1, 50 * KIB));
        eventually(|| gate.waiting() == 1);
        gate.add_permits(1);
        raw.send("b");
        assert!(raw.answer().body == "a".repeat(50 * KIB) + "b");
    });
}

#[test]
fn a_stalled_upload_needs_a_place_again_when_it_ends() {
    let gate = Semaphore::new(0);
    let router = basics().get("/wait", |_| Ok(gate.acquire().map(drop)?));
    serving(patient().max_in_flight(1), router, |running| {
        let mut slow = stalled(running, &upload("/echo", 2, 1));
        eventually(|| running.server.stats().waiting_bytes > 0);
        let mut busy = running.ask("/wait");
        eventually(|| gate.waiting() == 1);
        slow.send("b");
        assert_eq!(slow.answer().status, 503);
        gate.add_permits(1);
        assert_eq!(busy.answer().status, 204);
    });
}

#[test]
fn unfinished_requests_share_a_budget_and_the_oldest_makes_way() {
    const BUDGET: usize = 2 * MIB;
    for (start, count) in [
        (upload("/echo", MIB, 400 * KIB), 12),
        (upload("/echo", 9, 1), 100),
        (format!("GET / HTTP/1.1\r\nX: {}", "a".repeat(30_000)), 50),
    ] {
        serving(patient().max_waiting_bytes(BUDGET), basics(), |running| {
            let stats = || running.server.stats();
            let mut oldest = stalled(running, &start);
            eventually(|| stats().waiting_bytes > 0);
            // Waits are ordered to the millisecond.
            std::thread::sleep(BRIEF);
            let _others: Vec<_> = (0..count).map(|_| stalled(running, &start)).collect();
            let answer = oldest.answer();
            assert_eq!((answer.status, answer.closes()), (408, true));
            eventually(|| stats().accepted > count && stats().connections * 32 * KIB <= BUDGET);
            eventually(|| stats().waiting_bytes <= BUDGET && stats().evicted > count / 4);

            // Once the server has read all that the others sent, every one of them is older.
            eventually(|| {
                let mut real = stalled(running, &upload("/echo", 900 * KIB, 900 * KIB));
                Answer::read(&mut real.0).is_ok_and(|answer| answer.body.len() == 900 * KIB)
            });
        });
    }
}

#[test]
fn unread_responses_share_that_budget_and_never_look_whole() {
    let router = basics()
        .get("/large", |_| Ok(vec![0; 16 * MIB]))
        .get("/streamed", |request| {
            request.stream("", |body| Ok(body.write_all(&vec![0; 16 * MIB])?))
        });
    serving(patient().max_waiting_bytes(MIB), router, |running| {
        let stats = || running.server.stats();
        // With HTTP/1.0, only the reset tells the client that a stream was cut off.
        for path in ["/large", "/streamed"] {
            let request = format!("GET {path} HTTP/1.0\r\n\r\n");
            let mut deaf: Vec<_> = (0..10).map(|_| stalled(running, &request)).collect();
            deaf.iter()
                .for_each(|raw| drop(raw.0.get_ref().peek(&mut [0])));
            eventually(|| stats().connections <= 6);
            assert!(is_served(running));
            let ends = deaf
                .iter_mut()
                .map(|raw| raw.rest())
                .inspect(|end| match end {
                    Ok(text) => assert!(text.len() > 16 * MIB),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
                });
            assert!((4..10).contains(&ends.filter(Result::is_err).count()));
        }
    });
}

#[test]
fn whole_bodies_count_until_their_handlers_return() {
    let gate = Semaphore::new(0);
    let router = basics().post("/wait", |request| {
        let body = request.bytes()?;
        gate.acquire()?.forget();
        Ok(body.len().to_string())
    });
    serving(patient().max_in_flight_bytes(MIB), router, |running| {
        let post = |path, len| stalled(running, &upload(path, len, len));
        // Each is over half the budget, and counts as half.
        let held = [post("/wait", MIB), post("/wait", MIB)];
        eventually(|| gate.waiting() == 2);
        let shed = post("/echo", 20 * KIB).answer();
        assert!(shed.status == 503 && shed.head.contains("retry-after"));
        assert_eq!(post("/echo", 10 * KIB).answer().status, 200);

        gate.add_permits(2);
        assert_eq!(held.map(|mut raw| raw.answer().status), [200, 200]);
        assert_eq!(post("/echo", 20 * KIB).answer().status, 200);
    });
}

#[test]
fn at_the_cap_any_stalled_connection_makes_way() {
    for start in [
        "",
        "\r\n",
        "GET / HT",
        &upload("/echo", 9, 1),
        &upload("/ignore", 9, 1),
        &get("/huge"),
    ] {
        serving(patient().max_connections(1), basics(), |running| {
            let _stalled = stalled(running, start);
            eventually(|| running.server.stats().connections == 1);
            eventually(|| is_served(running));
            eventually(|| running.server.stats().connections == 0);
        });
    }
}

#[test]
fn clients_leave_descriptors_for_the_program_and_for_a_second_server() {
    if ran_in_own_process() {
        return;
    }
    const LIMIT: usize = 256;
    // The clients' own ends sit above the limit, as if they were another process's.
    let high = |_| rustix::io::fcntl_dupfd_cloexec(socket(), LIMIT as i32).unwrap();
    let sockets: Vec<_> = (0..2 * LIMIT).map(high).collect();
    limit_descriptors(LIMIT as u64);
    serving(patient(), basics(), |public| {
        serving(patient(), basics(), |admin| {
            for socket in &sockets {
                rustix::net::connect(socket, &public.address).unwrap();
                rustix::io::write(socket, upload("/echo", 9, 1).as_bytes()).unwrap();
            }
            eventually(|| {
                let stats = public.server.stats();
                stats.accepted + stats.refused == sockets.len() as u64
            });
            let files: Vec<_> = (0..32).map(|_| File::open("/dev/null").unwrap()).collect();
            assert!(is_served(admin));
            eventually(|| is_served(public));
            assert_eq!(public.server.stats().accept_errors, 0);
            drop(files);
        });
    });
}
