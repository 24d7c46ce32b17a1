//! The admin port. It has a runtime of its own, so it answers whatever the service's carriers are doing.

mod status;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use anyhow::Context;
use selvage_http::{Problem, Request, Response, Router, Server, StatusCode};
use selvage_runtime::{Runtime, cancel::Reason, thread};
use serde::{Deserialize, Serialize};

use crate::{
    health::{Liveness, Readiness},
    metrics,
    state::{Shared, State},
};
use status::History;

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 8] = [
    (
        "/",
        "text/html; charset=utf-8",
        include_str!("../../console/index.html"),
    ),
    (
        "/console/icon.svg",
        "image/svg+xml",
        include_str!("../../console/icon.svg"),
    ),
    (
        "/console/console.css",
        "text/css; charset=utf-8",
        include_str!("../../console/console.css"),
    ),
    (
        "/console/main.js",
        JAVASCRIPT,
        include_str!("../../console/main.js"),
    ),
    (
        "/console/dom.js",
        JAVASCRIPT,
        include_str!("../../console/dom.js"),
    ),
    (
        "/console/panels.js",
        JAVASCRIPT,
        include_str!("../../console/panels.js"),
    ),
    (
        "/console/plot.js",
        JAVASCRIPT,
        include_str!("../../console/plot.js"),
    ),
    (
        "/console/tree.js",
        JAVASCRIPT,
        include_str!("../../console/tree.js"),
    ),
];

/// A running admin port. Dropping it stops it.
pub(crate) struct Admin {
    addr: SocketAddr,
    server: Server,
    thread: Option<JoinHandle<()>>,
}

impl Admin {
    pub(crate) fn start(address: SocketAddr, state: &Arc<State>) -> anyhow::Result<Self> {
        let listener = crate::listen::bind(address, "admin_listen")?;
        let addr = listener.local_addr()?;
        // A large dump or scrape takes time to write, and is no news about the application.
        let runtime = Runtime::builder()
            .name("admin")
            .carriers(1)
            .pinning_threshold(Duration::from_secs(10));
        let runtime = runtime
            .driver(state.runtime.stats().driver)
            .build()
            .context("cannot start the admin runtime")?;
        let server = Server::builder()
            // Few, because both ports draw on one limit of descriptors.
            .max_connections(128)
            .max_in_flight(128)
            .rate_limit(None)
            .build();

        let (state, serving) = (Arc::clone(state), server.clone());
        let serve = move || {
            let history = Shared::new(History::new(&state));
            let router = router(&state, &history, addr);
            thread::scope(|scope| {
                scope.spawn(|| status::sample(&state, &history))?;
                let served = serving.serve(listener, &router);
                scope.cancel(Reason::Shutdown);
                Ok(served?)
            })
        };
        let thread = std::thread::Builder::new().name("selvage-admin".into()).spawn(move || {
            if let Err(error) = runtime.run(serve) {
                tracing::error!(target: "selvage::service", error = format!("{error:#}"), "the admin port failed");
            }
        })?;
        Ok(Self {
            addr,
            server,
            thread: Some(thread),
        })
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.addr
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        self.server.shutdown(Duration::from_millis(250));
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn router<'a>(state: &'a Arc<State>, history: &'a Shared<History>, addr: SocketAddr) -> Router<'a> {
    let probes = Router::new()
        .get("/livez", |_| {
            let liveness = Liveness::of(state);
            Ok(probe(liveness.is_live(), &liveness))
        })
        .get("/readyz", |_| {
            let readiness = Readiness::of(state);
            Ok(probe(readiness.is_ready(), &readiness))
        });
    let private = Router::new()
        .middleware(move |request, next| {
            refuse_rebinding(request, addr)?;
            Ok(next.run(request))
        })
        .get("/metrics", |_| {
            Ok(Response::bytes(
                metrics::CONTENT_TYPE,
                metrics::encode(state)?.into_bytes(),
            ))
        })
        .get("/threads", |request| threads(request, state))
        .get("/console/status", |_| {
            Ok(Response::json(&status::report(state, history)))
        });
    let private = ASSETS
        .into_iter()
        .fold(private, |router, (path, content_type, text)| {
            router.get(path, move |_| {
                Ok(Response::bytes(content_type, text.as_bytes()))
            })
        });
    probes.merge(private).middleware(|request, next| {
        request.set_response_header("cache-control", "no-store");
        request.set_response_header("x-content-type-options", "nosniff");
        request.set_response_header(
            "content-security-policy",
            "default-src 'self'; frame-ancestors 'none'",
        );
        Ok(next.run(request))
    })
}

fn probe(passes: bool, report: &impl Serialize) -> Response {
    Response::json(report).with_status(if passes {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    })
}

fn threads(request: &mut Request, state: &State) -> anyhow::Result<Response> {
    #[derive(Deserialize)]
    struct Query {
        format: Option<Format>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Format {
        Json,
        Text,
    }
    let Query { format } = request.query()?;
    // Elsewhere, so that probes are still answered while a million stacks are written out.
    Ok(selvage_runtime::offload(|| match format {
        Some(Format::Text) => Response::text(state.runtime.dump().to_string()),
        Some(Format::Json) | None => Response::json(&state.runtime.dump()),
    })?)
}

/// Loopback is this port's only protection, and a web page can reach loopback by pointing its own name there.
fn refuse_rebinding(request: &Request, addr: SocketAddr) -> Result<(), Problem> {
    let host = request.host();
    let name = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => host.split(':').next(),
    };
    let local = |name: &str| {
        name.is_empty() || name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    };
    if !addr.ip().is_loopback() || name.is_some_and(local) {
        return Ok(());
    }
    Err(
        Problem::new(StatusCode::MISDIRECTED_REQUEST, "unknown-host")
            .with_detail("On loopback, the admin port answers only to localhost or an IP address."),
    )
}
