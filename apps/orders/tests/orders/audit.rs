//! The audit notices tampering, and says where.

use crate::site::{Site, id, mug, order};

on_both_engines!(tampering_is_found_and_named);

fn tampering_is_found_and_named(site: Site) {
    let api = site.serve();
    api.stock("MUG", 250, 10);
    api.stock("TEA", 100, 10);
    api.adjust("MUG", "key", 5).is(200);
    let placed = api.place("a", &mug()).is(201);
    api.place("b", &order("bob", &[("TEA", 1)])).is(201);
    drop(api);

    let (sku, this) = (r#"SKU "MUG""#, id(&placed));
    let set = |change| format!("UPDATE orders SET {change} WHERE id = '{this}'");
    let stock = |change| format!("UPDATE products SET {change} WHERE sku = 'MUG'");
    for (table, tampering, named) in [
        ("products", stock("available = available + 1"), sku),
        ("products", stock("available = -1, opening_stock = -5"), sku),
        (
            "products",
            "DELETE FROM products WHERE sku = 'MUG'".into(),
            sku,
        ),
        ("orders", set("items = replace(items, ':1,', ':2,')"), sku),
        ("orders", set("status = 'cancelled'"), sku),
        (
            "orders",
            format!("DELETE FROM orders WHERE id = '{this}'"),
            sku,
        ),
        ("orders", set("status = 'fulfilled'"), this),
        (
            "orders",
            set("status = 'fulfilled', history = 'confirmed fulfilled'"),
            this,
        ),
        ("orders", set("total_cents = 1"), this),
        ("orders", set("items = 'none'"), this),
        (
            "events",
            format!("DELETE FROM events WHERE order_id = '{this}'"),
            this,
        ),
    ] {
        site.sql(&format!(
            "CREATE TABLE saved AS SELECT * FROM {table}; {tampering}"
        ));
        let report = site.run(&["audit"]).fails_with(named);
        assert!(!report.contains("TEA"), "{report}");
        site.sql(&format!(
            "DELETE FROM {table}; INSERT INTO {table} SELECT * FROM saved; DROP TABLE saved"
        ));
    }
    site.audit();
    site.sql("UPDATE adjustments SET delta = 6");
    site.run(&["audit"])
        .fails_with(r#"SKU "MUG": 16 received and 1 ordered, but 14 available"#);
}

#[test]
fn a_database_that_holds_no_shop_does_not_pass() {
    Site::sqlite()
        .run(&["audit"])
        .fails_with("is this the right database?");
}
