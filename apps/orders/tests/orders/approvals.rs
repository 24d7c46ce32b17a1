//! Approval checks: forked together, and leaving nothing behind when one says no.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use selvage::{
    http::{Response, StatusCode},
    sync::Mutex,
};
use serde_json::{Value, json};

use crate::{
    mocks::{Mock, Provider, status, wait_for},
    site::{Site, at_once, eventually, mug, order, paid},
};

on_both_engines!(a_failed_check_leaves_nothing_behind);

const CHECKS: [&str; 3] = ["address", "credit", "fraud"];

fn configure(site: &Site, mock: &Mock, extra: &str) {
    for name in CHECKS {
        let url = format!("{}/{name}", mock.url);
        site.configure(&format!("[approvals.{name}]\nurl = '{url}'\n{extra}"));
    }
}

#[derive(Default)]
struct Progress {
    arrived: AtomicUsize,
    approved: AtomicUsize,
    hung_up: AtomicUsize,
}

/// The customer's name scripts the checks: which one fails, with what status, and after how many approvals.
fn a_failed_check_leaves_nothing_behind(site: Site) {
    let progress = Arc::new(Mutex::new(HashMap::<_, Arc<Progress>>::new()));
    let seen = progress.clone();
    let mock = Mock::start(move |request| {
        let body: Value = request.json()?;
        let script = body["customer"].as_str().unwrap();
        let [culprit, code, approvals_first] = script.split(' ').collect::<Vec<_>>()[..] else {
            return Ok(status(204));
        };
        let progress = seen.lock().entry(script.to_owned()).or_default().clone();
        progress.arrived.fetch_add(1, SeqCst);
        // Only checks that run at the same time get past this.
        wait_for(|| progress.arrived.load(SeqCst) == 3)?;
        let approvals_first: usize = approvals_first.parse()?;
        if request.path().ends_with(culprit) {
            wait_for(|| progress.approved.load(SeqCst) >= approvals_first)?;
            let code = StatusCode::from_bytes(code.as_bytes())?;
            return Ok(Response::json(&json!({"reason": "no"})).with_status(code));
        }
        if progress.approved.fetch_add(1, SeqCst) >= approvals_first {
            wait_for(|| false).unwrap_err();
            progress.hung_up.fetch_add(1, SeqCst);
        }
        Ok(status(200))
    });
    let provider = Provider::start();
    configure(&site, &mock, "timeout = '1h'");
    site.configure(&provider.settings(""));
    let api = site.serve_mugs(10);

    let mut stragglers = 0;
    for culprit in CHECKS {
        for approvals in 0..=2 {
            for (code, answer, kind) in
                [(403, 422, "not-approved"), (500, 503, "check-unavailable")]
            {
                let request = order(&format!("{culprit} {code} {approvals}"), &[("MUG", 1)]);
                let refused = api.place("key", &paid(request, "pm_ok"));
                assert_eq!(refused.is_problem(answer, kind)["check"], culprit);
                stragglers += 2 - approvals;
            }
        }
    }
    eventually("every unfinished check is cancelled", || {
        // One that was cancelled at the barrier has not been counted as approving.
        let count = |p: &Arc<Progress>| p.hung_up.load(SeqCst) + 2 - p.approved.load(SeqCst);
        progress.lock().values().map(count).sum::<usize>() == stragglers
    });
    for table in ["orders", "order_keys", "events", "payments"] {
        assert_eq!(site.count(table), 0, "{table}");
    }
    assert_eq!((api.available("MUG"), provider.calls()), (10, 0));
    api.buy("key").is(201);
}

#[test]
fn checks_get_the_request_id_and_caller_and_a_replay_skips_them() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let mock = Mock::start(move |request| {
        let body: Value = request.json()?;
        let headers = ["x-request-id", "x-caller"].map(|name| request.header(name));
        seen.lock().push(json!([headers, body]));
        Ok(status(if body["customer"] == "ada" { 200 } else { 422 }))
    });
    let site = Site::sqlite();
    configure(&site, &mock, "timeout = '1m'");
    site.add_key("till", "0123456789abcdef", "admin");
    let replica = site.serve();
    let api = replica.with_bearer("0123456789abcdef");
    api.stock("MUG", 250, 10);

    let placed = api.place("key", &mug());
    placed.is(201);
    assert!(api.place("key", &mug()).replayed());
    let call = json!([[placed.header("x-request-id").unwrap(), "till"], mug()]);
    assert_eq!(*calls.lock(), vec![call; 3]);

    let refused = api.place("other", &order("eve", &[("MUG", 1)]));
    let request_id = refused.header("x-request-id").unwrap();
    let marks = ["order refused", "till", request_id];
    eventually("the forked check's log line names both", || {
        (replica.log().lines()).any(|line| marks.iter().all(|mark| line.contains(mark)))
    });
}

#[test]
fn a_silent_check_is_limited_and_ends_with_the_request() {
    let calls = Arc::new(AtomicUsize::new(0));
    let seen = calls.clone();
    let mock = Mock::start(move |_| {
        seen.fetch_add(1, SeqCst);
        wait_for(|| false).map(|()| status(200))
    });
    let site = Site::sqlite();
    configure(&site, &mock, "timeout = '1h'\nconcurrency = 2");

    // Two buyers fill all three checks, and the rest are refused without a call.
    let patient = site.serve_with("ORDERS_HTTP_REQUEST_TIMEOUT", "1h");
    for (buyers, key) in [(1, "a"), (2, "b")] {
        let client = (*patient).clone();
        std::thread::spawn(move || client.try_place(key, &mug()).is_ok());
        eventually("its checks are called", || calls.load(SeqCst) == 3 * buyers);
    }
    for answer in at_once(20, |n| patient.place(&n.to_string(), &mug())) {
        answer.is_problem(503, "check-unavailable");
    }
    assert_eq!(calls.load(SeqCst), 6);

    let hasty = site.serve_with("ORDERS_HTTP_REQUEST_TIMEOUT", "1s");
    hasty.place("late", &mug()).is(503);
}
