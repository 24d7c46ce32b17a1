//! Placing orders. Those that arrive together share one transaction of two round trips.
//!
//! The first reads stock and keys, and locks nothing. The second writes and commits. Its update of
//! stock is conditional, and its keys are unique, so it fails whole if another transaction has got
//! there first. The orders then start again from a fresh read.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use selvage::db::{self, Batch, Engine, ErrorKind, Group, Pool, Transaction};

use super::{Store, bulk::Bulk, locks, outbox::Outbox, payments};
use crate::domain::{Attempt, Basket, Caller, Currency, Order, Refusal, Shelf, Status, after};

const STOCK: Bulk = Bulk {
    one: "SELECT sku, price_cents, available FROM products WHERE sku = $1",
    // `LIMIT` makes it a lookup for each SKU, where a join might read the whole table.
    many: "SELECT found.* FROM unnest($1::text[]) AS wanted (sku), LATERAL (
               SELECT sku, price_cents, available FROM products WHERE sku = wanted.sku LIMIT 1
           ) AS found",
};
const USED_KEYS: Bulk = Bulk {
    one: "SELECT key, caller FROM order_keys WHERE key = $1 AND caller = $2",
    many: "SELECT new.* FROM unnest($1::text[], $2::text[]) AS new (key, caller), LATERAL (
               SELECT FROM order_keys WHERE key = new.key AND caller = new.caller LIMIT 1
           ) AS found",
};
const CLAIM_KEYS: Bulk = Bulk {
    one: "INSERT INTO order_keys (key, caller, order_id) VALUES ($1, $2, $3)",
    many: "INSERT INTO order_keys (key, caller, order_id)
           SELECT * FROM unnest($1::text[], $2::text[], $3::uuid[])",
};
const INSERT_ORDERS: Bulk = Bulk {
    one: "INSERT INTO orders (id, status, customer, items, total_cents, placed_at, owner, history)
          VALUES ($1, $2, $3, $4, $5, $6, $7, $2)",
    many: "INSERT INTO orders (id, status, customer, items, total_cents, placed_at, owner, history)
           SELECT *, status FROM unnest(
               $1::uuid[], $2::text[], $3::text[], $4::text[], $5::bigint[], $6::timestamptz[],
               $7::text[]) AS new (id, status)",
};
/// With too little stock this sets a null, which the column refuses. A `WHERE` would only skip the
/// row, and the `COMMIT` that travels with it would go through.
const TAKE_STOCK: Bulk = Bulk {
    one: "UPDATE products SET available = CASE WHEN available >= $2 THEN available - $2 END
          WHERE sku = $1",
    many: "UPDATE products SET available = CASE WHEN available >= units THEN available - units END
           FROM unnest($1::text[], $2::bigint[]) AS sold (sku, units)
           WHERE products.sku = ANY (ARRAY[sold.sku])",
};

pub(super) type Placing = Group<Placement, Placed>;

pub(super) struct Placement {
    caller: Caller,
    key: String,
    basket: Arc<Basket>,
    lease: Duration,
}

pub(super) enum Placed {
    New(Order),
    KeyUsed,
    Refused(Refusal),
}

impl Store {
    /// Places an order. A payment that it needs is left to the caller for `lease`, and then falls to
    /// the workers.
    pub(crate) fn place(
        &self,
        caller: &Caller,
        key: &str,
        basket: &Arc<Basket>,
        lease: Duration,
    ) -> Result<Attempt<Order>> {
        let skus = basket.items().iter().map(|item| item.sku.as_str());
        let placement = || Placement {
            caller: caller.clone(),
            key: key.to_owned(),
            basket: basket.clone(),
            lease,
        };
        let placed = loop {
            match (self.locks).around(skus.clone(), || self.placing.call(placement())) {
                Err(error) if error.downcast_ref().is_some_and(lost_a_race) => {}
                placed => break placed,
            }
        };
        match placed? {
            Placed::New(order) => Ok(Attempt::First(order)),
            Placed::Refused(refusal) => bail!(refusal),
            Placed::KeyUsed => {
                let first = self.order_by_key(caller, key)?;
                Ok(Attempt::Replayed(first.context("a key has no order")?))
            }
        }
    }
}

/// Whether another transaction took the key or the stock between the read and the write.
fn lost_a_race(error: &db::Error) -> bool {
    match error.kind() {
        ErrorKind::UniqueViolation => error.constraint() == Some("order_keys_pkey"),
        ErrorKind::NotNullViolation => error.to_string().contains("available"),
        _ => false,
    }
}

pub(super) fn group(pool: &Pool, currency: Currency, outbox: Outbox) -> Placing {
    let group = Group::transaction(pool, "orders", move |tx, placements: &[Placement]| {
        let (mut shelf, used) = read(tx, placements, currency)?;
        let placed = decide(placements, &mut shelf, &used);
        write(tx, placements, &placed, &shelf, &outbox)?;
        Ok(placed)
    });
    // One batch works while the other waits for the disk. SQLite has only one writer.
    let in_flight = match pool.engine() {
        Engine::Postgres => 2,
        _ => 1,
    };
    group
        .concurrency(in_flight)
        .fail_together(ErrorKind::LockTimeout)
}

/// The products that the orders ask for, and those of their keys that already have an order.
fn read(
    tx: &mut Transaction,
    placements: &[Placement],
    currency: Currency,
) -> Result<(Shelf, Vec<(String, String)>)> {
    let items = placements.iter().flat_map(|new| new.basket.items());
    let mut skus: Vec<_> = items.map(|item| (item.sku.as_str(),)).collect();
    skus.sort_unstable();
    skus.dedup();
    let keys = placements.iter().map(Placement::key).collect();

    let (mut batch, engine) = (Batch::new(), tx.engine());
    locks::limit_waits(&mut batch, engine);
    if placements.len() > 1 || skus.len() > 1 {
        locks::use_indexes(&mut batch, engine);
    }
    // Stock first. If an order's twin has taken the last unit, the later read finds the twin's key.
    let stock = STOCK.fetch(&mut batch, engine, skus);
    let used = USED_KEYS.fetch(&mut batch, engine, keys);
    let results = tx.run(batch)?;
    Ok((
        Shelf::new(currency, stock.take(&results)?),
        used.take(&results)?,
    ))
}

fn decide(placements: &[Placement], shelf: &mut Shelf, used: &[(String, String)]) -> Vec<Placed> {
    let mut used: HashSet<_> = used.iter().map(|(key, by)| (&**key, &**by)).collect();
    let mut placed = Vec::with_capacity(placements.len());
    for new in placements {
        placed.push(match used.contains(&new.key()) {
            true => Placed::KeyUsed,
            false => match shelf.sell(&new.caller, &new.basket) {
                Ok(order) => {
                    used.insert(new.key());
                    Placed::New(order)
                }
                Err(refusal) => Placed::Refused(refusal),
            },
        });
    }
    placed
}

fn write(
    tx: &mut Transaction,
    placements: &[Placement],
    placed: &[Placed],
    shelf: &Shelf,
    outbox: &Outbox,
) -> Result<()> {
    let (mut keys, mut orders, mut events, mut charges) = (vec![], vec![], vec![], vec![]);
    for (new, placed) in placements.iter().zip(placed) {
        let Placed::New(order) = placed else { continue };
        keys.push((&*new.key, new.caller.name(), order.id));
        orders.push((
            order.id,
            order.status.as_str(),
            &order.customer,
            serde_json::to_string(&order.items)?,
            order.total_cents,
            order.placed_at,
            order.owner.as_deref(),
        ));
        events.push((order.id, order.status, order.placed_at));
        if let (Status::PendingPayment, Some(method)) = (order.status, new.basket.payment_method())
        {
            charges.push((order.id, method, after(new.lease)));
        }
    }
    keys.sort_unstable();

    let (mut batch, engine) = (Batch::new(), tx.engine());
    CLAIM_KEYS.execute(&mut batch, engine, keys);
    INSERT_ORDERS.execute(&mut batch, engine, orders);
    outbox.publish(&mut batch, &events);
    payments::insert(&mut batch, engine, charges);
    // Last, so that products are locked only for as long as the commit takes.
    TAKE_STOCK.execute(&mut batch, engine, shelf.sold());
    tx.commit_with(batch)?;
    Ok(())
}

impl Placement {
    fn key(&self) -> (&str, &str) {
        (&self.key, self.caller.name())
    }
}
