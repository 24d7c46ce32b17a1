//! A database of one test's own.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use selvage_runtime::{cancel, offload};

use crate::{Engine, Error, ErrorKind, Pool, Result, url};

/// An empty database that is deleted when this is dropped, so that tests can run side by side.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// let scratch = selvage::db::Scratch::sqlite()?;
/// scratch.pool().script("CREATE TABLE notes (body TEXT)")?;
/// assert_eq!(scratch.pool().fetch_one::<i64>("SELECT count(*) FROM notes", ())?, 0);
/// # anyhow::Ok(())
/// ```
pub struct Scratch {
    url: String,
    pool: Pool,
    _home: Home,
}

/// Where a scratch database lives.
enum Home {
    Folder(PathBuf),
    Server { url: String, name: String },
}

impl Scratch {
    /// One on the PostgreSQL server that `DATABASE_URL` names. If that names none, an SQLite file.
    pub fn from_env() -> Result<Self> {
        match std::env::var("DATABASE_URL") {
            Ok(url) if !url.is_empty() => Self::beside(&url),
            _ => Self::sqlite(),
        }
    }

    /// One of the engine that `url` names, which is itself left as it is. On PostgreSQL the user
    /// needs the right to create databases. It parks.
    pub fn beside(url: &str) -> Result<Self> {
        if url::parse(url)?.engine() == Engine::Sqlite {
            return Self::sqlite();
        }
        let (url, name) = (url.trim().to_owned(), unique_name());
        Pool::connect(&url)?.script(&format!("CREATE DATABASE {name}"))?;
        let joint = if url.contains('?') { '&' } else { '?' };
        Self::open(
            format!("{url}{joint}dbname={name}"),
            Home::Server { url, name },
        )
    }

    /// An SQLite file in a temporary folder. It parks.
    pub fn sqlite() -> Result<Self> {
        let folder = std::env::temp_dir().join(unique_name());
        offload(|| std::fs::create_dir(&folder))?.map_err(|cause| {
            Error::caused(
                ErrorKind::Connect,
                format!("cannot make {}", folder.display()),
                &cause,
            )
        })?;
        let file = folder.join("scratch.db");
        let path = percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        Self::open(format!("sqlite://{path}"), Home::Folder(folder))
    }

    fn open(url: String, _home: Home) -> Result<Self> {
        let pool = Pool::connect(&url)?;
        Ok(Self { url, pool, _home })
    }

    /// A pool with the default settings.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Its URL, for another pool or another process.
    pub fn url(&self) -> &str {
        &self.url
    }
}

/// The tests may have seeded this thread's generator, and so be in step with each other.
fn unique_name() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!(
        "scratch_{:016x}",
        RandomState::new().hash_one(std::process::id())
    )
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.pool.close();
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let delete =
            || -> anyhow::Result<()> {
                match &*self {
                    Self::Folder(folder) => Ok(std::fs::remove_dir_all(folder)?),
                    Self::Server { url, name } => cancel::shield(Duration::from_mins(1), || {
                        Ok(Pool::connect(url)?
                            .script(&format!("DROP DATABASE {name} WITH (FORCE)"))?)
                    }),
                }
            };
        // A thread of its own, since that of a test which has failed can make no cancellable call.
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(delete).join()) {
            tracing::warn!("a scratch database was left behind: {error:#}");
        }
    }
}

impl std::fmt::Debug for Scratch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Scratch")
            .field(&url::redact(&self.url))
            .finish()
    }
}
