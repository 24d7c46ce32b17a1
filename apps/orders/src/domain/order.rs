//! From a request, through a checked basket, to a priced order.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Caller, Currency, MAX_ID, Refusal, Status, check_text, now};

const MAX_LINES: usize = 5000;

/// What a buyer asks for. The server sets the prices.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct OrderRequest {
    #[schema(
        min_length = 1,
        max_length = 255,
        pattern = r"^[^\u0000]*$",
        example = "ada"
    )]
    pub(crate) customer: String,
    /// Lines for the same SKU are added together.
    #[schema(min_items = 1, max_items = 5000)]
    pub(crate) items: Vec<Item>,
    /// The provider's id for a payment method. Send it if, and only if, the shop takes payments.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(min_length = 1, max_length = 255, pattern = r"^[^\u0000]*$")]
    pub(crate) payment_method: Option<String>,
}

/// A quantity of one product.
#[derive(Debug, Deserialize, Serialize, ToSchema, PartialEq, Eq)]
pub(crate) struct Item {
    #[schema(
        min_length = 1,
        max_length = 255,
        pattern = r"^[^\u0000]*$",
        example = "MUG"
    )]
    pub(crate) sku: String,
    #[schema(minimum = 1, maximum = 9007199254740991_i64, example = 2)]
    pub(crate) quantity: i64,
}

/// A valid request. Its items have distinct SKUs in byte order, the order in which rows are locked.
#[derive(Debug, Serialize)]
pub(crate) struct Basket {
    customer: String,
    items: Vec<Item>,
    #[serde(skip)]
    payment_method: Option<String>,
}

impl Basket {
    pub(crate) fn new(request: OrderRequest) -> Result<Self, Refusal> {
        let mut items = request.items;
        check_text("customer", &request.customer, MAX_ID)?;
        if let Some(method) = &request.payment_method {
            check_text("payment_method", method, MAX_ID)?;
        }
        if items.is_empty() {
            return Err(Refusal::NoItems);
        }
        if items.len() > MAX_LINES {
            return Err(Refusal::TooManyLines(MAX_LINES));
        }
        // Before merging, or a negative line could hide inside a positive sum.
        for item in &items {
            check_text("sku", &item.sku, MAX_ID)?;
            if item.quantity < 1 {
                return Err(Refusal::InvalidQuantity(item.sku.clone()));
            }
        }
        items
            .iter()
            .try_fold(0_i64, |units, item| units.checked_add(item.quantity))
            .ok_or(Refusal::TotalOverflow)?;
        items.sort_unstable_by(|a, b| a.sku.cmp(&b.sku));
        items.dedup_by(|repeat, first| {
            let same = repeat.sku == first.sku;
            if same {
                first.quantity += repeat.quantity;
            }
            same
        });
        Ok(Self {
            customer: request.customer,
            items,
            payment_method: request.payment_method,
        })
    }

    pub(crate) fn items(&self) -> &[Item] {
        &self.items
    }

    pub(crate) fn payment_method(&self) -> Option<&str> {
        self.payment_method.as_deref()
    }

    /// Whether `order` has this basket's customer and lines.
    pub(crate) fn matches(&self, order: &Order) -> bool {
        let asked = self.items.iter().map(|item| (&item.sku, item.quantity));
        let placed = order.items.iter().map(|line| (&line.sku, line.quantity));
        self.customer == order.customer && asked.eq(placed)
    }

    /// Makes the order, given a unit price for each item.
    pub(crate) fn price(
        &self,
        id: Uuid,
        caller: &Caller,
        prices: &[i64],
        currency: Currency,
    ) -> Result<Order, Refusal> {
        let line = |(item, &price_cents): (&Item, &i64)| Line {
            sku: item.sku.clone(),
            quantity: item.quantity,
            price_cents,
        };
        let items: Vec<Line> = self.items.iter().zip(prices).map(line).collect();
        let total_cents = Line::total(&items).ok_or(Refusal::TotalOverflow)?;
        let status = match self.payment_method {
            Some(_) if total_cents > 0 => Status::PendingPayment,
            _ => Status::Confirmed,
        };
        Ok(Order {
            id,
            status,
            customer: self.customer.clone(),
            items,
            total_cents,
            currency,
            placed_at: now(),
            owner: caller.key.as_deref().map(str::to_owned),
            history: vec![status],
        })
    }
}

/// A quantity of one product, at the unit price it had when ordered.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct Line {
    pub(crate) sku: String,
    pub(crate) quantity: i64,
    pub(crate) price_cents: i64,
}

impl Line {
    /// `None` if it overflows.
    pub(crate) fn total(lines: &[Self]) -> Option<i64> {
        lines.iter().try_fold(0_i64, |total, line| {
            total.checked_add(line.quantity.checked_mul(line.price_cents)?)
        })
    }
}

/// A placed order. Only its status ever changes.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct Order {
    pub(crate) id: Uuid,
    pub(crate) status: Status,
    pub(crate) customer: String,
    /// One line for each SKU, in byte order.
    pub(crate) items: Vec<Line>,
    pub(crate) total_cents: i64,
    #[schema(value_type = String, example = "GBP")]
    pub(crate) currency: Currency,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) placed_at: Timestamp,
    /// The name of the key that placed it.
    #[serde(skip)]
    pub(crate) owner: Option<String>,
    /// Every status it has had, oldest first.
    #[serde(skip)]
    pub(crate) history: Vec<Status>,
}

impl Order {
    /// What placing this order came to, whatever has happened to it since.
    pub(crate) fn into_answer(mut self) -> Result<Self, Refusal> {
        if self.history.contains(&Status::Confirmed) {
            self.status = Status::Confirmed;
        }
        match self.status {
            Status::PaymentFailed => Err(Refusal::PaymentDeclined(self.id)),
            Status::Expired => Err(Refusal::PaymentExpired(self.id)),
            Status::Cancelled => Err(Refusal::CancelledUnpaid(self.id)),
            Status::PendingPayment | Status::Confirmed | Status::Fulfilled => Ok(self),
        }
    }
}

/// Which orders to list.
#[derive(Default)]
pub(crate) struct OrderFilter<'a> {
    pub(crate) customer: Option<&'a str>,
    pub(crate) owner: Option<&'a str>,
    pub(crate) status: Option<Status>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn basket(lines: &[(&str, i64)]) -> Result<Basket, Refusal> {
        let item = |&(sku, quantity): &(&str, i64)| Item {
            sku: sku.into(),
            quantity,
        };
        Basket::new(OrderRequest {
            customer: "ada".into(),
            items: lines.iter().map(item).collect(),
            payment_method: None,
        })
    }

    #[test]
    fn merges_lines_in_byte_order() {
        let merged = basket(&[("85123a", 1), ("85123B", 2), ("85123a", 3), ("85123A", 4)]).unwrap();
        let lines: Vec<_> = merged.items.iter().map(|i| (&*i.sku, i.quantity)).collect();
        assert_eq!(lines, [("85123A", 4), ("85123B", 2), ("85123a", 4)]);
    }

    #[test]
    fn checks_each_line_before_merging() {
        let refusal = basket(&[("A", 5), ("A", -1)]).unwrap_err();
        assert_eq!(refusal, Refusal::InvalidQuantity("A".into()));
        let refusal = basket(&[("A", i64::MAX), ("A", 1)]).unwrap_err();
        assert_eq!(refusal, Refusal::TotalOverflow);
    }
}
