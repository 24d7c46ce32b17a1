//! Pipelining, the statement cache, retries and notifications.

use anyhow::Result;
use selvage_db::{Batch, Isolation, Pool, TransactionOptions};

use crate::support::*;

#[test]
fn begin_batches_and_commit_share_round_trips() {
    behind_proxy(|proxy, url| {
        patient()
            .connect(url)?
            .script("CREATE TABLE t (n BIGINT)")?;
        for cache in [256, 0] {
            let builder = patient().statement_cache(cache).check_after(PATIENT);
            let pool = builder.connect(&proxy.url)?;
            let batch = || {
                let mut batch = Batch::new();
                for n in 0..20 {
                    batch.execute(INSERT, (n,));
                    batch.fetch_one::<i64>("SELECT count(*) FROM t", ());
                }
                batch
            };
            let trips = |work: &dyn Fn() -> Result<()>| {
                let (trips, result) = proxy.round_trips(work);
                result.map(|()| trips)
            };
            let order = || {
                pool.transaction(|tx| {
                    tx.run(batch())?;
                    Ok(tx.commit_with(batch()).map(drop)?)
                })
            };
            assert_eq!(trips(&order)?, 3, "one more, to prepare");
            assert_eq!(trips(&order)?, 2);
            assert_eq!(trips(&|| Ok(pool.run(batch()).map(drop)?))?, 1);
            let insert = || pool.transaction(|tx| Ok(tx.execute(INSERT, (1,)).map(drop)?));
            assert_eq!(trips(&insert)?, 2);
            assert_eq!(trips(&|| pool.transaction(|_| Ok(())))?, 0);
        }
        Ok(())
    });
}

#[test]
fn the_cache_is_bounded_and_can_be_off() {
    on_postgres(|_, url| {
        for capacity in [0, 1, 4] {
            let pool = patient().statement_cache(capacity).connect(url)?;
            let sql: Vec<_> = (0..10).map(|n| format!("SELECT {n} + $1")).collect();
            for _ in 0..2 {
                let mut batch = Batch::new();
                let queue = sql.iter().map(|sql| batch.fetch_one::<i32>(sql, (1,)));
                let sums: Vec<_> = queue.collect();
                let results = pool.run(batch)?;
                let sums = sums.into_iter().map(|sum| results.take(sum).unwrap());
                assert!(sums.eq(1..=10));
            }
            let mut broken = Batch::new();
            broken.execute("SELECT 'prepared'", ());
            broken.execute("SELEKT", ());
            assert!(pool.run(broken).is_err());
            let count =
                || pool.fetch_one::<usize>("SELECT count(*) FROM pg_prepared_statements", ());
            count()?;
            assert_eq!(count()?, capacity);
        }
        Ok(())
    });
}

#[test]
fn isolation_levels_reach_the_server() {
    on_postgres(|pool, _| {
        for (isolation, name) in [
            (Isolation::ReadCommitted, "read committed"),
            (Isolation::RepeatableRead, "repeatable read"),
            (Isolation::Serializable, "serializable"),
        ] {
            let options = TransactionOptions::new().isolation(isolation);
            let sql = "SHOW transaction_isolation";
            let level: String = pool.transaction_with(options, |tx| tx.fetch_one(sql, ()))?;
            assert_eq!(level, name);
        }
        Ok(())
    });
}

#[test]
fn retries_are_bounded_and_only_for_conflicts() {
    on_postgres(|pool, _| {
        for (code, kind, expected) in [
            ("40001", SerializationFailure, 3),
            ("40P01", Deadlock, 3),
            ("23505", UniqueViolation, 1),
        ] {
            let raise = format!("DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$");
            let mut runs = 0;
            let result = pool.transaction_with(TransactionOptions::new().attempts(3), |tx| {
                runs += 1;
                tx.savepoint(|tx| tx.execute(&raise, ()))
            });
            fails(result, kind, &[code]);
            assert_eq!(runs, expected);
        }
        assert_eq!(pool.stats().retries, 4);
        Ok(())
    });
}

#[test]
fn a_failure_in_unread_rows_fails_the_commit() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let result = transact(pool, |tx| {
            tx.execute(INSERT, (1,))?;
            tx.stream::<i32>("SELECT 1 / (5 - n) FROM generate_series(1, 9) n", ())?
                .next();
            Ok(())
        });
        fails(result, Aborted, &["rolled"]);
        assert!(numbers(pool)?.is_empty());
        Ok(())
    });
}

#[test]
fn copy_as_a_plain_statement_is_refused_without_hanging() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let copy_in = pool.execute("COPY t FROM STDIN", ());
        fails(copy_in, Unsupported, &["COPY"]);
        fails(pool.script("COPY t TO STDOUT"), Unsupported, &["COPY"]);
        Ok(pool.ping()?)
    });
}

fn notify(pool: &Pool, channel: &str, payload: &str) -> Result<u64> {
    Ok(pool.execute("SELECT pg_notify($1, $2)", (channel, payload))?)
}

#[test]
fn a_listener_hears_in_order_and_reports_gaps() {
    on_postgres(|pool, url| {
        let odd = "Odd \"name\"; --";
        let mut listener = patient()
            .keepalive(ms(5))
            .connect(url)?
            .listen(&["orders", odd])?;
        times_out(1, || listener.recv());
        for (channel, payload) in [("orders", "1"), ("other", "2"), (odd, "é")] {
            notify(pool, channel, payload)?;
        }
        assert_eq!(listener.recv()?.payload, "1");
        let second = listener.recv()?;
        assert_eq!((&*second.channel, &*second.payload), (odd, "é"));

        pool.script(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE datname = current_database() AND query LIKE 'LISTEN%'",
        )?;
        fails(listener.recv(), Disconnected, &[]);
        listener.reconnect()?;
        notify(pool, "orders", "3")?;
        assert_eq!(listener.recv()?.payload, "3");
        Ok(())
    });
}

#[test]
fn a_listener_notices_a_silent_network() {
    behind_proxy(|proxy, _| {
        let builder = patient().keepalive(ms(20)).check_timeout(ms(20));
        let mut listener = builder.connect_lazy(&proxy.url)?.listen(&["a"])?;
        proxy.with(|state| state.silent_below = usize::MAX);
        fails(listener.recv(), Disconnected, &["did not answer"]);
        Ok(())
    });
}

#[test]
fn the_servers_own_timeouts_are_transient() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let mut holder = pool.acquire()?;
        let mut held = holder.begin()?;
        held.script("LOCK TABLE t")?;
        for (limit, kind) in [("lock", LockTimeout), ("statement", StatementTimeout)] {
            let sql = format!("SET LOCAL {limit}_timeout = 10; SELECT FROM t");
            assert!(fails(pool.acquire_nested()?.script(&sql), kind, &[]).is_transient());
        }
        Ok(())
    });
}
