//! The one test that has to share a carrier with the service. The rest are in `tests/`.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use selvage::{
    Runtime,
    db::Pool,
    http::{Server, TestClient},
    scope, time,
};
use serde_json::json;

use super::{Access, router};
use crate::{settings::App, shop::Shop};

const BUYERS: usize = 1000;
const HEARTBEAT: Duration = Duration::from_millis(10);
/// No limit here is what is being tested.
const GENEROUS_LIMIT: Duration = Duration::from_mins(10);

#[test]
fn a_thousand_buyers_get_a_hundred_units_while_a_heartbeat_keeps_time() {
    let folder = tempfile::tempdir().unwrap();
    let database = selvage_testkit::Database::new();
    let sqlite = format!("sqlite://{}/shop.db", folder.path().display());
    for url in [&sqlite, database.url()] {
        // A spare OS thread would hide a call that blocks.
        let runtime = Runtime::builder().carriers(1).spare_threads(0);
        runtime.build().unwrap().run(|| flash_sale(url)).unwrap();
    }
}

fn flash_sale(url: &str) -> anyhow::Result<()> {
    let app = App::default();
    let pool = Pool::builder().acquire_timeout(GENEROUS_LIMIT);
    let shop = Shop::open(pool.connect(url)?, &app)?;
    let access = Access::new(&app.keys, "127.0.0.1:0".parse()?)?;
    let server = Server::builder().request_timeout(GENEROUS_LIMIT).build();
    let client = TestClient::with_server(server, router(&shop, &access, None));
    let product = json!({"name": "Mug", "price_cents": 250, "stock": 100});
    client.put("/v1/products/MUG").json(&product).send()?;

    let order = json!({"customer": "ada", "items": [{"sku": "MUG", "quantity": 1}]});
    let [arrived, sold, refused] = &[(); 3].map(|()| AtomicUsize::new(0));
    let (client, order) = (&client, &order);
    let worst_beat = scope(|scope| {
        // Hold the product's row, so that all the buyers are in flight at once.
        let mut holder = Pool::connect(url)?.acquire()?;
        let mut lock = holder.begin()?;
        lock.execute("UPDATE products SET name = name", ())?;
        for buyer in 0..BUYERS {
            scope.fork(move || {
                arrived.fetch_add(1, SeqCst);
                let request = client.post("/v1/orders").header("idempotency-key", buyer);
                match request.json(order).send()?.status().as_u16() {
                    201 => sold.fetch_add(1, SeqCst),
                    409 => refused.fetch_add(1, SeqCst),
                    other => anyhow::bail!("a buyer got {other}"),
                };
                Ok(())
            });
        }
        // If waiting for the database took the carrier, these beats would never come.
        while arrived.load(SeqCst) < BUYERS {
            time::sleep(HEARTBEAT)?;
        }
        let beat = || {
            let start = time::now();
            time::sleep(HEARTBEAT).map(|()| time::now() - start)
        };
        let mut worst = Duration::ZERO;
        for _ in 0..10 {
            worst = worst.max(beat()?);
        }
        assert_eq!(sold.load(SeqCst) + refused.load(SeqCst), 0);
        lock.rollback()?;
        while sold.load(SeqCst) + refused.load(SeqCst) < BUYERS {
            worst = worst.max(beat()?);
        }
        scope.join()?;
        Ok(worst)
    })?;
    assert_eq!((sold.load(SeqCst), refused.load(SeqCst)), (100, 900));
    assert!(worst_beat < Duration::from_secs(2), "{worst_beat:?}");
    Ok(())
}
