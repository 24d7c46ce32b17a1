//! The OpenAPI document, generated from the handlers and their types.

use utoipa::{
    IntoParams, OpenApi, ToSchema,
    openapi::{
        self, Content, Ref, RefOr, Response,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use uuid::Uuid;

use super::{dead_letters, orders, page, products};

#[derive(OpenApi)]
#[openapi(
    info(title = "Orders"),
    paths(
        orders::place, orders::list, orders::read, orders::cancel, orders::fulfil,
        products::list, products::read, products::save, products::adjust, products::ledger,
        dead_letters::list, dead_letters::replay, page::about,
    ),
    components(schemas(Problem)),
    security(("key" = [])),
)]
struct Api;

/// What any request can be answered with.
const COMMON: [(&str, &str); 5] = [
    ("400", "The request is malformed"),
    ("401", "The bearer key is missing or unknown"),
    ("403", "The key's role, or the Host, is not allowed"),
    ("429", "Too many requests; see `Retry-After`"),
    ("503", "Repeat the same request after `Retry-After`"),
];

pub(super) fn document() -> openapi::OpenApi {
    let mut document = Api::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("key", bearer);

    let paths = document.paths.paths.values_mut();
    let operations = paths.flat_map(|path| [&mut path.get, &mut path.put, &mut path.post]);
    for operation in operations.flatten() {
        let responses = &mut operation.responses.responses;
        responses.extend(COMMON.map(|(status, why)| (status.into(), Response::new(why).into())));
        if operation.request_body.is_some() {
            let why = "The `Content-Type` is not `application/json`";
            responses.insert("415".into(), Response::new(why).into());
        }
        for (status, response) in responses {
            if let (RefOr::T(response), false) = (response, status.starts_with('2')) {
                let problem = Content::new(Some(Ref::from_schema_name("Problem")));
                (response.content).insert("application/problem+json".into(), problem.into());
            }
        }
    }
    document
}

/// An error, by RFC 9457.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes")]
struct Problem {
    /// Names the cause, such as `/problems/insufficient-stock`.
    r#type: String,
    title: String,
    status: u16,
    detail: Option<String>,
    /// The products that are unknown or short.
    skus: Option<Vec<String>>,
    /// The approval check that refused or failed.
    check: Option<String>,
    /// The order that went unpaid.
    order_id: Option<Uuid>,
}

#[derive(IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct IdempotencyKey(
    /// Unique to this request among the caller's, and the same when it is retried.
    #[param(min_length = 1, max_length = 255, pattern = r"^[!-~]([\t -~]*[!-~])?$")]
    String,
);

#[derive(IntoParams)]
#[into_params(names("sku"), parameter_in = Path)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct Sku(
    /// Case-sensitive.
    #[param(
        min_length = 1,
        max_length = 255,
        pattern = r"^[^\u0000]*$",
        example = "MUG"
    )]
    String,
);
