//! Loading a catalogue of any size, in constant memory and short transactions.
//!
//! | State | Means | Next |
//! |---|---|---|
//! | `loading` | Its rows are being stored and checked. No product has changed. | `merging` or `abandoned` |
//! | `abandoned` | Its rows are being deleted. | |
//! | `merging` | It is accepted. If its command dies, any replica or later import carries on. | `merged`, or `abandoned` if the database rejects a row |
//! | `merged` | Only its counts are left, for its command to read. | |

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use selvage::{
    cancel,
    db::{Batch, Engine},
    time,
};
use uuid::Uuid;

use super::{
    Store,
    merge::{Rejected, STEP},
};
use crate::{
    catalogue::Entry,
    domain::{ago, now},
};

/// A merge that its command has not touched for this long falls to the replicas.
const STALLED: Duration = Duration::from_secs(3);
/// Any other import that has not been touched for this long is cleared away.
const FORGOTTEN: Duration = Duration::from_hours(24);
const CLEAN_UP: Duration = Duration::from_secs(30);

/// What the file's stock means for a product that the shop already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExistingStock {
    Keep,
    Overwrite,
}

pub(crate) struct Imported {
    pub(crate) created: u64,
    pub(crate) updated: u64,
}

/// The context of an error that came after the import was accepted.
#[derive(Debug, thiserror::Error)]
#[error("the merge stopped")]
pub(crate) struct Unfinished;

impl Store {
    /// Loads every entry, or none.
    pub(crate) fn import(
        &self,
        entries: impl Iterator<Item = Result<Entry>>,
        existing: ExistingStock,
    ) -> Result<Imported> {
        let id = Uuid::now_v7();
        self.pool.execute(
            "INSERT INTO imports (id, state, set_stock, touched_at) VALUES ($1, 'loading', $2, $3)",
            (id, existing == ExistingStock::Overwrite, now()),
        )?;
        let loaded = (self.load(id, entries)).and_then(|()| self.refuse_duplicates(id));
        if let Err(error) = loaded {
            // If this fails too, a replica clears the rows away later.
            let _ = cancel::shield(CLEAN_UP, || self.abandon(id));
            return Err(error);
        }
        self.advance(id, "merging")?;
        self.merge(id).context(Unfinished)
    }

    fn load(&self, id: Uuid, mut entries: impl Iterator<Item = Result<Entry>>) -> Result<()> {
        loop {
            let row = |entry: Result<Entry>| {
                let Entry { row, sku, product } = entry?;
                let (price, stock) = (product.price_cents, product.stock);
                Ok((id, row, sku, product.name, price, stock))
            };
            let step = entries.by_ref().take(STEP as usize);
            let rows: Vec<_> = step.map(row).collect::<Result<_>>()?;
            if rows.is_empty() {
                return Ok(());
            }
            self.advance(id, "loading")?;
            let mut connection = self.pool.acquire()?;
            if connection.engine() == Engine::Postgres {
                connection.copy_rows("COPY import_rows FROM STDIN", rows)?;
                continue;
            }
            let mut batch = Batch::new();
            for row in rows {
                batch.execute(
                    "INSERT INTO import_rows VALUES ($1, $2, $3, $4, $5, $6)",
                    row,
                );
            }
            connection.run(batch)?;
            self.let_orders_in()?;
        }
    }

    /// Touches an import that is loading, and gives it `state`.
    fn advance(&self, id: Uuid, state: &str) -> Result<()> {
        let moved = self.pool.execute(
            "UPDATE imports SET state = $2, touched_at = $3 WHERE id = $1 AND state = 'loading'",
            (id, state, now()),
        )?;
        ensure!(
            moved == 1,
            "no row came for a day, so the import was given up"
        );
        Ok(())
    }

    fn refuse_duplicates(&self, id: Uuid) -> Result<()> {
        let duplicates: Vec<(String, i64, i64)> = self.pool.fetch_all(
            "SELECT sku, min(line), max(line) FROM import_rows WHERE import_id = $1
             GROUP BY sku HAVING count(*) > 1 ORDER BY 3 LIMIT 20",
            (id,),
        )?;
        if duplicates.is_empty() {
            return Ok(());
        }
        let fault = |(sku, first, last): &(String, i64, i64)| {
            format!("row {last}, column sku: {sku:?} is a duplicate of row {first}")
        };
        bail!(duplicates.iter().map(fault).collect::<Vec<_>>().join("\n"))
    }

    /// Merges every import that is ahead of `id`, and then `id`.
    fn merge(&self, id: Uuid) -> Result<Imported> {
        let counts = "SELECT created, updated FROM imports WHERE id = $1 AND state = 'merged'";
        let is_anothers = |rejected: &Rejected| rejected.0 != id;
        loop {
            let more = match self.merge_step(Some(now())) {
                Err(error) if error.downcast_ref().is_some_and(is_anothers) => {
                    tracing::error!("an earlier import was given up: {error:#}");
                    true
                }
                more => more?,
            };
            if let Some((created, updated)) = self.pool.fetch_optional(counts, (id,))? {
                // It is merged whatever comes of this.
                let _ = self.forget(id);
                return Ok(Imported { created, updated });
            }
            ensure!(more, Rejected(id));
            self.let_orders_in()?;
        }
    }

    /// Does one step for an import whose command has died. Returns whether there was any to do.
    pub(crate) fn tend_imports(&self) -> Result<bool> {
        let left: Option<(Uuid, String)> = self.pool.fetch_optional(
            "SELECT id, state FROM imports
             WHERE state IN ('merging', 'abandoned') AND touched_at < $1 OR touched_at < $2",
            (ago(STALLED), ago(FORGOTTEN)),
        )?;
        let Some((id, state)) = left else {
            return Ok(false);
        };
        match state.as_str() {
            "merging" => self.merge_step(None).and_then(|_| self.let_orders_in())?,
            "merged" => self.forget(id)?,
            _ => self.abandon(id)?,
        }
        Ok(true)
    }

    fn abandon(&self, id: Uuid) -> Result<()> {
        let sql = "UPDATE imports SET state = 'abandoned'
                   WHERE id = $1 AND state IN ('loading', 'abandoned')";
        if self.pool.execute(sql, (id,))? == 0 {
            return Ok(());
        }
        let sql = "DELETE FROM import_rows WHERE import_id = $1 AND line <= (
                       SELECT min(line) + $2 FROM import_rows WHERE import_id = $1)";
        while self.pool.execute(sql, (id, 10 * STEP))? > 0 {
            self.let_orders_in()?;
        }
        self.forget(id)
    }

    fn forget(&self, id: Uuid) -> Result<()> {
        (self.pool).execute("DELETE FROM imports WHERE id = $1", (id,))?;
        Ok(())
    }

    /// SQLite has one lock and no queue for it. A process that wants it looks every 2 ms.
    fn let_orders_in(&self) -> Result<()> {
        if self.pool.engine() == Engine::Sqlite {
            time::sleep(Duration::from_millis(3))?;
        }
        Ok(())
    }
}
