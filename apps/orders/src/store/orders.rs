//! Placing, reading and moving one order.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use selvage::db::{Batch, Connection, Engine, Row};
use uuid::Uuid;

use super::{Store, payments};
use crate::domain::{Attempt, Basket, Caller, Order, Refusal, Status, after, now};

const CLAIM_KEY: &str =
    "INSERT INTO order_keys (key, caller, order_id) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
const TAKE_STOCK: &str = "UPDATE products SET available = available - $2
     WHERE sku = $1 AND available >= $2 RETURNING price_cents";
const PRICE: &str = "SELECT price_cents FROM products WHERE sku = $1";
const RETURN_STOCK: &str = "UPDATE products SET available = available + $2 WHERE sku = $1";

const COLUMNS: &str = "id, status, customer, items, total_cents, placed_at, owner, history";

/// Why the placing transaction was rolled back. The details are read after its locks are gone.
#[derive(Debug, thiserror::Error)]
enum Rollback {
    #[error("the key is taken")]
    KeyTaken,
    #[error("some stock could not be taken")]
    Stock(Vec<Option<i64>>),
}

impl Store {
    /// Places an order in two round trips, however many lines it has. A payment that it needs is
    /// left to the caller for `lease`, and then falls to the workers.
    pub(crate) fn place(
        &self,
        caller: &Caller,
        key: &str,
        basket: &Basket,
        lease: Duration,
    ) -> Result<Attempt<Order>> {
        let placed = self.pool.transaction(|tx| {
            let id = Uuid::now_v7();

            // BEGIN, claim the key, take the stock. A duplicate waits here for the first to end.
            let mut batch = Batch::new();
            let claim = batch.execute(CLAIM_KEY, (key, caller.name(), id));
            let takes: Vec<_> = (basket.items().iter())
                .map(|item| batch.fetch_optional(TAKE_STOCK, (&item.sku, item.quantity)))
                .collect();
            let results = tx.run(batch)?;
            if results.take(claim)? == 0 {
                bail!(Rollback::KeyTaken);
            }
            let taken = takes.into_iter().map(|take| results.take(take));
            let taken: Vec<Option<i64>> = taken.collect::<Result<_, _>>()?;
            let Some(prices) = taken.iter().copied().collect::<Option<Vec<i64>>>() else {
                bail!(Rollback::Stock(taken));
            };

            // Write the order and its event, COMMIT.
            let order = basket.price(id, caller, &prices, self.currency)?;
            let mut batch = Batch::new();
            insert(&mut batch, &order)?;
            self.publish(&mut batch, id, order.status, order.placed_at);
            if let (Status::PendingPayment, Some(method)) = (order.status, basket.payment_method())
            {
                payments::insert(&mut batch, id, method, after(lease));
            }
            tx.commit_with(batch)?;
            Ok(order)
        });
        match placed.map_err(anyhow::Error::downcast) {
            Ok(order) => Ok(Attempt::First(order)),
            Err(Ok(Rollback::KeyTaken)) => {
                let first = self.order_by_key(caller, key)?;
                Ok(Attempt::Replayed(first.context("a key has no order")?))
            }
            Err(Ok(Rollback::Stock(taken))) => bail!(self.why_not_taken(caller, basket, &taken)?),
            Err(Err(error)) => Err(error),
        }
    }

    /// Tells unknown SKUs from short ones. A fault in the request outranks a lack of stock.
    fn why_not_taken(
        &self,
        caller: &Caller,
        basket: &Basket,
        taken: &[Option<i64>],
    ) -> Result<Refusal> {
        let mut batch = Batch::new();
        let lookups: Vec<_> = (basket.items().iter())
            .map(|item| batch.fetch_optional::<i64>(PRICE, (&item.sku,)))
            .collect();
        let results = self.pool.run(batch)?;
        let (mut unknown, mut short, mut prices) = (Vec::new(), Vec::new(), Vec::new());
        for ((item, taken), lookup) in basket.items().iter().zip(taken).zip(lookups) {
            let price = results.take(lookup)?;
            match (price, taken) {
                (None, _) => unknown.push(item.sku.clone()),
                (_, None) => short.push(item.sku.clone()),
                _ => {}
            }
            prices.extend(price);
        }
        if !unknown.is_empty() {
            return Ok(Refusal::UnknownSkus(unknown));
        }
        let priced = basket.price(Uuid::nil(), caller, &prices, self.currency);
        Ok(priced.err().unwrap_or(Refusal::ShortStock(short)))
    }

    pub(crate) fn order(&self, id: Uuid) -> Result<Option<Order>> {
        self.order_on(&mut self.pool.acquire()?, id)
    }

    pub(super) fn order_on(&self, connection: &mut Connection, id: Uuid) -> Result<Option<Order>> {
        let sql = format!("SELECT {COLUMNS} FROM orders WHERE id = $1");
        self.fetch(connection, &sql, id)
    }

    /// Runs `sql`, which returns the `COLUMNS` of the order `id`, or no row.
    fn fetch(&self, connection: &mut Connection, sql: &str, id: Uuid) -> Result<Option<Order>> {
        let row: Option<Row> = connection.fetch_optional(sql, (id,))?;
        row.map(|row| self.decode(&row, row.get("items")?))
            .transpose()
    }

    /// The order that was placed under a key. Like placing it, this succeeds only once it is durable.
    pub(crate) fn order_by_key(&self, caller: &Caller, key: &str) -> Result<Option<Order>> {
        let sql = "SELECT order_id FROM order_keys WHERE key = $1 AND caller = $2";
        let mut connection = self.pool.acquire()?;
        let Some(id) = connection.fetch_optional(sql, (key, caller.name()))? else {
            return Ok(None);
        };
        match connection.engine() {
            Engine::Postgres => connection.transaction(|tx| self.durable_order(tx, id)),
            _ => self.order_on(&mut connection, id),
        }
    }

    /// Orders that were placed before `cutoff` and still wait for their payment.
    pub(crate) fn unpaid_since(&self, cutoff: Timestamp, limit: u32) -> Result<Vec<Uuid>> {
        Ok(self.pool.fetch_all(
            "SELECT id FROM orders WHERE status = 'pending_payment' AND placed_at < $1 LIMIT $2",
            (cutoff, limit),
        )?)
    }

    /// Moves an order to `to` if its status allows that, and returns it as it then is.
    pub(crate) fn transition(&self, id: Uuid, to: Status) -> Result<Order> {
        self.pool.transaction(|tx| {
            if let Some(moved) = self.try_move(tx, id, to)? {
                return Ok(moved);
            }
            let order = self.durable_order(tx, id)?;
            Ok(order.ok_or(Refusal::NotFound("order"))?)
        })
    }

    /// Reads an order so that the commit of `tx` waits until what was read is durable.
    pub(super) fn durable_order(&self, tx: &mut Connection, id: Uuid) -> Result<Option<Order>> {
        let lock = self.durably();
        let sql = format!("SELECT {COLUMNS} FROM orders WHERE id = $1 {lock}");
        self.fetch(tx, &sql, id)
    }

    /// Of all who race to move an order, one gets a row back. Only that one writes the event,
    /// returns the stock and asks for the refund.
    pub(super) fn try_move(
        &self,
        tx: &mut Connection,
        id: Uuid,
        to: Status,
    ) -> Result<Option<Order>> {
        let from: Vec<_> = to.follows().iter().map(|s| format!("'{s}'")).collect();
        let sql = format!(
            "UPDATE orders SET status = '{to}', history = history || ' {to}'
             WHERE id = $1 AND status IN ({}) RETURNING {COLUMNS}",
            from.join(", ")
        );
        let Some(order) = self.fetch(tx, &sql, id)? else {
            return Ok(None);
        };
        let mut batch = Batch::new();
        self.publish(&mut batch, id, to, now());
        if !to.holds_stock() {
            payments::refund_if_charged(&mut batch, id);
            for line in &order.items {
                batch.execute(RETURN_STOCK, (&line.sku, line.quantity));
            }
        }
        tx.run(batch)?;
        Ok(Some(order))
    }

    /// Reads a row of `COLUMNS`, whose `items` the caller may have fetched apart.
    pub(super) fn decode(&self, row: &Row, items: &str) -> Result<Order> {
        Ok(Order {
            id: row.get("id")?,
            status: row.get::<&str>("status")?.parse()?,
            customer: row.get("customer")?,
            items: serde_json::from_str(items)?,
            total_cents: row.get("total_cents")?,
            currency: self.currency,
            placed_at: row.get("placed_at")?,
            owner: row.get("owner")?,
            history: statuses(row.get("history")?)?,
        })
    }
}

fn insert(batch: &mut Batch, order: &Order) -> Result<()> {
    batch.execute(
        "INSERT INTO orders (id, status, history, customer, items, total_cents, placed_at, owner)
         VALUES ($1, $2, $2, $3, $4, $5, $6, $7)",
        (
            order.id,
            order.status.as_str(),
            &order.customer,
            serde_json::to_string(&order.items)?,
            order.total_cents,
            order.placed_at,
            order.owner.as_deref(),
        ),
    );
    Ok(())
}

/// Reads a list of statuses that are separated by spaces.
pub(super) fn statuses(list: &str) -> Result<Vec<Status>> {
    let statuses = list.split_whitespace().map(str::parse);
    Ok(statuses.collect::<Result<_, _>>()?)
}
