//! Response heads and chunks as bytes.

use std::cell::RefCell;
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;

use crate::Response;
use crate::headers::Headers;

/// How the client will find the end of a response's body.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Length(u64),
    Chunked,
    /// The connection closes, or the status allows no body.
    Unstated,
}

/// What to say in `Connection`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Persistence {
    Implied,
    /// An HTTP/1.0 client assumes a close unless told otherwise.
    KeepAlive,
    Close,
}

pub(crate) const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
pub(crate) const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// Whether a response with this status may carry content.
#[inline]
pub(crate) fn allows_content(status: StatusCode) -> bool {
    !matches!(status.as_u16(), 204 | 205 | 304)
}

/// How a body of a known length ends under this status.
#[inline]
pub(crate) fn sized(status: StatusCode, length: u64) -> Ending {
    match status.as_u16() {
        204 | 304 => Ending::Unstated,
        205 => Ending::Length(0),
        _ => Ending::Length(length),
    }
}

pub(crate) fn head(
    out: &mut Vec<u8>,
    response: &Response,
    extra: &Headers,
    ending: Ending,
    persistence: Persistence,
    now: Instant,
) {
    let status = response.status();
    if status == StatusCode::OK {
        out.extend_from_slice(b"HTTP/1.1 200 OK\r\n");
    } else {
        let reason = status.canonical_reason().unwrap_or("");
        for part in ["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
    }
    let is_problem = response.problem().is_some();
    if !response.content_type.is_empty() && (is_problem || !extra.has_content_type) {
        line(out, b"content-type: ", response.content_type);
    }
    match ending {
        Ending::Length(length) => {
            line(out, b"content-length: ", itoa::Buffer::new().format(length));
        }
        Ending::Chunked => line(out, b"transfer-encoding: ", "chunked"),
        Ending::Unstated => {}
    }
    match persistence {
        Persistence::Implied => {}
        Persistence::KeepAlive => line(out, b"connection: ", "keep-alive"),
        Persistence::Close => line(out, b"connection: ", "close"),
    }
    date(out, now);
    extra.write_merged(&response.headers, is_problem, out);
    out.extend_from_slice(b"\r\n");
}

pub(crate) fn chunk(out: &mut Vec<u8>, content: &[u8]) {
    write!(out, "{:x}\r\n", content.len()).expect("writing to a Vec cannot fail");
    out.extend_from_slice(content);
    out.extend_from_slice(b"\r\n");
}

#[inline(always)]
fn line(out: &mut Vec<u8>, label: &[u8], value: impl AsRef<[u8]>) {
    out.extend_from_slice(label);
    out.extend_from_slice(value.as_ref());
    out.extend_from_slice(b"\r\n");
}

/// Writes `Date`, which each thread formats once a second.
fn date(out: &mut Vec<u8>, now: Instant) {
    thread_local! {
        static CACHE: RefCell<(Option<Instant>, [u8; 29])> = const { RefCell::new((None, [0; _])) };
    }
    CACHE.with_borrow_mut(|(stale_at, text)| {
        if stale_at.is_none_or(|stale_at| now >= stale_at) {
            let wall = SystemTime::now();
            let since_epoch = wall
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default();
            let rest_of_second = Duration::new(0, 1_000_000_000 - since_epoch.subsec_nanos());
            *stale_at = Some(now + rest_of_second);
            let date = httpdate::HttpDate::from(wall);
            write!(&mut text[..], "{date}").expect("a date has a fixed length");
        }
        line(out, b"date: ", *text);
    });
}
