//! Sharing out stock among the orders of one batch, first come first served.

use std::collections::HashMap;

use uuid::Uuid;

use super::{Basket, Caller, Currency, Order, Refusal};

/// Products as they were last read, less what has been sold from them since.
pub(crate) struct Shelf {
    currency: Currency,
    products: HashMap<String, Stock>,
}

struct Stock {
    price_cents: i64,
    available: i64,
    sold: i64,
}

impl Shelf {
    /// Takes each product's SKU, price and available stock.
    pub(crate) fn new(
        currency: Currency,
        products: impl IntoIterator<Item = (String, i64, i64)>,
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
            let Some(stock) = self.products.get(&item.sku) else {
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
            if let Some(stock) = self.products.get_mut(&item.sku) {
                stock.sold += item.quantity;
            }
        }
        Ok(order)
    }

    /// The units sold of each product, in byte order of SKU.
    pub(crate) fn sold(&self) -> Vec<(&str, i64)> {
        let all = self
            .products
            .iter()
            .map(|(sku, stock)| (&**sku, stock.sold));
        let mut sold: Vec<_> = all.filter(|&(_, units)| units > 0).collect();
        sold.sort_unstable();
        sold
    }
}
