//! Reading and moving one order.

use anyhow::Result;
use jiff::Timestamp;
use selvage::db::{Batch, Connection, Engine, Row, Transaction};
use uuid::Uuid;

use super::{Store, payments};
use crate::domain::{Caller, Order, Refusal, Status, now};

const RETURN_STOCK: &str = "UPDATE products SET available = available + $2 WHERE sku = $1";

const COLUMNS: &str = "id, status, customer, items, total_cents, placed_at, owner, history";

impl Store {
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
        self.moving(id, |tx| {
            if let Some(moved) = self.try_move(tx, id, to)? {
                return Ok(moved);
            }
            let order = self.durable_order(tx, id)?;
            Ok(order.ok_or(Refusal::NotFound("order"))?)
        })
    }

    /// A transaction that may give back the stock of the order `id`.
    pub(super) fn moving<T>(
        &self,
        id: Uuid,
        body: impl FnMut(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T> {
        let skus = || {
            let lines = self.order(id)?.into_iter().flat_map(|order| order.items);
            Ok(lines.map(|line| line.sku).collect())
        };
        self.locks.transaction(skus, body)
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
        self.outbox.publish(&mut batch, &[(id, to, now())]);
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

/// Reads a list of statuses that are separated by spaces.
pub(super) fn statuses(list: &str) -> Result<Vec<Status>> {
    let statuses = list.split_whitespace().map(str::parse);
    Ok(statuses.collect::<Result<_, _>>()?)
}
