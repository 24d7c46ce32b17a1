//! Traces, as a collector on loopback receives them.

use std::{net::TcpListener, sync::Mutex, time::Duration};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use prost::Message;
use selvage_http::{Client, Router, Server};

use crate::process::Process;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";

/// Runs `test` against a service that exports to a mock, stops the service, and returns the spans.
/// The mock's `/echo` answers with the `traceparent` that it was sent.
fn collect(settings: &[(&str, &str)], test: impl FnOnce(&mut Process, &str)) -> Vec<Span> {
    struct Stop<'a>(&'a Server);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.shutdown(Duration::ZERO);
        }
    }

    let spans = Mutex::new(Vec::new());
    let router = Router::new()
        .get("/echo", |request| {
            Ok(request.header("traceparent").unwrap_or("").to_owned())
        })
        .post("/v1/traces", |request| {
            assert_eq!(
                request.header("content-type"),
                Some("application/x-protobuf")
            );
            assert_eq!(request.header("authorization"), Some("Bearer letmein"));
            for batch in ExportTraceServiceRequest::decode(&*request.bytes()?)?.resource_spans {
                assert_eq!(
                    attribute(&batch.resource.unwrap().attributes, "service.name"),
                    "fixture"
                );
                spans
                    .lock()
                    .unwrap()
                    .extend(batch.scope_spans.into_iter().flat_map(|scope| scope.spans));
            }
            Ok("")
        });
    let listener = selvage_io::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Server::new();
    std::thread::scope(|scope| {
        scope.spawn(|| selvage_runtime::run(|| Ok(server.serve(listener, &router)?)).unwrap());
        let _stop = Stop(&server);
        let export = [
            ("OTLP_ENDPOINT", &*url),
            ("OTLP_HEADERS_AUTHORIZATION", "Bearer letmein"),
            ("OTLP_TIMEOUT", "50s"),
        ];
        let mut service = Process::start(&[&export, settings].concat());
        test(&mut service, &url);
    });
    spans.lock().unwrap().clone()
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    match attributes
        .iter()
        .find(|pair| pair.key == key)
        .and_then(|pair| pair.value.clone()?.value)
    {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => panic!("{key} is {other:?}"),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn spans_continue_the_callers_trace_reach_forks_and_are_flushed_at_exit() {
    let mut passed_on = String::new();
    let spans = collect(&[("LOG_LEVEL", "warn")], |service, mock| {
        let client = Client::new();
        let traced = |path| {
            client
                .get(service.url(path))
                .header("traceparent", format!("00-{TRACE}-{CALLER}-01"))
        };
        traced("/forks/a")
            .header("x-request-id", "r1")
            .send()
            .unwrap();
        passed_on = traced("/call")
            .header("x-url", format!("{mock}/echo"))
            .send()
            .unwrap()
            .text()
            .into_owned();
        service.get("/panic");
        service.stop();
        let logged = &service.events("in a fork")[0];
        assert!(
            logged["trace_id"] == TRACE && logged["request_id"] == "r1",
            "{logged}"
        );
    });
    let named = |name| {
        spans
            .iter()
            .find(|span| span.name == name)
            .unwrap_or_else(|| panic!("no {name} in {spans:#?}"))
    };
    assert_eq!(spans.len(), 4);

    let request = named("GET /forks/{text}");
    assert_eq!(
        (hex(&request.trace_id), hex(&request.parent_span_id)),
        (TRACE.into(), CALLER.into())
    );
    assert_eq!(request.kind(), SpanKind::Server);
    assert_eq!(
        attribute(&request.attributes, "http.response.status_code"),
        "200"
    );
    assert_eq!(attribute(&request.attributes, "request_id"), "r1");
    let fork = named("pricing");
    assert_eq!(
        (&fork.trace_id, &fork.parent_span_id),
        (&request.trace_id, &request.span_id)
    );
    assert_eq!(
        passed_on,
        format!("00-{TRACE}-{}-01", hex(&named("GET /call").span_id))
    );

    let failed = named("GET /panic");
    assert!(failed.parent_span_id.is_empty() && hex(&failed.trace_id) != TRACE);
    assert_eq!(failed.status.as_ref().unwrap().code(), StatusCode::Error);
}

#[test]
fn the_ratio_samples_new_traces_and_a_caller_decides_for_its_own() {
    let spans = collect(&[("OTLP_SAMPLE_RATIO", "0")], |service, _| {
        service.get("/ping");
        for (path, flags) in [("/forks/unsampled", "00"), ("/ping", "01")] {
            Client::new()
                .get(service.url(path))
                .header("traceparent", format!("00-{TRACE}-{CALLER}-{flags}"))
                .send()
                .unwrap();
        }
        service.stop();
    });
    assert_eq!(
        spans
            .iter()
            .map(|span| (&*span.name, hex(&span.trace_id)))
            .collect::<Vec<_>>(),
        [("GET /ping", TRACE.into())]
    );
}

#[test]
fn a_silent_collector_holds_up_neither_requests_nor_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let mut service = Process::start(&[("OTLP_ENDPOINT", &url), ("OTLP_TIMEOUT", "200ms")]);
    assert_eq!(service.get("/ping").text(), "pong");
    service.stop();
    assert!(
        service.log.concat().contains("selvage::otlp"),
        "{:#?}",
        service.log
    );
}
