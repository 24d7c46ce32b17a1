//! Servers restart on demand and never outlive their owner.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use selvage_testkit::{Cluster, Database};

#[test]
fn a_cluster_survives_restarts_and_is_deleted_on_drop() {
    let cluster = Cluster::builder().setting("work_mem", "7MB").start();
    assert_eq!(cluster.psql("SHOW work_mem"), "7MB");
    cluster.psql("CREATE TABLE t AS SELECT 42 AS n");
    cluster.restart();
    cluster.crash();
    cluster.resume();
    assert_eq!(cluster.psql("SELECT n FROM t"), "42");
    let directory = cluster.socket_dir().to_owned();
    drop(cluster);
    assert!(!directory.exists());
}

#[test]
fn databases_are_separate() {
    let (first, second) = (Database::new(), Database::new());
    first.psql("CREATE TABLE t ()");
    assert_eq!(second.psql("SELECT to_regclass('t') IS NULL"), "t");
}

#[test]
fn killing_the_owner_ends_the_server() {
    let pid_file = "SELECT pg_read_file('postmaster.pid')";
    let script = format!(r#"psql -XAt "$DATABASE_URL" -c "{pid_file}"; read -r _"#);
    let mut owner = Command::new(env!("CARGO_BIN_EXE_with-postgres"))
        .args(["sh", "-c", &script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(owner.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let (pid, data) = (lines.next().unwrap(), lines.next().unwrap());
    // An exited process has no command line, even before it is reaped.
    let running = || std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|c| !c.is_empty());
    assert!(running() && Path::new(&data).exists());

    owner.kill().unwrap();
    owner.wait().unwrap();
    let give_up = Instant::now() + Duration::from_secs(60);
    while running() || Path::new(&data).exists() {
        assert!(Instant::now() < give_up, "the server outlived its owner");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_promoted_standby_has_what_was_committed() {
    let primary = Cluster::start();
    let standby = primary.synchronous_standby();
    primary.psql("CREATE TABLE t AS SELECT 42 AS n");
    primary.crash();
    standby.promote();
    assert_eq!(standby.psql("UPDATE t SET n = n + 1 RETURNING n"), "43");
}
