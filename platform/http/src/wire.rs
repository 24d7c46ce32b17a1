//! One connection's messages: heads and bodies in, responses out.

pub(crate) mod body;
pub(crate) mod encode;
pub(crate) mod head;
mod input;
mod kept;

use std::io;
use std::time::{Duration, Instant};

use http::StatusCode;
use selvage_runtime::cancel::{self, Cancelled};
use selvage_runtime::time;

use self::body::Decoder;
use self::head::Head;
use self::input::Input;
use self::kept::Kept;
pub(crate) use self::kept::Reader;
use crate::headers::{Headers, is_token};
use crate::server::Limits;
use crate::transport::Transport;
use crate::{Problem, Response, later};

/// The body and write timeouts start again after this many bytes, which sets a least speed
/// without capping the size.
const STRIDE: usize = 64 * 1024;
/// Output is gathered up to this size before it is sent.
pub(crate) const BATCH: usize = 16 * 1024;
/// The most of an unread body that is read and dropped to keep the connection.
const MAX_DISCARD: u64 = 256 * 1024;
/// How long a last word may take: an answer after cancellation, or the wait for the peer's close.
const LAST_WORD: Duration = Duration::from_secs(1);

pub(crate) struct Wire {
    pub(crate) transport: Transport,
    pub(crate) input: Input,
    pub(crate) output: Vec<u8>,
    /// Headers for whichever response answers the current request.
    pub(crate) extra: Headers,
    pub(crate) kept: Kept,
    body: Body,
    body_timeout: Duration,
    write_timeout: Duration,
}

/// Progress through the current request's body.
#[derive(Default)]
struct Body {
    decoder: Decoder,
    limit: u64,
    owes_continue: bool,
    deadline: Option<Instant>,
    since_deadline: usize,
    /// Once reading has failed, the end of the body is unknown for good.
    failure: Option<BodyError>,
}

#[derive(Clone)]
pub(crate) enum BodyError {
    Refused(Problem),
    Cancelled(Cancelled),
}

impl Wire {
    pub(crate) fn new(transport: Transport, limits: &Limits) -> Self {
        Self {
            transport,
            input: Input::default(),
            output: Vec::new(),
            extra: Headers::default(),
            kept: Kept::default(),
            body: Body::default(),
            body_timeout: limits.body_timeout,
            write_timeout: limits.write_timeout,
        }
    }

    #[inline]
    pub(crate) fn fill(&mut self, by: Instant) -> io::Result<usize> {
        self.input.fill(&mut self.transport, by)
    }

    /// Whether a request has begun to arrive. Drops the empty lines that some clients send first.
    #[inline]
    pub(crate) fn has_request(&mut self) -> bool {
        while self.input.bytes().starts_with(b"\r\n") {
            self.input.consume(2);
        }
        !matches!(self.input.bytes(), b"" | b"\r")
    }

    /// Reads the head that has begun to arrive. `now` moves on if that takes more reads.
    pub(crate) fn read_head(
        &mut self,
        head: &mut Head,
        limits: &Limits,
        now: &mut Instant,
    ) -> Result<(), Problem> {
        let started = *now;
        let mut searched = 0;
        loop {
            let bytes = self.input.bytes();
            let bytes = &bytes[..bytes.len().min(limits.max_head)];
            if bytes.first().is_some_and(|&first| !is_token(first)) {
                return Err(Problem::malformed(
                    "the request does not start with a method",
                ));
            }
            // Parsing only when a line has ended bounds the work that a dripping client can cause.
            if let Some(line_end) = bytes[searched..].iter().rposition(|&byte| byte == b'\n')
                && let Some(len) = head.parse(&bytes[..=searched + line_end])?
            {
                self.input.consume(len);
                return Ok(());
            }
            searched = bytes.len();
            if searched == limits.max_head {
                return Err(head_too_large(bytes));
            }
            match self.fill(later(started, limits.head_timeout)) {
                Ok(1..) => *now = time::now(),
                ended => {
                    return Err(match read_failure(ended.err(), "head") {
                        BodyError::Refused(problem) => problem,
                        BodyError::Cancelled(cancelled) => cancelled.into(),
                    });
                }
            }
        }
    }

    #[inline]
    pub(crate) fn start_body(&mut self, head: &Head, limit: usize) {
        let decoder = Decoder::new(head.framing);
        let owes_continue = head.expects_continue && !decoder.is_done();
        self.body = Body {
            decoder,
            limit: limit as u64,
            owes_continue,
            ..Body::default()
        };
    }

    /// Refuses a body as soon as it is announced to be too long.
    #[inline]
    pub(crate) fn check_length(&self) -> Result<(), Problem> {
        let Body { decoder, limit, .. } = &self.body;
        if decoder.announced() > *limit {
            Err(Problem::too_large(*limit))
        } else {
            Ok(())
        }
    }

    /// Reads the rest of the body into `kept`.
    pub(crate) fn keep_body(&mut self) -> Result<(), BodyError> {
        self.kept.check()?;
        // Memory follows the bytes that arrive, not the length that the client claims.
        while !self.is_body_done() {
            self.read_body(usize::MAX, |kept, part| kept.bytes.extend_from_slice(part))?;
        }
        Ok(())
    }

    /// Gives the current reader its next bytes of the body.
    pub(crate) fn stream_body(&mut self, buffer: &mut [u8]) -> Result<usize, BodyError> {
        self.kept.check()?;
        if !self.kept.unread().is_empty() {
            return Ok(self.kept.replay(buffer));
        }
        self.read_body(buffer.len(), |kept, part| {
            buffer[..part.len()].copy_from_slice(part);
            kept.record(part);
        })
    }

    /// Passes some of the body, at most `max` bytes, to `take`. Returns zero at its end.
    fn read_body(
        &mut self,
        max: usize,
        take: impl FnOnce(&mut Kept, &[u8]),
    ) -> Result<usize, BodyError> {
        if let Some(failure) = &self.body.failure {
            return Err(failure.clone());
        }
        let ready = self.await_content().inspect_err(|failure| {
            // A cancelled read took nothing, so a caller with a timeout of its own may try again.
            if let BodyError::Refused(_) = failure {
                self.body.failure = Some(failure.clone());
            }
        })?;
        let len = ready.min(max);
        if len > 0 {
            take(&mut self.kept, &self.input.bytes()[..len]);
            self.input.consume(len);
            self.body.decoder.took_content(len);
        }
        Ok(len)
    }

    /// Reads until the input starts with content, and returns how much.
    fn await_content(&mut self) -> Result<usize, BodyError> {
        self.check_length().map_err(BodyError::Refused)?;
        self.send_continue()
            .map_err(|error| read_failure(Some(error), "body"))?;
        loop {
            let framing = self.body.decoder.skip_framing(self.input.bytes());
            self.input.consume(framing.map_err(BodyError::Refused)?);
            self.check_length().map_err(BodyError::Refused)?;
            if self.body.decoder.is_done() || !self.input.is_empty() {
                let buffered = self.input.bytes().len() as u64;
                return Ok(self.body.decoder.content_ahead().min(buffered) as usize);
            }
            if self.body.since_deadline >= STRIDE {
                (self.body.deadline, self.body.since_deadline) = (None, 0);
            }
            let by = *self
                .body
                .deadline
                .get_or_insert_with(|| time::after(self.body_timeout));
            match self.fill(by) {
                Ok(len @ 1..) => self.body.since_deadline += len,
                ended => return Err(read_failure(ended.err(), "body")),
            }
        }
    }

    /// Asks for the body, if the client is waiting to be asked.
    pub(crate) fn send_continue(&mut self) -> io::Result<()> {
        if !std::mem::take(&mut self.body.owes_continue) {
            return Ok(());
        }
        self.output.extend_from_slice(encode::CONTINUE);
        self.flush(time::now())
    }

    /// Whether the next request can be reached without reading much more of this one.
    #[inline]
    pub(crate) fn can_finish_body(&self) -> bool {
        let Body {
            decoder,
            failure,
            owes_continue,
            ..
        } = &self.body;
        decoder.is_done()
            || failure.is_none()
                && !owes_continue
                && decoder.content_ahead() <= MAX_DISCARD
                && self.check_length().is_ok()
    }

    #[inline]
    pub(crate) fn is_body_done(&self) -> bool {
        self.body.decoder.is_done()
    }

    /// Drops what the handler left of the body. Returns whether its end was reached.
    pub(crate) fn discard_body(&mut self) -> bool {
        let limit = self.body.decoder.announced().saturating_add(MAX_DISCARD);
        self.body.limit = self.body.limit.min(limit);
        while let Ok(1..) = self.read_body(usize::MAX, |_, _| ()) {}
        self.is_body_done()
    }

    /// Sends the output. After an error, what was not sent is still there.
    #[inline]
    pub(crate) fn flush(&mut self, now: Instant) -> io::Result<()> {
        let mut rest = &self.output[..];
        let result = send(&mut self.transport, &mut rest, now, self.write_timeout);
        let sent = self.output.len() - rest.len();
        self.output.drain(..sent);
        result
    }

    /// Sends a response that is held in memory.
    #[inline]
    pub(crate) fn respond(
        &mut self,
        response: &Response,
        head_only: bool,
        persistence: encode::Persistence,
        now: Instant,
    ) -> io::Result<()> {
        let (status, body) = (response.status(), response.body());
        let ending = encode::sized(status, body.len() as u64);
        encode::head(
            &mut self.output,
            response,
            &self.extra,
            ending,
            persistence,
            now,
        );
        let has_body = !head_only && encode::allows_content(status);
        self.finish_response(if has_body { body } else { &[] }, now)
    }

    /// Sends the output and then `body`. Cancellation leaves this a moment to finish: the work is
    /// done by now, and the client should learn of it.
    #[inline]
    pub(crate) fn finish_response(&mut self, body: &[u8], now: Instant) -> io::Result<()> {
        let (start, mut rest) = body.split_at(body.len().min(BATCH));
        self.output.extend_from_slice(start);
        let mut attempt = || {
            self.flush(now)?;
            if rest.is_empty() {
                return Ok(());
            }
            send(
                &mut self.transport,
                &mut rest,
                time::now(),
                self.write_timeout,
            )
        };
        match attempt() {
            Err(error) if Cancelled::find(&error).is_some() => cancel::shield(LAST_WORD, attempt),
            result => result,
        }
    }

    /// Ends the connection in order.
    pub(crate) fn close(&mut self) {
        self.transport.finish(time::after(LAST_WORD));
    }

    /// Ends a connection whose peer may still be sending. Closing over unread bytes would reset
    /// it, and could destroy the answer before the peer reads it (RFC 9112, section 9.6).
    pub(crate) fn close_lingering(&mut self) {
        self.close();
        let by = time::after(2 * LAST_WORD);
        while time::now() < by && matches!(self.fill(by), Ok(1..)) {
            self.input.consume(self.input.bytes().len());
        }
    }

    /// Makes the close a reset, so that a cut-off response cannot pass for a whole one.
    pub(crate) fn abort(&mut self) {
        if let Some(socket) = self.transport.socket() {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    }

    /// Frees the buffers between requests.
    pub(crate) fn release_buffers(&mut self) {
        (self.output, self.extra, self.kept) = Default::default();
        if self.input.is_empty() {
            self.input = Input::default();
        }
    }
}

/// Sends `bytes`, leaving in it whatever was not sent.
#[inline]
fn send(
    transport: &mut Transport,
    bytes: &mut &[u8],
    now: Instant,
    timeout: Duration,
) -> io::Result<()> {
    let (mut by, mut since_deadline) = (later(now, timeout), 0);
    while !bytes.is_empty() {
        let len = transport.write(bytes, Some(by))?;
        *bytes = &bytes[len..];
        since_deadline += len;
        if since_deadline >= STRIDE {
            (by, since_deadline) = (time::after(timeout), 0);
        }
    }
    transport.flush(Some(by))
}

/// Why a part of the request stopped arriving. No error means that the stream ended.
#[cold]
fn read_failure(error: Option<io::Error>, part: &str) -> BodyError {
    if let Some(cancelled) = error.as_ref().and_then(|error| Cancelled::find(error)) {
        return BodyError::Cancelled(cancelled);
    }
    BodyError::Refused(match error {
        Some(error) if error.kind() == io::ErrorKind::TimedOut => Problem::too_slow(part),
        _ => Problem::malformed(format_args!(
            "the connection ended inside the request's {part}"
        )),
    })
}

#[cold]
fn head_too_large(bytes: &[u8]) -> Problem {
    let limit = bytes.len();
    if bytes.contains(&b'\n') {
        head::too_large(format_args!(
            "the request's head is over the limit of {limit} bytes"
        ))
    } else {
        Problem::new(StatusCode::URI_TOO_LONG, "target-too-long").with_detail(format_args!(
            "the request line is over the limit of {limit} bytes"
        ))
    }
}
