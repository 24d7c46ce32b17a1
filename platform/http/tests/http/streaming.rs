//! Streamed bodies and server-sent events.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::bail;
use selvage_http::{ClientError, Event, Response, Router, TestClient};
use selvage_runtime::time;

use crate::support::{BRIEF, HOUR, basics, patient, serving};

#[test]
fn a_body_streams_both_ways_at_once() {
    serving(patient(), basics(), |running| {
        let mut raw = running.send(
            "POST /relay HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n",
        );
        assert!(raw.until("one\r\n").contains("transfer-encoding: chunked"));
        raw.send("3\r\ntwo\r\n0\r\n\r\n");
        assert_eq!(raw.until("0\r\n\r\n"), "3\r\ntwo\r\n0\r\n\r\n");
        raw.ask("/");
        assert_eq!(raw.answer().body, "home");
    });
}

fn failing<'a>() -> Router<'a> {
    Router::new().get("/{when}", |request| {
        let is_late = request.path() == "/late";
        request.stream(Response::text(""), |body| {
            body.write_all(b"part")?;
            if is_late {
                body.flush()?;
            }
            bail!("broken")
        })
    })
}

#[test]
fn a_failed_stream_never_passes_for_a_whole_one() {
    let client = TestClient::new(failing());
    assert_eq!(client.get("/early").send().unwrap().status(), 500);
    let late = client.get("/late").send();
    assert!(matches!(late, Err(ClientError::Io(_))));

    serving(patient(), failing(), |running| {
        let mut raw = running.send("GET /late HTTP/1.0\r\n\r\n");
        assert_eq!(raw.rest().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_stream_keeps_to_its_length_method_and_version() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().get("/{length}", |request| {
        let head =
            Response::text("ab").with_header("content-length", request.param::<String>("length")?);
        request.stream(head, |body| Ok(body.write_all(b"cd")?))
    }));
    let reply = client.get("/4").send()?;
    assert_eq!(reply.header("content-length"), Some("4"));
    assert_eq!(reply.text(), "abcd");
    assert_eq!(client.get("/3").send()?.status(), 500);
    assert_eq!(client.get("/5").send()?.status(), 500);

    let play = |request| String::from_utf8(client.exchange([request]));
    assert!(play("HEAD /none HTTP/1.1\r\nHost: a\r\n\r\n")?.ends_with(" GMT\r\n\r\n"));
    let old = play("GET /none HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")?;
    assert!(old.contains("connection: close"), "{old:?}");
    assert!(old.ends_with("\r\n\r\nabcd"), "{old:?}");
    Ok(())
}

#[test]
fn an_endless_stream_stops_at_the_deadline() {
    let router = Router::new().get("/", |request| {
        request.stream(Response::text(""), |body| {
            loop {
                body.write_all(&[b'a'; 100])?;
            }
        })
    });
    serving(patient().request_timeout(BRIEF * 5), router, |running| {
        let end = std::io::copy(&mut running.ask("/").0, &mut std::io::sink());
        assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn text_cannot_break_out_of_an_event() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().get("/", |request| {
        request.events(|events| {
            events.send(Event::new("a\r\n\nevent: b\rc").retry(Duration::from_secs(2)))?;
            let refused = events.send(Event::new("a").name("b").id("c\nd"));
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
            Ok(events.comment("x\ndata: y")?)
        })
    }));
    let reply = client.get("/").send()?;
    assert_eq!(reply.header("content-type"), Some("text/event-stream"));
    assert_eq!(
        reply.text(),
        "retry: 2000\ndata: a\ndata: \ndata: event: b\ndata: c\n\n: x\n: data: y\n\n"
    );
    Ok(())
}

#[test]
fn events_outlive_the_deadline_and_end_in_order_at_shutdown() {
    let router = Router::new().get("/", |request| {
        request.events(|events| {
            for tick in 0.. {
                events.send(Event::new(tick))?;
                time::sleep(BRIEF)?;
            }
            Ok(())
        })
    });
    serving(patient().request_timeout(BRIEF), router, |running| {
        let mut raw = running.ask("/");
        raw.until("data: 3\n");
        assert_eq!(running.server.stats().in_flight, 0);
        running.server.shutdown(HOUR);
        assert!(raw.rest().unwrap().ends_with("\r\n0\r\n\r\n"));
    });
}
