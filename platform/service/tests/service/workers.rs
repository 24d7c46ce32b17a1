use crate::process::{Process, eventually};

fn flaky(min_delay: &str) -> Process {
    Process::start(&[
        ("FLAKY_WORKER", "true"),
        ("RESTART_MIN_DELAY", min_delay),
        ("RESTART_MAX_DELAY", "1h"),
    ])
}

#[test]
fn a_worker_is_restarted_after_an_error_a_panic_and_its_own_timeout_but_not_after_ok() {
    let mut service = flaky("20ms");
    assert_eq!(service.logged("fourth try")["worker"], "flaky");
    let metric = |name| service.metric(&format!(r#"selvage_worker_{name}{{worker="flaky"}}"#));
    eventually("it has finished", || metric("running") == 0.0);
    assert_eq!(metric("failures_total"), 3.0);
    assert_eq!(service.get("/ping").text(), "pong");
    service.stop();

    let failures = service.events("worker failed");
    assert_eq!(failures.len(), 3);
    assert_eq!(failures[0]["error"], "first try: no luck");
    assert_eq!(failures[1]["error"], "panicked: second try");
    for (failure, most) in failures.iter().zip([20, 40, 80]) {
        let delay = failure["restart_in_ms"].as_u64().unwrap();
        assert!((most * 3 / 4..=most).contains(&delay), "{failure}");
    }
    assert_eq!(service.events("fourth try").len(), 1);
}

#[test]
fn a_stop_does_not_wait_for_a_backoff() {
    let mut service = flaky("1h");
    service.logged("worker failed");
    service.stop();
    assert_eq!(service.events("worker failed").len(), 1);
}

#[test]
fn a_stop_that_ends_a_workers_loop_over_a_channel_is_clean() {
    let mut service = Process::start(&[("QUEUE_WORKER", "true")]);
    service.logged("reading the queue");
    service.stop();
    assert!(service.events("worker failed").is_empty());
}
