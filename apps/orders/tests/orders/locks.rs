//! A product that something outside the shop has locked, on PostgreSQL.

use std::{thread, time::Duration};

use crate::site::{Site, at_once, eventually, order};

#[test]
fn a_locked_product_holds_up_only_its_own_orders() {
    let cluster = selvage_testkit::Cluster::start();
    let site = Site::at(&cluster.url());
    let api = site.serve();
    (["JAM", "MUG", "TEA"].iter()).for_each(|sku| api.stock(sku, 250, 1000));
    // JAM is locked before MUG, so whatever waits for MUG could hold JAM.
    let both = order("ada", &[("JAM", 1), ("MUG", 1)]);
    let earlier = at_once(7, |n| api.place(&format!("earlier {n}"), &both).is(201));
    site.write_catalogue("in.csv", ["JAM,Jam,2.50,0".into(), "MUG,Mug,2.50,0".into()]);

    let pool = site.pool();
    thread::scope(|scope| {
        let mut holder = pool.acquire().unwrap();
        let mut lock = holder.begin().unwrap();
        let sql = "UPDATE products SET available = 0 WHERE sku = 'MUG'";
        lock.execute(sql, ()).unwrap();
        // Each kind has more requests than the pool has connections.
        let waiting = [
            scope.spawn(|| drop(at_once(20, |n| api.place(&n.to_string(), &both).is(201)))),
            scope.spawn(|| drop(at_once(6, |n| api.act(&earlier[n], "cancel").is(200)))),
            scope.spawn(|| drop(at_once(6, |n| api.adjust("MUG", &n.to_string(), 1).is(200)))),
            scope.spawn(|| drop(site.run(&["import", "in.csv"]).succeeds_with("2 updated"))),
        ];
        eventually("they all wait", || {
            api.metric("http_server_requests_in_flight") == 32.0
                && site.count("imports WHERE state = 'merging'") == 1
        });

        at_once(40, |n| {
            let other = order("bo", &[(["JAM", "TEA"][n % 2], 1)]);
            api.place(&format!("other {n}"), &other).is(201)
        });
        // Once the product is known to be locked, no further request waits in the database.
        let timeouts = || cluster.log().matches("lock timeout").count();
        let mut before = usize::MAX;
        eventually("the timeouts stop", || {
            thread::sleep(Duration::from_millis(500));
            std::mem::replace(&mut before, timeouts()) == before
        });
        scope.spawn(|| api.act(&earlier[6], "cancel").is(200));
        scope.spawn(|| api.place("later", &both).is(201));
        eventually("they wait too", || {
            api.metric("http_server_requests_in_flight") == 34.0
        });
        thread::sleep(Duration::from_millis(300));
        assert_eq!(timeouts(), before);
        assert!(!waiting.iter().any(|waiter| waiter.is_finished()));
        lock.rollback().unwrap();
    });
    let left = ["JAM", "MUG", "TEA"].map(|sku| api.available(sku));
    assert_eq!(left, [959, 985, 980]);
    site.audit();
}

#[test]
fn stock_that_goes_between_the_read_and_the_write_is_not_sold() {
    let site = Site::postgres();
    let api = site.serve_mugs(3);
    // The insert comes after the read, and before the update of stock.
    site.sql(
        "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             WHILE NOT EXISTS (SELECT FROM adjustments) LOOP PERFORM pg_sleep(0.01); END LOOP;
             RETURN NULL;
         END $$;
         CREATE TRIGGER pause BEFORE INSERT ON orders EXECUTE FUNCTION pause()",
    );
    thread::scope(|scope| {
        let buyer = scope.spawn(|| api.place("key", &order("ada", &[("MUG", 2)])));
        site.until_sessions(1, "wait_event = 'PgSleep'");
        api.adjust("MUG", "broken", -2).is(200);
        buyer.join().unwrap().is_problem(409, "insufficient-stock");
    });
    assert_eq!((api.available("MUG"), site.count("order_keys")), (1, 0));
    site.audit();
}
