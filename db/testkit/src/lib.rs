//! Throwaway PostgreSQL servers, standbys and poolers for tests and scripts.
//!
//! Every call blocks its OS thread and panics on failure.
//!
//! ```
//! let database = selvage_testkit::Database::new();
//! assert_eq!(database.psql("SELECT 1 + 1"), "2");
//! ```
#![forbid(unsafe_code)]

mod cluster;
mod pooler;
mod programs;
mod supervisor;

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

pub use cluster::{Cluster, ClusterBuilder};
pub use pooler::Pooler;
pub use programs::psql;

/// An empty database of one test's own, dropped with this value.
///
/// It is created on the server that `DATABASE_URL` names, or else on a throwaway server that the
/// whole process shares.
#[derive(Debug)]
pub struct Database {
    name: String,
    url: String,
}

impl Database {
    /// Creates the database.
    #[expect(
        clippy::new_without_default,
        reason = "a default should not start a server"
    )]
    pub fn new() -> Self {
        let name = format!("test_{:016x}", random());
        programs::psql(shared_url(), &format!("CREATE DATABASE {name}")).unwrap();
        let url = with_database(shared_url(), &name);
        Self { name, url }
    }

    /// The URL that connects to it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Runs `sql` through `psql` and returns the rows, one a line with `|` between columns.
    pub fn psql(&self, sql: &str) -> String {
        programs::psql(&self.url, sql).unwrap()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Dropping forces a checkpoint, and a throwaway server is about to vanish anyway.
        if external_url().is_some() {
            let sql = format!("DROP DATABASE {} WITH (FORCE)", self.name);
            if let Err(error) = programs::psql(shared_url(), &sql) {
                eprintln!("{error}");
            }
        }
    }
}

fn external_url() -> Option<String> {
    std::env::var("DATABASE_URL")
        .ok()
        .filter(|url| !url.is_empty())
}

fn shared_url() -> &'static str {
    static SERVER: OnceLock<(String, Option<Cluster>)> = OnceLock::new();
    let (url, _) = SERVER.get_or_init(|| match external_url() {
        Some(url) => (url, None),
        None => {
            let cluster = Cluster::start();
            (cluster.url(), Some(cluster))
        }
    });
    url
}

/// `url` with its path replaced by `name`.
fn with_database(url: &str, name: &str) -> String {
    let (scheme, rest) = url
        .split_once("://")
        .expect("DATABASE_URL is a postgres:// URL");
    let authority = &rest[..rest.find(['/', '?']).unwrap_or(rest.len())];
    let query = rest.find('?').map_or("", |start| &rest[start..]);
    format!("{scheme}://{authority}/{name}{query}")
}

fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

#[test]
fn replaces_only_the_database() {
    assert_eq!(
        with_database("postgres://u:p@h:1/a?x=/y", "b"),
        "postgres://u:p@h:1/b?x=/y"
    );
    assert_eq!(with_database("postgres://h", "b"), "postgres://h/b");
}
