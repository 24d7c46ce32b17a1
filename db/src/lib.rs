//! PostgreSQL, SQLite and a connection pool for Selvage, behind one blocking API.
//!
//! ```
//! # mod selvage { pub use selvage_db as db; }
//! use selvage::db::Pool;
//!
//! let pool = Pool::connect("sqlite::memory:")?; // or postgres://…
//! pool.script("CREATE TABLE stock (sku TEXT PRIMARY KEY, units BIGINT CHECK (units >= 0))")?;
//! pool.execute("INSERT INTO stock VALUES ($1, $2)", ("tea", 10))?;
//!
//! let left: i64 = pool.transaction(|tx| {
//!     let sql = "UPDATE stock SET units = units - $1 WHERE sku = $2 RETURNING units";
//!     Ok(tx.fetch_one(sql, (3, "tea"))?)
//! })?;
//! assert_eq!(left, 7);
//! # anyhow::Ok(())
//! ```
//!
//! # Features
//!
//! `postgres` and `sqlite` each compile one engine, and both are on by default. A URL for an engine
//! that was left out fails with [`ErrorKind::Config`].
//!
//! # Cancellation
//!
//! Every call that reaches the database parks and can be cancelled. A statement that has already
//! finished returns its result; one that is still running is stopped on the server and has no
//! effect. A write or a commit whose outcome the server did not confirm fails with
//! [`ErrorKind::CommitUnknown`]. A commit is not cancelled once it is sent.
//!
//! A commit first checks for cancellation, and is then shielded for
//! [`commit_timeout`](PoolBuilder::commit_timeout).
//!
//! On PostgreSQL, a cancelled thread waits 20 ms for the answer and then sends a cancel request.
//! The connection is closed afterwards, since a late request could stop someone else's statement.
//! If the server does not answer within two seconds, the call gives up. A read then fails with
//! [`ErrorKind::Cancelled`], and a write outside a transaction with `CommitUnknown`.
//!
//! # Schema changes on PostgreSQL
//!
//! A cached statement that has gone stale is prepared again. In the middle of a transaction, the
//! closure runs again. A change that only alters how a parameter compares, such as `text` to
//! `citext`, raises no error, and is picked up within a minute.
//!
//! # Poolers
//!
//! Behind a pooler, each query sends its SQL in the same round trip, and only a stream takes one
//! more. In transaction mode, a borrower that has session state keeps its server session, which the
//! server shows as idle in a transaction.
//!
//! # SQLite's writers
//!
//! A writer gives its connection back while it queues for its turn, unless it has already written
//! on it or changed its state. It waits for other processes as it does for other threads.
#![deny(unsafe_code)]
// The shared layers have some items that only one engine uses.
#![cfg_attr(not(all(feature = "postgres", feature = "sqlite")), allow(dead_code))]

// The layers, from the bottom up. Each imports only those before it.
mod error;
mod settings;

mod driver;
mod request;
pub mod types;

mod backend;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod url;

mod session;

mod batch;
mod lending;
mod stream;

mod connection;
mod copy;
mod transaction;

mod pool;

mod group;
mod migrate;
mod scratch;

pub use backend::Engine;
pub use batch::{Batch, Results, Ticket};
pub use connection::Connection;
pub use driver::{Arguments, Params, Record, Row};
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use migrate::Migrations;
pub use pool::{Pool, PoolBuilder};
#[cfg(feature = "postgres")]
pub use postgres::{Listener, Notification};
pub use scratch::Scratch;
pub use selvage_structured::pool::PoolStats;
pub use settings::{Isolation, TransactionOptions};
pub use stream::Rows;
pub use transaction::Transaction;
pub use url::redact;
