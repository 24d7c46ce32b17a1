//! Sharing out stock among the orders of one batch, first come first served.

use std::collections::HashMap;

use uuid::Uuid;

use super::{Basket, Caller, Currency, Order, Refusal};

/// Products as they were last read, less what has been sold from them since.
pub(crate) struct Shelf<'a> {
    currency: Currency,
    products: HashMap<&'a str, Stock>,
}

struct Stock {
    price_cents: i64,
    available: i64,
    sold: i64,
}

impl<'a> Shelf<'a> {
    /// Takes each product's SKU, price and available stock.
    pub(crate) fn new(
        currency: Currency,
        products: impl IntoIterator<Item = (&'a str, i64, i64)>,
    ) -> Self {
        let product = |(sku, price_cents, available)| {
            let stock = Stock {
                price_cents,
                available,
                sold: 0,
            };
            (sku, stock)
        };
        let products = products.into_iter().map(product).collect();
        Self { currency, products }
    }

    /// Sells all of a basket or none of it. A fault in the request outranks a lack of stock.
    pub(crate) fn sell(&mut self, caller: &Caller, basket: &Basket) -> Result<Order, Refusal> {
        let (mut unknown, mut short, mut prices) = (Vec::new(), Vec::new(), Vec::new());
        for item in basket.items() {
            let Some(stock) = self.products.get(item.sku.as_str()) else {
                unknown.push(item.sku.clone());
                continue;
            };
            if item.quantity > stock.available - stock.sold {
                short.push(item.sku.clone());
            }
            prices.push(stock.price_cents);
        }
        if !unknown.is_empty() {
            return Err(Refusal::UnknownSkus(unknown));
        }
        let order = basket.price(Uuid::now_v7(), caller, &prices, self.currency)?;
        if !short.is_empty() {
            return Err(Refusal::ShortStock(short));
        }
        for item in basket.items() {
            if let Some(stock) = self.products.get_mut(item.sku.as_str()) {
                stock.sold += item.quantity;
            }
        }
        Ok(order)
    }

    /// The SKU, units and price of each product that has sold, in byte order of SKU.
    pub(crate) fn sold(&self) -> Vec<(&'a str, i64, i64)> {
        let selling = self.products.iter().filter(|(_, stock)| stock.sold > 0);
        let line = |(&sku, stock): (&&'a str, &Stock)| (sku, stock.sold, stock.price_cents);
        let mut sold: Vec<_> = selling.map(line).collect();
        sold.sort_unstable();
        sold
    }
}
