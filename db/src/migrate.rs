//! Migrations, in sqlx's file format and table.

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use selvage_io::fs;
use selvage_runtime::{cancel, offload, time};
use sqlx_core::migrate::{Migration, MigrationType};
use sqlx_core::sql_str::{AssertSqlSafe, SqlSafeStr};

use crate::target::Target;
use crate::{Connection, Engine, Error, ErrorKind, Isolation, Pool, Result, TransactionOptions};

/// The advisory lock that each step's transaction takes: "selvage" in ASCII, then 1.
const STEP_LOCK: i64 = 0x7365_6c76_6167_6501;
/// The advisory lock around a whole run that has steps outside transactions.
const RUN_LOCK: i64 = STEP_LOCK + 1;
const POLL: Duration = Duration::from_millis(50);

/// Migration files for each engine, named `<version>_<description>.sql`.
///
/// Each runs in a transaction, unless its first line is `-- no-transaction`. On SQLite, one that
/// has `PRAGMA foreign_keys = OFF` runs with them off, and fails if it leaves a key broken.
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
    allow_newer: bool,
}

/// What one locked look at the table led to.
enum Step<'m> {
    Applied,
    /// Another replica applied the migration that foreign keys were turned off for.
    Overtaken,
    Outside(&'m Migration),
    Finished,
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
        let unreadable = |path: &Path, cause: std::io::Error| {
            Error::caused(
                ErrorKind::Migration,
                format_args!("cannot read {}", path.display()),
                &cause,
            )
        };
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
    fn resolve(&self, engine: Engine) -> Result<Vec<Migration>> {
        let embedded = if engine == Engine::Postgres {
            self.postgres
        } else {
            self.sqlite
        };
        let loaded = self.loaded.iter().filter(|(owner, ..)| *owner == engine);
        let files = embedded
            .iter()
            .copied()
            .chain(loaded.map(|(_, name, sql)| (&**name, &**sql)));
        let mut migrations = files
            .filter(|(name, _)| strip_suffix(name, ".down.sql").is_none())
            .map(|(name, sql)| parse(name, sql))
            .collect::<Result<Vec<_>>>()?;
        migrations.sort();
        if let Some(pair) = migrations
            .windows(2)
            .find(|pair| pair[0].version == pair[1].version)
        {
            return Err(refuse(format!(
                "two migrations have version {}",
                pair[0].version
            )));
        }
        if migrations.is_empty() {
            return Err(refuse(format!("there are no migrations for {engine:?}")));
        }
        Ok(migrations)
    }
}

impl Pool {
    /// Applies the migrations that the database lacks, and returns how many that was.
    ///
    /// Replicas may call it together: each migration runs once, and all return when the last is
    /// done. It fails if an applied migration has been edited or removed. A failure or a
    /// cancellation keeps the migrations before it.
    #[track_caller]
    pub fn migrate(&self, migrations: &Migrations) -> Result<usize> {
        let list = migrations.resolve(self.engine())?;
        let mut connection = self.acquire()?;
        let run =
            |connection: &mut Connection| apply_all(connection, &list, migrations.allow_newer);
        if !list.iter().any(|migration| migration.no_tx) {
            return run(&mut connection);
        }
        match &self.shared().target {
            Target::Postgres(_) => {
                // A blocked statement has a snapshot, which CREATE INDEX CONCURRENTLY waits for.
                poll(|| connection.fetch_one("SELECT pg_try_advisory_lock($1)", (RUN_LOCK,)))?;
                // The pool frees the lock when the connection goes back.
                run(&mut connection)
            }
            Target::Sqlite(database) if database.is_in_memory() => run(&mut connection),
            Target::Sqlite(database) => {
                let _lock = lock_directory(&database.path().with_file_name("."))?;
                run(&mut connection)
            }
        }
    }
}

fn apply_all(connection: &mut Connection, list: &[Migration], allow_newer: bool) -> Result<usize> {
    let options = TransactionOptions::new().isolation(Isolation::ReadCommitted);
    let sqlite = connection.engine() == Engine::Sqlite;
    let foreign_keys = sqlite && connection.fetch_one("PRAGMA foreign_keys", ())?;
    let mut applied = 0;
    // The migration that has asked for foreign keys to be off, which SQLite allows only outside a
    // transaction. It is rolled back, and runs again with them off from its start.
    let mut without_keys = None;
    loop {
        if foreign_keys
            && connection.fetch_one::<bool>("PRAGMA foreign_keys", ())? != without_keys.is_none()
        {
            connection.script(&format!("PRAGMA foreign_keys = {}", without_keys.is_none()))?;
        }
        let mut attempted = None;
        let step = connection.transaction_with(options, |tx| {
            let Some(migration) = next_pending(tx, list, allow_newer)? else {
                return Ok::<_, Error>(Step::Finished);
            };
            attempted = Some(migration.version);
            if without_keys.is_some() && without_keys != attempted {
                return Ok(Step::Overtaken);
            }
            let id = (migration.version, &*migration.description, &*migration.checksum);
            tx.execute(
                "INSERT INTO _sqlx_migrations (version, description, checksum, success, execution_time) \
                 VALUES ($1, $2, $3, FALSE, -1)",
                id,
            )?;
            if migration.no_tx {
                return Ok(Step::Outside(migration));
            }
            apply(tx, migration, without_keys.map(|_| "PRAGMA foreign_key_check"))?;
            Ok(Step::Applied)
        });
        let had_keys = without_keys.take().is_none();
        match step {
            Ok(Step::Finished) => return Ok(applied),
            Ok(Step::Overtaken) => {}
            Ok(Step::Applied) => applied += 1,
            Ok(Step::Outside(migration)) => {
                apply(connection, migration, None)?;
                applied += 1;
            }
            // Another replica's migration may take longer than a request would wait.
            Err(error) if error.kind() == ErrorKind::Busy => cancel::check()?,
            Err(error) if foreign_keys && had_keys && error.sqlstate() == Some("25001") => {
                without_keys = attempted;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Locks the table, checks its rows against `list`, and finds the first migration that it lacks.
fn next_pending<'m>(
    tx: &mut Connection,
    list: &'m [Migration],
    allow_newer: bool,
) -> Result<Option<&'m Migration>> {
    let (timestamp, bytes) = match tx.engine() {
        Engine::Postgres => {
            tx.execute("SELECT pg_advisory_xact_lock($1)", (STEP_LOCK,))?;
            ("TIMESTAMPTZ", "BYTEA")
        }
        Engine::Sqlite => ("TIMESTAMP", "BLOB"),
    };
    tx.script(&format!(
        "CREATE TABLE IF NOT EXISTS _sqlx_migrations (version BIGINT PRIMARY KEY, \
         description TEXT NOT NULL, installed_on {timestamp} NOT NULL DEFAULT CURRENT_TIMESTAMP, \
         success BOOLEAN NOT NULL, checksum {bytes} NOT NULL, execution_time BIGINT NOT NULL)"
    ))?;
    let rows: Vec<(i64, bool, Vec<u8>)> = tx.fetch_all(
        "SELECT version, success, checksum FROM _sqlx_migrations ORDER BY version",
        (),
    )?;
    for (version, success, checksum) in &rows {
        let problem = match list.binary_search_by_key(version, |migration| migration.version) {
            Err(place) if allow_newer && place == list.len() => continue,
            Err(_) => "is in the database but not among the migrations",
            Ok(_) if !success => {
                "is partly applied; repair the schema, then delete its row from _sqlx_migrations"
            }
            Ok(index) if !is_unchanged(&list[index], checksum) => "was edited after it was applied",
            Ok(_) => continue,
        };
        return Err(refuse(format!("migration {version} {problem}")));
    }
    Ok(list.iter().find(|migration| {
        rows.binary_search_by_key(&migration.version, |row| row.0)
            .is_err()
    }))
}

/// Runs the migration and then `check`, and records it.
fn apply(connection: &mut Connection, migration: &Migration, check: Option<&str>) -> Result<()> {
    let (version, description, started) = (migration.version, &*migration.description, time::now());
    let sql = migration.sql.as_str().trim_start_matches('\u{feff}');
    for sql in [sql].into_iter().chain(check) {
        connection.script(sql).map_err(|error| {
            error.context(format_args!("migration {version} ({description}) failed"))
        })?;
    }
    let nanoseconds = (time::now() - started).as_nanos() as u64;
    let sql = "UPDATE _sqlx_migrations SET success = TRUE, execution_time = $2 WHERE version = $1";
    connection.execute(sql, (version, nanoseconds))?;
    tracing::info!(version, description, "ran a migration");
    Ok(())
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
    let no_tx = sql
        .trim_start_matches('\u{feff}')
        .starts_with("-- no-transaction");
    let (description, sql) = (
        description.replace('_', " "),
        AssertSqlSafe(sql).into_sql_str(),
    );
    Ok(Migration::new(
        version,
        description.into(),
        MigrationType::Simple,
        sql,
        no_tx,
    ))
}

/// Whether the file has `checksum`, allowing for a checkout with other line endings.
fn is_unchanged(migration: &Migration, checksum: &[u8]) -> bool {
    let hashes_so = |sql: String| {
        let sql = AssertSqlSafe(sql).into_sql_str();
        *Migration::new(0, Cow::default(), MigrationType::Simple, sql, false).checksum == *checksum
    };
    let unix = || migration.sql.as_str().replace("\r\n", "\n");
    *migration.checksum == *checksum || hashes_so(unix()) || hashes_so(unix().replace('\n', "\r\n"))
}

/// Opening the database file itself would, on closing, drop SQLite's own locks on it.
fn lock_directory(directory: &Path) -> Result<File> {
    let failed = |cause: std::io::Error| {
        Error::caused(
            ErrorKind::Migration,
            format_args!("cannot lock {}", directory.display()),
            &cause,
        )
    };
    let file = offload(|| File::open(directory))?.map_err(failed)?;
    poll(|| match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(failed(cause)),
    })?;
    Ok(file)
}

fn poll(mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
    while !attempt()? {
        time::sleep(POLL)?;
    }
    Ok(())
}

fn strip_suffix<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    let (stem, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(stem)
}

fn refuse(message: impl Display) -> Error {
    Error::new(ErrorKind::Migration, message)
}
