//! Runs middleware and a handler, and turns their errors and panics into responses.

use std::panic::{AssertUnwindSafe, catch_unwind};

use http::StatusCode;
use selvage_runtime::cancel::{self, Cancelled};

use super::{Handler, Layers, Path};
use crate::request::check_complete;
use crate::wire::Reader;
use crate::{Problem, Request, Response, unavailable};

#[derive(Clone, Copy)]
pub(super) enum End<'n> {
    Handler(&'n Handler<'n>),
    OtherMethods(&'n Path<'n>),
    Nothing,
}

/// The rest of the middleware and the handler; see [`Router::middleware`](super::Router::middleware).
#[derive(derive_more::Debug)]
#[debug("Next {{ .. }}")]
pub struct Next<'n> {
    pub(super) outer: &'n Layers<'n>,
    pub(super) inner: &'n Layers<'n>,
    /// How many middleware have been entered.
    pub(super) depth: usize,
    pub(super) end: End<'n>,
}

impl Next<'_> {
    /// Runs the rest. An error or a panic in there has already become its response, and so has a
    /// cancellation of the request that cut a loop short.
    pub fn run(self, request: &mut Request<'_>) -> Response {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.call(request)));
        request.wire.kept.hand_to(Reader::Middleware);
        let route = request.route;
        let problem = match (outcome, check_complete()) {
            (Ok(Ok(_)), Err(cancelled)) => request.cancelled(cancelled),
            (Ok(Ok(response)), Ok(())) if response.is_valid() => return response,
            (Ok(Ok(response)), Ok(())) => {
                let status = response.status().as_u16();
                tracing::error!(route, status, "a response is not fit to send");
                Problem::internal()
            }
            (Ok(Err(error)), _) => self.explain(&error, request),
            (Err(panic), _) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let panic = text.or(panic.downcast_ref::<&str>().copied());
                tracing::error!(route, panic, "a handler panicked");
                Problem::internal()
            }
        };
        request.abandon_stream();
        problem.into()
    }

    #[inline]
    fn call(&self, request: &mut Request<'_>) -> anyhow::Result<Response> {
        let mut chain = self.outer.middleware.iter().chain(&self.inner.middleware);
        if let Some(middleware) = chain.nth(self.depth) {
            request.wire.kept.hand_to(Reader::Middleware);
            let depth = self.depth + 1;
            return middleware(request, Self { depth, ..*self });
        }
        Ok(match self.end {
            End::Handler(handler) => match request.wire.check_length() {
                Ok(()) => {
                    request.wire.kept.hand_to(Reader::Handler);
                    return handler(request);
                }
                Err(problem) => problem.into(),
            },
            End::OtherMethods(path) => path.answer_other(request.method()),
            End::Nothing if request.path() == "*" => StatusCode::NO_CONTENT.into(),
            End::Nothing => Problem::new(StatusCode::NOT_FOUND, "not-found").into(),
        })
    }

    #[cold]
    fn explain(&self, error: &anyhow::Error, request: &Request<'_>) -> Problem {
        if let Some(problem) = Problem::find(error) {
            return problem.clone();
        }
        let mut maps = self.inner.error_maps.iter().chain(&self.outer.error_maps);
        match catch_unwind(AssertUnwindSafe(|| maps.find_map(|map| map(error)))) {
            Ok(Some(problem)) => return problem,
            Ok(None) => {}
            Err(_) => tracing::error!(route = request.route, "an error map panicked"),
        }
        if let Some(problem) = unavailable(error) {
            return problem;
        }
        if let Some(cancelled) = Cancelled::find(error.as_ref()) {
            return request.cancelled(cancelled);
        }
        let (route, error) = (request.route, format!("{error:#}"));
        match cancel::check() {
            // Probably the cancellation itself, passed through a library that drops causes.
            Err(cancelled) => {
                tracing::info!(route, error, "a cancelled handler failed");
                request.cancelled(cancelled)
            }
            Ok(()) => {
                tracing::error!(route, error, "a handler failed");
                Problem::internal()
            }
        }
    }
}
