//! Traces, as a collector on loopback receives them.

use std::{net::TcpListener, sync::Mutex, time::Duration};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use prost::Message;
use selvage_http::{Router, Server};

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
            let content_type = request.header("content-type");
            assert_eq!(content_type, Some("application/x-protobuf"));
            assert_eq!(request.header("authorization"), Some("Bearer letmein"));
            for batch in ExportTraceServiceRequest::decode(&*request.bytes()?)?.resource_spans {
                let resource = batch.resource.unwrap();
                assert_eq!(attribute(&resource.attributes, "service.name"), "fixture");
                let sent = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
                spans.lock().unwrap().extend(sent);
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
    let pair = attributes.iter().find(|pair| pair.key == key);
    match pair.and_then(|pair| pair.value.clone()?.value) {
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
        let parent = ("traceparent", &*format!("00-{TRACE}-{CALLER}-01"));
        service.get_with("/forks/a", &[parent, ("x-request-id", "r1")]);
        let echoed = service.get_with("/call", &[parent, ("x-url", &format!("{mock}/echo"))]);
        passed_on = echoed.text().into_owned();
        service.get("/panic");
        service.stop();
        let logged = &service.events("in a fork")[0];
        assert_eq!([&logged["trace_id"], &logged["request_id"]], [TRACE, "r1"]);
    });
    let named = |name| {
        let span = spans.iter().find(|span| span.name == name);
        span.unwrap_or_else(|| panic!("no {name} in {spans:#?}"))
    };
    assert_eq!(spans.len(), 4);

    let request = named("GET /forks/{text}");
    assert_eq!(hex(&request.trace_id), TRACE);
    assert_eq!(hex(&request.parent_span_id), CALLER);
    assert_eq!(request.kind(), SpanKind::Server);
    let status = attribute(&request.attributes, "http.response.status_code");
    assert_eq!(status, "200");
    assert_eq!(attribute(&request.attributes, "request_id"), "r1");
    let fork = named("pricing");
    assert_eq!(fork.trace_id, request.trace_id);
    assert_eq!(fork.parent_span_id, request.span_id);
    let call = hex(&named("GET /call").span_id);
    assert_eq!(passed_on, format!("00-{TRACE}-{call}-01"));

    let failed = named("GET /panic");
    assert!(failed.parent_span_id.is_empty() && hex(&failed.trace_id) != TRACE);
    assert_eq!(failed.status.as_ref().unwrap().code(), StatusCode::Error);
}

#[test]
fn the_ratio_samples_new_traces_and_a_caller_decides_for_its_own() {
    let spans = collect(&[("OTLP_SAMPLE_RATIO", "0")], |service, _| {
        service.get("/ping");
        for (path, flags) in [("/forks/unsampled", "00"), ("/ping", "01")] {
            let parent = format!("00-{TRACE}-{CALLER}-{flags}");
            service.get_with(path, &[("traceparent", &parent)]);
        }
        service.stop();
    });
    assert_eq!(spans.len(), 1, "{spans:#?}");
    assert_eq!(
        [&spans[0].name, &hex(&spans[0].trace_id)],
        ["GET /ping", TRACE]
    );
}

#[test]
fn a_silent_collector_holds_up_neither_requests_nor_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let mut service = Process::start(&[("OTLP_ENDPOINT", &url), ("OTLP_TIMEOUT", "200ms")]);
    assert_eq!(service.get("/ping").text(), "pong");
    service.stop();
    let log = service.log.join("\n");
    assert!(log.contains("selvage::otlp"), "{log}");
}

#[test]
fn the_standard_variables_stand_in_for_settings() {
    let listener = selvage_io::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (server, exports) = (Server::new(), Mutex::new(Vec::new()));
    let router = Router::new().post("/v1/traces", |request| {
        let key = request.header("x-key").unwrap_or_default().to_owned();
        for batch in ExportTraceServiceRequest::decode(&*request.bytes()?)?.resource_spans {
            let attributes = batch.resource.unwrap().attributes;
            let [name, zone] = ["service.name", "zone"].map(|key| attribute(&attributes, key));
            exports.lock().unwrap().push(format!("{name} {zone} {key}"));
        }
        Ok("")
    });
    let exported = |more: (&str, &str)| {
        let mut service = Process::start(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &url),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b"),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "50000"),
            ("OTEL_RESOURCE_ATTRIBUTES", "zone=west"),
            more,
        ]);
        let client = selvage_http::Client::new();
        client
            .get(format!("http://{}/", service.addr))
            .send()
            .unwrap();
        service.stop();
        exports.lock().unwrap().drain(..).next()
    };
    let cases = [
        (("OTEL_TRACES_EXPORTER", "otlp"), Some("fixture west a b")),
        (("OTEL_SERVICE_NAME", "till"), Some("till west a b")),
        (("OTEL_TRACES_SAMPLER", "always_off"), None),
        (("OTEL_SDK_DISABLED", "TRUE"), None),
        (("OTEL_TRACES_EXPORTER", "none"), None),
        (("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), None),
        (("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"), None),
    ];
    let seen = std::thread::scope(|scope| {
        scope.spawn(|| selvage_runtime::run(|| Ok(server.serve(listener, &router)?)).unwrap());
        let seen = scope.spawn(|| cases.map(|(more, _)| exported(more))).join();
        server.shutdown(Duration::ZERO);
        seen.unwrap()
    });
    assert_eq!(seen, cases.map(|(_, expected)| expected.map(String::from)));
}
