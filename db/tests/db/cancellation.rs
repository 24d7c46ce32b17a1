//! Cancellation and lost replies on PostgreSQL.

use anyhow::Result;
use selvage_db::{ErrorKind, Pool};
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::thread;

use crate::proxy::Proxy;
use crate::support::*;

pub(crate) fn sleepers(pool: &Pool) -> i64 {
    let sql = "SELECT count(*) FROM pg_stat_activity \
               WHERE datname = current_database() AND wait_event = 'PgSleep'";
    pool.fetch_one(sql, ()).unwrap()
}

/// Cancels a scope while its child sleeps on the server.
pub(crate) fn cancel_a_sleep(pool: &Pool) -> Result<()> {
    let result = thread::scope(|scope| {
        let sleeper = scope.spawn(|| pool.execute("SELECT pg_sleep(600)", ()))?;
        eventually(|| sleepers(pool) == 1);
        scope.cancel(Reason::Explicit);
        anyhow::Ok(cancel::shield(PATIENT, || sleeper.join())?)
    })?;
    fails(result, Cancelled, &[]);
    eventually(|| sleepers(pool) == 0);
    Ok(())
}

#[test]
fn cancelling_a_scope_stops_the_statement_on_the_server() {
    on_postgres(|pool, _| cancel_a_sleep(pool));
}

/// Stops statements, in a transaction and outside one, on a pool of one connection.
pub(crate) fn stopping_keeps_the_connection(admin: &Pool, url: &str) -> Result<()> {
    let pool = patient().max_size(1).connect(url)?;
    let sleep = "SELECT pg_sleep(600)";
    // A request that a loaded machine is slow to deliver does cost the connection.
    eventually(|| {
        let opened = pool.stats().opened;
        for in_transaction in [false, true] {
            thread::scope(|scope| {
                let sleeper = scope.spawn(|| match in_transaction {
                    true => transact(&pool, |tx| tx.execute(sleep, ())),
                    false => pool.execute(sleep, ()),
                });
                let sleeper = sleeper.unwrap();
                eventually(|| sleepers(admin) == 1);
                sleeper.cancel();
                fails(sleeper.join().unwrap(), Cancelled, &[]);
            });
            pool.execute("SELECT pg_sleep(0.05)", ()).unwrap();
        }
        pool.stats().opened == opened
    });
    Ok(())
}

#[test]
fn stopping_a_statement_keeps_its_connection() {
    on_postgres(stopping_keeps_the_connection);
}

#[test]
fn a_cancel_request_that_races_its_statement_never_hits_the_next() {
    on_postgres(|_, url| {
        let pool = patient().max_size(1).connect(url)?;
        for step in 0..60 {
            // The request is sent 20 ms after the deadline, about when the statement ends.
            let length = 0.024 + f64::from(step) * 0.0001;
            let sleep = || pool.execute("SELECT pg_sleep($1)", (length,));
            if let Err(error) = cancel::with_timeout(ms(5), sleep) {
                assert_eq!(error.kind(), Cancelled);
            }
            pool.execute("SELECT pg_sleep(0.005)", ())?;
        }
        Ok(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reply {
    Prompt,
    AfterTheCancelRequest,
    Never,
}

/// Cancels a transaction when `step` messages have passed. Returns `None` if it had fewer.
fn cancel_at(
    (url, port): &(String, u16),
    admin: &Pool,
    step: usize,
    reply: Reply,
) -> Result<Option<Result<u64, ErrorKind>>> {
    let proxy = Proxy::new(url, *port);
    let builder = patient().max_size(1).check_after(PATIENT);
    let builder = builder.commit_timeout(ms(1000));
    let pool = builder.connect(&proxy.url)?;
    let id = (step * 3 + reply as usize) as i64;
    let token = Token::new();
    proxy.with(|state| state.allowance = Some(step));
    let insert = || transact(&pool, |tx| tx.execute(INSERT, (id,)));
    let (struck, result) = thread::scope(|scope| {
        let worker = scope.spawn(|| token.run(insert)).unwrap();
        eventually(|| worker.is_finished() || proxy.with(|state| state.holding));
        let struck = !worker.is_finished();
        token.cancel(Reason::Explicit);
        eventually(|| match reply {
            Reply::Prompt => true,
            Reply::AfterTheCancelRequest if proxy.with(|state| state.cancel_requests > 0) => true,
            _ => worker.is_finished(),
        });
        proxy.with(|state| state.allowance = None);
        (struck, worker.join().unwrap().map_err(|e| e.kind()))
    });

    // In a transaction left over from before, the two times would differ.
    let fresh = "DO $$ BEGIN ASSERT now() = statement_timestamp(); END $$";
    pool.script(fresh)?;
    assert_eq!(pool.fetch_one::<i64>("SELECT $1::int8", (id,))?, id);
    let stored: bool = admin.fetch_one("SELECT count(*) = 1 FROM t WHERE n = $1", (id,))?;
    match result {
        Ok(_) => assert!(stored, "step {step}, {reply:?}"),
        Err(Cancelled) => assert!(!stored, "step {step}, {reply:?}"),
        Err(kind) => assert_eq!(kind, CommitUnknown, "step {step}, {reply:?}"),
    }
    Ok(struck.then_some(result))
}

#[test]
fn cancelling_at_any_protocol_step_leaves_the_next_borrower_an_idle_session() {
    let local = local_database(-1);
    run(|| {
        let admin = patient().max_size(2).connect(&local.0)?;
        admin.script(TABLE)?;
        for reply in [Reply::Prompt, Reply::AfterTheCancelRequest, Reply::Never] {
            let outcomes = together(40, |step| cancel_at(&local, &admin, step, reply).unwrap());
            assert!(outcomes[39].is_none(), "every step is covered");
            let kinds: Vec<_> = outcomes.into_iter().flatten().collect();
            assert_eq!(kinds[0], Err(Cancelled));
            if reply == Reply::Never {
                assert_eq!(kinds.last(), Some(&Err(CommitUnknown)));
            }
        }
        Ok(())
    });
}

#[test]
fn a_commit_whose_answer_is_lost_is_unknown_and_not_retried() {
    behind_proxy(|proxy, _| {
        let pool = patient().connect(&proxy.url)?;
        pool.script(TABLE)?;
        proxy.with(|state| state.cut_at_commit = true);
        let result = transact(&pool, |tx| {
            let conflict = "DO $$ BEGIN RAISE SQLSTATE '40001'; END $$";
            assert!(tx.savepoint(|tx| tx.script(conflict)).is_err());
            tx.execute(INSERT, (1,))
        });
        assert!(fails(result, CommitUnknown, &[]).is_transient());
        assert_eq!((numbers(&pool)?, pool.stats().retries), (vec![1], 0));
        Ok(())
    });
}

#[test]
fn a_late_cancel_request_never_hits_the_next_borrower() {
    behind_proxy(|proxy, url| {
        let admin = patient().connect(url)?;
        let pool = patient().max_size(1).connect(&proxy.url)?;
        let blocked = "SELECT pg_advisory_xact_lock(1)";
        pool.execute(blocked, ())?;
        proxy.with(|state| state.hold_cancel_requests = true);
        thread::scope(|scope| {
            let mut gate = admin.acquire()?;
            let waiting = "SELECT count(*) = 1 FROM pg_locks l JOIN pg_database d ON d.oid = l.database \
                           WHERE NOT granted AND datname = current_database()";

            gate.execute("SELECT pg_advisory_lock(1)", ())?;
            let first = scope.spawn(|| pool.execute(blocked, ()))?;
            eventually(|| gate.fetch_one(waiting, ()).unwrap());
            first.cancel();
            eventually(|| proxy.with(|state| state.cancel_requests > 0));
            gate.execute("SELECT pg_advisory_unlock(1)", ())?;
            let _ = first.join()?;

            gate.execute("SELECT pg_advisory_lock(1)", ())?;
            let second = scope.spawn(|| pool.execute(blocked, ()))?;
            eventually(|| gate.fetch_one(waiting, ()).unwrap());
            proxy.with(|state| state.hold_cancel_requests = false);
            eventually(|| {
                proxy.with(|state| state.cancel_requests_delivered == state.cancel_requests)
            });
            gate.execute("SELECT pg_advisory_unlock(1)", ())?;
            assert_eq!(second.join()??, 1);
            assert_eq!(pool.stats().opened, 2);
            Ok(())
        })
    });
}

#[test]
fn a_call_that_is_cancelled_beforehand_sends_nothing() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let mut connection = pool.acquire()?;
        times_out(0, || connection.execute(INSERT, (1,)));
        let count: i64 = connection.fetch_one("SELECT count(*) FROM t", ())?;
        assert_eq!(count, 0);
        Ok(())
    });
}
