//! Group commit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use selvage_db::{Batch, Error, ErrorKind, Group, Pool, Transaction};
use selvage_runtime::cancel::{Reason, Token};
use selvage_runtime::sync::{Sender, unbounded};
use selvage_runtime::thread;

use crate::support::*;

on_both_engines!(
    callers_share_one_transaction,
    bad_data_an_error_and_a_panic_reach_only_their_own_callers,
    nothing_runs_again_after_a_commit,
    a_failure_that_is_shared_runs_once,
    a_cancelled_caller_is_withdrawn_or_told_the_truth,
    readers_share_one_query,
    a_caller_must_hold_no_connection,
);

/// A group that inserts its items into `t`, and in which the item 0 waits until it is let go.
struct Inserts {
    group: Group<i64, i64>,
    go: Sender<()>,
    batches: Arc<Mutex<Vec<Vec<i64>>>>,
}

impl Inserts {
    fn new(pool: &Pool, then: fn(&mut Transaction, &[i64]) -> Result<()>) -> Result<Self> {
        pool.script(TABLE)?;
        let ((go, gate), batches) = (unbounded(), Arc::<Mutex<Vec<_>>>::default());
        let noted = batches.clone();
        let group = Group::transaction(pool, "inserts", move |tx, items: &[i64]| {
            if items == [0] {
                gate.recv()?;
                return Ok(vec![0]);
            }
            noted.lock().unwrap().push(items.to_vec());
            for n in items {
                tx.execute(INSERT, (n,))?;
            }
            then(tx, items)?;
            Ok(items.iter().map(|n| n * 2).collect())
        });
        Ok(Self { group, go, batches })
    }

    /// Makes a call for each item, in order and all in one batch.
    fn together<T: Send>(&self, items: &[i64], call: impl Fn(i64) -> T + Sync) -> Vec<T> {
        let call = &call;
        thread::scope(|scope| {
            scope.spawn(|| self.group.call(0).unwrap()).unwrap();
            eventually(|| self.group.stats().running == 1);
            let mut callers = Vec::new();
            for &item in items {
                callers.push(scope.spawn(move || call(item)).unwrap());
                eventually(|| self.group.stats().waiting == callers.len());
            }
            self.go.send(()).unwrap();
            callers.into_iter().map(|c| c.join().unwrap()).collect()
        })
    }

    fn kinds(&self, items: &[i64]) -> Vec<Result<i64, ErrorKind>> {
        self.together(items, |n| self.group.call(n).map_err(kind))
    }

    fn batches(&self) -> Vec<Vec<i64>> {
        self.batches.lock().unwrap().clone()
    }
}

fn kind(error: anyhow::Error) -> ErrorKind {
    error.downcast::<Error>().unwrap().kind()
}

fn callers_share_one_transaction(pool: &Pool, _: &str) -> Result<()> {
    let inserts = Inserts::new(pool, |_, _| Ok(()))?;
    let answers = inserts.together(&[3, 1, 2], |n| {
        let answer = inserts.group.call(n).unwrap();
        (answer, numbers(pool).unwrap().len())
    });
    assert_eq!(answers, [(6, 3), (2, 3), (4, 3)]);
    assert_eq!(inserts.batches(), [[3, 1, 2]]);
    Ok(())
}

fn bad_data_an_error_and_a_panic_reach_only_their_own_callers(pool: &Pool, _: &str) -> Result<()> {
    let inserts = Inserts::new(pool, |_, items| {
        assert!(!items.contains(&13), "unlucky");
        ensure!(!items.contains(&7), "not seven");
        Ok(())
    })?;
    let answers = inserts.together(&[1, 2, 1, 13, 3, 7, 4], |n| {
        match catch_unwind(AssertUnwindSafe(|| inserts.group.call(n))) {
            Ok(Ok(doubled)) => doubled.to_string(),
            Ok(Err(error)) if error.is::<Error>() => format!("{:?}", kind(error)),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => panic.downcast::<&str>().unwrap().to_string(),
        }
    });
    let expected = [
        "2",
        "4",
        "UniqueViolation",
        "unlucky",
        "6",
        "not seven",
        "8",
    ];
    assert_eq!(answers, expected);
    assert_eq!(numbers(pool)?, [1, 2, 3, 4]);
    Ok(())
}

fn nothing_runs_again_after_a_commit(pool: &Pool, _: &str) -> Result<()> {
    let inserts = Inserts::new(pool, |tx, items| {
        tx.commit_with(Batch::new())?;
        assert!(items[0] == 1, "too late");
        anyhow::bail!("too late")
    })?;
    assert_eq!(inserts.kinds(&[1, 2]), [Err(CommitUnknown); 2]);
    eventually(|| inserts.group.stats().running == 0);
    assert_eq!(inserts.kinds(&[3, 4]), [Err(CommitUnknown); 2]);
    assert_eq!(inserts.batches(), [[1, 2], [3, 4]]);
    assert_eq!(numbers(pool)?, [1, 2, 3, 4]);
    Ok(())
}

fn a_failure_that_is_shared_runs_once(pool: &Pool, _: &str) -> Result<()> {
    let mut inserts = Inserts::new(pool, |_, _| Ok(()))?;
    inserts.group = inserts.group.fail_together(UniqueViolation);
    assert_eq!(inserts.kinds(&[1, 2, 1]), [Err(UniqueViolation); 3]);
    assert_eq!((inserts.batches().len(), numbers(pool)?.len()), (1, 0));
    Ok(())
}

fn a_cancelled_caller_is_withdrawn_or_told_the_truth(pool: &Pool, _: &str) -> Result<()> {
    static LATE: Mutex<Vec<(String, Token)>> = Mutex::new(Vec::new());
    let inserts = Inserts::new(pool, |tx, _| {
        let engine = format!("{:?}", tx.engine());
        let late = LATE.lock().unwrap();
        let own = late.iter().filter(|(owner, _)| *owner == engine);
        own.for_each(|(_, token)| token.cancel(Reason::Explicit));
        Ok(())
    })?;
    let (early, late) = (Token::new(), Token::new());
    (LATE.lock().unwrap()).push((format!("{:?}", pool.engine()), late.clone()));
    let answers = thread::scope(|scope| {
        let call = |item, token: Token, waiting| {
            let group = &inserts.group;
            let caller = scope.spawn(move || token.run(|| group.call(item).map_err(kind)));
            eventually(|| (group.stats().running, group.stats().waiting) == (1, waiting));
            caller.unwrap()
        };
        call(0, Token::new(), 0);
        let callers = [
            call(1, early.clone(), 1),
            call(2, late.clone(), 2),
            call(3, Token::new(), 3),
        ];
        early.cancel(Reason::Explicit);
        inserts.go.send(()).unwrap();
        callers.map(|caller| caller.join().unwrap())
    });
    assert_eq!(answers, [Err(Cancelled), Ok(4), Ok(6)]);
    assert_eq!(numbers(pool)?, [2, 3]);
    Ok(())
}

fn readers_share_one_query(pool: &Pool, _: &str) -> Result<()> {
    let (go, gate) = unbounded();
    let sql = by_engine(
        pool,
        "SELECT value::bigint * 2 FROM json_array_elements_text($1)",
        "SELECT value * 2 FROM json_each($1)",
    );
    let doubles = Group::query(pool, "doubles", move |connection, items: &[i64]| {
        gate.recv()?;
        Ok(connection.fetch_all::<i64>(sql, (selvage_db::types::Json(items),))?)
    });
    let answers = together(51, |n| {
        if n == 50 {
            eventually(|| doubles.stats().waiting == 49 && pool.stats().waiting == 49);
            go.send(()).and(go.send(())).unwrap();
            return 100;
        }
        doubles.call(n as i64).unwrap()
    });
    assert_eq!(answers, Vec::from_iter((0..=100).step_by(2)));
    assert_eq!(doubles.stats().batches, 2);
    Ok(())
}

fn a_caller_must_hold_no_connection(pool: &Pool, _: &str) -> Result<()> {
    let inserts = Inserts::new(pool, |_, _| Ok(()))?;
    thread::scope(|scope| {
        scope.spawn(|| inserts.group.call(0).unwrap())?;
        eventually(|| pool.stats().in_use == 1);
        let held = pool.acquire()?;
        assert_eq!(inserts.group.call(1).map_err(kind), Err(NestedAcquire));
        drop(held);
        Ok(inserts.go.send(())?)
    })
}

#[test]
fn a_batch_whose_commit_goes_unanswered_is_not_run_again() {
    on_postgres(|pool, _| {
        let inserts = Inserts::new(pool, |_, _| Ok(()))?;
        pool.script(
            "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); RETURN NULL;
             END $$;
             CREATE CONSTRAINT TRIGGER die AFTER INSERT ON t INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION die()",
        )?;
        assert_eq!(inserts.kinds(&[1, 2, 3]), [Err(CommitUnknown); 3]);
        assert_eq!(inserts.batches(), [[1, 2, 3]]);
        Ok(())
    });
}
