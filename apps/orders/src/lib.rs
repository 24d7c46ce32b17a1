//! An order service built on Selvage, written to be copied.
//!
//! Start at `shop.rs`, where an order is placed. `domain` has the rules, `store` the SQL and `api`
//! the HTTP; `approvals`, `payments` and `webhooks` call other services.
#![forbid(unsafe_code)]
// They panic on a closed pipe.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod api;
mod approvals;
mod catalogue;
mod commands;
mod demo;
mod domain;
mod jobs;
mod payments;
mod settings;
mod shop;
mod store;
mod webhooks;

pub use commands::Cli;
