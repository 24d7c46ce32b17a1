//! The HTTP contract, one request at a time.

use selvage::http::Method;
use serde_json::{Value, json};

use crate::site::{Answer, Site, id, mug, order, paid};

on_both_engines!(
    products_and_their_ledger,
    placing_and_replaying,
    bad_orders_change_nothing,
    the_longest_order,
    life_cycle,
    lists_page_by_keyset,
);

fn products_and_their_ledger(site: Site) {
    let api = site.serve();
    let product = |name, price, stock| json!({"name": name, "price_cents": price, "stock": stock});
    api.put("a%2Fb%20%C3%A9", &product("Mug", 250, 5)).is(201);
    let changed = api
        .put("a%2Fb%20%C3%A9", &product("'; --", 300, 99))
        .is(200);
    let expected = json!({"sku": "a/b é", "name": "'; --", "price_cents": 300, "available": 5});
    assert_eq!(changed, expected);
    assert_eq!(api.get("/v1/products/a%2Fb%20%C3%A9").is(200), expected);
    api.get("/v1/products/A%2FB%20%C3%A9")
        .is_problem(404, "not-found");
    api.get("/v1/products/a%00").is_problem(404, "not-found");
    api.put("X", &product("x", -1, 1))
        .is_problem(422, "invalid-amount");
    api.put("X", &product("x", 1, -1))
        .is_problem(422, "invalid-amount");
    api.put("X", &product("x\0", 1, 1))
        .is_problem(422, "invalid-text");
    api.put("X%00", &product("x", 1, 1))
        .is_problem(422, "invalid-text");

    api.stock("MUG", 100, 10);
    let first = api.adjust("MUG", "k1", 5).is(200);
    assert_eq!(first["available"], 15);
    api.adjust("MUG", "k2", -16)
        .is_problem(409, "insufficient-stock");
    api.adjust("MUG", "k2", i64::MIN)
        .is_problem(409, "insufficient-stock");
    api.adjust("MUG", "k2", i64::MAX)
        .is_problem(422, "invalid-amount");
    api.adjust("NONE", "k2", 1).is_problem(404, "not-found");
    assert_eq!(api.adjust("MUG", "k2", -14).is(200)["available"], 1);
    let again = api.adjust("MUG", "k1", 5);
    assert!(again.replayed() && again.is(200) == first);
    api.adjust("MUG", "k1", 6)
        .is_problem(422, "idempotency-key-reused");
    // The same key is free for another operation.
    api.place("k1", &mug()).is(201);

    let ledger = api.all("/v1/products/MUG/adjustments?limit=1");
    let deltas: Vec<_> = ledger.iter().map(|entry| &entry["delta"]).collect();
    assert_eq!(deltas, [-14, 5]);
    assert_eq!(api.available("MUG"), 0);
    site.audit();
}

fn placing_and_replaying(site: Site) {
    let api = site.serve();
    api.stock("MUG", 250, 10);
    api.stock("mug", 100, 10);
    let mut request = order("ada", &[("mug", 1), ("MUG", 2), ("mug", 3)]);
    request["items"][0]["price_cents"] = 1.into();
    let answer = api.place("key", &request);
    let placed = answer.is(201);
    assert!(!answer.replayed());
    let expected = json!({
        "id": placed["id"], "placed_at": placed["placed_at"], "status": "confirmed",
        "customer": "ada", "total_cents": 900, "currency": "GBP",
        "items": [
            {"sku": "MUG", "quantity": 2, "price_cents": 250},
            {"sku": "mug", "quantity": 4, "price_cents": 100},
        ],
    });
    assert_eq!(placed, expected);
    assert_eq!(api.get(answer.header("location").unwrap()).is(200), placed);

    // The first answer comes back, whatever has changed since.
    api.put("MUG", &json!({"name": "Mug", "price_cents": 999}))
        .is(200);
    api.act(&placed, "fulfil").is(200);
    let again = api.place("key", &order("ada", &[("MUG", 2), ("mug", 4)]));
    assert!(again.replayed() && again.is(201) == placed);
    assert_eq!(again.header("location"), answer.header("location"));
    for other in [
        order("bob", &[("MUG", 2), ("mug", 4)]),
        order("ada", &[("MUG", 2), ("mug", 5)]),
        order("ada", &[("NONE", 1)]),
    ] {
        api.place("key", &other)
            .is_problem(422, "idempotency-key-reused");
    }
    assert_eq!((api.available("MUG"), api.available("mug")), (8, 6));
    site.audit();
}

fn bad_orders_change_nothing(site: Site) {
    let api = site.serve();
    api.stock("MUG", 250, 5);
    api.stock("TEA", 100, 1);
    api.stock("GOLD", i64::MAX / 2, 5);
    let ada = |lines| order("ada", lines);
    for (request, kind) in [
        (ada(&[]), "no-items"),
        (ada(&[("MUG", 0)]), "invalid-quantity"),
        (ada(&[("MUG", 3), ("MUG", -1)]), "invalid-quantity"),
        (ada(&[("MUG", 9), ("NONE", 1)]), "unknown-sku"),
        (ada(&[("GOLD", 3)]), "total-overflow"),
        (ada(&[("MUG", i64::MAX)]), "total-overflow"),
        (ada(&[("MUG\0", 1)]), "invalid-text"),
        (order("a\0", &[("MUG", 1)]), "invalid-text"),
        (order("", &[("MUG", 1)]), "invalid-text"),
        (order(&"é".repeat(256), &[("MUG", 1)]), "invalid-text"),
        (order("ada", &vec![("MUG", 1); 5001]), "too-many-lines"),
        (paid(mug(), "pm_1"), "payments-off"),
    ] {
        api.place("key", &request).is_problem(422, kind);
    }
    let short = api.place("key", &order("ada", &[("TEA", 2), ("GOLD", 1), ("MUG", 6)]));
    let short = short.is_problem(409, "insufficient-stock");
    assert_eq!(short["skus"], json!(["MUG", "TEA"]));

    let post = || api.request(Method::POST, "/v1/orders");
    let keyed = || post().header("idempotency-key", "key");
    let raw = |body: String| {
        Answer::from(
            keyed()
                .header("content-type", "application/json")
                .body(body)
                .send(),
        )
    };
    Answer::from(keyed().body(mug().to_string()).send()).is_problem(415, "unsupported-media-type");
    raw("{".into()).is(400);
    raw(r#"{"customer":"ada","items":[{"sku":"MUG","quantity":1.5}]}"#.into()).is(422);
    raw(" ".repeat((1 << 20) + 1)).is(413);
    Answer::from(post().json(&mug()).send()).is_problem(400, "missing-idempotency-key");
    api.place(&"k".repeat(256), &mug())
        .is_problem(400, "invalid-idempotency-key");

    for table in [
        "orders",
        "order_keys",
        "events",
        "products WHERE available <> opening_stock",
    ] {
        assert_eq!(site.count(table), 0, "{table}");
    }
    assert!(!api.place("key", &mug()).replayed());
    api.place(&"k".repeat(255), &order(&"é".repeat(255), &[("MUG", 1)]))
        .is(201);
}

fn the_longest_order(site: Site) {
    let skus: Vec<String> = (0..5000).map(|number| format!("sku-{number}")).collect();
    let rows: Vec<String> = skus.iter().map(|sku| format!("{sku},x,0.01,1")).collect();
    site.write(
        "all.csv",
        format!("sku,name,price,stock\n{}", rows.join("\n")),
    );
    site.run(&["import", "all.csv"]).succeeds_with("5000 new");
    let api = site.serve();
    let lines: Vec<_> = skus.iter().map(|sku| (sku.as_str(), 1)).collect();
    let placed = api.insist("key", &order("ada", &lines)).is(201);
    assert_eq!(placed["total_cents"], 5000);
    assert!(site.audit().contains(" 0 units available"));
}

fn life_cycle(site: Site) {
    let api = site.serve();
    api.stock("MUG", 250, 10);
    let [cancelled, fulfilled] = ["a", "b"].map(|key| api.place(key, &mug()).is(201));
    for _ in 0..2 {
        assert_eq!(api.act(&cancelled, "cancel").is(200)["status"], "cancelled");
        assert_eq!(api.act(&fulfilled, "fulfil").is(200)["status"], "fulfilled");
    }
    api.act(&cancelled, "fulfil")
        .is_problem(409, "illegal-transition");
    api.act(&fulfilled, "cancel")
        .is_problem(409, "illegal-transition");
    for missing in ["17", "00000000-0000-7000-8000-000000000000"] {
        api.get(&format!("/v1/orders/{missing}"))
            .is_problem(404, "not-found");
        api.act(&json!({"id": missing}), "cancel")
            .is_problem(404, "not-found");
    }
    assert_eq!((api.available("MUG"), site.count("events")), (9, 4));
    site.audit();
}

fn lists_page_by_keyset(site: Site) {
    let api = site.serve();
    for sku in ["b", "MUG", "a1", "B", "A1"] {
        api.stock(sku, 1, 100);
    }
    let products = api.all("/v1/products?limit=2");
    let skus: Vec<_> = products.iter().map(|product| &product["sku"]).collect();
    assert_eq!(skus, ["A1", "B", "MUG", "a1", "b"]);
    assert!(api.get("/v1/products?limit=5").is(200)["next_cursor"].is_null());

    let place = |n: usize| {
        let request = order(["ada", "adam", "ad"][n % 3], &[("MUG", 1)]);
        api.place(&n.to_string(), &request).is(201)
    };
    let orders: Vec<Value> = (0..9).map(place).collect();
    for n in [0, 1, 6] {
        api.act(&orders[n], "cancel").is(200);
    }
    for (query, expected) in [
        ("status=&customer=", &[8, 7, 6, 5, 4, 3, 2, 1, 0][..]),
        ("customer=ada", &[6, 3, 0]),
        ("status=cancelled", &[6, 1, 0]),
        ("status=confirmed", &[8, 7, 5, 4, 3, 2]),
        ("status=cancelled&customer=ada", &[6, 0]),
        ("status=expired", &[]),
        ("customer=%00", &[]),
    ] {
        let listed = api.all(&format!("/v1/orders?limit=2&{query}"));
        let expected = expected.iter().map(|&n: &usize| id(&orders[n]));
        assert!(listed.iter().map(id).eq(expected), "{query}");
    }
    api.get("/v1/orders?status=lost")
        .is_problem(400, "invalid-status");
    api.get("/v1/orders?cursor=x")
        .is_problem(400, "invalid-cursor");
    api.get("/v1/products?cursor=AA")
        .is_problem(400, "invalid-cursor");
    api.get("/v1/orders?limit=0")
        .is_problem(400, "invalid-limit");
    api.get("/v1/products?limit=1001")
        .is_problem(400, "invalid-limit");
}

#[test]
fn a_database_fault_shows_no_internals() {
    let site = Site::sqlite();
    let api = site.serve();
    api.stock("MUG", 1, 1);
    site.sql("ALTER TABLE events RENAME TO hidden");
    let problem = api.place("key", &mug()).is(500).to_string();
    assert!(!problem.contains("events"), "{problem}");
    assert_eq!(api.available("MUG"), 1);
}
