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
//! # Cancellation
//!
//! Every call that reaches the database parks and can be cancelled. A statement that has already
//! finished returns its result; one that is still running is stopped on the server and has no
//! effect. A write or a commit whose outcome the server did not confirm fails with
//! [`ErrorKind::CommitUnknown`]. A commit is not cancelled once it is sent.
#![deny(unsafe_code)]

mod arguments;
mod batch;
mod connection;
mod driver;
mod error;
mod migrate;
mod pool;
mod postgres;
mod request;
mod row;
mod session;
mod sqlite;
mod stream;
mod target;
mod transaction;
pub mod types;

pub use arguments::{Arguments, Params};
pub use batch::{Batch, Results, Ticket};
pub use connection::Connection;
pub use error::{Error, ErrorKind, Result};
pub use migrate::Migrations;
pub use pool::{Pool, PoolBuilder, PoolStats};
pub use postgres::{Listener, Notification};
pub use row::{Record, Row};
pub use stream::Rows;
pub use target::{Engine, redact};
pub use transaction::{Isolation, Transaction, TransactionOptions};
