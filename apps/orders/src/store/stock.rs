//! Reading and taking the stock of many products at once.

use selvage::db::{self, Batch, Engine};

use super::bulk::{Bulk, Found};

const READ: Bulk = Bulk {
    one: "SELECT sku, price_cents, available FROM products WHERE sku = $1",
    // `LIMIT` makes it a lookup for each SKU, where a join might read the whole index.
    many: "SELECT found.* FROM unnest($1::text[]) AS wanted (sku), LATERAL (
               SELECT sku, price_cents, available FROM products WHERE sku = wanted.sku LIMIT 1
           ) AS found",
};

macro_rules! take_one {
    () => {
        "UPDATE products SET available = available - $2
         WHERE sku = $1 AND available >= $2 AND price_cents = $3"
    };
}

// The `COMMIT` travels with these, so an update that misses a row must itself end the transaction.
// Neither engine has a statement for that. PostgreSQL divides by zero, and SQLite parses bad JSON.
const TAKE_ON_POSTGRES: Bulk = Bulk {
    one: concat!(
        "WITH taken AS (",
        take_one!(),
        " RETURNING 1) SELECT 1 / count(*) FROM taken"
    ),
    // `ANY` has the effect that `LIMIT` has above.
    many: "WITH taken AS (
               UPDATE products SET available = available - units
               FROM unnest($1::text[], $2::bigint[], $3::bigint[]) AS sold (sku, units, price)
               WHERE products.sku = ANY (ARRAY[sold.sku])
                   AND available >= units AND price_cents - price = 0
               RETURNING 1)
           SELECT 1 / (count(*) / cardinality($1)) FROM taken",
};
const FAIL_ON_SQLITE_IF_MISSED: &str = "SELECT json(iif(changes() = 1, '1', 'missed'))";

/// Finds the SKU, price and available stock of each product that exists. It locks nothing.
pub(super) fn read(batch: &mut Batch, engine: Engine, skus: &[&str]) -> Found<(String, i64, i64)> {
    READ.fetch(batch, engine, skus.iter().map(|&sku| (sku,)).collect())
}

/// Takes units of each SKU at a price, in the order given. The batch fails unless every product
/// still has that stock and that price.
pub(super) fn take(batch: &mut Batch, engine: Engine, sold: Vec<(&str, i64, i64)>) {
    if engine == Engine::Postgres {
        return TAKE_ON_POSTGRES.execute(batch, engine, sold);
    }
    for product in sold {
        batch.execute(take_one!(), product);
        batch.execute(FAIL_ON_SQLITE_IF_MISSED, ());
    }
}

/// Whether this is how [`take`] fails on PostgreSQL. On SQLite, a read holds the one write lock.
pub(super) fn was_missed(error: &db::Error) -> bool {
    error.sqlstate() == Some("22012")
}
