//! The settings of a pool and of a transaction, which every layer reads.

use std::sync::Arc;
use std::time::Duration;

use selvage_structured::pool::Limits;

/// Gives the password for a host and port.
pub(crate) type Password = Arc<dyn Fn(&str, u16) -> anyhow::Result<String> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) pool: Limits,
    pub(crate) commit_timeout: Duration,
    pub(crate) network_timeout: Duration,
    pub(crate) idle_in_transaction_timeout: Duration,
    pub(crate) statement_cache: usize,
    pub(crate) setup_sql: Vec<String>,
    pub(crate) password: Option<Password>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            pool: Limits::default(),
            commit_timeout: Duration::from_secs(30),
            network_timeout: Duration::from_secs(30),
            idle_in_transaction_timeout: Duration::from_mins(1),
            statement_cache: 256,
            setup_sql: Vec::new(),
            password: None,
        }
    }
}

/// How far a transaction is kept from others. SQLite's are always serializable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Each statement sees what had committed when it began.
    ReadCommitted,
    /// Every statement sees the same snapshot.
    RepeatableRead,
    /// The result is that of running the transactions one at a time.
    Serializable,
}

/// Settings for [`Connection::transaction_with`](crate::Connection::transaction_with).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TransactionOptions {
    pub(crate) isolation: Option<Isolation>,
    pub(crate) read_only: bool,
    pub(crate) attempts: u32,
}

impl TransactionOptions {
    /// The server's default isolation, writes allowed, and five attempts.
    pub const fn new() -> Self {
        Self {
            isolation: None,
            read_only: false,
            attempts: 5,
        }
    }

    /// Sets the isolation level.
    pub const fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// Refuses writes. On SQLite the transaction then runs beside the writer, not behind it.
    pub const fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }

    /// Sets how often the closure may run in all. It always runs once.
    pub const fn attempts(mut self, attempts: u32) -> Self {
        self.attempts = attempts;
        self
    }
}

impl Default for TransactionOptions {
    fn default() -> Self {
        Self::new()
    }
}
