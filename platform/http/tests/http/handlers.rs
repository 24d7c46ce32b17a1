//! Routing, extraction, middleware and errors.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Context, anyhow, bail};
use selvage_http::{
    Json, Method, Next, Problem, Reply, Request, Response, Router, StatusCode, TestClient,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::{Answer, basics};

#[derive(Deserialize, Serialize)]
struct Line {
    sku: String,
    quantity: u32,
}

#[track_caller]
fn assert_problem(reply: &Reply, status: u16, kind: &str, mentions: &str) {
    let problem: Value = reply.json().unwrap();
    assert_eq!(
        reply.header("content-type"),
        Some("application/problem+json")
    );
    assert_eq!(
        (reply.status().as_u16(), &problem["status"]),
        (status, &status.into()),
        "{reply:?}"
    );
    assert_eq!(problem["type"], format!("/problems/{kind}"));
    assert!(
        problem["detail"].as_str().unwrap_or("").contains(mentions),
        "{reply:?}"
    );
}

#[test]
fn the_router_answers_unknown_paths_and_methods() -> anyhow::Result<()> {
    let client = TestClient::new(basics().delete("/", |_| Ok(())));
    assert_problem(&client.get("/nowhere").send()?, 404, "not-found", "");
    for (method, status) in [
        (Method::PUT, 405),
        ("BREW".parse()?, 405),
        (Method::OPTIONS, 204),
    ] {
        let reply = client.request(method, "/").send()?;
        assert_eq!(reply.status(), status);
        assert_eq!(reply.header("allow"), Some("DELETE, GET, HEAD, OPTIONS"));
    }
    assert_eq!(
        client.head("/echo").send()?.header("allow"),
        Some("OPTIONS, POST")
    );

    let client = TestClient::new(basics().fallback(|request| Ok(request.path().to_owned())));
    assert_eq!(client.put("/a/b?c").send()?.text(), "/a/b");
    Ok(())
}

#[test]
#[should_panic(expected = "the route `GET /` was added twice")]
fn a_repeated_route_is_refused() {
    let _ = basics().merge(Router::new().get("/", |_| Ok(())));
}

#[test]
fn path_parameters_are_decoded_once_after_routing() -> anyhow::Result<()> {
    let router = Router::new()
        .get("/text/{value}", |request| {
            Ok(request.param::<String>("value")?)
        })
        .get("/files/{*rest}", |request| {
            Ok(request.param::<String>("rest")?)
        })
        .get("/typo/{id}", |request| Ok(request.param::<String>("di")?))
        .get("/number/{id}", |request| {
            Ok(Json(request.param::<u8>("id")?))
        });
    let client = TestClient::new(router);
    assert_eq!(
        client.get("/text/a%2Fb+%2520%C3%A9").send()?.text(),
        "a/b+%20é"
    );
    assert_eq!(client.get("/files/a/b%20c").send()?.text(), "a/b c");
    assert_problem(
        &client.get("/text/%FF").send()?,
        400,
        "invalid-path-parameter",
        "value",
    );
    assert_problem(
        &client.get("/number/256").send()?,
        400,
        "invalid-path-parameter",
        "id: ",
    );
    assert_problem(&client.get("/typo/1").send()?, 500, "internal", "");
    Ok(())
}

#[test]
fn a_bad_query_names_its_parameter() -> anyhow::Result<()> {
    let client =
        TestClient::new(Router::new().get("/", |request| Ok(Json(request.query::<Line>()?))));
    assert_eq!(
        client.get("/?quantity=2&sku=a+%26").send()?.text(),
        r#"{"sku":"a &","quantity":2}"#
    );
    for (query, cause) in [
        ("sku=a&quantity=-1", "quantity"),
        ("quantity=1", "sku"),
        ("sku=a&sku=b&quantity=1", "duplicate"),
        ("sku=%FF&quantity=1", "utf-8"),
    ] {
        assert_problem(
            &client.get(format!("/?{query}")).send()?,
            400,
            "invalid-query",
            cause,
        );
    }
    Ok(())
}

#[test]
fn bad_json_is_told_from_json_of_the_wrong_shape() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().post("/", |r| Ok(Json(r.json::<Vec<Line>>()?))));
    let post = |body: &str| {
        let call = client.post("/").header("content-type", "application/json");
        call.body(body).send()
    };
    let good = r#"[{"sku":"a","quantity":1}]"#;
    assert_eq!(post(good)?.text(), good);
    assert_eq!(post(&format!("\u{feff}{good}\r\n"))?.text(), good);
    for malformed in ["", "[", "[] []", r#"[{"sku":1,"#, &"[".repeat(100_000)] {
        assert_problem(&post(malformed)?, 400, "malformed-json", "line 1");
    }
    assert_problem(
        &post(r#"[{"sku":"a","quantity":-1}]"#)?,
        422,
        "invalid-body",
        "[0].quantity",
    );
    assert_problem(&post(r#"[{"quantity":1}]"#)?, 422, "invalid-body", "sku");
    Ok(())
}

#[test]
fn middleware_nests_and_sees_the_route_and_the_status() -> anyhow::Result<()> {
    let log = Mutex::new(Vec::new());
    let logger = |name: &'static str| {
        let log = &log;
        move |request: &mut Request, next: Next| {
            let response = next.run(request);
            log.lock()
                .unwrap()
                .push((name, request.route(), response.status().as_u16()));
            Ok(response)
        }
    };
    let inner = || {
        Router::new()
            .middleware(logger("b"))
            .get("/{id}/x", |_| -> anyhow::Result<()> { bail!("no") })
    };
    let seen = |client: &TestClient, path| {
        client.get(path).send().unwrap();
        std::mem::take(&mut *log.lock().unwrap())
    };

    let both = TestClient::new(
        basics()
            .merge(inner().middleware(logger("c")))
            .middleware(logger("a")),
    );
    let route = Some("/{id}/x");
    assert_eq!(
        seen(&both, "/7/x"),
        [("c", route, 500), ("b", route, 500), ("a", route, 500)]
    );
    assert_eq!(seen(&both, "/"), [("a", Some("/"), 200)]);
    assert_eq!(seen(&both, "/nowhere"), [("a", None, 404)]);

    let wrapped = TestClient::new(Router::new().middleware(logger("a")).merge(inner()));
    assert_eq!(
        seen(&wrapped, "/nowhere"),
        [("b", None, 404), ("a", None, 404)]
    );
    Ok(())
}

#[test]
fn errors_are_mapped_once_and_leak_nothing() -> anyhow::Result<()> {
    let conflict = || Problem::new(StatusCode::CONFLICT, "taken");
    let router = Router::new()
        .get("/{case}", |request| -> anyhow::Result<()> {
            Err(match &*request.param::<String>("case")? {
                "cause" => anyhow::Error::from(conflict()).context("secret"),
                "context" => None::<()>
                    .context("secret")
                    .context(conflict())
                    .unwrap_err(),
                "mapped" => std::fmt::Error.into(),
                _ => anyhow!("secret"),
            })
        })
        .map_error(|error| error.is::<std::fmt::Error>().then(conflict));
    let client = TestClient::new(Router::new().merge(router));
    for case in ["/cause", "/context", "/mapped"] {
        assert_problem(&client.get(case).send()?, 409, "taken", "");
    }
    let blank = r#"{"type":"/problems/internal","title":"Internal Server Error","status":500}"#;
    assert_eq!(client.get("/other").send()?.text(), blank);
    Ok(())
}

#[test]
fn a_panic_is_one_500_and_the_connection_goes_on() {
    let router = basics()
        .get("/panic", |_| -> anyhow::Result<()> { panic!("secret") })
        .middleware(|request, next| {
            request.set_response_header("x-id", 7);
            assert_ne!(request.path(), "/early");
            Ok(next.run(request))
        });
    let requests =
        ["/panic", "/early", "/"].map(|path| format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n"));
    let answers =
        selvage_runtime::run(|| Ok(Answer::all(&TestClient::new(router).exchange(requests))))
            .unwrap();
    assert_eq!(
        answers
            .iter()
            .map(|answer| answer.status)
            .collect::<Vec<_>>(),
        [500, 500, 200]
    );
    assert!(
        answers
            .iter()
            .all(|a| a.head.matches("x-id: 7").count() == 1 && !a.body.contains("secret"))
    );
}

#[test]
fn text_cannot_break_out_of_a_header() -> anyhow::Result<()> {
    let router = Router::new().get("/{place}/{text}", |request| {
        let text: String = request.param("text")?;
        let response = Response::text("ok");
        Ok(match &*request.param::<String>("place")? {
            "name" => response.with_header(text, "a"),
            "value" => response.with_header("x", text),
            "problem" => Problem::new(StatusCode::GONE, "gone")
                .with_header("x", text)
                .into(),
            _ => {
                request.set_response_header("x", text);
                response
            }
        })
    });
    let client = TestClient::new(router);
    for place in ["name", "value", "problem", "request"] {
        let reply = client.get(format!("/{place}/a%0D%0Aevil:%201")).send()?;
        assert_eq!(
            (reply.status().as_u16(), reply.header("evil")),
            (500, None),
            "{place}"
        );
    }
    Ok(())
}

#[test]
fn content_type_replaces_and_other_headers_repeat() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().get("/", |_| {
        let fields = [
            ("Content-Type", "a/b"),
            ("set-cookie", "a"),
            ("content-type", "c/d"),
            ("set-cookie", "b"),
        ];
        Ok(fields
            .iter()
            .fold(Response::text(""), |response, (name, value)| {
                response.with_header(name, value)
            }))
    }));
    let reply = client.get("/").send()?;
    let values = |name| {
        reply
            .headers()
            .filter(|field| field.0 == name)
            .map(|field| field.1)
            .collect::<Vec<_>>()
    };
    assert_eq!(values("content-type"), [b"c/d"]);
    assert_eq!(values("set-cookie"), [b"a", b"b"]);
    Ok(())
}

#[test]
fn a_value_with_no_json_form_is_never_a_success() -> anyhow::Result<()> {
    let router = Router::new().get("/", |_| {
        Ok((StatusCode::CREATED, Json(HashMap::from([([1], 2)]))))
    });
    assert_problem(
        &TestClient::new(router).get("/").send()?,
        500,
        "internal",
        "",
    );
    Ok(())
}
