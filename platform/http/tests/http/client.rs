//! The client, against our server and against scripted ones.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use selvage_http::{Client, ClientError, Event, Reply, Response, StatusCode, TraceParent};
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::{run, thread, time};

use crate::support::{
    BRIEF, HOUR, TIMEOUT, basics, eventually, listen, patient, read_request, serving, socket, text,
};

#[test]
fn a_connection_is_reused_until_the_server_closes_it() {
    serving(patient(), basics(), |running| {
        let client = Client::new();
        let port = || text(client.get(running.url("/port")));
        assert_eq!(port(), run(|| Ok(port())).unwrap());
    });
    serving(patient().idle_timeout(BRIEF), basics(), |running| {
        let client = Client::new();
        for _ in 0..2 {
            assert_eq!(text(client.post(running.url("/echo")).body("a")), "a");
            eventually(|| running.server.stats().connections == 0);
        }
    });
}

#[test]
fn threads_share_the_pool_without_mixing_replies() {
    serving(patient(), basics(), |running| {
        let (client, url) = (&Client::new(), &running.url("/echo"));
        let call = |caller: usize| {
            for turn in 0..10 {
                let reply = client.post(url).json(&[caller, turn]).send().unwrap();
                assert_eq!(reply.json::<[usize; 2]>().unwrap(), [caller, turn]);
            }
        };
        let spawn_all = || {
            thread::scope(|scope| {
                (0..32).try_for_each(|caller| scope.spawn(move || call(caller)).map(drop))
            })
        };
        run(|| Ok(spawn_all()?)).unwrap();
        assert!(running.server.stats().accepted <= 32);
    });
}

#[test]
fn large_bodies_cross_intact_and_the_limit_holds() {
    let body: Vec<u8> = (0..900_000u32).map(|n| (n % 251) as u8).collect();
    serving(patient(), basics(), |running| {
        let url = running.url("/echo");
        let client = Client::builder().max_body(body.len()).build();
        assert!(client.post(&url).body(&*body).send().unwrap().body() == body);
        assert!(client.post(&url).body_reader(&*body).send().unwrap().body() == body);
        assert_eq!(client.post(&url).send().unwrap().body(), b"");
        let smaller = Client::builder().max_body(body.len() - 1).build();
        let over = smaller.post(&url).body(&*body).send().unwrap_err();
        assert!(matches!(over, ClientError::TooLarge { .. }), "{over:?}");
    });
}

#[test]
fn a_call_ends_at_its_timeout_the_callers_deadline_or_cancellation() {
    let (token, (arrived, arrivals)) = (Token::new(), mpsc::channel());
    let router = basics().get("/slow", |request| {
        if request.query_string() == "cancel" {
            token.cancel(Reason::Explicit);
        }
        Ok(time::sleep(HOUR).inspect_err(|_| arrived.send(()).unwrap())?)
    });
    serving(patient(), router, |running| {
        let client = Client::builder().timeout(HOUR).build();
        let (home, url) = (running.url("/"), running.url("/slow"));
        let reason = |result| match result {
            Err(ClientError::Cancelled(cancelled)) => cancelled.reason(),
            other => panic!("{other:?}"),
        };
        run(|| {
            let cancelled = token.run(|| client.get(format!("{url}?cancel")).send());
            assert_eq!(reason(cancelled), Reason::Explicit);
            let late = cancel::with_timeout(BRIEF, || client.get(&url).send());
            assert_eq!(reason(late), Reason::Deadline);
            let timed_out = client.get(&url).timeout(BRIEF).send();
            assert!(matches!(timed_out, Err(ClientError::TimedOut)));
            assert_eq!(client.get(home).send()?.text(), "home");
            Ok(())
        })
        .unwrap();
        // Hanging up carried the cancellation on to the server.
        arrivals.recv_timeout(TIMEOUT).unwrap();
    });
}

#[test]
fn a_streamed_reply_arrives_as_it_is_made() {
    let router = basics().get("/events", |request| {
        request.events(|events| {
            events.send(Event::new("first"))?;
            Ok(time::sleep(HOUR)?)
        })
    });
    serving(patient(), router, |running| {
        let mut reply = Client::new().get(running.url("/events")).stream().unwrap();
        let mut event = [0; 13];
        reply.read_exact(&mut event).unwrap();
        assert_eq!(&event, b"data: first\n\n");
        let error = cancel::with_timeout(BRIEF, || reply.read(&mut event)).unwrap_err();
        assert!(cancel::Cancelled::find(&error).is_some(), "{error:?}");
    });
}

#[test]
fn trace_context_passes_through_a_handler_and_its_forks() {
    let client = Client::new();
    let router = basics()
        .get("/seen", |r| {
            let (parent, state) = (r.header("traceparent"), r.header("tracestate"));
            Ok(format!("{parent:?} {state:?}"))
        })
        .get("/hop", |request| {
            let call = client.get(format!("http://{}/seen", request.host()));
            thread::scope(|scope| Ok(scope.spawn(|| text(call))?.join()?))
        });
    serving(patient(), router, |running| {
        let hop = |parent: &str| {
            let call = client.get(running.url("/hop")).header("tracestate", "a=1");
            text(
                call.header("traceparent", parent)
                    .header("tracestate", "b=2"),
            )
        };
        let parent = TraceParent::new(u128::MAX - 1, 7, true).to_string();
        let passed = format!("Some({parent:?}) Some(\"a=1,b=2\")");
        assert_eq!(hop(&parent), passed);
        assert_eq!(hop(&format!("01{}-future", &parent[2..])), passed);
        for invalid in [
            parent.to_uppercase(),
            format!("{parent}-"),
            format!("ff{}", &parent[2..]),
            TraceParent::new(0, 7, true).to_string(),
            TraceParent::new(7, 0, true).to_string(),
        ] {
            assert_eq!(hop(&invalid), "None None", "{invalid}");
        }
    });
}

#[test]
fn redirects_are_followed_only_when_asked() {
    let router = basics().get("/old", |_| {
        Ok(Response::new(StatusCode::FOUND).with_header("location", "/"))
    });
    serving(patient(), router, |running| {
        let url = format!("http://localhost:{}/old", running.address.port());
        assert_eq!(Client::new().get(&url).send().unwrap().status(), 302);
        let following = Client::builder().max_redirects(1).build();
        assert_eq!(text(following.get(&url)), "home");
    });
}

#[test]
fn what_cannot_be_sent_says_so() {
    // Bound and not listening: the port is ours, and it refuses.
    let closed = socket();
    rustix::net::bind(&closed, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = SocketAddr::try_from(rustix::net::getsockname(&closed).unwrap()).unwrap();

    let (client, url) = (Client::new(), format!("http://{address}/"));
    for call in [
        client.get(""),
        client.get("/path"),
        client.get(format!("ftp://{address}/")),
        client.get(format!("http://{address}99999/")),
        client.get(format!("{url}a b")),
        client.get(&url).header("x", "a\r\nb: c"),
        client.get(&url).query(&[[1]]),
    ] {
        assert!(matches!(call.send(), Err(ClientError::Invalid(_))));
    }
    let refused = client.get(&url).send();
    assert!(
        matches!(refused, Err(ClientError::Connect(error)) if error.kind() == ErrorKind::ConnectionRefused)
    );
}

/// Calls a server that writes `reply` and closes.
fn scripted(reply: &str) -> Result<Reply, ClientError> {
    let (listener, url) = listen();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (socket, _) = listener.accept().unwrap();
            read_request(&socket);
            // The client may hang up on a bad reply before it has all been written.
            let _ = (&socket).write_all(reply.as_bytes());
        });
        Client::new().get(url).timeout(Duration::MAX).send()
    })
}

#[test]
fn a_broken_reply_is_an_error_and_an_unusual_one_is_not() {
    for broken in [
        "",
        "SSH-2.0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-",
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nabc",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n",
        &format!("HTTP/1.1 200 OK\r\nX: {}\r\n\r\n", "a".repeat(100_000)),
    ] {
        let error = scripted(broken).expect_err(broken);
        assert!(matches!(error, ClientError::Io(_)), "{broken:.60}: {error}");
    }
    for unusual in [
        "HTTP/1.0 200 OK\r\n\r\nabc",
        "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc",
    ] {
        assert_eq!(scripted(unusual).unwrap().text(), "abc");
    }
}

#[test]
fn interim_replies_have_a_limit() {
    let (listener, url) = listen();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept()?;
        // Paced, so that no one read finds a buffer full of them.
        for _ in 0..100 {
            socket.write_all("HTTP/1.1 102 Processing\r\n\r\n".repeat(200).as_bytes())?;
            std::thread::sleep(Duration::from_millis(5));
        }
        socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
        std::io::copy(&mut socket, &mut std::io::sink())
    });
    let result = Client::new().get(url).send();
    assert!(matches!(result, Err(ClientError::Io(_))), "{result:?}");
    // The client hangs up while the server writes.
    let _ = server.join().unwrap();
}

#[test]
fn one_reply_can_be_the_body_of_another_call() {
    let router = basics().get("/large", |_| Ok(vec![7; 900_000]));
    serving(patient(), router, |running| {
        let client = Client::new();
        let source = client.get(running.url("/large")).stream().unwrap();
        let call = client.post(running.url("/echo")).body_reader(source);
        assert!(call.send().unwrap().body() == vec![7; 900_000]);
    });
}

#[test]
fn a_body_shorter_than_its_length_fails_at_once() {
    serving(patient(), basics(), |running| {
        let client = Client::builder().timeout(TIMEOUT).build();
        let call = client.post(running.url("/echo")).body_reader(&b"abc"[..]);
        match call.header("content-length", 9).send() {
            Err(ClientError::Io(why)) if why.to_string().contains("Content-Length") => {}
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_reply_that_broke_off_does_not_end_in_order_on_the_next_read() {
    let (listener, url) = listen();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        read_request(&socket);
        socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nabc")
    });
    let mut reply = Client::new().get(url).stream().unwrap();
    server.join().unwrap().unwrap();
    for _ in 0..2 {
        let error = reply.read_to_end(&mut Vec::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }
}
