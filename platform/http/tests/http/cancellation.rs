//! The three things that cancel a request's whole tree.

use std::net::Shutdown;
use std::sync::mpsc;
use std::time::Duration;

use selvage_http::{Event, Request, Router, TestClient};
use selvage_runtime::cancel::Reason;
use selvage_runtime::{testing, thread, time};

use crate::support::{BRIEF, HOUR, PATIENCE, eventually, patient, serving, threads};

/// Forks a grandchild that sleeps, and reports why it woke.
fn tree(woke: &mpsc::Sender<Reason>) -> anyhow::Result<()> {
    let grandchild = || time::sleep(HOUR).inspect_err(|why| woke.send(why.reason()).unwrap());
    let child = || thread::scope(|scope| anyhow::Ok(scope.spawn(grandchild)?.join()??));
    thread::scope(|scope| scope.spawn(child)?.join()?)
}

/// Serves a tree at `/`, and tells `test` when it has started and why it woke.
fn with_tree(
    builder: selvage_http::ServerBuilder,
    test: impl FnOnce(&crate::support::Running, &dyn Fn(), &dyn Fn() -> Reason),
) {
    let (woke, reasons) = mpsc::channel();
    let router = Router::new()
        .get("/", |_| tree(&woke))
        .get("/events", |request: &mut Request| {
            request.events(|events| {
                events.send(Event::new("first"))?;
                tree(&woke)
            })
        })
        .get("/threads", threads);
    serving(builder, router, |running| {
        // Three for the server and this question, and three for the tree.
        let started = || eventually(|| running.ask("/threads").answer().body == "6");
        test(running, &started, &|| {
            reasons.recv_timeout(PATIENCE).unwrap()
        });
    });
}

#[test]
fn the_deadline_cancels_the_tree() {
    let (woke, reasons) = mpsc::channel();
    let router = Router::new()
        .get("/", |_| tree(&woke))
        .get("/brief", |_| tree(&woke))
        .route_timeout(Duration::from_secs(2));
    let client = TestClient::new(router);
    testing::run(|| {
        for (path, seconds) in [("/", 30), ("/brief", 2)] {
            let start = time::now();
            let reply = client.get(path).send()?;
            assert_eq!((time::now() - start).as_secs(), seconds);
            assert_eq!(
                (reply.status().as_u16(), reply.header("retry-after")),
                (503, Some("1"))
            );
            assert!(reply.text().contains("deadline-exceeded"));
        }
        Ok(())
    })
    .unwrap();
    assert_eq!(
        reasons.try_iter().collect::<Vec<_>>(),
        [Reason::Deadline; 2]
    );
}

#[test]
fn shutdown_cancels_the_tree_once_the_grace_is_over() {
    with_tree(patient(), |running, started, reason| {
        let mut raw = running.ask("/");
        started();
        running.server.shutdown(HOUR);
        running.server.shutdown(BRIEF);
        assert_eq!(reason(), Reason::Shutdown);
        let answer = raw.answer();
        assert!(answer.status == 503 && answer.closes() && answer.body.contains("shutting-down"));
    });
}

#[test]
fn a_client_that_leaves_cancels_the_tree() {
    with_tree(patient(), |running, started, reason| {
        for path in ["/", "/events"] {
            let mut raw = running.connect();
            // The watch must outlast a suspension.
            running.await_suspension();
            raw.ask(path);
            started();
            drop(raw);
            assert_eq!(reason(), Reason::Explicit);
        }
    });
}

#[test]
fn a_half_close_cancels_after_the_grace() {
    with_tree(patient(), |running, started, reason| {
        let mut raw = running.ask("/");
        started();
        raw.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!((reason(), raw.answer().status), (Reason::Explicit, 499));
    });
}

#[test]
fn a_reset_needs_no_grace() {
    with_tree(
        patient().half_close_grace(Duration::MAX),
        |running, started, reason| {
            let raw = running.ask("/");
            started();
            rustix::net::sockopt::set_socket_linger(raw.0.get_ref(), Some(Duration::ZERO)).unwrap();
            drop(raw);
            assert_eq!(reason(), Reason::Explicit);
        },
    );
}
