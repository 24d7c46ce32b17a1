//! What the admin port serves: the probes, the metrics, the thread dump and the console.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use selvage_http::{Problem, Request, Response, Router, StatusCode};
use serde::{Deserialize, Serialize};

use super::{
    exposition,
    health::{Liveness, Readiness},
    status::{self, History},
};
use crate::state::State;

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
const INDEX: &str = include_str!("../../console/index.html");

/// The path, type and text of one of the console's files.
macro_rules! asset {
    ($name:literal, $content_type:expr) => {
        (
            concat!("/console/", $name),
            $content_type,
            include_str!(concat!("../../console/", $name)),
        )
    };
}

const ASSETS: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", INDEX),
    asset!("icon.svg", "image/svg+xml"),
    asset!("console.css", "text/css; charset=utf-8"),
    asset!("main.js", JAVASCRIPT),
    asset!("dom.js", JAVASCRIPT),
    asset!("panels.js", JAVASCRIPT),
    asset!("plot.js", JAVASCRIPT),
    asset!("tree.js", JAVASCRIPT),
];

pub(super) fn router<'a>(
    state: &'a Arc<State>,
    history: &'a Mutex<History>,
    addr: SocketAddr,
) -> Router<'a> {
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
                exposition::CONTENT_TYPE,
                exposition::encode(state)?.into_bytes(),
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
    if !addr.ip().to_canonical().is_loopback() || name.is_some_and(local) {
        return Ok(());
    }
    Err(
        Problem::new(StatusCode::MISDIRECTED_REQUEST, "unknown-host")
            .with_detail("On loopback, the admin port answers only to localhost or an IP address."),
    )
}
