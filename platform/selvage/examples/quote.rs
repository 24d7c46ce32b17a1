//! A first scope: two children that borrow a cart and inherit the customer.

use selvage::{ScopedValue, scope, time};
use std::time::Duration;

static CUSTOMER: ScopedValue<String> = ScopedValue::new();

fn shipping() -> anyhow::Result<u64> {
    time::sleep(Duration::from_millis(10))?; // parks; fails once the scope is cancelled
    Ok(CUSTOMER.with(|name| if name == "ada" { 0 } else { 499 }))
}

fn quote(cart: &[u64]) -> anyhow::Result<u64> {
    scope(|scope| {
        let goods = scope.fork(|| Ok(cart.iter().sum::<u64>())); // borrows `cart`
        let shipping = scope.fork(shipping); // inherits CUSTOMER
        let joined = scope.join()?; // the first failure cancels the sibling
        Ok(joined.take(goods) + joined.take(shipping))
    })
}

fn main() -> anyhow::Result<()> {
    let total = selvage::run(|| CUSTOMER.bind("ada".to_owned(), || quote(&[1200, 300])))?;
    assert_eq!(total, 1500);
    Ok(())
}
