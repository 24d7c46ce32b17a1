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
        let bytewise = match connection.engine() {
            Engine::Postgres => r#"COLLATE "C""#,
            _ => "",
        };
        // Staged outside the transaction, so that SQLite's one write lock stays free meanwhile.
        connection.script(&format!(
            "CREATE TEMPORARY TABLE staged (
                 line bigint, sku text {bytewise}, name text, price_cents bigint, stock bigint)"
        ))?;
        let imported = stage(&mut connection, entries).and_then(|rows| {
            refuse_duplicates(&mut connection)?;
            connection.transaction(|tx| merge(tx, rows, existing))
        });
        // If this fails the connection is broken, and the table goes with it.
        let _ = connection.script("DROP TABLE staged");
        imported
    }
}

fn stage(
    connection: &mut Connection,
    mut entries: impl Iterator<Item = Result<Entry>>,
) -> Result<u64> {
    let full = insert_sql(ROWS_PER_INSERT);
    let mut staged = 0;
    loop {
        let (mut arguments, mut rows) = (Arguments::new(), 0);
        for entry in entries.by_ref().take(ROWS_PER_INSERT) {
            let Entry { row, sku, product } = entry?;
            arguments.push(row);
            arguments.push(sku);
            arguments.push(product.name);
            arguments.push(product.price_cents);
            arguments.push(product.stock);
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
