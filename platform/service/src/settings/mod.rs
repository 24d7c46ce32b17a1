//! Layered settings: defaults, then a TOML file, then environment variables, then flags.
//!
//! Loading needs no runtime, so commands that do not serve use it too.
//!
//! ```
//! # mod selvage { pub mod service { pub use selvage_service::*; } }
//! use selvage::service::settings::{Loader, Secret};
//!
//! #[derive(serde::Deserialize, Default)]
//! #[serde(default)]
//! struct Shop {
//!     currency: String,
//!     database_url: Secret,
//! }
//!
//! let settings = Loader::new("shop")
//!     .env([("SHOP_CURRENCY", "EUR"), ("SHOP_HTTP_MAX_BODY", "2MiB")])
//!     .flag("currency", Some("GBP"))
//!     .load::<Shop>()?;
//! assert_eq!(settings.app.currency, "GBP");
//! assert_eq!(settings.http.max_body, Some(2 << 20));
//! # anyhow::Ok(())
//! ```
//!
//! # Corner cases
//!
//! - The loader learns an application's keys from `Deserialize`. It cannot see through `#[serde(flatten)]` or
//!   an enum that holds data. There, unknown keys go unreported and variables arrive as text.
//! - In a variable's name, `__` separates a table from its key where `_` would be ambiguous.
//! - Variables and flags give a map lower-case keys, with `_` for `-`.
//! - If a struct has a key that itself ends in `_file`, the `_FILE` variable sets that key.
//! - The variables that Kubernetes adds for a Service of the same name, such as `SHOP_SERVICE_HOST` and
//!   `SHOP_PORT=tcp://…`, are ignored.
//! - A message from an application type's own `Deserialize` may quote the value. It is shown unless the
//!   value came from a `_FILE` variable.

mod flags;
mod layers;
mod loader;
mod schema;
mod sections;
pub(crate) mod standard;
mod values;

use std::net::SocketAddr;

pub use loader::Loader;
pub use sections::{Drain, Http, Log, LogFormat, Otlp, RequestLog, Restart, Runtime, Tls};
pub use values::{LogLevel, Secret, duration, optional_duration, size};

/// A service's settings: the shell's, and the application's own in `app`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings<A = ()> {
    /// The service's name, as given to [`Loader::new`].
    pub name: String,
    /// The application's keys, which sit at the top level of the file.
    pub app: A,
    /// Where requests are served. The default is `127.0.0.1:8080`.
    pub listen: SocketAddr,
    /// Where the admin port is served, or `None` (`"off"`). The default is `127.0.0.1:9090`.
    pub admin_listen: Option<SocketAddr>,
    /// The server's limits.
    pub http: Http,
    /// The server's certificate; `None` serves plain HTTP.
    pub tls: Option<Tls>,
    /// Carriers, stacks and the I/O driver.
    pub runtime: Runtime,
    /// What is logged, and how.
    pub log: Log,
    /// How long stopping may take.
    pub drain: Drain,
    /// How soon a failed worker runs again.
    pub restart: Restart,
    /// Where traces go.
    pub otlp: Otlp,
}

impl<A> Settings<A> {
    /// The default settings, with no file, variable or flag read.
    pub fn new(name: impl Into<String>, app: A) -> Self {
        Self::from_parts(name.into(), app, sections::Shell::default())
    }

    fn from_parts(name: String, app: A, shell: sections::Shell) -> Self {
        Self {
            name,
            app,
            listen: shell.listen,
            admin_listen: shell.admin_listen,
            http: shell.http,
            tls: shell.tls,
            runtime: shell.runtime,
            log: shell.log,
            drain: shell.drain,
            restart: shell.restart,
            otlp: shell.otlp,
        }
    }
}

/// Why settings could not be loaded. It names the key and its source, and never quotes a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {problem}", self.place())]
pub struct Error {
    key: Option<String>,
    origin: Option<String>,
    problem: String,
}

impl Error {
    /// The dotted key at fault, unless the fault is a whole file's.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The file, variable or flag at fault, unless the fault is that none gave the key.
    pub fn origin(&self) -> Option<&str> {
        self.origin.as_deref()
    }

    fn at(key: impl Into<String>, origin: &str, problem: impl Into<String>) -> Self {
        Self {
            key: Some(key.into()),
            ..Self::within(origin, problem)
        }
    }

    fn within(origin: &str, problem: impl Into<String>) -> Self {
        Self {
            key: None,
            origin: Some(origin.to_owned()),
            problem: problem.into(),
        }
    }
    fn place(&self) -> String {
        match (self.key().map(str::escape_debug), self.origin()) {
            (Some(key), Some(origin)) => format!("setting `{key}` from {origin}"),
            (Some(key), None) => format!("setting `{key}`"),
            (None, origin) => origin.unwrap_or("settings").to_owned(),
        }
    }
}
