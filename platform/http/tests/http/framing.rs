//! RFC 9112, case by case.

use std::net::Shutdown;

use selvage_http::{Response, Router, Server, StatusCode, TestClient};

use crate::support::{Answer, HOUR, basics, field, patient, post, serving};

const NEXT: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const CHUNKED: &str = "POST /echo HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";

fn play(input: &str) -> Vec<Answer> {
    Answer::all(&TestClient::new(basics()).exchange([input]))
}

/// A GET with these header lines.
fn with_fields(fields: &str) -> String {
    format!("GET / HTTP/1.1\r\n{fields}\r\n\r\n")
}

/// The request is refused, and the one behind it is never taken for a request.
#[track_caller]
fn assert_refused(request: &str, status: u16) {
    let answers = play(&format!("{request}{NEXT}"));
    let [answer] = &answers[..] else {
        panic!("{request:?} got {answers:?}")
    };
    assert_eq!(answer.status, status, "{request:?} got {answer:?}");
    assert!(answer.closes(), "{answer:?}");
    assert!(answer.head.contains("application/problem+json"));
}

#[test]
fn ambiguous_lengths_are_refused() {
    for fields in [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: 5\r\ncontent-length: 5",
        "Content-Length: 5, 5",
        "Content-Length: +5",
        "Content-Length: -5",
        "Content-Length: 0x5",
        "Content-Length:",
        "Content-Length: 18446744073709551616",
        "Content-Length : 5",
        "Transfer-Encoding: identity",
        "Transfer-Encoding: chunked, gzip",
        "Transfer-Encoding: chunked, chunked",
        "Transfer-Encoding: ,chunked",
        "Transfer-Encoding: xchunked",
        "Transfer-Encoding:",
        "Transfer-Encoding: \x0bchunked",
        "Transfer-Encoding:\r\n chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "X: a\nContent-Length: 5",
        "X: a\rContent-Length: 5",
        "X: a\0",
        ": empty",
    ] {
        let request = format!("POST /echo HTTP/1.1\r\nHost: a\r\n{fields}\r\n\r\n0\r\n\r\n");
        assert_refused(&request, 400);
    }
    let old = "POST /echo HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    assert_refused(old, 400);
    assert_refused(&CHUNKED.replace("chunked", "gzip, chunked"), 501);
}

#[test]
fn ambiguous_hosts_are_refused() {
    assert_refused("GET / HTTP/1.1\r\n\r\n", 400);
    for host in [
        "a\r\nHost: a",
        "",
        "a b",
        "a,b",
        "u@a",
        "a/b",
        "a:x",
        "a:1:2",
        "[::1",
        "[a]",
        ":80",
        "é",
    ] {
        assert_refused(&with_fields(&format!("Host: {host}")), 400);
    }
    for host in [
        "a",
        "A.example.",
        "a:80",
        "a:",
        "127.0.0.1:8080",
        "[::1]",
        "[::1]:80",
        "my_host",
    ] {
        let answers = play(&with_fields(&format!("Host: {host}")));
        assert_eq!(answers[0].status, 200, "{host}");
    }
}

#[test]
fn bad_request_lines_are_refused() {
    for (line, status) in [
        ("GET  / HTTP/1.1", 400),
        (" GET / HTTP/1.1", 400),
        ("\nGET / HTTP/1.1", 400),
        ("GET / HTTP/1.1 ", 400),
        ("GET /a b HTTP/1.1", 400),
        ("GET /", 400),
        ("GET a HTTP/1.1", 400),
        ("GET * HTTP/1.1", 400),
        ("GET /#a HTTP/1.1", 400),
        ("GET /%zz HTTP/1.1", 400),
        ("GET /%4 HTTP/1.1", 400),
        ("GET ftp://a/ HTTP/1.1", 400),
        ("GET http://u@a/ HTTP/1.1", 400),
        ("GET / http/1.1", 400),
        ("\x16\x03\x01", 400),
        ("GET / HTTP/2.0", 505),
        ("CONNECT a:443 HTTP/1.1", 501),
        ("GET / HTTP/1.1\r\nExpect: magic", 417),
    ] {
        assert_refused(&format!("{line}\r\nHost: a\r\n\r\n"), status);
    }
    assert_refused("GET / HTTP/1.1\nHost: a\n\n", 400);
}

#[test]
fn bad_chunks_are_refused() {
    let long_extension = format!("1;{}\r\na\r\n0\r\n\r\n", "x".repeat(20_000));
    let many_trailers = format!("0\r\n{}\r\n", "a: b\r\n".repeat(10_000));
    for body in [
        "\r\n",
        "g\r\n",
        "-1\r\n",
        "0x1\r\na\r\n0\r\n\r\n",
        " 1\r\na\r\n0\r\n\r\n",
        "1 \r\na\r\n0\r\n\r\n",
        "1\na\r\n0\r\n\r\n",
        "1;a\nb\r\na\r\n0\r\n\r\n",
        "1\r\nab\r\n0\r\n\r\n",
        "1\r\na\n0\r\n\r\n",
        "10000000000000001\r\na\r\n0\r\n\r\n",
        "0\r\n\n",
        "0\r\n folded\r\n\r\n",
        "0\r\n",
        &long_extension,
        &many_trailers,
    ] {
        assert_refused(&format!("{CHUNKED}{body}"), 400);
    }
    assert_refused(&format!("{CHUNKED}ffffffffffffffff\r\n"), 413);
}

#[test]
fn long_heads_are_refused() {
    let long = "a".repeat(40_000);
    assert_refused(&format!("GET /{long} HTTP/1.1\r\nHost: a\r\n\r\n"), 414);
    assert_refused(&with_fields(&format!("Host: a\r\nX: {long}")), 431);
    let many = "\r\nX: a".repeat(100);
    assert_refused(&with_fields(&format!("Host: a{many}")), 431);

    for (limit, status) in [(NEXT.len(), 200), (NEXT.len() - 1, 431)] {
        let client = TestClient::with_server(Server::builder().max_head(limit).build(), basics());
        assert_eq!(Answer::all(&client.exchange([NEXT]))[0].status, status);
    }
}

#[test]
fn empty_lines_count_towards_the_head_that_follows() {
    assert_refused(&"\r\n".repeat(20_000), 431);
    let request = format!("\r\n\r\n{NEXT}");
    for (limit, statuses) in [(request.len(), &[200; 3][..]), (request.len() - 1, &[431])] {
        let client = TestClient::with_server(Server::builder().max_head(limit).build(), basics());
        let output = client.exchange(request.repeat(3).as_bytes().chunks(1));
        assert_eq!(Answer::statuses(&output), statuses);
    }
}

#[test]
fn a_request_that_ends_early_is_not_acted_on() {
    for request in [
        "GET / HTTP/1.1\r\nHost: a\r\n",
        "POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\nabc",
        &format!("{CHUNKED}3\r\nabc\r\n"),
    ] {
        assert_eq!(play(request)[0].status, 400);
    }
}

#[test]
fn an_unread_body_is_never_taken_for_a_request() {
    let len = NEXT.len();
    for framed in [
        format!("Content-Length: {len}\r\n\r\n{NEXT}"),
        format!("Transfer-Encoding: chunked\r\n\r\n{len:x}\r\n{NEXT}\r\n0\r\n\r\n"),
    ] {
        for (path, status) in [("/ignore", 200), ("/missing", 404), ("/", 405)] {
            let input = format!("POST {path} HTTP/1.1\r\nHost: a\r\n{framed}{NEXT}");
            let output = TestClient::new(basics()).exchange([input]);
            assert_eq!(Answer::statuses(&output), [status, 200]);
        }
    }
}

#[test]
fn persistence_follows_the_version_and_the_connection_header() {
    for (version, line, answered, said) in [
        ("1.1", "X: a", 2, None),
        ("1.1", "Connection: TE, Close", 1, Some("close")),
        ("1.0", "X: a", 1, Some("close")),
        ("1.0", "Connection: Keep-Alive", 2, Some("keep-alive")),
    ] {
        let input = format!("GET / HTTP/{version}\r\nHost: a\r\n{line}\r\n\r\n{NEXT}");
        let answers = play(&input);
        let connection = field(&answers[0].head, "connection");
        assert_eq!((answers.len(), connection), (answered, said));
    }
}

#[test]
fn an_absolute_target_names_the_host() {
    let router = Router::new().get("/", |r| Ok(format!("{} {}", r.host(), r.query_string())));
    let output = TestClient::new(router).exchange(["GET HTTP://b:1?q HTTP/1.1\r\nHost: a\r\n\r\n"]);
    assert_eq!(Answer::all(&output)[0].body, "b:1 q");
    assert_eq!(play("OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n")[0].status, 204);
}

#[test]
fn head_and_bodiless_statuses_send_no_body() {
    let client = TestClient::new(basics().get("/status/{code}", |request| {
        let response = Response::text("body").with_header("content-length", 99);
        Ok(response.with_status(request.param::<StatusCode>("code")?))
    }));
    for (line, length) in [
        ("HEAD /", Some("4")),
        ("GET /status/204", None),
        ("GET /status/205", Some("0")),
        ("GET /status/304", None),
    ] {
        let output = client.exchange([format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n")]);
        let output = String::from_utf8(output).unwrap();
        assert!(output.ends_with(" GMT\r\n\r\n"), "{output:?}");
        assert_eq!(field(&output, "content-length"), length);
    }
    let reply = client.get("/status/200").send().unwrap();
    assert_eq!(reply.header("content-length"), Some("4"));
    assert_eq!(client.get("/status/101").send().unwrap().status(), 500);
}

#[test]
fn continue_is_sent_only_when_the_body_is_wanted() {
    let expecting = |path, length| {
        format!(
            "POST {path} HTTP/1.1\r\nHost: a\r\nExpect: 100-Continue\r\nContent-Length: {length}\r\n\r\n"
        )
    };
    serving(patient(), basics(), |running| {
        let mut raw = running.send(expecting("/echo", 2));
        assert_eq!(raw.answer().status, 100);
        raw.send("hi");
        assert_eq!(raw.answer().body, "hi");

        for (path, length, status) in [("/ignore", 2, 200), ("/echo", 1 << 30, 413)] {
            let mut raw = running.send(expecting(path, length));
            let answer = raw.answer();
            assert_eq!((answer.status, answer.closes()), (status, true));
        }
    });
}

#[test]
fn a_client_that_half_closes_gets_every_pipelined_answer() {
    serving(patient().half_close_grace(HOUR), basics(), |running| {
        let mut raw = running.send(NEXT.repeat(300));
        raw.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(raw.rest().unwrap().matches("\r\n\r\nhome").count(), 300);
    });
}

#[test]
fn a_client_that_sends_before_it_reads_still_sees_the_refusal() {
    serving(patient(), basics(), |running| {
        let mut raw = running.send(post("/echo", 8_000_000, &"a".repeat(8_000_000)));
        assert_eq!(raw.answer().status, 413);
    });
}
