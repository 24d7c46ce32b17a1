//! Which database a URL names.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result, postgres, sqlite};

/// A database engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// PostgreSQL, for `postgres://` and `postgresql://` URLs.
    Postgres,
    /// SQLite, for `sqlite:` URLs.
    Sqlite,
}

pub(crate) enum Target {
    Postgres(Arc<postgres::Config>),
    Sqlite(Arc<sqlite::Database>),
}

impl Target {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        match (
            scheme.to_ascii_lowercase().as_str(),
            rest.strip_prefix("//"),
        ) {
            ("postgres" | "postgresql", Some(rest)) => {
                let config = postgres::Config::parse(rest, |name| std::env::var(name).ok())?;
                Ok(Self::Postgres(Arc::new(config)))
            }
            ("sqlite", path) => Ok(Self::Sqlite(
                sqlite::Database::parse(path.unwrap_or(rest))?.into(),
            )),
            _ => Err(Error::new(
                ErrorKind::Config,
                "a database URL starts with postgres://, postgresql:// or sqlite:",
            )),
        }
    }

    pub(crate) fn engine(&self) -> Engine {
        match self {
            Self::Postgres(_) => Engine::Postgres,
            Self::Sqlite(_) => Engine::Sqlite,
        }
    }

    /// Whether the data lives in its one connection, which must then never be replaced.
    pub(crate) fn is_in_memory(&self) -> bool {
        matches!(self, Self::Sqlite(database) if database.is_in_memory())
    }
}

/// `url` with its password hidden, for logs. Of a malformed URL it may hide more.
///
/// ```
/// let shown = selvage_db::redact("postgres://ada:s3cret@db.example/shop");
/// assert_eq!(shown, "postgres://ada:***@db.example/shop");
/// ```
pub fn redact(url: &str) -> String {
    let mut secrets: Vec<Range<usize>> = Vec::new();
    let start = url.find("://").map_or(0, |scheme| scheme + 3);
    if let (Some(colon), Some(at)) = (url[start..].find(':'), url.rfind('@')) {
        secrets.push(start + colon + 1..at);
    }
    for (key, name) in url.to_ascii_lowercase().match_indices("password=") {
        let value = key + name.len();
        secrets.push(value..url[value..].find('&').map_or(url.len(), |end| value + end));
    }
    let mut shown = String::new();
    let mut hiding = false;
    for (index, character) in url.char_indices() {
        let hide = secrets.iter().any(|secret| secret.contains(&index));
        match (hide, hiding) {
            (true, true) => {}
            (true, false) => shown.push_str("***"),
            (false, _) => shown.push(character),
        }
        hiding = hide;
    }
    shown
}
