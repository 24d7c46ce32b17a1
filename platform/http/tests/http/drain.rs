//! Stopping without losing an answer.

use std::io::Write;
use std::net::TcpStream;

use selvage_http::Server;
use selvage_io::net::TcpListener;
use selvage_runtime::cancel;
use selvage_runtime::sync::Semaphore;

use crate::support::{BRIEF, HOUR, basics, eventually, get, patient, post, serving};

#[test]
fn a_drain_closes_silent_and_idle_connections_and_answers_the_rest() {
    let gate = Semaphore::new(0);
    let router = basics().get("/order", |_| {
        gate.acquire()?.forget();
        Ok("placed")
    });
    serving(patient(), router, |running| {
        let mut suspended = running.ask("/");
        suspended.answer();
        running.await_suspension();
        let silent = running.connect();
        let mut begun = running.send("GET / HTTP/1.1\r\n");
        let mut order = running.ask("/order");
        let mut idle = running.ask("/");
        idle.answer();
        eventually(|| gate.waiting() == 1);

        running.server.shutdown(HOUR);
        for mut raw in [suspended, silent, idle] {
            assert_eq!(raw.rest().unwrap(), "");
        }
        assert!(TcpStream::connect(running.address).is_err());
        assert!(!running.has_stopped());

        gate.add_permits(1);
        begun.send("Host: a\r\n\r\n");
        for (raw, body) in [(&mut order, "placed"), (&mut begun, "home")] {
            let answer = raw.answer();
            assert_eq!((&*answer.body, answer.closes()), (body, true));
        }
        eventually(|| running.has_stopped());
    });
}

#[test]
fn a_client_that_will_not_read_or_finish_cannot_outstay_the_grace() {
    serving(patient(), basics(), |running| {
        let mut deaf = running.ask("/huge");
        deaf.until("\r\n\r\n");
        let mut slow = running.send(post("/echo", 9, ""));
        eventually(|| running.server.stats().in_flight == 1);
        running.server.shutdown(BRIEF);
        assert_eq!(slow.answer().status, 503);
        eventually(|| running.has_stopped());
    });
}

#[test]
fn serving_ends_after_an_early_shutdown_or_with_its_caller() -> anyhow::Result<()> {
    selvage_runtime::run(|| {
        let server = Server::new();
        cancel::with_timeout(BRIEF, || {
            server.serve(TcpListener::bind("127.0.0.1:0")?, &basics())
        })?;

        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let mut queued = selvage_io::net::TcpStream::connect(address)?;
        queued.write_all(get("/").as_bytes())?;
        server.shutdown(HOUR);
        server.serve(listener, &basics())?;
        assert!(std::io::read_to_string(queued)?.ends_with("home"));
        assert!(selvage_io::net::TcpStream::connect(address).is_err());
        Ok(())
    })
}
