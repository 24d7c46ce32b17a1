//! Several statements sent at once.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::driver::row;
use crate::request::{Output, Statement};
use crate::{Arguments, Params, Record, Result, Row};

/// Statements that cost one round trip together, and succeed or fail together.
///
/// Each call queues a statement and returns the [`Ticket`] for its result.
///
/// ```
/// # use selvage_db::{Batch, Pool};
/// # let pool = Pool::connect("sqlite::memory:")?;
/// # pool.script("CREATE TABLE stock (sku TEXT, units BIGINT)")?;
/// let mut batch = Batch::new();
/// for sku in ["tea", "jam"] {
///     batch.execute("INSERT INTO stock VALUES ($1, $2)", (sku, 5));
/// }
/// let total = batch.fetch_one::<i64>("SELECT sum(units) FROM stock", ());
/// assert_eq!(pool.run(batch)?.take(total)?, 10);
/// # anyhow::Ok(())
/// ```
pub struct Batch<'sql> {
    pub(crate) id: u64,
    pub(crate) statements: Vec<Statement<'sql>>,
    pub(crate) arguments: Arguments,
}

/// A claim on one statement's result. A result that you do not need can go unclaimed.
pub struct Ticket<T> {
    batch: u64,
    statement: usize,
    read: fn(u64, &[Row]) -> Result<T>,
}

/// What a [`Batch`] returned.
#[derive(Debug)]
pub struct Results {
    pub(crate) batch: u64,
    pub(crate) output: Output,
}

impl<'sql> Batch<'sql> {
    /// An empty batch.
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            statements: Vec::with_capacity(8),
            arguments: Arguments::with_capacity(24, 512),
        }
    }

    /// Queues a statement for the number of rows that it affects.
    pub fn execute(&mut self, sql: &'sql str, params: impl Params) -> Ticket<u64> {
        self.push(sql, params, 0, |affected, _| Ok(affected))
    }

    /// Queues a statement for its first row. A missing row fails the ticket, not the batch.
    pub fn fetch_one<T: Record>(&mut self, sql: &'sql str, params: impl Params) -> Ticket<T> {
        self.push(sql, params, 1, |_, rows| row::one(rows))
    }

    /// Queues a statement for its first row, if any.
    pub fn fetch_optional<T: Record>(
        &mut self,
        sql: &'sql str,
        params: impl Params,
    ) -> Ticket<Option<T>> {
        self.push(sql, params, 1, |_, rows| row::optional(rows))
    }

    /// Queues a statement for all of its rows.
    pub fn fetch_all<T: Record>(&mut self, sql: &'sql str, params: impl Params) -> Ticket<Vec<T>> {
        self.push(sql, params, usize::MAX, |_, rows| row::all(rows))
    }

    /// How many statements are queued.
    pub fn len(&self) -> usize {
        self.statements.len()
    }

    /// Whether no statement is queued.
    pub fn is_empty(&self) -> bool {
        self.statements.is_empty()
    }

    fn push<T>(
        &mut self,
        sql: &'sql str,
        params: impl Params,
        keep: usize,
        read: fn(u64, &[Row]) -> Result<T>,
    ) -> Ticket<T> {
        self.statements.push(Statement {
            sql,
            arguments: self.arguments.append(params),
            keep,
        });
        Ticket {
            batch: self.id,
            statement: self.statements.len() - 1,
            read,
        }
    }
}

impl Results {
    /// Decodes one statement's result.
    ///
    /// # Panics
    ///
    /// If the ticket is from another batch.
    #[track_caller]
    pub fn take<T>(&self, ticket: Ticket<T>) -> Result<T> {
        assert!(
            ticket.batch == self.batch,
            "this ticket is from another batch"
        );
        let (affected, rows) = self.output.get(ticket.statement);
        (ticket.read)(affected, rows)
    }
}

impl Default for Batch<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.statements.iter().map(|statement| statement.sql))
            .finish()
    }
}

impl<T> fmt::Debug for Ticket<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.statement).finish()
    }
}
