//! The database crate against real SQLite files and PostgreSQL servers.

#[macro_use]
mod support;

mod cancellation;
mod connecting;
mod migrations;
mod pinning;
mod pool;
mod postgres;
mod proxy;
mod queries;
mod sqlite;
mod transactions;
mod values;
