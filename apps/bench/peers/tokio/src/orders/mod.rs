//! `POST /orders`, on two drivers. This is what they share: the request and the answers.

pub mod pipelined;
pub mod sqlx;

use std::fmt::Debug;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

const POOL_SIZE: u32 = 16;

#[derive(Deserialize)]
struct NewOrder {
    customer: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
}

#[derive(Serialize)]
struct Order {
    id: i64,
    customer: String,
    items: Vec<Line>,
    total_cents: i64,
}

#[derive(Serialize)]
struct Line {
    sku: String,
    quantity: i64,
    price_cents: i64,
}

impl Order {
    fn new(id: i64, customer: String, items: Vec<Line>) -> Self {
        let total_cents = items
            .iter()
            .map(|line| line.quantity * line.price_cents)
            .sum();
        Self {
            id,
            customer,
            items,
            total_cents,
        }
    }
}

#[derive(Serialize)]
struct Failure {
    #[serde(skip)]
    status: StatusCode,
    error: &'static str,
}

impl Failure {
    fn new(status: StatusCode, error: &'static str) -> Self {
        Self { status, error }
    }

    fn database(error: impl Debug) -> Self {
        eprintln!("database: {error:?}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "database error")
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// Checks a request, sorts its items and returns its idempotency key.
fn check<'a>(headers: &'a HeaderMap, items: &mut [Item]) -> Result<&'a str, Failure> {
    let Some(key) = headers
        .get("idempotency-key")
        .and_then(|key| key.to_str().ok())
    else {
        return Err(Failure::new(
            StatusCode::BAD_REQUEST,
            "missing Idempotency-Key",
        ));
    };
    if items.is_empty() || items.iter().any(|item| item.quantity == 0) {
        return Err(Failure::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "nothing to order",
        ));
    }
    // Locking inventory rows in one order keeps concurrent transactions from deadlocking.
    items.sort_by(|a, b| a.sku.cmp(&b.sku));
    Ok(key)
}
