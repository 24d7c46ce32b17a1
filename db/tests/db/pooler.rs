//! PgBouncer's transaction mode, with default settings.

use anyhow::{Result, bail};
use selvage_db::{Batch, Migrations, Pool};
use selvage_testkit::{Cluster, Pooler};

use crate::cancellation::{cancel_a_sleep, stopping_keeps_the_connection};
use crate::support::*;

fn through_pooler(servers: usize, test: impl FnOnce(&Pool, &str) -> Result<()> + Send) {
    let cluster = Cluster::start();
    let pooler = Pooler::start(&cluster, servers);
    run(|| test(&patient().connect(&pooler.url())?, &pooler.url()));
}

#[test]
fn clients_never_run_each_others_statements() {
    through_pooler(3, |admin, url| {
        admin.script("CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (0)")?;
        let client = |client: usize| {
            let pool = patient().connect(url)?;
            let own = format!("SELECT {client} + $1");
            let add = format!("UPDATE t SET n = n + $1 * {client}");
            for round in 0..20 {
                assert_eq!(pool.fetch_one::<usize>(&own, (round,))?, client + round);
                let mut connection = pool.acquire()?;
                let streamed = connection.stream::<usize>(&own, (1,))?.last();
                assert_eq!(streamed.unwrap()?, client + 1);
                connection.transaction(|tx| {
                    tx.execute(&add, (2,))?;
                    let mut batch = Batch::new();
                    batch.execute(&add, (-1,));
                    Ok(tx.commit_with(batch).map(drop)?)
                })?;
            }
            anyhow::Ok(())
        };
        together(8, client).into_iter().collect::<Result<()>>()?;
        assert_eq!(numbers(admin)?, [20 * (0..8).sum::<i64>()]);
        cancel_a_sleep(admin)
    });
}

#[test]
fn stopping_a_statement_keeps_its_connection() {
    through_pooler(2, stopping_keeps_the_connection);
}

#[test]
fn what_a_borrower_leaves_never_reaches_another_client() {
    through_pooler(1, |pool, url| {
        let other = patient().connect(url)?;
        let left = "SELECT coalesce(current_setting('app.tenant', true), ''), \
                    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')";
        let check = || {
            let seen: (String, i64) = other.fetch_one(left, ())?;
            assert_eq!(seen, (String::new(), 0));
            anyhow::Ok(())
        };
        // The other client is always waiting, so it gets the server before the pool could.
        let results = together(2, |role| {
            (0..30).try_for_each(|_| {
                if role == 0 {
                    return (0..8).try_for_each(|_| check());
                }
                pool.script("SET app.tenant = 'a'")?;
                pool.execute("SELECT pg_advisory_lock(1)", ())?;
                pool.transaction(|tx| Ok(tx.script("SET app.tenant = 'b'")?))?;
                let failed = pool.transaction::<()>(|tx| {
                    tx.execute("SELECT pg_advisory_lock(2)", ())?;
                    bail!("roll back")
                });
                assert!(failed.is_err());
                let mut held = pool.acquire()?;
                held.script("SET app.tenant = 'c'")?;
                assert_eq!(held.fetch_one::<(String, i64)>(left, ())?, ("c".into(), 0));
                Ok(())
            })
        });
        results.into_iter().collect()
    });
}

#[test]
fn the_idle_limit_lasts_for_one_transaction() {
    through_pooler(1, |pool, _| {
        let limit = "SHOW idle_in_transaction_session_timeout";
        let inside: String = pool.transaction(|tx| Ok(tx.fetch_one(limit, ())?))?;
        let outside: String = pool.fetch_one(limit, ())?;
        assert_eq!((&*inside, &*outside), ("1min", "0"));
        Ok(())
    });
}

#[test]
fn a_borrower_keeps_its_session_while_it_has_state_there() {
    through_pooler(3, |admin, url| {
        admin.script(TABLE)?;
        let client = |client: i64| {
            let setup = format!("SET app.client = {client}");
            let pool = patient().setup_sql(setup).connect(url)?;
            let sum = "SELECT sum(n) + current_setting('app.client')::int FROM mine";
            for _ in 0..5 {
                let mut held = pool.acquire()?;
                held.script("CREATE TEMP TABLE mine (n BIGINT PRIMARY KEY)")?;
                let insert = "INSERT INTO mine VALUES ($1)";
                held.execute(insert, (100,))?;
                assert!(held.execute(insert, (100,)).is_err());
                assert!(held.execute(insert, ("text",)).is_err());
                held.begin()?.execute("DELETE FROM mine", ())?;
                held.transaction(|tx| Ok(tx.execute("INSERT INTO mine VALUES (200)", ())?))?;
                held.script("VACUUM mine")?;
                assert_eq!(held.stream::<i64>(sum, ())?.next().unwrap()?, 300 + client);
                assert_eq!(held.fetch_one::<i64>(sum, ())?, 300 + client);
            }
            let mut attempts = 0;
            pool.transaction(|tx| {
                attempts += 1;
                if attempts == 1 {
                    tx.script("DO $$ BEGIN RAISE SQLSTATE '40001'; END $$")?;
                }
                let insert = "INSERT INTO t VALUES (current_setting('app.client')::int)";
                Ok(tx.execute(insert, ())?)
            })?;
            anyhow::Ok(())
        };
        let clients = together(8, |n| client(n as i64));
        clients.into_iter().collect::<Result<()>>()?;
        assert!(numbers(admin)?.into_iter().eq(0..8));
        Ok(())
    });
}

#[test]
fn replicas_can_migrate_outside_a_transaction() {
    through_pooler(8, |admin, url| {
        const INDEX: &str = "-- no-transaction\nCREATE INDEX CONCURRENTLY ON t (n)";
        let files = &[("1_table.sql", TABLE), ("2_index.sql", INDEX)];
        let migrations = Migrations::new().postgres(files);
        let applied = together(4, |_| patient().connect(url)?.migrate(&migrations));
        assert_eq!(applied.into_iter().sum::<Result<usize, _>>()?, 2);
        let locks = "SELECT count(*) = 0 FROM pg_locks WHERE locktype = 'advisory'";
        eventually(|| admin.fetch_one(locks, ()).unwrap());
        Ok(())
    });
}
