//! A database that an earlier release made opens whole.

use crate::site::{Site, id, mug};

#[test]
fn a_released_sqlite_database_opens_whole() {
    let site = Site::sqlite();
    site.sql(include_str!("../../migrations/sqlite/0001_shop.sql"));
    site.sql(include_str!("../releases/7bda181.sqlite.sql"));
    opens_whole(&site);
}

#[test]
fn a_released_postgres_database_opens_whole() {
    let site = Site::postgres();
    site.sql(include_str!("../../migrations/postgres/0001_shop.sql"));
    site.sql(include_str!("../releases/7bda181.postgres.sql"));
    opens_whole(&site);
}

fn opens_whole(site: &Site) {
    const SECRET: &str = "0123456789abcdef";
    let totals = "1 products, 13 units available, 3 orders, sold_cents 500";
    assert!(site.audit().contains(totals));
    site.add_key("till", SECRET, "client");
    let replica = site.serve();
    let api = replica.with_bearer(SECRET);
    assert_eq!(site.count("_sqlx_migrations"), 3);
    assert!(site.audit().contains(totals));

    for (query, count) in [
        ("", 3),
        ("customer=ada", 2),
        ("status=confirmed", 2),
        ("status=confirmed&customer=zo%C3%AB", 1),
        ("status=cancelled&customer=zo%C3%AB", 0),
    ] {
        let listed = api.all(&format!("/v1/orders?limit=1&{query}"));
        assert_eq!(listed.len(), count, "{query}");
    }
    let first = &api.all("/v1/orders?status=confirmed&customer=ada")[0];
    let again = api.place("first", &mug());
    assert!(again.replayed() && id(&again.is(201)) == id(first));
    assert!(!api.place("fourth", &mug()).replayed());
    assert!(site.audit().contains("12 units available, 4 orders"));
}
