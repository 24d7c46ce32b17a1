//! W3C trace context, from the request that came in to the requests that go out.

use std::fmt::Display;
use std::str::FromStr;

use selvage_scoped::ScopedValue;

use crate::wire::head::Head;

/// The trace that the current code is part of.
///
/// The server binds it to a request's valid `traceparent` header, and the client sends it. To
/// name a span of your own as the parent, bind it again in middleware.
///
/// The client sends the request's `tracestate` along with it.
///
/// ```
/// # mod selvage { pub use selvage_http as http; }
/// use selvage::http::{Router, TRACEPARENT, TestClient, TraceParent};
///
/// let client = TestClient::new(Router::new().get("/", |request| {
///     Ok(request.header("traceparent").unwrap_or_default().to_owned())
/// }));
/// let parent = TraceParent::new(0xab, 0xcd, true);
/// let reply = TRACEPARENT.bind(parent, || client.get("/").send())?;
/// assert_eq!(reply.text(), "00-000000000000000000000000000000ab-00000000000000cd-01");
/// # anyhow::Ok(())
/// ```
pub static TRACEPARENT: ScopedValue<TraceParent> = ScopedValue::new();

/// The incoming `tracestate`, and the trace that it belongs to.
static TRACESTATE: ScopedValue<(u128, String)> = ScopedValue::new();

const SAMPLED: u8 = 1;

/// The value of a `traceparent` header; see [`TRACEPARENT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("00-{trace_id:032x}-{parent_id:016x}-{flags:02x}")]
pub struct TraceParent {
    trace_id: u128,
    parent_id: u64,
    flags: u8,
}

impl TraceParent {
    /// A place in a trace. Receivers ignore it if either id is zero.
    pub fn new(trace_id: u128, parent_id: u64, sampled: bool) -> Self {
        Self {
            trace_id,
            parent_id,
            flags: if sampled { SAMPLED } else { 0 },
        }
    }

    /// The id of the whole trace.
    pub fn trace_id(self) -> u128 {
        self.trace_id
    }

    /// The id of the calling span.
    pub fn parent_id(self) -> u64 {
        self.parent_id
    }

    /// Whether the caller may be recording this trace.
    pub fn sampled(self) -> bool {
        self.flags & SAMPLED != 0
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut hex = |digits: usize| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let is_hex = |part: &&str| part.len() == digits && part.bytes().all(is_digit);
            u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
        };
        let (version, trace_id, parent_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        // Later versions may add parts and flags, which must not be passed on as version 0.
        let flags = match version {
            0 if parts.next().is_none() => flags as u8,
            1..0xff => flags as u8 & SAMPLED,
            _ => return None,
        };
        (trace_id != 0 && parent_id != 0).then_some(Self {
            trace_id,
            parent_id: parent_id as u64,
            flags,
        })
    }
}

impl FromStr for TraceParent {
    type Err = InvalidTraceParent;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or(InvalidTraceParent)
    }
}

/// The text was not a `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a W3C traceparent")]
#[non_exhaustive]
pub struct InvalidTraceParent;

/// Runs `f` in the trace that `head` names, if it names exactly one.
#[inline]
pub(crate) fn continue_from<T>(head: &Head, f: impl FnOnce() -> T) -> T {
    if !head.is_traced {
        return f();
    }
    let parse = |value| TraceParent::parse(str::from_utf8(value).ok()?);
    let mut parents = head.values("traceparent").map(parse);
    let (Some(Some(parent)), None) = (parents.next(), parents.next()) else {
        return f();
    };
    let states: Vec<_> = head.values("tracestate").flat_map(str::from_utf8).collect();
    TRACEPARENT.bind(parent, || {
        TRACESTATE.bind((parent.trace_id, states.join(",")), f)
    })
}

/// Passes `add` the headers that carry the current trace.
pub(crate) fn pass_on(mut add: impl FnMut(&str, &dyn Display)) {
    let Ok(parent) = TRACEPARENT.try_with(|parent| *parent) else {
        return;
    };
    add("traceparent", &parent);
    let _ = TRACESTATE.try_with(|(trace_id, state)| {
        if *trace_id == parent.trace_id && !state.is_empty() {
            add("tracestate", state);
        }
    });
}
