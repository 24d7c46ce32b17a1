//! Recounts everything from one snapshot, while the shop goes on selling.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use selvage::db::{Connection, Isolation, Pool, TransactionOptions};
use uuid::Uuid;

use super::orders::statuses;
use crate::domain::{Line, Status};

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) products: u64,
    pub(crate) orders: u64,
    pub(crate) units_available: i128,
    /// The total of the orders that hold stock.
    pub(crate) sold_cents: i128,
    pub(crate) faults: u64,
    /// Payments whose outcome the provider never gave.
    pub(crate) unresolved: Vec<Uuid>,
    /// Payments that have yet to be given back.
    pub(crate) refunding: Vec<Uuid>,
}

#[derive(Default)]
struct Stock {
    received: i128,
    ordered: i128,
}

/// Passes each fault to `found`. Orders are streamed, so memory grows only with the catalogue.
pub(crate) fn audit(pool: &Pool, mut found: impl FnMut(String)) -> Result<Report> {
    let snapshot = TransactionOptions::new()
        .isolation(Isolation::RepeatableRead)
        .read_only()
        .attempts(1);
    pool.transaction_with(snapshot, |tx| {
        let mut audit = Audit {
            report: Report::default(),
            stock: BTreeMap::new(),
            found: &mut found,
        };
        audit.orders(tx)?;
        audit.stock(tx)?;
        audit.orphans(tx)?;
        Ok(audit.report)
    })
}

struct Audit<'a> {
    report: Report,
    stock: BTreeMap<String, Stock>,
    found: &'a mut dyn FnMut(String),
}

/// Status, items, total, history, the statuses that have or had an event, and the payment's state.
type OrderRow = (Uuid, String, String, i64, String, String, Option<String>);

impl Audit<'_> {
    fn fault(&mut self, fault: String) {
        self.report.faults += 1;
        (self.found)(fault);
    }

    fn orders(&mut self, tx: &mut Connection) -> Result<()> {
        let sql = "SELECT id, status, items, total_cents, history,
                pruned || ' ' || coalesce(
                    (SELECT string_agg(events.status, ' ') FROM events WHERE order_id = id), ''),
                (SELECT state FROM payments WHERE order_id = id)
            FROM orders";
        for row in tx.stream::<OrderRow>(sql, ())? {
            let row = row?;
            let id = row.0;
            self.report.orders += 1;
            if let Err(fault) = self.order(row) {
                self.fault(format!("order {id}: {fault:#}"));
            }
        }
        Ok(())
    }

    fn order(&mut self, row: OrderRow) -> Result<()> {
        let (id, status, items, total, history, events, payment) = row;
        let status: Status = status.parse()?;
        let lines: Vec<Line> = serde_json::from_str(&items).context("its items are unreadable")?;
        let adds_up = Line::total(&lines) == Some(total);
        if status.holds_stock() {
            self.report.sold_cents += i128::from(total);
            for line in lines {
                self.stock.entry(line.sku).or_default().ordered += i128::from(line.quantity);
            }
        }
        ensure!(adds_up, "its total of {total} is not the sum of {items}");

        let (path, announced) = (statuses(&history)?, statuses(&events)?);
        ensure!(
            Status::is_legal_path(&path) && path.last() == Some(&status),
            "it is {status}, but its history is {history:?}"
        );
        if let Some(silent) = path.iter().find(|step| !announced.contains(step)) {
            anyhow::bail!("it became {silent} with no event");
        }
        ensure!(
            announced.len() == path.len(),
            "its history is {history:?}, but its events are {:?}",
            events.trim()
        );

        let payment_agrees = match (payment.as_deref(), status) {
            (None, _) => path[0] != Status::PendingPayment,
            (Some(state), Status::Confirmed | Status::Fulfilled) => state == "charged",
            (Some(state), Status::PendingPayment) => matches!(state, "charging" | "unresolved"),
            (Some(state), _) => state != "charged",
        };
        let payment = payment.as_deref().unwrap_or("missing");
        ensure!(
            payment_agrees,
            "it is {status}, but its payment is {payment}"
        );
        match payment {
            "unresolved" => self.report.unresolved.push(id),
            "refunding" => self.report.refunding.push(id),
            _ => {}
        }
        Ok(())
    }

    fn stock(&mut self, tx: &mut Connection) -> Result<()> {
        for row in tx.stream::<(String, i64)>("SELECT sku, delta FROM adjustments", ())? {
            let (sku, delta) = row?;
            self.stock.entry(sku).or_default().received += i128::from(delta);
        }
        let sql = "SELECT sku, opening_stock, available FROM products ORDER BY sku";
        for row in tx.stream::<(String, i64, i64)>(sql, ())? {
            let (sku, opening, available) = row?;
            let Stock { received, ordered } = self.stock.remove(&sku).unwrap_or_default();
            let received = received + i128::from(opening);
            self.report.products += 1;
            self.report.units_available += i128::from(available);
            if received - ordered != i128::from(available) || available < 0 {
                self.fault(format!(
                    "SKU {sku:?}: {received} received and {ordered} ordered, but {available} available"
                ));
            }
        }
        for sku in std::mem::take(&mut self.stock).into_keys() {
            self.fault(format!(
                "SKU {sku:?}: it has orders or adjustments, but no product"
            ));
        }
        Ok(())
    }

    fn orphans(&mut self, tx: &mut Connection) -> Result<()> {
        for table in ["order_keys", "events", "payments"] {
            let sql = format!(
                "SELECT DISTINCT order_id FROM {table}
                 WHERE NOT EXISTS (SELECT 1 FROM orders WHERE id = order_id)"
            );
            for id in tx.stream::<Uuid>(&sql, ())? {
                self.fault(format!("order {}: it is in {table}, but is missing", id?));
            }
        }
        Ok(())
    }
}
