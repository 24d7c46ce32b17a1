//! Routing, extraction, middleware and errors.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{anyhow, bail};
use selvage_http::{
    Json, Method, Next, Problem, Request, RequestBuilder, Response, Router, StatusCode, TestClient,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::{Answer, basics, get, values};

#[derive(Deserialize, Serialize)]
struct Line {
    sku: String,
    quantity: u32,
}

/// Makes a call that must get this problem, and returns the problem's detail.
#[track_caller]
fn problem(call: RequestBuilder, status: u16, kind: &str) -> String {
    let reply = call.send().unwrap();
    let problem: Value = reply.json().unwrap();
    let content_type = reply.header("content-type");
    assert_eq!(content_type, Some("application/problem+json"));
    assert_eq!(reply.status(), status, "{reply:?}");
    assert_eq!(problem["status"], status);
    assert_eq!(problem["type"], format!("/problems/{kind}"));
    problem["detail"].as_str().unwrap_or("").to_owned()
}

#[test]
fn the_router_answers_unknown_paths_and_methods() -> anyhow::Result<()> {
    let client = TestClient::new(basics().delete("/", |_| Ok(())));
    problem(client.get("/nowhere"), 404, "not-found");
    for (method, status) in [
        (Method::PUT, 405),
        ("BREW".parse()?, 405),
        (Method::OPTIONS, 204),
    ] {
        let reply = client.request(method, "/").send()?;
        assert_eq!(reply.status(), status);
        assert_eq!(reply.header("allow"), Some("DELETE, GET, HEAD, OPTIONS"));
    }
    let reply = client.head("/echo").send()?;
    assert_eq!(reply.header("allow"), Some("OPTIONS, POST"));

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
    let text = |name| move |request: &mut Request| Ok(request.param::<String>(name)?);
    let router = Router::new()
        .get("/text/{value}", text("value"))
        .get("/files/{*rest}", text("rest"))
        .get("/typo/{id}", text("di"))
        .get("/number/{id}", |r| Ok(Json(r.param::<u8>("id")?)));
    let client = TestClient::new(router);
    let reply = client.get("/text/a%2Fb+%2520%C3%A9").send()?;
    assert_eq!(reply.text(), "a/b+%20é");
    assert_eq!(client.get("/files/a/b%20c").send()?.text(), "a/b c");
    for (path, name) in [("/text/%FF", "value"), ("/number/256", "id: ")] {
        let detail = problem(client.get(path), 400, "invalid-path-parameter");
        assert!(detail.contains(name), "{detail}");
    }
    problem(client.get("/typo/1"), 500, "internal");
    Ok(())
}

#[test]
fn a_bad_query_names_its_parameter() -> anyhow::Result<()> {
    let client =
        TestClient::new(Router::new().get("/", |request| Ok(Json(request.query::<Line>()?))));
    let reply = client.get("/?quantity=2&sku=a+%26").send()?;
    assert_eq!(reply.text(), r#"{"sku":"a &","quantity":2}"#);
    for (query, cause) in [
        ("sku=a&quantity=-1", "quantity"),
        ("quantity=1", "sku"),
        ("sku=a&sku=b&quantity=1", "duplicate"),
        ("sku=%FF&quantity=1", "utf-8"),
    ] {
        let detail = problem(client.get(format!("/?{query}")), 400, "invalid-query");
        assert!(detail.contains(cause), "{detail}");
    }
    Ok(())
}

#[test]
fn bad_json_is_told_from_json_of_the_wrong_shape() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().post("/", |r| Ok(Json(r.json::<Vec<Line>>()?))));
    let post = |body: &str| {
        let call = client.post("/").header("content-type", "application/json");
        call.body(body)
    };
    let good = r#"[{"sku":"a","quantity":1}]"#;
    assert_eq!(post(good).send()?.text(), good);
    assert_eq!(post(&format!("\u{feff}{good}\r\n")).send()?.text(), good);
    for malformed in ["", "[", "[] []", r#"[{"sku":1,"#, &"[".repeat(100_000)] {
        assert!(problem(post(malformed), 400, "malformed-json").contains("line 1"));
    }
    let invalid = |body| problem(post(body), 422, "invalid-body");
    assert!(invalid(r#"[{"sku":"a","quantity":-1}]"#).contains("[0].quantity"));
    assert!(invalid(r#"[{"quantity":1}]"#).contains("sku"));
    Ok(())
}

#[test]
fn middleware_nests_and_sees_the_route_and_the_status() -> anyhow::Result<()> {
    let log = Mutex::new(Vec::new());
    let logger = |name: &'static str| {
        let log = &log;
        move |request: &mut Request, next: Next| {
            let response = next.run(request);
            let entry = (name, request.route(), response.status().as_u16());
            log.lock().unwrap().push(entry);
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

    let merged = basics().merge(inner().middleware(logger("c")));
    let both = TestClient::new(merged.middleware(logger("a")));
    let failed = ["c", "b", "a"].map(|name| (name, Some("/{id}/x"), 500));
    assert_eq!(seen(&both, "/7/x"), failed);
    assert_eq!(seen(&both, "/"), [("a", Some("/"), 200)]);
    assert_eq!(seen(&both, "/nowhere"), [("a", None, 404)]);

    let wrapped = TestClient::new(Router::new().middleware(logger("a")).merge(inner()));
    let missed = [("b", None, 404), ("a", None, 404)];
    assert_eq!(seen(&wrapped, "/nowhere"), missed);
    Ok(())
}

#[test]
fn errors_are_mapped_once_and_leak_nothing() -> anyhow::Result<()> {
    let conflict = || Problem::new(StatusCode::CONFLICT, "taken");
    let router = Router::new()
        .get("/{case}", |request| -> anyhow::Result<()> {
            Err(match &*request.param::<String>("case")? {
                "cause" => anyhow::Error::from(conflict()).context("secret"),
                "context" => anyhow!("secret").context(conflict()),
                "mapped" => std::fmt::Error.into(),
                _ => anyhow!("secret"),
            })
        })
        .map_error(|error| error.is::<std::fmt::Error>().then(conflict));
    let client = TestClient::new(Router::new().merge(router));
    for case in ["/cause", "/context", "/mapped"] {
        problem(client.get(case), 409, "taken");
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
    let requests = ["/panic", "/early", "/"].map(get);
    let output = selvage_runtime::run(|| Ok(TestClient::new(router).exchange(requests))).unwrap();
    assert_eq!(Answer::statuses(&output), [500, 500, 200]);
    for answer in Answer::all(&output) {
        assert_eq!(answer.head.matches("x-id: 7").count(), 1);
        assert!(!answer.body.contains("secret"));
    }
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
        assert_eq!(reply.status(), 500, "{place}");
        assert_eq!(reply.header("evil"), None, "{place}");
    }
    Ok(())
}

#[test]
fn content_type_replaces_and_other_headers_repeat() -> anyhow::Result<()> {
    let client = TestClient::new(Router::new().get("/", |_| {
        Ok(Response::text("")
            .with_header("Content-Type", "a/b")
            .with_header("set-cookie", "a")
            .with_header("content-type", "c/d")
            .with_header("set-cookie", "b"))
    }));
    let reply = client.get("/").send()?;
    assert_eq!(values(&reply, "content-type"), ["c/d"]);
    assert_eq!(values(&reply, "set-cookie"), ["a", "b"]);
    Ok(())
}

#[test]
fn a_value_with_no_json_form_is_never_a_success() {
    let router = Router::new().get("/", |_| {
        Ok((StatusCode::CREATED, Json(HashMap::from([([1], 2)]))))
    });
    problem(TestClient::new(router).get("/"), 500, "internal");
}
