//! Loading a catalogue of any size in constant memory.
//!
//! Rows stream into a temporary table. The database then finds duplicates and sorts, so products
//! are locked in byte order of SKU, and only for the last step.

use anyhow::{Result, bail};
use selvage::db::{Arguments, Connection, Engine};

use super::Store;
use crate::{catalogue::Entry, domain::now};

const ROWS_PER_INSERT: usize = 100;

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

impl Store {
    /// Loads every entry, or none.
    pub(crate) fn import(
        &self,
        entries: impl Iterator<Item = Result<Entry>>,
        existing: ExistingStock,
    ) -> Result<Imported> {
        let mut connection = self.pool.acquire()?;
        if connection.engine() == Engine::Postgres {
            // A pooler keeps one server connection, and so the table, only for a transaction.
            let mut tx = connection.begin()?;
            let rows = without_idle_limit(&mut tx, |tx| {
                stage(tx, r#"COLLATE "C""#, "ON COMMIT DROP", entries)
            })?;
            let imported = merge(&mut tx, rows, existing)?;
            tx.commit()?;
            return Ok(imported);
        }
        // Staged outside the transaction, so that SQLite's one write lock stays free meanwhile.
        let imported = stage(&mut connection, "", "", entries)
            .and_then(|rows| connection.transaction(|tx| merge(tx, rows, existing)));
        // If this fails the connection is broken, and the table goes with it.
        let _ = connection.script("DROP TABLE staged");
        imported
    }
}

/// Lets the transaction wait for a slow file, which is harmless while it locks no product.
fn without_idle_limit<T>(
    tx: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    const LIMIT: &str = "idle_in_transaction_session_timeout";
    const SET: &str = "SELECT set_config($1, $2, true)";
    let usual: String = tx.fetch_one("SELECT current_setting($1)", (LIMIT,))?;
    tx.execute(SET, (LIMIT, "0"))?;
    let result = work(tx)?;
    tx.execute(SET, (LIMIT, usual))?;
    Ok(result)
}

/// Makes and fills the table `staged`, and returns how many rows it has.
fn stage(
    connection: &mut Connection,
    bytewise: &str,
    lifetime: &str,
    entries: impl Iterator<Item = Result<Entry>>,
) -> Result<u64> {
    connection.script(&format!(
        "CREATE TEMPORARY TABLE staged (
             line bigint, sku text {bytewise}, name text, price_cents bigint, stock bigint)
         {lifetime}"
    ))?;
    let rows = insert(connection, entries)?;
    refuse_duplicates(connection)?;
    Ok(rows)
}

fn insert(
    connection: &mut Connection,
    mut entries: impl Iterator<Item = Result<Entry>>,
) -> Result<u64> {
    let full = insert_sql(ROWS_PER_INSERT);
    let mut staged = 0;
    loop {
        let (mut arguments, mut rows) = (Arguments::new(), 0);
        for entry in entries.by_ref().take(ROWS_PER_INSERT) {
            let Entry { row, sku, product } = entry?;
            arguments.push(row).push(sku).push(product.name);
            arguments.push(product.price_cents).push(product.stock);
            rows += 1;
        }
        match rows {
            0 => return Ok(staged),
            ROWS_PER_INSERT => staged += connection.execute(&full, &arguments)?,
            _ => return Ok(staged + connection.execute(&insert_sql(rows), &arguments)?),
        }
    }
}

fn insert_sql(rows: usize) -> String {
    let row = |row| {
        let [a, b, c, d, e] = std::array::from_fn(|column| row * 5 + column + 1);
        format!("(${a}, ${b}, ${c}, ${d}, ${e})")
    };
    let values: Vec<String> = (0..rows).map(row).collect();
    format!("INSERT INTO staged VALUES {}", values.join(", "))
}

fn refuse_duplicates(connection: &mut Connection) -> Result<()> {
    let duplicates: Vec<(String, i64, i64)> = connection.fetch_all(
        "SELECT sku, min(line), max(line) FROM staged
         GROUP BY sku HAVING count(*) > 1 ORDER BY 3 LIMIT 20",
        (),
    )?;
    if duplicates.is_empty() {
        return Ok(());
    }
    let fault = |(sku, first, last): &(String, i64, i64)| {
        format!("row {last}, column sku: {sku:?} is a duplicate of row {first}")
    };
    bail!(duplicates.iter().map(fault).collect::<Vec<_>>().join("\n"))
}

fn merge(tx: &mut Connection, rows: u64, existing: ExistingStock) -> Result<Imported> {
    let updated: u64 = tx.fetch_one("SELECT count(*) FROM staged JOIN products USING (sku)", ())?;
    // SQLite needs the WHERE to tell this ON from a join's.
    tx.execute(
        "INSERT INTO products (sku, name, price_cents, opening_stock, available)
         SELECT sku, name, price_cents, stock, stock FROM staged WHERE true ORDER BY sku
         ON CONFLICT (sku) DO UPDATE SET name = excluded.name, price_cents = excluded.price_cents",
        (),
    )?;
    if existing == ExistingStock::Overwrite {
        tx.execute(
            "INSERT INTO adjustments (sku, delta, caller, made_at)
             SELECT sku, stock - available, '(import)', $1 FROM staged JOIN products USING (sku)
             WHERE stock <> available",
            (now(),),
        )?;
        tx.execute(
            "UPDATE products SET available = staged.stock FROM staged
             WHERE products.sku = staged.sku AND products.available <> staged.stock",
            (),
        )?;
    }
    Ok(Imported {
        created: rows - updated,
        updated,
    })
}
