//! The page at `/`. It is static, and gets its data from the same API as any client.

use selvage::http::{Response, Router};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{domain::Currency, shop::Shop};

pub(super) fn router<'a>() -> Router<'a> {
    let asset = |content_type, text: &'static str| {
        let policy = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";
        Ok(Response::bytes(content_type, text.as_bytes())
            .with_header("content-security-policy", policy)
            .with_header("x-content-type-options", "nosniff")
            .with_header("cache-control", "no-cache"))
    };
    Router::new()
        .get("/", move |_| {
            asset(
                "text/html; charset=utf-8",
                include_str!("../../page/index.html"),
            )
        })
        .get("/shop.css", move |_| {
            asset(
                "text/css; charset=utf-8",
                include_str!("../../page/shop.css"),
            )
        })
        .get("/shop.js", move |_| {
            asset(
                "text/javascript; charset=utf-8",
                include_str!("../../page/shop.js"),
            )
        })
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
        let currency = shop.store.currency();
        Self {
            currency,
            decimals: currency.decimals(),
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
