//! What one part of a server sets or reads is there for the others.

use std::io::{self, Read};
use std::sync::Mutex;

use anyhow::bail;
use selvage_http::{Json, Problem, Reply, Request, Response, Router, StatusCode, TestClient};
use serde::{Deserialize, Serialize};

use crate::support::{Answer, basics, patient, post, serving, text, values};

/// Middleware sets `name` to `outer`, and then `handler` answers.
fn after_middleware(
    name: &str,
    handler: impl Fn(&mut Request) -> anyhow::Result<Response> + Send + Sync,
) -> Reply {
    let router = Router::new().get("/", handler).middleware(|request, next| {
        request.set_response_header(name.to_uppercase(), "outer");
        Ok(next.run(request))
    });
    TestClient::new(router).get("/").send().unwrap()
}

#[test]
fn headers_that_hold_lists_add_up_on_every_kind_of_response() {
    for name in ["set-cookie", "vary", "link", "www-authenticate"] {
        for kind in ["plain", "problem", "stream"] {
            let reply = after_middleware(name, |request| {
                request.set_response_header(name, "inner");
                let own = Response::text("").with_header(name, "own");
                match kind {
                    "plain" => Ok(own),
                    "stream" => request.stream(own, |_| Ok(())),
                    _ => bail!(Problem::new(StatusCode::GONE, "gone").with_header(name, "own")),
                }
            });
            assert_eq!(values(&reply, name), ["outer", "inner", "own"], "{kind}");
        }
    }
}

#[test]
fn any_other_header_is_sent_once_with_its_last_value() {
    for name in ["location", "content-type", "retry-after", "x-own"] {
        let reply = after_middleware(name, |request| {
            request.set_response_header(name, "inner");
            Ok(Response::text(""))
        });
        assert_eq!(values(&reply, name), ["inner"]);
        let reply = after_middleware(name, |_| Ok(Response::text("").with_header(name, "own")));
        assert_eq!(values(&reply, name), ["own"]);
    }
}

#[test]
fn a_response_does_not_lift_a_policy_that_middleware_set() {
    for name in ["cache-control", "content-security-policy"] {
        let reply = after_middleware(name, |_| Ok(Response::text("").with_header(name, "own")));
        assert_eq!(values(&reply, name), ["outer", "own"]);
        let reply = after_middleware(name, |request| {
            request.set_response_header(name, "inner");
            Ok(Response::text(""))
        });
        assert_eq!(values(&reply, name), ["inner"]);
    }
}

#[test]
fn a_problem_is_not_labelled_as_the_body_that_it_replaces() {
    let reply = after_middleware("content-type", |request| {
        request.set_response_header("content-encoding", "gzip");
        bail!("no export")
    });
    assert_eq!(values(&reply, "content-type"), ["application/problem+json"]);
    assert_eq!(reply.header("content-encoding"), None);
}

type Reader = fn(&mut Request) -> anyhow::Result<String>;

const READERS: [Reader; 4] = [
    |request| Ok(String::from_utf8(request.bytes()?)?),
    |request| Ok(request.text()?),
    |request| Ok(request.json::<serde_json::Value>()?.to_string()),
    |request| Ok(io::read_to_string(request)?),
];

#[test]
fn a_handler_gets_the_whole_body_however_middleware_read_it() -> anyhow::Result<()> {
    let peek: Reader = |request| Ok(io::read_to_string(request.take(3))?);
    for len in [2, 30_000] {
        let body: String = (0..len).map(|n| format!("aa{n}")).collect();
        for first in READERS.into_iter().chain([peek]) {
            for second in READERS {
                let router = Router::new().post("/", second).middleware(|request, next| {
                    assert!(first(request)?.starts_with("\"aa"));
                    Ok(next.run(request))
                });
                let reply = TestClient::new(router).post("/").json(&body).send()?;
                assert!(reply.json::<String>()? == body);
            }
        }
    }
    Ok(())
}

#[test]
fn middleware_that_reads_last_gets_the_body_or_an_error() {
    let seen = Mutex::new(Vec::new());
    for reader in READERS {
        let router = Router::new().post("/", reader).middleware(|request, next| {
            let response = next.run(request);
            let again = request.text().map_err(|problem| problem.status().as_u16());
            seen.lock().unwrap().push(again);
            Ok(response)
        });
        assert_eq!(text(TestClient::new(router).post("/").json(&7)), "7");
    }
    let whole = || Ok("7".to_owned());
    assert_eq!(*seen.lock().unwrap(), [whole(), whole(), whole(), Err(500)]);
}

#[test]
fn a_huge_body_is_whole_for_one_reader_or_an_error_for_the_next() -> anyhow::Result<()> {
    let body = b"0123456789abcdefg".repeat(1 << 20);
    for streams in [false, true] {
        let router = Router::new()
            .post("/", |request| {
                let first = request.bytes()?;
                Ok(Json((first == body, request.bytes().is_err())))
            })
            .route_max_body(usize::MAX)
            .middleware(|request, next| {
                if streams {
                    assert_eq!(io::copy(request, &mut io::sink())?, body.len() as u64);
                } else {
                    assert!(request.bytes()? == body);
                }
                Ok(next.run(request))
            });
        let reply = TestClient::new(router).post("/").body(&*body).send()?;
        if streams {
            assert!(reply.status() == 500, "{reply:?}");
        } else {
            assert_eq!(reply.text(), "[true,true]");
        }
    }
    Ok(())
}

#[test]
fn a_kept_body_does_not_reach_the_next_request() {
    let bodies = ["one", "", "two"];
    let requests = bodies.map(|body| post("/echo", body.len(), body));
    let output = TestClient::new(basics()).exchange(requests);
    assert_eq!(Answer::bodies(&output), bodies);
}

#[test]
fn a_list_crosses_the_query_as_a_repeated_parameter() -> anyhow::Result<()> {
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    struct Filter {
        #[serde(default)]
        id: Vec<u32>,
        tag: String,
    }
    let client = TestClient::new(Router::new().get("/", |r| Ok(Json(r.query::<Filter>()?))));
    let reply = client.get("/?id=1&tag=a&id=2").send()?;
    assert_eq!(reply.text(), r#"{"id":[1,2],"tag":"a"}"#);
    for id in [vec![], vec![1], vec![3, 1, 3]] {
        let tag = "a&b".to_owned();
        let filter = Filter { id, tag };
        let reply = client.get("/").query(&filter).send()?;
        assert_eq!(reply.json::<Filter>()?, filter);
    }
    let reply = client.get("/?id=1&id=x&tag=a").send()?;
    assert_eq!(reply.status(), 400);
    assert!(reply.text().contains("id[1]"), "{reply:?}");
    Ok(())
}

#[test]
fn json_needs_a_type_that_another_site_cannot_send_unasked() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().post("/", |r| Ok(Json(r.json::<u8>()?))));
    for (kind, status) in [
        ("application/json", 200),
        ("Application/JSON ; charset=utf-8", 200),
        ("application/merge-patch+json", 200),
        ("text/plain", 415),
        ("text/plain; application/json", 415),
        ("text/plain;a=+json", 415),
        ("application/x-www-form-urlencoded", 415),
        ("multipart/form-data", 415),
        ("application/jsonp", 415),
        ("", 415),
    ] {
        let call = client.post("/").header("content-type", kind);
        assert_eq!(call.body("1").send()?.status(), status, "{kind}");
    }
    let untyped = client.post("/").body("1").send()?;
    assert!(untyped.status() == 415 && untyped.text().contains("application/json"));
    Ok(())
}

#[test]
fn both_clients_frame_a_request_alike() {
    let router = || {
        Router::new().post("/", |request| {
            let framing = ["content-length", "transfer-encoding"].map(|name| request.header(name));
            Ok(format!("{framing:?} {}", request.text()?))
        })
    };
    serving(patient(), router(), |running| {
        let (real, test) = (selvage_http::Client::new(), TestClient::new(router()));
        for case in 0..4 {
            let [real, test] = [real.post(running.url("/")), test.post("/")].map(|call| {
                let call = match case {
                    0 => call,
                    1 => call.body("abc"),
                    2 => call.body_reader(&b"abc"[..]),
                    _ => call.body_reader(io::empty()),
                };
                text(call)
            });
            assert_eq!(real, test);
        }
    });
}
