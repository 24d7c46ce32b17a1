//! The page at `/`. It is static, and gets its data from the same API as any client.

use selvage::http::{Response, Router};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{domain::Currency, shop::Shop};

const HTML: &str = include_str!("../../page/index.html");
const CSS: &str = include_str!("../../page/shop.css");
const SCRIPT: &str = include_str!("../../page/shop.js");

pub(super) fn router<'a>() -> Router<'a> {
    Router::new()
        .get("/", |_| Ok(asset("text/html; charset=utf-8", HTML)))
        .get("/shop.css", |_| Ok(asset("text/css; charset=utf-8", CSS)))
        .get("/shop.js", |_| {
            Ok(asset("text/javascript; charset=utf-8", SCRIPT))
        })
}

fn asset(content_type: &'static str, text: &'static str) -> Response {
    let policy = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";
    Response::bytes(content_type, text.as_bytes())
        .with_header("content-security-policy", policy)
        .with_header("x-content-type-options", "nosniff")
        .with_header("cache-control", "no-cache")
}

/// How this shop is set up.
#[derive(Serialize, ToSchema)]
pub(super) struct About {
    #[schema(value_type = String, example = "GBP")]
    currency: Currency,
    /// How many digits of an amount are its fraction.
    decimals: usize,
    /// Whether orders need a `payment_method`.
    payments: bool,
    /// Whether the page can run a flash sale.
    flash_sale: bool,
}

impl About {
    pub(super) fn new(shop: &Shop, flash_sale: bool) -> Self {
        Self {
            currency: shop.store.currency,
            decimals: shop.store.currency.decimals(),
            payments: shop.payments.is_some(),
            flash_sale,
        }
    }
}

/// Describe the shop
#[utoipa::path(
    get, path = "/v1/shop", operation_id = "read_shop", tag = "shop",
    responses((status = 200, description = "The shop's set-up", body = About)),
)]
pub(super) fn about(about: &About) -> Response {
    Response::json(about)
}
