use std::{
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::Signal;

use crate::process::{Process, eventually, rest};

#[test]
fn sigterm_closes_silent_and_idle_connections_and_answers_the_order_in_flight() {
    let mut service = Process::start(&[
        ("DRAIN_TIMEOUT", "10m"),
        ("HTTP_HEAD_TIMEOUT", "10m"),
        ("HTTP_IDLE_TIMEOUT", "10m"),
    ]);
    let silent = service.send("");
    let mut idle = service.send("GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let mut answer = Vec::new();
    while !answer.ends_with(b"pong") {
        let mut byte = [0];
        idle.read_exact(&mut byte).unwrap();
        answer.extend(byte);
    }
    let mut order =
        service.send("POST /order HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8\r\n\r\ntwo ");
    service.logged("order begun");

    service.signal(Signal::TERM);
    assert_eq!(rest(silent), "");
    assert_eq!(rest(idle), "");
    assert_eq!(service.probe("/readyz"), (503, "draining".into()));
    assert_eq!(service.probe("/livez"), (200, "live".into()));
    eventually("connections are refused", || {
        TcpStream::connect(service.addr).is_err()
    });
    let running = r#"selvage_worker_running{worker="steady"}"#;
    assert_eq!(service.metric(running), 1.0);
    service.signal(Signal::TERM); // a repeat changes nothing

    order.write_all(b"mugs").unwrap();
    let answer = rest(order);
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert!(answer.ends_with("placed two mugs"), "{answer}");
    assert!(answer.contains("connection: close"), "{answer}");
    assert_eq!(service.exit(), Some(0));
    assert_eq!(service.events("worker cancelled").len(), 1);
    assert!(service.events("worker failed").is_empty());
    assert!(service.events("cancelling what is left").is_empty());
    let last = service.log.last().unwrap();
    assert!(last.contains("\"stopped\""), "{:#?}", service.log);
}

#[test]
fn readiness_fails_first_and_new_connections_are_served_during_the_delay() {
    let mut service = Process::start(&[("DRAIN_DELAY", "10m")]);
    assert_eq!(service.probe("/readyz"), (200, "ready".into()));
    service.signal(Signal::TERM);
    assert_eq!(service.logged("draining")["signal"], "SIGTERM");
    assert_eq!(service.probe("/readyz"), (503, "draining".into()));
    assert_eq!(service.get("/ping").text(), "pong");
    service.signal(Signal::INT);
    assert_eq!(service.exit(), Some(0));
}

#[test]
fn what_is_left_at_the_deadline_is_cancelled_and_the_status_is_still_zero() {
    let mut service = Process::start(&[
        ("DRAIN_DELAY", "50ms"),
        ("DRAIN_TIMEOUT", "100ms"),
        ("DRAIN_GRACE", "50s"),
    ]);
    let waiting = service.begin("GET /forever");
    service.logged("waiting");
    service.stop();
    assert_eq!(service.events("wait ended")[0]["reason"], "Shutdown");
    assert!(rest(waiting).starts_with("HTTP/1.1 503"));
}

#[test]
fn a_second_interrupt_cancels_at_once() {
    let mut service = Process::start(&[("DRAIN_TIMEOUT", "10m"), ("HTTP_REQUEST_TIMEOUT", "10m")]);
    let _waiting = service.begin("GET /forever");
    service.logged("waiting");
    service.signal(Signal::INT);
    assert_eq!(service.logged("draining")["in_flight"], 1);
    service.signal(Signal::INT);
    assert_eq!(service.exit(), Some(0));
    assert_eq!(service.events("wait ended")[0]["reason"], "Shutdown");
}

#[test]
fn a_stop_during_start_up_cancels_it_cleanly() {
    let mut service = Process::spawn(&[("SLOW_START", "true")]);
    let starting = service.logged("starting");
    let url = starting["console"].as_str().unwrap();
    service.admin = url["http://".len()..]
        .trim_end_matches('/')
        .parse()
        .unwrap();
    service.logged("migrating");
    assert_eq!(service.probe("/livez"), (200, "live".into()));
    assert_eq!(service.probe("/readyz"), (503, "starting".into()));
    service.stop();
    assert!(service.events("listening").is_empty());
}

#[test]
fn threads_that_ignore_cancellation_are_named_and_left_behind() {
    let mut service = Process::start(&[
        ("DRAIN_TIMEOUT", "50ms"),
        ("DRAIN_GRACE", "50ms"),
        ("RUNTIME_STUCK_AFTER", "200ms"),
        ("RUNTIME_SPARE_THREADS", "0"),
    ]);
    let _stuck = service.begin("POST /stick");
    eventually("a carrier is stuck", || service.probe("/livez").0 == 503);
    service.signal(Signal::TERM);
    assert_eq!(service.exit(), Some(1));
    let event = &service.events("exiting without the threads that ignored cancellation")[0];
    assert!(event["threads"].to_string().contains("blocker"), "{event}");
}

const SHIELDED: &str = "waiting for shielded work, such as a commit";

/// A service that is stopping, and the request whose shield holds it up.
fn stopping_under_a_shield(grace: &str) -> (Process, TcpStream) {
    let mut service = Process::start(&[("DRAIN_TIMEOUT", "50ms"), ("DRAIN_GRACE", grace)]);
    let request = service.begin("POST /commit");
    service.logged("committing");
    service.signal(Signal::TERM);
    service.logged(SHIELDED);
    (service, request)
}

#[test]
fn a_shield_that_outlasts_the_grace_is_waited_for_and_answered() {
    let (mut service, request) = stopping_under_a_shield("1s");
    std::thread::sleep(std::time::Duration::from_secs(2));
    drop(service.child.stdin.take());
    let answer = rest(request);
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert_eq!(service.exit(), Some(0));
}

#[test]
fn an_interrupt_gives_up_on_a_shield() {
    let (mut service, _request) = stopping_under_a_shield("50ms");
    service.signal(Signal::INT);
    assert_eq!(service.exit(), Some(1));
}

#[test]
fn a_loop_of_shields_does_not_hold_off_the_exit() {
    let mut service = Process::start(&[("DRAIN_TIMEOUT", "50ms"), ("DRAIN_GRACE", "50ms")]);
    let _request = service.begin("POST /shields");
    service.logged("shielding");
    service.signal(Signal::TERM);
    assert_eq!(service.exit(), Some(1));
}

#[test]
fn the_default_waits_end_before_docker_kills() {
    let drain = selvage_service::settings::Drain::default();
    assert!((drain.delay + drain.timeout + drain.grace).as_secs() < 10);
}
