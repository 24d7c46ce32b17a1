//! A network that dies without a word.

use std::time::Duration;

use selvage_db::Batch;
use selvage_runtime::{cancel, thread};

use crate::cancellation::sleepers;
use crate::support::*;

#[test]
fn sessions_have_limits_unless_their_url_or_database_chose_others() {
    on_postgres(|pool, url| {
        let limit = "SELECT current_setting('idle_in_transaction_session_timeout')";
        assert_eq!(pool.fetch_one::<String>(limit, ())?, "1min");
        pool.script("SET idle_in_transaction_session_timeout = 0")?;
        assert_eq!(pool.fetch_one::<String>(limit, ())?, "1min");

        let name: String = pool.fetch_one("SELECT current_database()", ())?;
        let longer = "SET idle_in_transaction_session_timeout = '3h'";
        pool.script(&format!("ALTER DATABASE {name} {longer}"))?;
        let pool = patient().connect(url)?;
        assert_eq!(pool.fetch_one::<String>(limit, ())?, "3h");
        Ok(())
    });
    let pool = patient().connect(&local_database(-1).0).unwrap();
    let idle: String = pool.fetch_one("SHOW tcp_keepalives_idle", ()).unwrap();
    assert_eq!(idle, "15");
}

#[test]
fn a_vanished_client_loses_its_row_locks() {
    behind_proxy(|proxy, url| {
        let other = patient().connect(url)?;
        other.script("CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (0)")?;
        let builder = patient().idle_in_transaction_timeout(Duration::from_secs(1));
        let mut connection = builder.connect(&proxy.url)?.acquire()?;
        let mut tx = connection.begin()?;
        tx.execute("UPDATE t SET n = n + 1", ())?;
        proxy.unplug();
        cancel::with_timeout(PATIENT, || other.execute("UPDATE t SET n = n + 10", ()))?;
        assert_eq!(numbers(&other)?, [10]);
        Ok(())
    });
}

#[test]
fn a_statement_with_no_deadline_ends_on_a_dead_network_and_not_on_a_live_one() {
    behind_proxy(|proxy, url| {
        let admin = patient().connect(url)?;
        let builder = patient().network_timeout(Duration::from_secs(2));
        let pool = builder.connect(&proxy.url)?;
        pool.execute("SELECT pg_sleep(3)", ())?;

        let mut idle = pool.acquire()?;
        thread::scope(|scope| {
            let waiting =
                scope.spawn(|| pool.acquire_nested()?.execute("SELECT pg_sleep(60)", ()))?;
            eventually(|| sleepers(&admin) == 1);
            proxy.unplug();
            fails(idle.execute("SELECT 1", ()), Disconnected, &["timed out"]);
            fails(waiting.join()?, Disconnected, &["timed out"]);
            Ok(())
        })
    });
}

#[test]
fn a_batch_that_fills_the_buffers_outlasts_the_limit_only_on_a_live_network() {
    behind_proxy(|proxy, url| {
        let admin = patient().connect(url)?;
        let builder = patient().network_timeout(Duration::from_secs(2));
        let stall = |url: &str, seconds: f64| {
            let (mut batch, text) = (Batch::new(), "x".repeat(10_000));
            batch.execute("SELECT pg_sleep($1)", (seconds,));
            for _ in 0..100 {
                batch.execute("SELECT length($1)", (&text,));
            }
            builder.clone().connect(url)?.run(batch)
        };
        stall(url, 4.0)?;
        thread::scope(|scope| {
            let waiting = scope.spawn(|| stall(&proxy.url, 60.0))?;
            eventually(|| sleepers(&admin) == 1);
            proxy.unplug();
            fails(waiting.join()?, Disconnected, &["timed out"]);
            Ok(())
        })
    });
}
