//! The HTTP interface. Handlers are plain functions that borrow the shop.

mod access;
mod dead_letters;
mod openapi;
mod orders;
mod page;
mod paging;
mod problem;
mod products;

use selvage::http::{Problem, Request, Response, Router, StatusCode};
use uuid::Uuid;

use crate::{
    domain::{Attempt, Refusal},
    shop::Shop,
};

pub(crate) use access::{Access, require_admin};

const MAX_KEY_BYTES: usize = 255;

/// `demo` holds the routes that `--demo` adds.
pub(crate) fn router<'a>(
    shop: &'a Shop,
    access: &'a Access,
    demo: Option<Router<'a>>,
) -> Router<'a> {
    let about = page::About::new(shop, demo.is_some());
    let api = Router::new()
        .middleware(|r, next| access.authenticate(r, next))
        .get("/v1/shop", move |_| Ok(page::about(&about)))
        .get("/v1/products", |r| products::list(shop, r))
        .get("/v1/products/{sku}", |r| products::read(shop, r))
        .put("/v1/products/{sku}", |r| products::save(shop, r))
        .get("/v1/products/{sku}/adjustments", |r| {
            products::ledger(shop, r)
        })
        .post("/v1/products/{sku}/adjustments", |r| {
            products::adjust(shop, r)
        })
        .get("/v1/orders", |r| orders::list(shop, r))
        .post("/v1/orders", |r| orders::place(shop, r))
        .get("/v1/orders/{id}", |r| orders::read(shop, r))
        .post("/v1/orders/{id}/cancel", |r| orders::cancel(shop, r))
        .post("/v1/orders/{id}/fulfil", |r| orders::fulfil(shop, r))
        .get("/v1/dead-letters", |r| dead_letters::list(shop, r))
        .post("/v1/dead-letters/{id}/replay", |r| {
            dead_letters::replay(shop, r)
        })
        .merge(demo.unwrap_or_default());

    let contract = openapi::document();
    Router::new()
        .middleware(|r, next| access.guard_host(r, next))
        .map_error(problem::from_error)
        .get("/openapi.json", move |_| Ok(Response::json(&contract)))
        .merge(page::router())
        .merge(api)
}

fn bad_request(kind: &'static str, detail: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, kind).with_detail(detail)
}

/// The `{id}` in the path. Text that is no id names nothing.
fn id(request: &Request<'_>, of: &'static str) -> Result<Uuid, Refusal> {
    request.param("id").map_err(|_| Refusal::NotFound(of))
}

fn idempotency_key<'r>(request: &Request<'r>) -> Result<&'r str, Problem> {
    match request.header("idempotency-key") {
        None | Some("") => Err(bad_request(
            "missing-idempotency-key",
            "send an Idempotency-Key header, and the same one when you retry",
        )),
        Some(key) if key.len() > MAX_KEY_BYTES => Err(bad_request(
            "invalid-idempotency-key",
            format_args!("the Idempotency-Key is longer than {MAX_KEY_BYTES} bytes"),
        )),
        Some(key) => Ok(key),
    }
}

/// Marks the response, whatever it turns out to be, if the attempt was a replay.
fn mark_replay<T>(request: &mut Request<'_>, attempt: Attempt<T>) -> T {
    match attempt {
        Attempt::First(value) => value,
        Attempt::Replayed(value) => {
            request.set_response_header("idempotent-replayed", "true");
            value
        }
    }
}

#[cfg(test)]
mod tests;
