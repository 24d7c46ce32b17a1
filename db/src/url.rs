//! Database URLs. This is the one place that picks an engine.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::Target;
use crate::{Error, ErrorKind, Result};

pub(crate) fn parse(url: &str) -> Result<Arc<dyn Target>> {
    let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let problem = match (scheme.as_str(), rest.strip_prefix("//")) {
        #[cfg(feature = "postgres")]
        ("postgres" | "postgresql", Some(rest)) => {
            let config = crate::postgres::Config::parse(rest, |name| std::env::var(name).ok())?;
            return Ok(Arc::new(config));
        }
        #[cfg(not(feature = "postgres"))]
        ("postgres" | "postgresql", Some(_)) => {
            "this program was built without PostgreSQL; turn on Selvage's `postgres` feature"
        }
        #[cfg(feature = "sqlite")]
        ("sqlite", path) => {
            let database = crate::sqlite::Database::parse(path.unwrap_or(rest))?;
            return Ok(Arc::new(database));
        }
        #[cfg(not(feature = "sqlite"))]
        ("sqlite", _) => {
            "this program was built without SQLite; turn on Selvage's `sqlite` feature"
        }
        _ => "a database URL starts with postgres://, postgresql:// or sqlite:",
    };
    Err(Error::new(ErrorKind::Config, problem))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_accepted_or_names_the_feature_that_it_needs() {
        for (url, feature, built) in [
            (
                "postgres://ada@localhost/shop",
                "`postgres`",
                cfg!(feature = "postgres"),
            ),
            ("sqlite::memory:", "`sqlite`", cfg!(feature = "sqlite")),
        ] {
            let refusal = parse(url).err();
            let refusal = refusal.map(|error| (error.kind(), error.to_string().contains(feature)));
            assert_eq!(refusal, (!built).then_some((ErrorKind::Config, true)));
        }
    }
}
