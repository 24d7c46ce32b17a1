//! How the network cuts a request must not change what it means.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use selvage_http::{Server, TestClient};

use crate::support::{Answer, basics};

/// A valid request's bytes, and the body of its answer.
fn request() -> impl Strategy<Value = (String, String)> {
    let chunk = ("[a0\r\n: ]{1,20}", select(&["", ";a", " ; a=\"b c\""]));
    let path = select(&["/echo", "/echo?a=%20", "http://b/echo", "/ignore"]);
    let field = select(&[
        "",
        "X-Empty:\r\n",
        "X-Text: \té \r\n",
        "Connection: keep-alive\r\n",
    ]);
    let lead = select(&["", "\r\n", "\r\n\r\n"]);
    let trailer = proptest::option::of(select(&["", "A: b\r\n", "Content-Length: 9\r\nB:\r\n"]));
    (lead, path, field, vec(chunk, 0..4), trailer).prop_map(
        |(lead, path, field, chunks, trailer)| {
            let body: String = chunks.iter().map(|(content, _)| content.as_str()).collect();
            let mut text = format!("{lead}POST {path} HTTP/1.1\r\nHost: a\r\n{field}");
            if let Some(trailer) = trailer {
                text += "transfer-encoding: Chunked\r\n\r\n";
                for (content, extension) in &chunks {
                    text += &format!("{:02X}{extension}\r\n{content}\r\n", content.len());
                }
                text += &format!("0\r\n{trailer}\r\n");
            } else {
                text += &format!("Content-Length: {}\r\n\r\n{body}", body.len());
            }
            let answer = if path == "/ignore" { "ignored" } else { &body };
            (text, answer.to_owned())
        },
    )
}

/// Plays `input` whole, cut at each byte, and a byte at a time. All must agree.
fn at_every_split(input: &[u8]) -> Vec<Answer> {
    let client = TestClient::with_server(Server::builder().max_head(120).build(), basics());
    let whole = Answer::all(&client.exchange([input]));
    for at in 1..input.len() {
        let split = Answer::all(&client.exchange([&input[..at], &input[at..]]));
        assert_eq!(split, whole, "cut at {at}");
    }
    assert_eq!(Answer::all(&client.exchange(input.chunks(1))), whole);
    whole
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(9112),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn valid_requests_mean_the_same_at_every_split(requests in vec(request(), 1..4)) {
        let (input, bodies): (String, Vec<_>) = requests.into_iter().unzip();
        let answers = at_every_split(input.as_bytes());
        prop_assert_eq!(answers.into_iter().map(|answer| answer.body).collect::<Vec<_>>(), bodies);
    }

    #[test]
    fn damaged_requests_mean_the_same_at_every_split(
        requests in vec(request(), 1..3),
        damage in vec((any::<Index>(), select(b"\r\n\0 :;f9\xff")), 1..4),
    ) {
        let mut input: Vec<u8> = requests.into_iter().flat_map(|(text, _)| text.into_bytes()).collect();
        for (at, byte) in damage {
            *at.get_mut(&mut input) = byte;
        }
        prop_assert!(at_every_split(&input).iter().all(|answer| answer.status != 500));
    }
}

#[test]
fn requests_survive_crossing_the_end_of_the_buffer() {
    let client = TestClient::new(basics());
    let bodies: Vec<_> = (0..300).map(|n| n.to_string().repeat(n)).collect();
    let input = bodies.iter().map(|body| {
        let len = body.len();
        format!(
            "POST /echo HTTP/1.1\r\nHost: a\r\nX: {}\r\nContent-Length: {len}\r\n\r\n{body}",
            body.repeat(9)
        )
    });
    let output = client.exchange([input.collect::<String>()]);
    assert_eq!(Answer::bodies(&output), bodies);
}
