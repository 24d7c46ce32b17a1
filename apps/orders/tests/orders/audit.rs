//! The audit notices tampering, and says where.

use crate::site::{Site, id, mug, order};

on_both_engines!(tampering_is_found_and_named);

fn tampering_is_found_and_named(site: Site) {
    let api = site.serve_mugs(10);
    api.stock("TEA", 100, 10);
    api.adjust("MUG", "key", 5).is(200);
    let placed = api.place("a", &mug()).is(201);
    api.place("b", &order("bob", &[("TEA", 1)])).is(201);
    drop(api);

    let (sku, this) = (r#"SKU "MUG""#, id(&placed));
    let check = |table: &str, tampering: &str, named: &str| {
        site.sql(&format!("CREATE TABLE saved AS SELECT * FROM {table}"));
        site.sql(tampering);
        let report = site.run(&["audit"]).fails_with(named);
        assert!(!report.contains("TEA"), "{report}");
        site.sql(&format!(
            "DELETE FROM {table}; INSERT INTO {table} SELECT * FROM saved; DROP TABLE saved"
        ));
    };
    let product = |sql| check("products", &format!("{sql} WHERE sku = 'MUG'"), sku);
    product("UPDATE products SET available = available + 1");
    product("UPDATE products SET available = -1, opening_stock = -5");
    product("DELETE FROM products");
    let order = |sql: &str, named| check("orders", &format!("{sql} WHERE id = '{this}'"), named);
    order("DELETE FROM orders", sku);
    let set = |change, named| order(&format!("UPDATE orders SET {change}"), named);
    set("items = replace(items, ':1,', ':2,')", sku);
    set("status = 'cancelled'", sku);
    set("status = 'fulfilled'", this);
    set("status='fulfilled', history='confirmed fulfilled'", this);
    set("total_cents = 1", this);
    set("items = 'none'", this);
    let unannounce = format!("DELETE FROM events WHERE order_id = '{this}'");
    check("events", &unannounce, this);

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
