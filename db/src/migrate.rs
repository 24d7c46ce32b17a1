//! Applying migrations, and recording them in sqlx's table.

mod files;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use selvage_runtime::{offload, time};
use sqlx_core::migrate::Migration;

pub use self::files::Migrations;
use self::files::{cannot, is_unchanged, refuse};
use crate::{Connection, Engine, Error, ErrorKind, Isolation, Pool, Result, TransactionOptions};

const POLL: Duration = Duration::from_millis(50);

/// What one locked look at the table led to.
enum Step<'m> {
    Applied,
    /// Another replica applied the migration that foreign keys were turned off for.
    Overtaken,
    Outside(&'m Migration),
    Finished,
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
        let mut _directory_lock = None;
        if list.iter().any(|migration| migration.no_tx) {
            if self.engine() == Engine::Postgres {
                // A blocked statement has a snapshot, which CREATE INDEX CONCURRENTLY waits for.
                // The pool frees the lock when the connection goes back.
                let lock = (sqlx_lock(&mut connection)?,);
                poll(|| connection.fetch_one("SELECT pg_try_advisory_lock($1)", lock))?;
            } else if let Some(file) = self.source().target.file() {
                _directory_lock = Some(lock_directory(&file.with_file_name("."))?);
            }
        }
        apply_all(&mut connection, &list, migrations.allow_newer)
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
            Err(error) if error.kind() == ErrorKind::Busy => time::sleep(POLL)?,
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
    let (timestamp, bytes, exists) = match tx.engine() {
        Engine::Postgres => {
            // It does not wait here, for the reason that `migrate` gives.
            let lock = sqlx_lock(tx)?;
            if !tx.fetch_one::<bool>("SELECT pg_try_advisory_xact_lock($1)", (lock,))? {
                return Err(Error::new(ErrorKind::Busy, "another migration is running"));
            }
            // A role with only data rights may not so much as try to create it.
            let sql = "SELECT EXISTS (SELECT FROM pg_catalog.pg_tables
                       WHERE schemaname = current_schema() AND tablename = '_sqlx_migrations')";
            ("TIMESTAMPTZ", "BYTEA", tx.fetch_one(sql, ())?)
        }
        Engine::Sqlite => ("TIMESTAMP", "BLOB", false),
    };
    if !exists {
        tx.script(&format!(
            "CREATE TABLE IF NOT EXISTS _sqlx_migrations (version BIGINT PRIMARY KEY, \
             description TEXT NOT NULL, installed_on {timestamp} NOT NULL DEFAULT CURRENT_TIMESTAMP, \
             success BOOLEAN NOT NULL, checksum {bytes} NOT NULL, execution_time BIGINT NOT NULL)"
        ))?;
    }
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

/// The advisory lock that sqlx takes to migrate this database, so that its tool and this one take
/// turns.
fn sqlx_lock(connection: &mut Connection) -> Result<i64> {
    let database: String = connection.fetch_one("SELECT current_database()", ())?;
    let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC).checksum(database.as_bytes());
    Ok(0x3d32_ad9e * i64::from(checksum))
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

/// Opening the database file itself would, on closing, drop SQLite's own locks on it.
fn lock_directory(directory: &Path) -> Result<File> {
    let failed = |cause| cannot("lock", directory, cause);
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
