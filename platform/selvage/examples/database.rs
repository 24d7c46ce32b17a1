//! Fifty buyers race for ten teapots. Runs on `DATABASE_URL`, or on SQLite in memory.

use anyhow::{Result, ensure};
use selvage::db::{Batch, Migrations, Pool};

const SCHEMA: &[(&str, &str)] = &[(
    "0001_teapots.sql",
    "CREATE TABLE teapot_stock (units BIGINT NOT NULL CHECK (units >= 0));
     CREATE TABLE teapot_sales (buyer BIGINT PRIMARY KEY);",
)];
const MIGRATIONS: Migrations = Migrations::new().postgres(SCHEMA).sqlite(SCHEMA);

/// Two round trips: BEGIN rides with the update, and COMMIT with the insert.
fn buy(pool: &Pool, buyer: i64) -> Result<()> {
    pool.transaction(|tx| {
        if tx.execute(
            "UPDATE teapot_stock SET units = units - 1 WHERE units > 0",
            (),
        )? == 1
        {
            let mut sale = Batch::new();
            sale.execute("INSERT INTO teapot_sales VALUES ($1)", (buyer,));
            tx.commit_with(sale)?;
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").unwrap_or_else(|_| "sqlite::memory:".into());
    selvage::run(|| {
        let pool = &Pool::connect(&url)?;
        pool.migrate(&MIGRATIONS)?;
        pool.script(
            "DELETE FROM teapot_sales; DELETE FROM teapot_stock; INSERT INTO teapot_stock VALUES (10)",
        )?;
        selvage::scope(|scope| {
            for buyer in 0..50 {
                scope.fork(move || buy(pool, buyer));
            }
            scope.join()?;
            Ok(())
        })?;
        let buyers: Vec<i64> =
            pool.fetch_all("SELECT buyer FROM teapot_sales ORDER BY buyer", ())?;
        ensure!(buyers.len() == 10, "sold {} teapots", buyers.len());
        println!("sold to {buyers:?}");
        Ok(())
    })
}
