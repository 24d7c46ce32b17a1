//! What PostgreSQL did not confirm is never reported as done, or as undone.

use anyhow::Result;
use selvage_db::{Batch, Error, Pool};
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::{offload, thread};
use selvage_testkit::Cluster;

use crate::proxy::Proxy;
use crate::support::*;

type Write = fn(&Pool, i64) -> Result<(), Error>;

const WRITES: [Write; 4] = [
    |pool, n| pool.execute(INSERT, (n,)).map(drop),
    |pool, n| pool.script(&format!("INSERT INTO t VALUES ({n})")),
    |pool, n| {
        let mut batch = Batch::new();
        batch.execute(INSERT, (n,));
        pool.run(batch).map(drop)
    },
    |pool, n| {
        let mut connection = pool.acquire()?;
        let mut rows = connection.stream::<i64>("INSERT INTO t VALUES ($1) RETURNING n", (n,))?;
        rows.try_for_each(|row| row.map(drop))
    },
];

const WAITING_FOR_STANDBY: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

/// Runs `work` and cancels it as soon as `ready` holds.
fn cancel_when<T: Send>(ready: impl FnMut() -> bool, work: impl FnOnce() -> T + Send) -> T {
    let token = Token::new();
    thread::scope(|scope| {
        let worker = scope.spawn(|| token.run(work)).unwrap();
        eventually(ready);
        token.cancel(Reason::Explicit);
        worker.join().unwrap()
    })
}

#[test]
fn a_commit_that_the_standby_lacks_is_unknown() {
    let primary = Cluster::start();
    let standby = primary.synchronous_standby();
    run(|| {
        let admin = patient().connect(&primary.url())?;
        admin.script(TABLE)?;
        admin.execute(INSERT, (0,))?;
        offload(|| standby.stop())?;
        let count = format!("SELECT count(*) = 1 {WAITING_FOR_STANDBY}");
        let waits = || admin.fetch_one::<bool>(&count, ()).unwrap();
        let commit = |pool: &Pool, n: i64| transact(pool, |tx| tx.execute(INSERT, (n,)));

        let mut numbers = 1..;
        for options in ["", "?options=-cclient_min_messages%3Derror"] {
            let url = primary.url() + options;
            let pool = patient().commit_timeout(ms(300)).connect(&url)?;
            let timed_out = commit(&pool, numbers.next().unwrap());
            fails(timed_out, CommitUnknown, &[]);
            for (write, n) in WRITES.iter().zip(&mut numbers) {
                eventually(|| !waits());
                let cancelled = cancel_when(waits, || write(&pool, n));
                fails(cancelled, CommitUnknown, &[]);
            }
        }

        eventually(|| !waits());
        let pool = patient().connect(&primary.url())?;
        thread::scope(|scope| {
            let committer = scope.spawn(|| commit(&pool, -1))?;
            eventually(waits);
            admin.script(&format!(
                "SELECT pg_cancel_backend(pid) {WAITING_FOR_STANDBY}"
            ))?;
            fails(committer.join()?, CommitUnknown, &["standby"]);
            Ok(())
        })
    });
    primary.crash();
    standby.resume();
    standby.promote();
    assert_eq!(standby.psql("SELECT n FROM t"), "0");
}

#[test]
fn an_unanswered_write_is_unknown_and_an_unanswered_read_is_cancelled() {
    let (url, port) = local_database(-1);
    run(|| {
        let admin = patient().connect(&url)?;
        admin.script(TABLE)?;
        admin.script(
            "CREATE FUNCTION add(bigint) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES ($1)'",
        )?;
        let unanswered = |n: i64, call: Write| {
            let proxy = Proxy::new(&url, port);
            let builder = patient().max_size(1).check_after(PATIENT);
            let pool = builder.connect(&proxy.url)?;
            call(&pool, n)?;
            eventually(|| pool.stats().idle == 1);
            proxy.with(|state| state.allowance = Some(0));
            cancel_when(|| proxy.with(|state| state.holding), || call(&pool, -n))
        };
        let function: Write = |pool, n| pool.execute("SELECT add($1)", (n,)).map(drop);
        let writes = [WRITES[0], WRITES[1], WRITES[2], function];
        for result in together(4, |index| unanswered(index as i64 + 1, writes[index])) {
            let error = fails(result, CommitUnknown, &["unknown"]);
            let cause = cancel::Cancelled::find(&error);
            assert!(cause.is_none(), "a scope must not drop it");
        }
        let read: Write = |pool, n| pool.execute("SELECT max(n) + $1 FROM t", (n,)).map(drop);
        fails(unanswered(9, read), Cancelled, &[]);
        Ok(())
    });
}

#[test]
fn a_cancelled_stream_of_a_write_is_rolled_back() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let (mut connection, token) = (pool.acquire()?, Token::new());
        let insert = "INSERT INTO t SELECT generate_series(1, 20000) RETURNING n";
        let last = token.run(|| {
            let rows = connection.stream::<i64>(insert, ())?;
            rows.inspect(|_| token.cancel(Reason::Explicit))
                .last()
                .unwrap()
        });
        fails(last, Cancelled, &[]);
        drop(connection);
        assert_eq!(cancel::with_timeout(PATIENT, || numbers(pool))?, [0; 0]);
        Ok(())
    });
}
