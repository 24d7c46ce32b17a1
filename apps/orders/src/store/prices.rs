//! The prices that this replica last read, which let a batch of orders skip its read.
//!
//! They are only a guess. The update that takes the stock checks each of them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use selvage::{sync::Mutex, time};

/// About 10 MB of SKUs of the usual length.
const CAPACITY: usize = 100_000;
/// Repeats and refusals come in runs, and each would waste a guess.
const DOUBT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Prices(Mutex<Known>);

#[derive(Default)]
struct Known {
    cents: HashMap<String, i64>,
    doubted_until: Option<Instant>,
}

impl Prices {
    /// The price of every one of `skus`, unless a guess would be likely to fail.
    pub(super) fn guess(&self, skus: &[&str]) -> Option<Vec<i64>> {
        let known = self.0.lock();
        if known.doubted_until.is_some_and(|until| time::now() < until) {
            return None;
        }
        let price = |&sku: &&str| known.cents.get(sku).copied();
        skus.iter().map(price).collect()
    }

    pub(super) fn remember<'a>(&self, prices: impl Iterator<Item = (&'a str, i64)>) {
        let cents = &mut self.0.lock().cents;
        for (sku, price) in prices {
            if let Some(known) = cents.get_mut(sku) {
                *known = price;
                continue;
            }
            if cents.len() == CAPACITY {
                cents.clear();
            }
            cents.insert(sku.to_owned(), price);
        }
    }

    /// Stops the guessing for a while.
    pub(super) fn doubt(&self) {
        self.0.lock().doubted_until = Some(time::after(DOUBT));
    }
}
