//! SQLite through `sqlx-sqlite`, whose connections each have an OS thread. `worker` parks on that
//! thread's answers and `client` adds locking and transactions.

mod client;
mod convert;
mod syntax;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::sync::Semaphore;
use sqlx_core::connection::ConnectOptions;
use sqlx_sqlite::SqliteConnectOptions;

pub(crate) use client::{Client, Cursor};

use crate::{Error, ErrorKind, Result};

/// One database, shared by a pool's connections.
pub(crate) struct Config {
    options: SqliteConnectOptions,
    pub(crate) in_memory: bool,
    writable: bool,
    /// SQLite admits one writer. They queue here, in order and cancellably.
    writer: Arc<Semaphore>,
}

impl Config {
    /// Reads what follows `sqlite:` or `sqlite://`.
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let mode = query.split('&').find_map(|pair| pair.strip_prefix("mode="));
        let invalid = |reason: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Config,
                format_args!("invalid SQLite URL: {reason}"),
            )
        };
        if path.is_empty() {
            return Err(invalid(&"write sqlite://PATH or sqlite::memory:"));
        }
        let options: SqliteConnectOptions =
            format!("sqlite://{url}").parse().map_err(|e| invalid(&e))?;
        let options = options
            .create_if_missing(matches!(mode, None | Some("rwc" | "memory")))
            // SQLite's own wait cannot be cancelled, so it is kept short and repeated.
            .busy_timeout(Duration::from_millis(5))
            .row_buffer_size(256)
            .disable_statement_logging();
        let in_memory = path == ":memory:" || mode == Some("memory");
        let writable = mode != Some("ro");
        Ok(Self {
            options,
            in_memory,
            writable,
            writer: Arc::new(Semaphore::new(1)),
        })
    }

    /// The directory that holds the database file.
    pub(crate) fn directory(&self) -> PathBuf {
        PathBuf::from(".")
            .join(self.options.get_filename())
            .with_file_name(".")
    }
}
