//! SQLite, from the C API up: `ffi` binds it, `prepared` asks it what a statement does, `executor`
//! runs requests in transactions, and `client` moves that work off the carrier.

mod client;
mod convert;
mod database;
mod executor;
mod ffi;
mod prepared;

pub(crate) use database::Database;
