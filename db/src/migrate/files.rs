//! Migration files, in sqlx's format and with its checksums.

use std::fmt::Display;
use std::path::Path;

use selvage_io::fs;
use sqlx_core::migrate::{Migration, MigrationType};
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};

use crate::{Engine, Error, ErrorKind, Result};

/// Migration files for each engine, named `<version>_<description>.sql`.
///
/// Each runs in a transaction, unless its first line is `-- no-transaction`. `CREATE INDEX
/// CONCURRENTLY` needs that line. On PostgreSQL, give such a file a single statement. Files that
/// end in `.down.sql` are ignored.
///
/// To rebuild an SQLite table, start the file with `PRAGMA foreign_keys = OFF`, and leave out
/// `BEGIN` and `COMMIT`. The whole file then runs with foreign keys off, and is rolled back if it
/// breaks one.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::{Migrations, Pool};
///
/// // Embed real files with include_str!.
/// const MIGRATIONS: Migrations = Migrations::new()
///     .postgres(&[("0001_notes.sql", "CREATE TABLE notes (body text)")])
///     .sqlite(&[("0001_notes.sql", "CREATE TABLE notes (body TEXT) STRICT")]);
///
/// let pool = Pool::connect("sqlite::memory:")?;
/// assert_eq!(pool.migrate(&MIGRATIONS)?, 1);
/// assert_eq!(pool.migrate(&MIGRATIONS)?, 0);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Migrations {
    postgres: &'static [(&'static str, &'static str)],
    sqlite: &'static [(&'static str, &'static str)],
    /// Each file's engine, name and contents.
    loaded: Vec<(Engine, String, String)>,
    pub(super) allow_newer: bool,
}

impl Migrations {
    /// No migrations yet.
    pub const fn new() -> Self {
        Self {
            postgres: &[],
            sqlite: &[],
            loaded: Vec::new(),
            allow_newer: false,
        }
    }

    /// Sets PostgreSQL's files, as names and contents.
    pub const fn postgres(mut self, files: &'static [(&'static str, &'static str)]) -> Self {
        self.postgres = files;
        self
    }

    /// Sets SQLite's files, as names and contents.
    pub const fn sqlite(mut self, files: &'static [(&'static str, &'static str)]) -> Self {
        self.sqlite = files;
        self
    }

    /// Accepts a database that has later migrations than these, as an old replica finds during
    /// a rolling deployment. By default that is an error.
    pub const fn allow_newer(mut self) -> Self {
        self.allow_newer = true;
        self
    }

    /// Parks while it reads the `.sql` files in `directory`'s `postgres` and `sqlite` subdirectories.
    pub fn from_dir(directory: impl AsRef<Path>) -> Result<Self> {
        let unreadable = |path: &Path, cause| cannot("read", path, cause);
        let mut migrations = Self::new();
        for (engine, name) in [(Engine::Postgres, "postgres"), (Engine::Sqlite, "sqlite")] {
            let folder = directory.as_ref().join(name);
            if !fs::exists(&folder).map_err(|cause| unreadable(&folder, cause))? {
                continue;
            }
            for entry in fs::read_dir(&folder).map_err(|cause| unreadable(&folder, cause))? {
                let path = entry.map_err(|cause| unreadable(&folder, cause))?.path();
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                if !name.starts_with('.') && strip_suffix(&name, ".sql").is_some() {
                    let sql =
                        fs::read_to_string(&path).map_err(|cause| unreadable(&path, cause))?;
                    migrations.loaded.push((engine, name.into_owned(), sql));
                }
            }
        }
        if migrations.loaded.is_empty() {
            let directory = directory.as_ref().display();
            return Err(refuse(format!(
                "no .sql files are in {directory}/postgres or {directory}/sqlite"
            )));
        }
        Ok(migrations)
    }

    /// The engine's migrations, in order.
    pub(super) fn resolve(&self, engine: Engine) -> Result<Vec<Migration>> {
        let embedded = match engine {
            Engine::Postgres => self.postgres,
            Engine::Sqlite => self.sqlite,
        };
        let loaded = self.loaded.iter().filter(|(owner, ..)| *owner == engine);
        let loaded = loaded.map(|(_, name, sql)| (&**name, &**sql));
        let mut migrations = (embedded.iter().copied().chain(loaded))
            .filter(|(name, _)| strip_suffix(name, ".down.sql").is_none())
            .map(|(name, sql)| parse(name, sql))
            .collect::<Result<Vec<_>>>()?;
        migrations.sort();
        let mut pairs = migrations.array_windows();
        if let Some([twin, _]) = pairs.find(|[a, b]| a.version == b.version) {
            let version = twin.version;
            return Err(refuse(format!("two migrations have version {version}")));
        }
        if migrations.is_empty() {
            return Err(refuse(format!("there are no migrations for {engine:?}")));
        }
        Ok(migrations)
    }
}

fn parse(name: &str, sql: &str) -> Result<Migration> {
    let stem = strip_suffix(name, ".up.sql").or_else(|| strip_suffix(name, ".sql"));
    let parts = stem.and_then(|stem| stem.split_once('_'));
    let Some((Ok(version), description)) = parts.map(|(version, rest)| (version.parse(), rest))
    else {
        return Err(refuse(format!(
            "{name:?} is not named like 0001_description.sql"
        )));
    };
    if sql.contains('\r') && !sql.contains('\n') {
        // SQLite would take all that follows the first comment as part of it.
        return Err(refuse(format!(
            "{name:?} ends its lines with CR alone; save it with LF or CRLF"
        )));
    }
    Ok(migration(version, description, sql))
}

fn migration(version: i64, description: &str, sql: &str) -> Migration {
    let text = sql.trim_start_matches('\u{feff}');
    let no_tx = text.starts_with("-- no-transaction");
    let description = description.replace('_', " ").into();
    let sql = AssertSqlSafe(sql).into_sql_str();
    Migration::new(version, description, MigrationType::Simple, sql, no_tx)
}

/// Whether the file has `checksum`, allowing for a checkout with other line endings.
pub(super) fn is_unchanged(file: &Migration, checksum: &[u8]) -> bool {
    let hashes_so = |sql: String| *migration(0, "", &sql).checksum == *checksum;
    let unix = || file.sql.as_str().replace("\r\n", "\n");
    *file.checksum == *checksum || hashes_so(unix()) || hashes_so(unix().replace('\n', "\r\n"))
}

fn strip_suffix<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    let (stem, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(stem)
}

pub(super) fn cannot(verb: &str, path: &Path, cause: std::io::Error) -> Error {
    let context = format!("cannot {verb} {}", path.display());
    Error::caused(ErrorKind::Migration, context, &cause)
}

pub(super) fn refuse(message: impl Display) -> Error {
    Error::new(ErrorKind::Migration, message)
}
