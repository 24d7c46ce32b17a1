use crate::process::{Process, eventually};

#[test]
fn a_worker_is_restarted_after_an_error_a_panic_and_its_own_timeout_but_not_after_ok() {
    let mut service = Process::start(&[
        ("FLAKY_WORKER", "true"),
        ("RESTART_MIN_DELAY", "20ms"),
        ("RESTART_MAX_DELAY", "1h"),
    ]);
    assert_eq!(service.logged("fourth try")["worker"], "flaky");
    eventually("it has finished", || {
        (service.metric("selvage_worker_running{worker=\"flaky\"}") == 0.0).then_some(())
    });
    assert_eq!(
        service.metric("selvage_worker_failures_total{worker=\"flaky\"}"),
        3.0
    );
    assert_eq!(service.get("/ping").text(), "pong");
    service.stop();

    let failures = service.events("worker failed");
    assert_eq!(failures.len(), 3);
    assert_eq!(failures[0]["error"], "first try: no luck");
    assert_eq!(failures[1]["error"], "panicked: second try");
    for (failure, most) in failures.iter().zip([20, 40, 80]) {
        assert!(
            (most * 3 / 4..=most).contains(&failure["restart_in_ms"].as_u64().unwrap()),
            "{failure}"
        );
    }
    assert_eq!(service.events("fourth try").len(), 1);
}

#[test]
fn a_stop_does_not_wait_for_a_backoff() {
    let mut service = Process::start(&[
        ("FLAKY_WORKER", "true"),
        ("RESTART_MIN_DELAY", "1h"),
        ("RESTART_MAX_DELAY", "1h"),
    ]);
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
