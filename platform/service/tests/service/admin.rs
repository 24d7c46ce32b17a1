use selvage_http::{Client, Method};
use serde_json::{Value, json};

use crate::process::{Process, eventually, rest, send};

#[test]
fn with_every_carrier_stuck_the_admin_port_answers_and_says_so() {
    let mut service = Process::start(&[("RUNTIME_STUCK_AFTER", "500ms")]);
    let request =
        service.send("POST /stick HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    let (livez, dump) = eventually("every carrier is stuck", || {
        let livez = Some(service.admin("/livez")).filter(|reply| reply.status() == 503)?;
        Some((
            livez.json::<Value>().unwrap(),
            service.admin("/threads").json::<Value>().unwrap(),
        ))
    });
    assert_eq!(
        (
            &livez["status"],
            &livez["carriers"],
            &livez["pinned_carriers"]
        ),
        (&json!("stuck"), &json!(2), &json!(2))
    );
    assert!(
        livez["detail"]
            .as_str()
            .unwrap()
            .starts_with("every carrier has been pinned")
    );
    let carriers = dump["carriers"].as_array().unwrap();
    assert_eq!(carriers.len(), 2);
    assert!(
        carriers
            .iter()
            .all(|c| c["responsive"] == false && c["pinned_ms"].as_u64() >= Some(500)),
        "{dump}"
    );
    assert!(dump["groups"].to_string().contains("blocker"), "{dump}");
    assert!(
        service
            .admin("/threads?format=text")
            .text()
            .contains("blocker")
    );
    assert_eq!(service.probe("/readyz"), (503, "stuck".into()));
    assert!(service.metric("selvage_carrier_pinned_seconds{carrier=\"1\"}") >= 0.5);
    assert!(service.metric("selvage_pinnings_total") >= 2.0);
    assert!(
        service.admin("/console/status").json::<Value>().unwrap()["pinning"]
            .to_string()
            .contains("blocker")
    );

    drop(service.child.stdin.take());
    assert!(rest(request).starts_with("HTTP/1.1 204"));
    eventually("it is live again", || {
        (service.probe("/livez") == (200, "live".into())).then_some(())
    });
    service.stop();
}

#[test]
fn readiness_follows_the_checks() {
    let mut service = Process::start(&[]);
    let url = service.url("/healthy");
    let set = |healthy: bool| {
        Client::new()
            .put(&url)
            .json(&healthy)
            .send()
            .unwrap()
            .error_for_status()
            .unwrap()
    };
    assert_eq!(
        service.admin("/readyz").json::<Value>().unwrap(),
        json!({"status": "ready", "checks": {"disk": {"ok": true}}})
    );

    set(false);
    assert_eq!(service.logged("check failed")["check"], "disk");
    let reply = service.admin("/readyz");
    let failing = json!({"status": "failing", "checks": {"disk": {"ok": false, "error": "the disk is full"}}});
    assert_eq!(
        (reply.status().as_u16(), reply.json::<Value>().unwrap()),
        (503, failing)
    );
    assert_eq!(service.probe("/livez").0, 200);

    set(true);
    service.logged("check passed");
    assert_eq!(service.probe("/readyz").0, 200);
}

#[test]
fn metrics_count_by_route_pattern_and_clients_cannot_add_series() {
    let service = Process::start(&[]);
    for path in [
        "/ping",
        "/ping",
        "/forks/a",
        "/forks/b",
        "/forks/c",
        "/nowhere/1",
        "/nowhere/2",
        "/panic",
    ] {
        service.get(path);
    }
    Client::new()
        .request(Method::from_bytes(b"BREW").unwrap(), service.url("/pot"))
        .send()
        .unwrap();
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

    assert_eq!(
        service.metric("selvage_pool_waiting{pool=\"printers\"}"),
        7.0
    );
    assert_eq!(service.metric(r#"pings_total{from="a \"friend\""}"#), 2.0);
    assert_eq!(service.metric("temperature"), -1.5);
    assert_eq!(service.metric("weight_bucket{le=\"10.0\"}"), 1.0);
    assert!(service.metric("selvage_threads") >= 3.0);
    assert!(service.metric("selvage_carrier_switches_total{carrier=\"0\"}") >= 1.0);
    let page = service.admin("/metrics").text().into_owned();
    assert!(
        page.contains("# HELP pings Pings \\\\ so\\nfar\n") && page.ends_with("# EOF\n"),
        "{page}"
    );

    let routes = eventually("the console has sampled them all", || {
        let routes = service.admin("/console/status").json::<Value>().unwrap()["routes"].take();
        Some(routes).filter(|routes| routes.as_array().unwrap().len() == 5)
    });
    assert_eq!(
        (&routes[0]["route"], &routes[0]["total"]),
        (&json!("/forks/{text}"), &json!(3))
    );
}

#[test]
fn on_loopback_a_foreign_host_gets_the_probes_and_nothing_else() {
    let service = Process::start(&[]);
    let status = |path: &str, host: &str| {
        rest(send(
            service.admin,
            &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"),
        ))[9..12]
            .to_owned()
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
