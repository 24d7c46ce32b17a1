use std::{collections::BTreeSet, time::Duration};

use selvage_http::Method;
use serde_json::{Value, json};

use crate::process::{Process, eventually, head, rest, send, until};

const NO_SPARES: [(&str, &str); 2] = [
    ("RUNTIME_STUCK_AFTER", "500ms"),
    ("RUNTIME_SPARE_THREADS", "0"),
];
/// Two places in flight, and limits that `PAST_THE_LIMITS` is well beyond.
const TWO_PLACES: [(&str, &str); 3] = [
    ("HTTP_MAX_IN_FLIGHT", "2"),
    ("HTTP_REQUEST_TIMEOUT", "200ms"),
    ("RUNTIME_STUCK_AFTER", "300ms"),
];
const PAST_THE_LIMITS: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_probes_pass(service: &Process) {
    assert_eq!(service.probe("/livez"), (200, "live".into()));
    assert_eq!(service.probe("/readyz"), (200, "ready".into()));
}

#[test]
fn it_serves_on_while_handlers_on_every_carrier_block_or_spin() {
    for (how, call) in [("read", json!("read")), ("spin", Value::Null)] {
        let mut service = Process::start(&[("RUNTIME_STUCK_AFTER", "500ms")]);
        let (mut held, mut carriers) = (Vec::new(), BTreeSet::new());
        while carriers.len() < 2 {
            assert!(held.len() < 16, "they all went to {carriers:?}");
            held.push(service.begin(&format!("POST /hold/{how}")));
            carriers.insert(service.logged("holding")["carrier"].as_u64().unwrap());
        }
        eventually("each has been held for twice `stuck_after`", || {
            let status = service.admin_json("/console/status");
            let reports = status["pinning"].as_array().unwrap().iter();
            let long = reports.filter(|report| report["duration_ms"].as_f64() >= Some(1000.0));
            long.filter(|report| report["syscall"] == call).count() >= held.len()
        });
        for _ in 0..8 {
            assert_eq!(service.get("/ping").text(), "pong");
        }
        assert_probes_pass(&service);
        assert!(service.metric("selvage_hand_offs_total") >= held.len() as f64);
        assert!(service.metric("selvage_spare_threads") >= held.len() as f64);
        if how == "read" {
            let dump = service.admin("/threads?format=text").text().into_owned();
            assert!(dump.contains("blocked in read"), "{dump}");
        }

        drop(service.child.stdin.take());
        service.request(Method::POST, "/release").send().unwrap();
        for request in held {
            assert!(rest(request).starts_with("HTTP/1.1 204"));
        }
        service.stop();
    }
}

#[test]
fn one_pinned_carrier_fails_both_probes() {
    let mut service = Process::start(&NO_SPARES);
    let _request = service.begin("POST /hold/read");
    let carrier = service.logged("holding")["carrier"].as_u64().unwrap();
    eventually("it is stuck", || {
        service.probe("/livez") == (503, "stuck".into())
    });
    assert_eq!(service.probe("/readyz"), (503, "stuck".into()));
    for path in ["/livez", "/readyz"] {
        let detail = service.admin_json(path)["detail"].to_string();
        let expected = format!("carrier {carrier} has been pinned");
        assert!(detail.contains(&expected), "{detail}");
    }
    let status = service.admin_json("/console/status");
    let pinned_by = &status["carriers"][carrier as usize]["pinned_by"];
    assert!(pinned_by["thread"].is_u64(), "{status}");

    drop(service.child.stdin.take());
    eventually("it is ready again", || service.probe("/readyz").0 == 200);
    service.stop();
}

#[test]
fn readiness_fails_while_every_place_is_taken_by_a_handler_past_its_deadline() {
    for line in ["POST /hold/read", "POST /hold/lock"] {
        let mut service = Process::start(&TWO_PLACES);
        let _first = service.begin(line);
        service.logged("holding");
        std::thread::sleep(PAST_THE_LIMITS);
        assert_probes_pass(&service);

        let _second = service.begin(line);
        eventually("it is stuck", || {
            service.probe("/readyz") == (503, "stuck".into())
        });
        let detail = service.admin_json("/readyz")["detail"].to_string();
        assert!(detail.contains("past its deadline"), "{detail}");
        assert_eq!(service.get("/ping").status(), 503);
        assert_eq!(service.probe("/livez").0, 200);

        drop(service.child.stdin.take());
        eventually("it is ready again", || service.probe("/readyz").0 == 200);
        assert_eq!(service.get("/ping").status(), 200);
        service.stop();
    }
}

#[test]
fn a_server_that_is_full_of_slow_requests_or_event_streams_is_ready() {
    for line in ["GET /slow", "GET /events"] {
        let service = Process::start(&TWO_PLACES);
        let _requests = [service.begin(line), service.begin(line)];
        eventually("both have been accepted", || {
            service.metric("http_server_connections_accepted_total") == 2.0
        });
        std::thread::sleep(PAST_THE_LIMITS);
        assert_eq!(service.metric("http_server_connections"), 2.0);
        assert_probes_pass(&service);
    }
}

#[test]
fn with_every_carrier_stuck_the_admin_port_answers_and_says_so() {
    let mut service = Process::start(&NO_SPARES);
    let request = service.begin("POST /stick");
    eventually("every carrier is stuck", || {
        (0..2).all(|index| {
            let series = format!("selvage_carrier_pinned_seconds{{carrier=\"{index}\"}}");
            service.metric(&series) >= 0.5
        })
    });
    assert_eq!(service.probe("/livez"), (503, "stuck".into()));
    let livez = service.admin_json("/livez");
    assert_eq!([&livez["carriers"], &livez["pinned_carriers"]], [2, 2]);

    let dump = service.admin_json("/threads");
    let carriers = dump["carriers"].as_array().unwrap();
    assert_eq!(carriers.len(), 2);
    for carrier in carriers {
        assert_eq!(carrier["responsive"], false, "{dump}");
        assert!(carrier["pinned_ms"].as_u64() >= Some(500), "{dump}");
    }
    let text = service.admin("/threads?format=text").text().into_owned();
    let pinning = service.admin_json("/console/status")["pinning"].to_string();
    for report in [dump["groups"].to_string(), text, pinning] {
        assert!(report.contains("blocker"), "{report}");
    }
    assert_eq!(service.probe("/readyz"), (503, "stuck".into()));
    assert_eq!(service.metric("selvage_hand_offs_total"), 0.0);
    assert!(service.metric("selvage_pinnings_total") >= 2.0);

    drop(service.child.stdin.take());
    assert!(rest(request).starts_with("HTTP/1.1 204"));
    eventually("it is live again", || {
        service.probe("/livez") == (200, "live".into())
    });
    service.stop();
}

#[test]
fn readiness_follows_the_checks() {
    let mut service = Process::start(&[]);
    let set = |service: &Process, healthy: bool| {
        let request = service.request(Method::PUT, "/healthy").json(&healthy);
        assert_eq!(request.send().unwrap().status(), 204);
    };
    let ready = json!({"status": "ready", "checks": {"disk": {"ok": true}}});
    assert_eq!(service.admin_json("/readyz"), ready);

    set(&service, false);
    assert_eq!(service.logged("check failed")["check"], "disk");
    let reply = service.admin("/readyz");
    let failing = json!({"status": "failing", "checks": {"disk": {"ok": false, "error": "the disk is full"}}});
    assert_eq!(reply.status(), 503);
    assert_eq!(reply.json::<Value>().unwrap(), failing);
    assert_eq!(service.probe("/livez").0, 200);

    set(&service, true);
    service.logged("check passed");
    assert_eq!(service.probe("/readyz").0, 200);
}

#[test]
fn metrics_count_by_route_pattern_and_clients_cannot_add_series() {
    let service = Process::start(&[]);
    let routed = ["/ping", "/ping", "/forks/a", "/forks/b", "/forks/c"];
    for path in [&routed[..], &["/nowhere/1", "/nowhere/2", "/panic"]].concat() {
        service.get(path);
    }
    rest(service.begin("BREW /pot"));
    let requests = |method, route, status| {
        service.metric(&format!(r#"http_server_request_duration_seconds_count{{method="{method}",route="{route}",status="{status}"}}"#))
    };
    assert_eq!(requests("GET", "/ping", 200), 2.0);
    assert_eq!(requests("GET", "/forks/{text}", 200), 3.0);
    assert_eq!(requests("GET", "unmatched", 404), 2.0);
    assert_eq!(requests("GET", "/panic", 500), 1.0);
    assert_eq!(requests("OTHER", "unmatched", 404), 1.0);
    let forks = r#"http_server_request_duration_seconds_sum{method="GET",route="/forks/{text}",status="200"}"#;
    assert!(service.metric(forks) >= 0.006);

    let waiting = r#"selvage_pool_waiting{pool="printers"}"#;
    assert_eq!(service.metric(waiting), 7.0);
    assert_eq!(service.metric(r#"pings_total{from="a \"friend\""}"#), 2.0);
    assert_eq!(service.metric("temperature"), -1.5);
    assert_eq!(service.metric("weight_bucket{le=\"10.0\"}"), 1.0);
    assert!(service.metric("selvage_threads") >= 3.0);
    assert!(service.metric("selvage_carrier_switches_total{carrier=\"0\"}") >= 1.0);
    let page = service.admin("/metrics").text().into_owned();
    assert!(
        page.contains("# HELP pings Pings \\\\ so\\nfar\n"),
        "{page}"
    );
    assert!(page.ends_with("# EOF\n"), "{page}");

    let routes = until("the console has sampled them all", || {
        let routes = service.admin_json("/console/status")["routes"].take();
        Some(routes).filter(|routes| routes.as_array().unwrap().len() == 5)
    });
    assert_eq!(routes[0]["route"], "/forks/{text}");
    assert_eq!(routes[0]["total"], 3);
}

#[test]
fn on_loopback_a_foreign_host_gets_the_probes_and_nothing_else() {
    let service = Process::start(&[]);
    let status = |path: &str, host: &str| {
        let request = head(&format!("GET {path}"), host);
        rest(send(service.admin, &request))[9..12].to_owned()
    };
    for path in ["/", "/threads", "/metrics", "/console/status"] {
        assert_eq!(status(path, "localhost.example:9090"), "421", "{path}");
    }
    for host in ["LOCALHOST", "localhost:1", "127.0.0.1:9090", "[::1]:9090"] {
        assert_eq!(status("/", host), "200", "{host}");
    }
    assert_eq!(status("/livez", "shop.example"), "200");
    assert_eq!(service.get("/metrics").status(), 404);
}
