//! Handlers that compute, offered more than they can do, and clients that leave.

use std::net::Shutdown;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use selvage_http::{Router, TestClient};
use selvage_runtime::lowlevel::OsThread;
use selvage_runtime::overload::Admission;
use selvage_runtime::time;

use crate::support::{HOUR, Raw, basics, eventually, patient, serving};

fn compute(length: Duration) {
    let until = OsThread::current().processor_time() + length;
    while OsThread::current().processor_time() < until {}
}

/// Computes for `length`, until `is_quick` is set, and counts its starts.
fn computing<'a>(
    length: Duration,
    is_quick: &'a AtomicBool,
    starts: &'a AtomicUsize,
) -> Router<'a> {
    basics().get("/compute", move |_| {
        starts.fetch_add(1, Relaxed);
        if !is_quick.load(Relaxed) {
            compute(length);
        }
        Ok(())
    })
}

#[test]
fn a_growing_queue_for_the_processors_is_shed() {
    let (is_quick, starts) = Default::default();
    let router = computing(Duration::from_millis(100), &is_quick, &starts);
    serving(patient(), router, |running| {
        assert_eq!(running.ask("/compute").answer().status, 204);
        let mut clients = Vec::new();
        // Enough for twice as many processors as this machine has.
        let each_time = std::thread::available_parallelism()
            .unwrap()
            .get()
            .div_ceil(4);
        eventually(|| {
            clients.extend((0..each_time).map(|_| running.ask("/compute")));
            running.server.stats().shed > 0
        });
        is_quick.store(true, Relaxed);

        let answers = clients.iter_mut().map(Raw::answer);
        let (served, shed): (Vec<_>, Vec<_>) = answers.partition(|answer| answer.status == 204);
        for answer in &shed {
            assert!(answer.status == 503 && answer.head.contains("retry-after: 1"));
            assert!(answer.body.contains("overloaded") && !answer.closes());
        }
        assert_eq!(shed.len() as u64, running.server.stats().shed);
        assert_eq!(served.len() + 1, starts.load(Relaxed));
    });
}

#[test]
fn a_burst_of_computations_is_served_whole() {
    for micros in [200, 5000] {
        let (is_quick, starts) = Default::default();
        let router = computing(Duration::from_micros(micros), &is_quick, &starts);
        serving(patient(), router, |running| {
            let mut clients: Vec<_> = (0..200).map(|_| running.connect()).collect();
            for _ in 0..2 {
                clients.iter_mut().for_each(|raw| raw.ask("/compute"));
                assert!(clients.iter_mut().all(|raw| raw.answer().status == 204));
            }
        });
    }
}

#[test]
fn no_handler_starts_for_a_client_that_left_the_queue() {
    let (is_held, starts) = (AtomicBool::new(false), AtomicUsize::new(0));
    let router = Router::new().get("/", |_| {
        starts.fetch_add(1, Relaxed);
        compute(Duration::from_millis(5));
        while is_held.load(Relaxed) {
            std::hint::spin_loop();
        }
        Ok(())
    });
    serving(
        patient().half_close_grace(Duration::ZERO),
        router,
        |running| {
            assert_eq!(running.ask("/").answer().status, 204);
            is_held.store(true, Relaxed);
            let count = 100 + 4 * std::thread::available_parallelism().unwrap().get();
            let mut clients: Vec<_> = (0..count).map(|_| running.ask("/")).collect();
            eventually(|| running.server.stats().in_flight == count);
            for raw in &clients {
                raw.0.get_ref().shutdown(Shutdown::Write).unwrap();
            }
            eventually(|| running.server.stats().in_flight < starts.load(Relaxed));
            is_held.store(false, Relaxed);

            let answers = clients.iter_mut().map(Raw::answer);
            let dropped = answers.filter(|answer| answer.status == 499).count();
            assert!(dropped > 0);
            assert_eq!(starts.load(Relaxed), 1 + count - dropped);
        },
    );
}

#[test]
fn a_client_that_gives_up_gets_no_second_grace() {
    let grace = Duration::from_secs(4);
    let builder = patient().half_close_grace(grace).request_timeout(2 * grace);
    let router = Router::new().get("/", |_| Ok(time::sleep(HOUR)?));
    serving(builder, router, |running| {
        let mut raw = running.ask("/");
        eventually(|| running.server.stats().in_flight == 1);
        std::thread::sleep(grace);
        raw.0.get_ref().shutdown(Shutdown::Write).unwrap();
        // Counted from the close, the grace would outlast the deadline.
        assert_eq!(raw.answer().status, 499);
    });
}

#[test]
fn a_call_that_may_change_something_protects_its_request() -> anyhow::Result<()> {
    let (client, request) = (TestClient::new(basics()), Admission::new());
    request.run(|| client.get("/").send())?;
    assert!(!request.is_protected());
    request.run(|| client.post("/echo").send())?;
    assert!(request.is_protected());
    Ok(())
}
