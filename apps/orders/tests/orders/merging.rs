//! An import's merge, beside sales and after its command has died.

use std::process::{Child, Stdio};

use crate::site::{Site, eventually, order};

on_both_engines!(
    the_shop_sells_in_the_middle_of_a_merge_and_finishes_it,
    the_next_import_finishes_a_merge_before_its_own,
    the_rows_of_an_import_that_died_loading_are_cleared_away,
);

const ROWS: i64 = 30_000;

/// Starts to import products at 2.00, and kills the command once some of them are merged.
fn die_merging(site: &Site, meanwhile: impl FnOnce()) {
    struct Killed(Child);
    impl Drop for Killed {
        fn drop(&mut self) {
            self.0.kill().and(self.0.wait()).unwrap();
        }
    }
    site.write_catalogue("in.csv", (0..ROWS).map(|n| format!("P{n},x,2,5")));
    site.write_catalogue("one.csv", ["P0,x,1,9".into()]);
    site.run(&["import", "one.csv"]).succeeds_with("1 new");
    // The last step fails for as long as this index stands, so the merge cannot end too soon.
    site.sql(&format!(
        "CREATE UNIQUE INDEX barrier ON products (name) WHERE sku IN ('P0', 'P{}')",
        ROWS - 1
    ));
    let mut import = site.command(&["import", "in.csv", "--set-stock"]);
    let import = Killed(import.stderr(Stdio::null()).spawn().unwrap());
    eventually("the merge begins", || site.count("products") > 1);
    meanwhile();
    drop(import);
    assert!(site.count("products") < ROWS);
    site.audit();
    site.sql("DROP INDEX barrier");
}

fn the_shop_sells_in_the_middle_of_a_merge_and_finishes_it(site: Site) {
    let api = site.serve();
    die_merging(&site, || {
        let placed = api.place("key", &order("ada", &[("P0", 1)])).is(201);
        assert_eq!(placed["total_cents"], 200);
    });
    site.until_none("import_rows");
    assert_eq!(site.count("products WHERE price_cents = 200"), ROWS);
    assert_eq!(api.available("P0"), 4);
    site.audit();
}

fn the_next_import_finishes_a_merge_before_its_own(site: Site) {
    die_merging(&site, || ());
    site.write_catalogue("last.csv", [format!("P{},x,3,1", ROWS - 1)]);
    let run = site.run(&["import", "last.csv"]);
    run.succeeds_with("0 new, 1 updated");
    let priced = |cents| site.count(&format!("products WHERE price_cents = {cents}"));
    assert_eq!([200, 300].map(priced), [ROWS - 1, 1]);
    site.audit();
}

fn the_rows_of_an_import_that_died_loading_are_cleared_away(site: Site) {
    let _replica = site.serve();
    let pool = site.pool();
    for hours in [1, 25] {
        let id = uuid::Uuid::now_v7();
        let touched = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(hours);
        let sql = "INSERT INTO import_rows VALUES ($1, 2, 'MUG', 'Mug', 250, $2)";
        pool.execute(sql, (id, hours)).unwrap();
        let sql = "INSERT INTO imports (id, state, set_stock, touched_at)
                   VALUES ($1, 'loading', false, $2)";
        pool.execute(sql, (id, touched)).unwrap();
    }
    eventually("the old one goes", || site.count("imports") == 1);
    let left = ["import_rows", "import_rows WHERE stock = 1", "products"];
    assert_eq!(left.map(|rows| site.count(rows)), [1, 1, 0]);
}

#[test]
fn a_merge_that_fails_says_how_it_will_be_finished() {
    let site = Site::sqlite();
    drop(site.serve());
    site.sql("CREATE UNIQUE INDEX barrier ON products (name)");
    site.write_catalogue("in.csv", ["A,x,1,1".into(), "B,x,1,1".into()]);
    let run = site.run(&["import", "in.csv"]);
    run.fails_with("the next import loads the rest");
}
