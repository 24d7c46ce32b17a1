//! The database crate against real SQLite files and PostgreSQL servers.

#[macro_use]
mod support;

mod cancellation;
mod certificates;
mod connecting;
mod copy;
mod durability;
mod failover;
mod groups;
mod migrations;
mod network;
mod overload;
mod pinning;
mod pool;
mod pooler;
mod postgres;
mod proxy;
mod queries;
mod readiness;
mod schema_changes;
mod sessions;
mod sqlite;
mod sqlite_files;
mod sqlite_scripts;
mod transactions;
mod values;
