//! From a method and path to a handler and the middleware around it.

mod cost;
mod dispatch;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};

pub(crate) use self::cost::Cost;
use self::dispatch::End;
pub use self::dispatch::Next;
use crate::{Problem, Request, Response};

type Handler<'a> = dyn Fn(&mut Request<'_>) -> anyhow::Result<Response> + Send + Sync + 'a;
type Middleware<'a> =
    dyn Fn(&mut Request<'_>, Next<'_>) -> anyhow::Result<Response> + Send + Sync + 'a;
type ErrorMap<'a> = dyn Fn(&anyhow::Error) -> Option<Problem> + Send + Sync + 'a;

/// Routes and the middleware around them. Handlers may borrow anything that outlives `'a`.
///
/// A pattern is a path with parameters: `/orders/{id}` matches one segment and `/files/{*rest}`
/// the rest of the path. A GET route also serves HEAD. The router answers 404, 405 and OPTIONS
/// itself, the last two with `Allow`.
///
/// Literal segments are compared as they were sent. Parameters are percent-decoded after routing,
/// so `%2F` does not split a segment.
///
/// ```
/// # mod selvage { pub use selvage_http as http; }
/// use selvage::http::{Next, Problem, Request, Response, Router, StatusCode, TestClient};
///
/// fn staff_only(request: &mut Request, next: Next) -> anyhow::Result<Response> {
///     if request.header("x-role") != Some("staff") {
///         return Err(Problem::new(StatusCode::FORBIDDEN, "staff-only").into());
///     }
///     Ok(next.run(request))
/// }
///
/// let staff = Router::new().delete("/orders/{id}", |_| Ok(())).middleware(staff_only);
/// let client = TestClient::new(Router::new().get("/", |_| Ok("open")).merge(staff));
/// assert_eq!(client.get("/").send()?.status(), 200);
/// assert_eq!(client.delete("/orders/7").send()?.status(), 403);
/// # anyhow::Ok(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Router<'a> {
    tree: matchit::Router<usize>,
    paths: Vec<Path<'a>>,
    fallback: Option<Route<'a>>,
    layers: Layers<'a>,
    /// The layers of a router that this one merely wraps, which still see its 404s.
    wrapped: Layers<'a>,
    /// The path of the route added last.
    last: Option<usize>,
    /// That of the requests that match no route, which still run middleware.
    unrouted: Cost,
}

/// The routes that share a pattern. There is at least one.
struct Path<'a> {
    pattern: &'static str,
    routes: Vec<(Method, Route<'a>)>,
}

struct Route<'a> {
    handler: Box<Handler<'a>>,
    /// What it brought from the routers that it was merged from.
    layers: Layers<'a>,
    timeout: Option<Duration>,
    max_body: Option<usize>,
    cost: Cost,
}

#[derive(Clone, Default)]
struct Layers<'a> {
    /// Outermost first.
    middleware: Vec<Arc<Middleware<'a>>>,
    /// Innermost first.
    error_maps: Vec<Arc<ErrorMap<'a>>>,
}

impl Layers<'_> {
    fn put_inside(&mut self, outer: &Self) {
        self.middleware
            .splice(..0, outer.middleware.iter().cloned());
        self.error_maps.extend(outer.error_maps.iter().cloned());
    }
}

impl<'a> Route<'a> {
    fn new<R: Into<Response>>(
        handler: impl Fn(&mut Request<'_>) -> anyhow::Result<R> + Send + Sync + 'a,
    ) -> Self {
        Self {
            handler: Box::new(move |request| handler(request).map(Into::into)),
            layers: Layers::default(),
            timeout: None,
            max_body: None,
            cost: Cost::default(),
        }
    }
}

macro_rules! routes_for {
    ($($name:ident $method:ident),*) => {$(
        #[doc = concat!("Adds a ", stringify!($method), " route, as [`route`](Self::route) does.")]
        #[track_caller]
        pub fn $name<R: Into<Response>>(
            self,
            pattern: &'static str,
            handler: impl Fn(&mut Request<'_>) -> anyhow::Result<R> + Send + Sync + 'a,
        ) -> Self {
            self.route(Method::$method, pattern, handler)
        }
    )*};
}

impl<'a> Router<'a> {
    /// A router that answers everything with 404.
    pub fn new() -> Self {
        Self::default()
    }

    routes_for!(get GET, post POST, put PUT, patch PATCH, delete DELETE);

    /// Adds a route.
    ///
    /// # Panics
    /// If the pattern is malformed or clashes with an earlier route.
    #[track_caller]
    pub fn route<R: Into<Response>>(
        mut self,
        method: Method,
        pattern: &'static str,
        handler: impl Fn(&mut Request<'_>) -> anyhow::Result<R> + Send + Sync + 'a,
    ) -> Self {
        self.insert(method, pattern, Route::new(handler));
        self
    }

    #[track_caller]
    fn insert(&mut self, method: Method, pattern: &'static str, route: Route<'a>) {
        assert!(
            pattern.starts_with('/'),
            "the route `{pattern}` must start with a slash"
        );
        let known = self.paths.iter().position(|path| path.pattern == pattern);
        let index = known.unwrap_or(self.paths.len());
        if known.is_none() {
            if let Err(error) = self.tree.insert(pattern, index) {
                panic!("cannot add the route `{pattern}`: {error}");
            }
            let routes = Vec::new();
            self.paths.push(Path { pattern, routes });
        }
        let path = &mut self.paths[index];
        assert!(
            path.route(&method).is_none(),
            "the route `{method} {pattern}` was added twice"
        );
        path.routes.push((method, route));
        self.last = Some(index);
        self.wrapped = Layers::default();
    }

    /// Gives the route added last its own deadline, in place of the server's `request_timeout`.
    ///
    /// # Panics
    /// Unless it follows a route.
    #[track_caller]
    pub fn route_timeout(mut self, timeout: Duration) -> Self {
        self.last_route().timeout = Some(timeout);
        self
    }

    /// Gives the route added last its own limit on bodies, in place of the server's `max_body`.
    ///
    /// # Panics
    /// Unless it follows a route.
    #[track_caller]
    pub fn route_max_body(mut self, bytes: usize) -> Self {
        self.last_route().max_body = Some(bytes);
        self
    }

    #[track_caller]
    fn last_route(&mut self) -> &mut Route<'a> {
        let index = self.last.expect("a route's limit must follow the route");
        let (_, route) = self.paths[index].routes.last_mut().expect("it has a route");
        route
    }

    /// Handles the paths that match no pattern.
    pub fn fallback<R: Into<Response>>(
        mut self,
        handler: impl Fn(&mut Request<'_>) -> anyhow::Result<R> + Send + Sync + 'a,
    ) -> Self {
        self.fallback = Some(Route::new(handler));
        self.last = None;
        self
    }

    /// Wraps everything this router answers, whether its routes were added before or after.
    /// The middleware added first is outermost.
    ///
    /// ```
    /// # mod selvage { pub use selvage_http as http; }
    /// use selvage::http::{Router, TestClient};
    ///
    /// let router = Router::new()
    ///     .middleware(|request, next| Ok(next.run(request).with_header("x-shop", "tea")))
    ///     .get("/", |_| Ok("hello"));
    /// assert_eq!(TestClient::new(router).get("/").send()?.header("x-shop"), Some("tea"));
    /// # anyhow::Ok(())
    /// ```
    pub fn middleware(
        mut self,
        middleware: impl Fn(&mut Request<'_>, Next<'_>) -> anyhow::Result<Response> + Send + Sync + 'a,
    ) -> Self {
        self.layers.middleware.push(Arc::new(middleware));
        self
    }

    /// Says how to answer errors that hold no [`Problem`], such as a database's. `None` passes
    /// the error to the next map, and in the end to the default: 503 for a cancellation or
    /// what [`unavailable`](crate::unavailable) knows, or else 500.
    ///
    /// ```
    /// # mod selvage { pub use selvage_http as http; }
    /// use selvage::http::{Problem, Router, StatusCode, TestClient};
    /// use std::num::ParseIntError;
    ///
    /// let bad_number = || Problem::new(StatusCode::BAD_REQUEST, "bad-number");
    /// let router = Router::new()
    ///     .map_error(|error| error.is::<ParseIntError>().then(bad_number))
    ///     .get("/", |_| Ok("many".parse::<u8>()?.to_string()));
    /// assert_eq!(TestClient::new(router).get("/").send()?.status(), 400);
    /// # anyhow::Ok(())
    /// ```
    pub fn map_error(
        mut self,
        map: impl Fn(&anyhow::Error) -> Option<Problem> + Send + Sync + 'a,
    ) -> Self {
        self.layers.error_maps.push(Arc::new(map));
        self
    }

    /// Adds another router's routes, and its fallback if this one has none. They keep their own
    /// middleware and error maps, inside this router's.
    ///
    /// # Panics
    /// If a route clashes with an earlier one.
    #[track_caller]
    pub fn merge(mut self, other: Self) -> Self {
        let only_wraps = self.paths.is_empty();
        let adopt = |mut route: Route<'a>| {
            route.layers.put_inside(&other.layers);
            route
        };
        for Path { pattern, routes } in other.paths {
            for (method, route) in routes {
                self.insert(method, pattern, adopt(route));
            }
        }
        self.fallback = self.fallback.or(other.fallback.map(adopt));
        if only_wraps {
            self.wrapped = other.wrapped;
            self.wrapped.put_inside(&other.layers);
        }
        self.last = None;
        self
    }

    #[inline]
    pub(crate) fn find<'r>(&'r self, method: &Method, path: &'r str) -> Found<'r> {
        let (path, params) = match self.tree.at(path) {
            Ok(found) => (Some(&self.paths[*found.value]), found.params),
            Err(_) => (None, matchit::Params::new()),
        };
        let route = match path {
            Some(path) if method == Method::HEAD => path.route(method).or(path.route(&Method::GET)),
            Some(path) => path.route(method),
            None => self.fallback.as_ref(),
        };
        let (end, inner) = match (route, path) {
            (Some(route), _) => (End::Handler(&*route.handler), &route.layers),
            (None, Some(path)) => (End::OtherMethods(path), &path.routes[0].1.layers),
            (None, None) => (End::Nothing, &self.wrapped),
        };
        Found {
            next: Next {
                outer: &self.layers,
                inner,
                depth: 0,
                end,
            },
            pattern: path.map(|path| path.pattern),
            params,
            timeout: route.and_then(|route| route.timeout),
            max_body: route.and_then(|route| route.max_body),
            cost: route.map_or(&self.unrouted, |route| &route.cost),
        }
    }
}

impl<'a> Path<'a> {
    #[inline]
    fn route(&self, method: &Method) -> Option<&Route<'a>> {
        let (_, route) = self.routes.iter().find(|(known, _)| known == method)?;
        Some(route)
    }

    fn answer_other(&self, method: &Method) -> Response {
        let mut allowed = BTreeSet::from(["OPTIONS"]);
        allowed.extend(self.routes.iter().map(|(method, _)| method.as_str()));
        allowed.extend(self.route(&Method::GET).map(|_| "HEAD"));
        let response = match *method {
            Method::OPTIONS => Response::new(StatusCode::NO_CONTENT),
            _ => Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method-not-allowed").into(),
        };
        response.with_header("allow", Vec::from_iter(allowed).join(", "))
    }
}

impl fmt::Debug for Router<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        for Path { pattern, routes } in &self.paths {
            list.entries(
                routes
                    .iter()
                    .map(|(method, _)| format!("{method} {pattern}")),
            );
        }
        list.finish()
    }
}

/// The result of routing, known before any middleware runs.
pub(crate) struct Found<'r> {
    pub(crate) next: Next<'r>,
    pub(crate) pattern: Option<&'static str>,
    pub(crate) params: matchit::Params<'r, 'r>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_body: Option<usize>,
    pub(crate) cost: &'r Cost,
}
