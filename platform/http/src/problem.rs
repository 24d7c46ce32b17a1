//! Errors as clients see them.

mod unavailable;

use std::borrow::Cow;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use http::StatusCode;
use selvage_runtime::cancel::{Cancelled, Reason};
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value};

pub use self::unavailable::unavailable;
use crate::headers::Headers;

/// An error meant for the client, sent as RFC 9457 `application/problem+json`.
///
/// A handler's error is answered with the `Problem` in its chain of causes. Any other error is
/// logged and answered with a 500 that says nothing about it.
///
/// ```
/// # mod selvage { pub use selvage_http as http; }
/// use selvage::http::{Problem, Response, StatusCode};
///
/// let problem = Problem::new(StatusCode::CONFLICT, "out-of-stock").with("skus", ["A1"]);
/// assert_eq!(
///     Response::from(problem).body(),
///     br#"{"type":"/problems/out-of-stock","title":"Conflict","status":409,"skus":["A1"]}"#
/// );
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{} {}: {}", self.status().as_u16(), self.kind(), self.detail().unwrap_or(&self.0.title))]
pub struct Problem(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    status: StatusCode,
    kind: Cow<'static, str>,
    title: Cow<'static, str>,
    detail: Option<String>,
    members: Map<String, Value>,
    headers: Headers,
}

impl Problem {
    /// A problem whose `type` is `/problems/{kind}`, or `kind` itself if that is a URI or a path.
    pub fn new(status: StatusCode, kind: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Parts {
            status,
            kind: kind.into(),
            title: status.canonical_reason().unwrap_or("Error").into(),
            detail: None,
            members: Map::new(),
            headers: Headers::default(),
        }))
    }

    /// Sets the summary of this kind of problem. The default is the status's reason phrase.
    #[must_use]
    pub fn with_title(mut self, title: impl Into<Cow<'static, str>>) -> Self {
        self.0.title = title.into();
        self
    }

    /// Says what went wrong this time.
    #[must_use]
    pub fn with_detail(mut self, detail: impl Display) -> Self {
        self.0.detail = Some(detail.to_string());
        self
    }

    /// Adds a member of your own.
    ///
    /// # Panics
    /// If `name` is `type`, `title`, `status` or `detail`, or `value` has no JSON form.
    #[must_use]
    #[track_caller]
    pub fn with(mut self, name: impl Into<String>, value: impl Serialize) -> Self {
        let name = name.into();
        assert!(
            !["type", "title", "status", "detail"].contains(&name.as_str()),
            "`{name}` is a standard member of a problem; give yours another name"
        );
        let value = serde_json::to_value(value).expect("a problem's member must have a JSON form");
        self.0.members.insert(name, value);
        self
    }

    /// Adds a header to the response, as [`Response::with_header`](crate::Response::with_header).
    #[must_use]
    pub fn with_header(mut self, name: impl AsRef<str>, value: impl Display) -> Self {
        self.0.headers.append(name.as_ref(), &value);
        self
    }

    /// Sets `Retry-After`, rounded up to whole seconds.
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        self.0.headers.remove_first("retry-after");
        self.with_header("retry-after", wait.as_nanos().div_ceil(1_000_000_000))
    }

    /// The status to answer with.
    pub fn status(&self) -> StatusCode {
        self.0.status
    }

    /// The kind given to [`Problem::new`].
    pub fn kind(&self) -> &str {
        &self.0.kind
    }

    /// What went wrong this time.
    pub fn detail(&self) -> Option<&str> {
        self.0.detail.as_deref()
    }

    pub(crate) fn headers(&self) -> &Headers {
        &self.0.headers
    }

    /// The outermost problem among `error`'s causes.
    pub(crate) fn find(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref().or_else(|| {
            error
                .chain()
                .find_map(|cause| match cause.downcast_ref::<io::Error>() {
                    Some(error) => error.get_ref()?.downcast_ref(),
                    None => cause.downcast_ref(),
                })
        })
    }

    pub(crate) fn internal() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal")
    }

    #[cold]
    pub(crate) fn malformed(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed-request").with_detail(detail)
    }

    pub(crate) fn too_slow(part: &str) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "request-timeout")
            .with_detail(format_args!("the request's {part} did not arrive in time"))
    }

    pub(crate) fn too_large(limit: u64) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body-too-large")
            .with_detail(format_args!("the body is over the limit of {limit} bytes"))
    }

    pub(crate) fn unavailable(kind: &'static str, detail: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, kind)
            .with_detail(detail)
            .with_retry_after(Duration::from_secs(1))
    }

    /// Uses nginx's 499, which keeps impatient clients out of a service's count of 5xx.
    pub(crate) fn client_gone() -> Self {
        let status = StatusCode::from_u16(499).expect("499 is in range");
        Self::new(status, "client-closed")
            .with_title("Client Closed Request")
            .with_detail("the client closed its side of the connection before the answer was ready")
    }
}

impl From<Cancelled> for Problem {
    fn from(cancelled: Cancelled) -> Self {
        match cancelled.reason() {
            Reason::Deadline => Self::unavailable("deadline-exceeded", "the request took too long"),
            Reason::Shutdown => Self::unavailable("shutting-down", "the server is shutting down"),
            _ => Self::unavailable("cancelled", "the request was cancelled"),
        }
    }
}

impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (parts, kind) = (&self.0, self.kind());
        let is_reference = kind.contains(':') || kind.starts_with('/');
        let prefix = if is_reference { "" } else { "/problems/" };
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("type", &format_args!("{prefix}{kind}"))?;
        map.serialize_entry("title", &parts.title)?;
        map.serialize_entry("status", &parts.status.as_u16())?;
        if let Some(detail) = &parts.detail {
            map.serialize_entry("detail", detail)?;
        }
        for (name, value) in &parts.members {
            map.serialize_entry(name, value)?;
        }
        map.end()
    }
}
