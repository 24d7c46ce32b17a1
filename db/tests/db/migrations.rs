//! Migrations, on both engines.

use std::fs;

use anyhow::Result;
use selvage_db::{Migrations, Pool};

use crate::support::*;

on_both_engines!(
    apply_in_order_and_once,
    edits_and_removals_are_refused,
    a_failure_keeps_earlier_steps_only,
    replicas_start_together,
    an_interrupted_step_outside_a_transaction_is_flagged,
    files_load_as_people_save_them,
);

const CREATE: (&str, &str) = (
    "1_create.sql",
    "CREATE TABLE t (n BIGINT PRIMARY KEY);\n-- end\n",
);
const FILL: (&str, &str) = (
    "10_fill.up.sql",
    "INSERT INTO t VALUES (1); INSERT INTO t VALUES (2);",
);

fn both(files: &'static [(&'static str, &'static str)]) -> Migrations {
    Migrations::new().postgres(files).sqlite(files)
}

fn apply_in_order_and_once(pool: &Pool, _: &str) -> Result<()> {
    assert_eq!(pool.migrate(&both(&[CREATE]))?, 1);
    let all = both(&[
        FILL,
        ("10_fill.down.sql", "DROP TABLE t"),
        ("2_empty.sql", ""),
        CREATE,
    ]);
    assert_eq!((pool.migrate(&all)?, pool.migrate(&all)?), (2, 0));
    assert_eq!(numbers(pool)?, [1, 2]);
    let sql = "SELECT description, success, checksum FROM _sqlx_migrations WHERE version = 2";
    let (description, success, checksum): (String, bool, Vec<u8>) = pool.fetch_one(sql, ())?;
    // The SHA-384 of nothing.
    assert_eq!(
        (&*description, success, &checksum[..3]),
        ("empty", true, &[0x38, 0xb0, 0x60][..])
    );
    Ok(())
}

fn edits_and_removals_are_refused(pool: &Pool, _: &str) -> Result<()> {
    pool.migrate(&both(&[CREATE, FILL]))?;
    let refused = |migrations, words| fails(pool.migrate(&migrations), Migration, words);
    const EDITED: (&str, &str) = ("10_fill.sql", "SELECT 1");
    const MAC: (&str, &str) = ("1_mac.sql", "-- note\rSELECT 1");
    refused(both(&[CREATE, EDITED]), &["10", "edited"]);
    refused(both(&[CREATE]), &["10", "not among"]);
    refused(both(&[FILL]).allow_newer(), &["1", "not among"]);
    refused(both(&[CREATE, ("01_again.sql", "")]), &["two migrations"]);
    refused(both(&[("schema.sql", "")]), &["schema.sql"]);
    refused(both(&[MAC]), &["1_mac.sql", "CR"]);
    refused(Migrations::new(), &["no migrations"]);
    assert_eq!(pool.migrate(&both(&[CREATE]).allow_newer())?, 0);
    Ok(())
}

fn a_failure_keeps_earlier_steps_only(pool: &Pool, _: &str) -> Result<()> {
    let broken = both(&[CREATE, ("10_fill.sql", "INSERT INTO t VALUES (7); SELEKT")]);
    let words = ["migration 10 (fill)", "SELEKT"];
    fails(pool.migrate(&broken), Database, &words);
    assert_eq!(pool.migrate(&both(&[CREATE, FILL]))?, 1);
    assert_eq!(numbers(pool)?, [1, 2]);
    Ok(())
}

fn replicas_start_together(pool: &Pool, url: &str) -> Result<()> {
    const INDEX: &str = "-- no-transaction\nCREATE INDEX CONCURRENTLY ON t (n)";
    let concurrently = Migrations::new()
        .postgres(&[CREATE, FILL, ("11_i.sql", INDEX)])
        .sqlite(&[CREATE, FILL, ("11_i.sql", "-- no-transaction\nVACUUM")]);
    for (migrations, expected) in [(both(&[CREATE, FILL]), 2), (concurrently, 1)] {
        let applied = together(6, |_| {
            let replica = patient().connect(url).unwrap();
            let applied = replica.migrate(&migrations).unwrap();
            assert_eq!(numbers(&replica).unwrap(), [1, 2]);
            applied
        });
        assert_eq!(applied.iter().sum::<usize>(), expected);
    }
    let recorded = "SELECT count(*) FROM _sqlx_migrations WHERE success";
    assert_eq!(pool.fetch_one::<i64>(recorded, ())?, 3);
    Ok(())
}

fn an_interrupted_step_outside_a_transaction_is_flagged(pool: &Pool, _: &str) -> Result<()> {
    let broken = both(&[("1_a.sql", "-- no-transaction\nSELEKT")]);
    fails(pool.migrate(&broken), Database, &["migration 1"]);
    fails(pool.migrate(&broken), Migration, &["partly applied"]);
    Ok(())
}

fn files_load_as_people_save_them(pool: &Pool, _: &str) -> Result<()> {
    let root = tempfile::tempdir()?;
    let load = || Migrations::from_dir(root.path());
    fails(load(), Migration, &["no .sql files"]);
    let folder = root.path().join(by_engine(pool, "postgres", "sqlite"));
    fs::create_dir(&folder)?;
    pool.migrate(&both(&[CREATE]))?;
    fs::write(folder.join(CREATE.0), CREATE.1.replace('\n', "\r\n"))?;
    fs::write(folder.join("10_Fill.SQL"), format!("\u{feff}{}", FILL.1))?;
    fs::write(folder.join("README.md"), "Not a migration")?;
    fs::write(folder.join("._10_Fill.sql"), [0xff])?;
    assert_eq!(pool.migrate(&load()?)?, 1);
    assert_eq!(numbers(pool)?, [1, 2]);
    fs::write(folder.join("11_wide.sql"), b"\xff\xfeS\0")?;
    fails(load(), Migration, &["11_wide.sql", "utf-8"]);
    Ok(())
}

#[test]
fn a_migration_waits_for_sqlxs_lock_and_a_migrated_database_needs_only_data_rights() {
    // What sqlx 0.9 locks for a database called `postgres`.
    const LOCK: i64 = 368_907_709_894_077_238;
    let cluster = selvage_testkit::Cluster::start();
    run(|| {
        let pool = patient().connect(&cluster.url())?;
        let mut tool = patient().connect(&cluster.url())?.acquire()?;
        tool.execute("SELECT pg_advisory_lock($1)", (LOCK,))?;
        times_out(300, || pool.migrate(&both(&[CREATE])));
        drop(tool);
        assert_eq!(pool.migrate(&both(&[CREATE]))?, 1);

        pool.script(
            "REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE USER till;
             GRANT SELECT ON _sqlx_migrations TO till",
        )?;
        let till = patient().connect(&cluster.url().replace("postgres@", "till@"))?;
        assert_eq!(till.migrate(&both(&[CREATE]))?, 0);
        let pending = till.migrate(&both(&[CREATE, FILL]));
        fails(pending, Database, &["permission denied"]);
        Ok(())
    });
}
