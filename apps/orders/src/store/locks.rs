//! Keeping a product that someone has locked from holding up the others.
//!
//! A transaction that waits for one product holds the locks that it already has, a connection, and
//! every order in its batch. So on PostgreSQL none waits for long. It rolls back, and the products
//! in its way are noted. Work on those products waits here, holding nothing, and the rest goes on.
//!
//! The notes only say when to try. They guard no stock.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use selvage::{
    db::{self, Batch, Engine, ErrorKind, Group, Pool, Transaction},
    sync::{RwLock, Semaphore},
    time::{self, Backoff},
};

use crate::domain::Refusal;

const PAUSE: Backoff =
    Backoff::new(Duration::from_millis(4), Duration::from_millis(250)).jitter(0.5);
const STAY_AWAY: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(2)).jitter(0.5);
/// Orders that wait for a lock must leave the server room for the others.
const MAX_WAITING: usize = 2000;

/// Each of the products that is locked, and the transaction that has it.
const HOLDERS: &str = "SELECT sku, xmax::text FROM products WHERE sku = ANY ($1) AND sku NOT IN (
     SELECT sku FROM products WHERE sku = ANY ($1) FOR NO KEY UPDATE SKIP LOCKED)";

/// The transaction that has locked each product.
type Holders = HashMap<String, String>;

pub(super) struct Locks {
    pool: Pool,
    noted: RwLock<Holders>,
    holders: Group<Vec<String>, Holders>,
    waiting: Semaphore,
}

/// Makes the rest of a transaction give up on a lock that is held for longer than a commit takes.
pub(super) fn limit_waits(batch: &mut Batch, engine: Engine) {
    if engine == Engine::Postgres {
        batch.execute("SET LOCAL lock_timeout = '100ms'", ());
    }
}

/// Makes the rest of a transaction find its rows by index, and so lock them in byte order of SKU.
/// A plan that was made to read a small table would also be kept while that table grew.
pub(super) fn use_indexes(batch: &mut Batch, engine: Engine) {
    if engine == Engine::Postgres {
        batch.execute("SET LOCAL enable_seqscan = off", ());
        // A scan that cannot be avoided now looks costly enough to compile.
        batch.execute("SET LOCAL jit = off", ());
    }
}

impl Locks {
    pub(super) fn new(pool: &Pool) -> Self {
        let holders = Group::query(pool, "lock holders", |connection, asked: &[Vec<String>]| {
            let all: Vec<_> = asked.iter().flatten().collect();
            // Asking locks the products that are free. A commit would keep them until it was durable.
            let mut tx = connection.begin()?;
            let found = Holders::from_iter(tx.fetch_all(HOLDERS, (all,))?);
            tx.rollback()?;
            let holder = |sku: &String| Some((sku.clone(), found.get(sku)?.clone()));
            let answer = |skus: &Vec<String>| skus.iter().filter_map(holder).collect();
            Ok(asked.iter().map(answer).collect())
        });
        Self {
            pool: pool.clone(),
            noted: RwLock::default(),
            holders,
            waiting: Semaphore::new(MAX_WAITING),
        }
    }

    /// Repeats `attempt`, which has limited its waits, until no lock is in its way.
    pub(super) fn around<'a, T>(
        &self,
        skus: impl Iterator<Item = &'a str> + Clone,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut timeouts = 0;
        loop {
            self.wait_for(skus.clone())?;
            match attempt() {
                Err(error) if is_lock_timeout(&error) => timeouts += 1,
                result => return result,
            }
            self.note(skus.clone().map(str::to_owned).collect(), timeouts)?;
        }
    }

    /// Runs a transaction that changes products. `skus` lists them, and is called only when some
    /// product is locked.
    pub(super) fn transaction<T>(
        &self,
        skus: impl Fn() -> Result<Vec<String>>,
        mut body: impl FnMut(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut timeouts = 0;
        loop {
            if !self.noted.read().is_empty() {
                self.wait_for(skus()?.iter().map(String::as_str))?;
            }
            let attempt = self.pool.transaction(|tx| {
                let mut batch = Batch::new();
                limit_waits(&mut batch, tx.engine());
                tx.run(batch)?;
                body(tx)
            });
            match attempt {
                Err(error) if is_lock_timeout(&error) => timeouts += 1,
                result => return result,
            }
            self.note(skus()?, timeouts)?;
        }
    }

    /// Notes which of the products are locked. If none is, the wait may have been for a key or an
    /// order, and a caller that keeps meeting it stays away for longer each time.
    fn note(&self, skus: Vec<String>, timeouts: u32) -> Result<()> {
        let holders = self.holders.call(skus)?;
        if holders.is_empty() && timeouts > 1 {
            time::sleep(STAY_AWAY.delay(timeouts - 1))?;
        }
        self.noted.write().extend(holders);
        Ok(())
    }

    /// Parks while any of the products is still held by the transaction that was noted. One that
    /// keeps changing hands is only busy, and the database queues for it fairly.
    fn wait_for<'a>(&self, skus: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        let mut place = None;
        for round in 1.. {
            let noted = self.noted.read();
            let held = skus.clone().filter(|&sku| noted.contains_key(sku));
            let held: Vec<_> = held.map(str::to_owned).collect();
            drop(noted);
            if held.is_empty() {
                break;
            }
            let now = self.holders.call(held.clone())?;
            let mut noted = self.noted.write();
            let moved = |sku: &&String| noted.get(*sku) != now.get(*sku);
            let moved: Vec<_> = held.iter().filter(moved).collect();
            moved.iter().for_each(|&sku| drop(noted.remove(sku)));
            drop(noted);
            if moved.len() < held.len() {
                place = place.or_else(|| self.waiting.try_acquire());
                ensure!(place.is_some(), Refusal::Locked(held));
                time::sleep(PAUSE.delay(round))?;
            }
        }
        Ok(())
    }
}

fn is_lock_timeout(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(db::Error::kind) == Some(ErrorKind::LockTimeout)
}
