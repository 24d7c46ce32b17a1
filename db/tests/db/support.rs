//! Databases for tests to run against.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
pub(crate) use selvage_db::ErrorKind::*;
use selvage_db::{Error, ErrorKind, Pool, PoolBuilder, Transaction, TransactionOptions};
use selvage_runtime::{Runtime, cancel, thread, time};
use selvage_testkit::Cluster;

use crate::proxy::Proxy;

/// A limit that only a hang reaches.
pub(crate) const PATIENT: Duration = Duration::from_secs(120);

/// Runs each `fn(&Pool, &str) -> Result<()>` on both engines, given a pool and its URL.
macro_rules! on_both_engines {
    ($($name:ident),+ $(,)?) => {
        mod on_postgres {
            $(#[test] fn $name() { crate::support::on_postgres(super::$name) })+
        }
        mod on_sqlite {
            $(#[test] fn $name() { crate::support::on_sqlite(super::$name) })+
        }
    };
}

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Settings under which a loaded machine trips no limit.
pub(crate) fn patient() -> PoolBuilder {
    let builder = Pool::builder()
        .acquire_timeout(PATIENT)
        .connect_timeout(PATIENT);
    builder.check_timeout(PATIENT).commit_timeout(PATIENT)
}

pub(crate) fn run_on(carriers: usize, test: impl FnOnce() -> Result<()> + Send) {
    let runtime = Runtime::builder().carriers(carriers).build().unwrap();
    runtime.run(test).unwrap();
}

pub(crate) fn run(test: impl FnOnce() -> Result<()> + Send) {
    run_on(2, test);
}

pub(crate) fn on_postgres(test: impl FnOnce(&Pool, &str) -> Result<()> + Send) {
    let database = selvage_testkit::Database::new();
    run(|| test(&patient().connect(database.url())?, database.url()));
}

pub(crate) fn on_sqlite(test: impl FnOnce(&Pool, &str) -> Result<()> + Send) {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/test.db", directory.path().display());
    run(|| test(&patient().connect(&url)?, &url));
}

/// Runs `test` with the URL of a database on a loopback server of our own, and a proxy before it.
pub(crate) fn behind_proxy(test: impl FnOnce(&Proxy, &str) -> Result<()> + Send) {
    let (url, port) = local_database(-1);
    let proxy = Proxy::new(&url, port);
    run(|| test(&proxy, &url));
}

/// The URL and port of a new database on that server. Its owner is no superuser.
pub(crate) fn local_database(connection_limit: i32) -> (String, u16) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = format!("local_{}", COUNT.fetch_add(1, Ordering::Relaxed));
    let role = format!("CREATE ROLE {name} LOGIN CONNECTION LIMIT {connection_limit}");
    CLUSTER.psql(&role);
    CLUSTER.psql(&format!("CREATE DATABASE {name} OWNER {name}"));
    let port = CLUSTER.port();
    let url = format!("postgres://{name}@127.0.0.1:{port}/{name}?sslmode=disable");
    (url, port)
}

/// A transaction that fails with the database's own error type.
pub(crate) fn transact<T>(
    pool: &Pool,
    body: impl FnMut(&mut Transaction) -> Result<T, Error>,
) -> Result<T, Error> {
    pool.transaction_with(TransactionOptions::new(), body)
}

/// Parks until `condition` holds.
#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let give_up = time::after(PATIENT);
    while !condition() {
        assert!(time::now() < give_up, "the condition never held");
        time::sleep(ms(2)).unwrap();
    }
}

/// Runs `task` on `count` threads at once.
pub(crate) fn together<T: Send>(count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let task = &task;
    thread::scope(|scope| {
        let spawn = |n| scope.spawn(move || task(n)).unwrap();
        let threads: Vec<_> = (0..count).map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// Asserts the kind of a failure and some words of its message.
#[track_caller]
pub(crate) fn fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    let message = error.to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
    error
}

/// Asserts that a deadline `millis` from now cancels `call`.
#[track_caller]
pub(crate) fn times_out<T: Debug>(millis: u64, call: impl FnOnce() -> Result<T, Error>) -> Error {
    fails(cancel::with_timeout(ms(millis), call), Cancelled, &[])
}

pub(crate) fn by_engine<T>(pool: &Pool, postgres: T, sqlite: T) -> T {
    match pool.engine() {
        selvage_db::Engine::Postgres => postgres,
        _ => sqlite,
    }
}

pub(crate) fn numbers(pool: &Pool) -> Result<Vec<i64>> {
    Ok(pool.fetch_all("SELECT n FROM t ORDER BY n", ())?)
}

pub(crate) const TABLE: &str = "CREATE TABLE t (n BIGINT PRIMARY KEY)";
pub(crate) const INSERT: &str = "INSERT INTO t VALUES ($1)";
/// Counts from 1 without end, on either engine.
pub(crate) const ENDLESS: &str = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c)";
