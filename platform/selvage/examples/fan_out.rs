//! Fan-out: build a product page from three services at once, within one deadline.

use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::structured::{Builder, parallel_map};
use selvage::time;

const WAREHOUSES: [(&str, u32); 4] = [("Leeds", 12), ("Lyon", 0), ("Porto", 7), ("Turku", 3)];

/// Stands in for a call to another service.
fn call<T>(millis: u64, answer: T) -> Result<T> {
    time::sleep(Duration::from_millis(millis))?;
    Ok(answer)
}

fn price(sku: &str) -> Result<u64> {
    ensure!(call(10, sku == "LAMP")?, "no price for {sku}");
    Ok(2499)
}

/// Asks every warehouse, two at a time.
fn stock() -> Result<u32> {
    let counts = parallel_map(WAREHOUSES, 2, |(_, units)| call(40, units))?;
    Ok(counts.iter().sum())
}

fn page(sku: &str) -> Result<String> {
    let builder = Builder::new().name("page").timeout(Duration::from_secs(10));
    builder.run(|scope| {
        let price = scope.fork(|| price(sku));
        let stock = scope.fork(stock);
        let review = scope.fork(|| call(100, "Bright enough"));
        let joined = scope.join()?;
        let (price, stock, review) = (joined.take(price), joined.take(stock), joined.take(review));
        Ok(format!("{sku}: {price}p, {stock} in stock, \"{review}\""))
    })
}

fn main() -> Result<()> {
    selvage::run(|| {
        // The second page fails as soon as its price does: the slower calls are cancelled.
        for sku in ["LAMP", "SOFA"] {
            let start = time::now();
            let line = page(sku).unwrap_or_else(|error| format!("{sku}: {error}"));
            println!("{line} ({} ms)", (time::now() - start).as_millis());
        }
        Ok(())
    })
}
