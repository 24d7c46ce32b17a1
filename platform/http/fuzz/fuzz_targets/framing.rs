//! Plays arbitrary bytes as a connection. The server must not panic, must answer the same however
//! the bytes are cut, and must hand over only bodies that a second, naive reader also finds.
#![no_main]

use std::sync::{LazyLock, Mutex};

use selvage_http::{Router, Server, TestClient};

static BODIES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

static CLIENT: LazyLock<TestClient> = LazyLock::new(|| {
    let router = Router::new()
        .post("/ignore", |_| Ok(()))
        .post("/echo", |request| {
            let _ = (
                request.host(),
                request.headers().count(),
                request.query::<Vec<(String, String)>>(),
            );
            let body = request.bytes()?;
            BODIES.lock().unwrap().push(body.clone());
            Ok(body)
        });
    TestClient::with_server(Server::builder().max_head(256).max_body(64).build(), router)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = play([input]);
    assert_eq!(play(input.chunks(1)), whole);
    assert_eq!(play(input.chunks(7)), whole);

    let mut rest = input;
    let mut expected = std::iter::from_fn(|| next_body(&mut rest));
    for body in whole.1 {
        assert!(
            expected.any(|other| other == body),
            "the readers disagree on a body"
        );
    }
});

/// The output's lines without their dates, and the bodies that the handler saw.
fn play<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    let output = CLIENT.exchange(pieces);
    let lines = output
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.starts_with(b"date: "));
    (
        lines.map(Vec::from).collect(),
        std::mem::take(&mut BODIES.lock().unwrap()),
    )
}

/// Frames one request as a careless proxy might: a bare LF ends a line, and the last header wins.
fn next_body(input: &mut &[u8]) -> Option<Vec<u8>> {
    while line(input)?.is_empty() {}
    let mut length = Some(0);
    while let field = line(input)?
        && !field.is_empty()
    {
        let (name, value) = field.split_once(':')?;
        match name.trim() {
            "content-length" => length = Some(value.trim().parse().ok()?),
            "transfer-encoding" => length = None,
            _ => {}
        }
    }
    if let Some(length) = length {
        return input.split_off(..length).map(Vec::from);
    }
    let mut body = Vec::new();
    while let size @ 1.. = usize::from_str_radix(line(input)?.split(';').next()?.trim(), 16).ok()? {
        body.extend(input.split_off(..size)?);
        line(input)?;
    }
    while !line(input)?.is_empty() {}
    Some(body)
}

fn line(input: &mut &[u8]) -> Option<String> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    Some(
        String::from_utf8_lossy(input.split_off(..=end)?)
            .trim()
            .to_lowercase(),
    )
}
