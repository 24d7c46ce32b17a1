use selvage_http::Method;
use serde_json::{Value, json};

use crate::process::{Process, eventually, head, rest, send, until};

#[test]
fn with_every_carrier_stuck_the_admin_port_answers_and_says_so() {
    let mut service = Process::start(&[("RUNTIME_STUCK_AFTER", "500ms")]);
    let request = service.begin("POST /stick");
    let livez: Value = until("every carrier is stuck", || {
        let reply = service.admin("/livez");
        (reply.status() == 503).then(|| reply.json().unwrap())
    });
    assert_eq!(livez["status"], "stuck");
    assert_eq!([&livez["carriers"], &livez["pinned_carriers"]], [2, 2]);
    let detail = livez["detail"].as_str().unwrap();
    assert!(detail.starts_with("every carrier has been pinned"));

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
    assert!(service.metric("selvage_carrier_pinned_seconds{carrier=\"1\"}") >= 0.5);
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
