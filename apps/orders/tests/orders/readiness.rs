//! The probes, when the database or the process runs out of something.

use std::{
    thread,
    time::{Duration, Instant},
};

use selvage_testkit::Cluster;

use crate::{
    mocks::Relay,
    site::{Replica, Site, at_once, eventually, mug},
};

on_both_engines!(a_busy_pool_stays_ready);

/// Runs `check` while more buyers than the pool has connections wait for a lock. They all succeed.
fn while_buyers_wait(site: &Site, replica: &Replica, check: impl FnOnce()) {
    replica.stock("MUG", 250, 100);
    let pool = site.pool();
    thread::scope(|scope| {
        let mut holder = pool.acquire().unwrap();
        let mut lock = holder.begin().unwrap();
        lock.execute("UPDATE products SET name = name", ()).unwrap();
        scope.spawn(|| at_once(8, |n| replica.insist(&n.to_string(), &mug()).is(201)));
        eventually("the buyers wait", || {
            replica.metric("http_server_requests_in_flight") == 8.0
        });
        check();
        drop(lock.rollback());
    });
    assert!(site.audit().contains(" 8 orders"));
}

fn a_busy_pool_stays_ready(site: Site) {
    let replica = site.serve();
    while_buyers_wait(&site, &replica, || {
        // Longer than a check's interval and deadline together.
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(5) {
            replica.probe("/readyz").is(200);
            thread::sleep(Duration::from_millis(200));
        }
    });
}

#[test]
fn a_frozen_database_is_noticed_while_every_connection_is_in_use() {
    let cluster = Cluster::start();
    let (site, relay) = (Site::at(&cluster.url()), Relay::start(cluster.port()));
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", relay.port);
    let replica = site.serve_with("ORDERS_DATABASE_URL", &url);
    while_buyers_wait(&site, &replica, || {
        site.until_sessions(4, "wait_event_type = 'Lock'");
        relay.freeze(true);
        let start = Instant::now();
        let noticed = loop {
            let unready = replica.probe("/readyz").status == 503;
            if unready || start.elapsed() > Duration::from_secs(20) {
                break unready;
            }
            thread::sleep(Duration::from_millis(100));
        };
        relay.freeze(false);
        assert!(noticed);
        replica.probe("/livez").is(200);
        eventually("it is ready", || replica.probe("/readyz").status == 200);
    });
}

#[test]
fn a_full_disk_is_a_503_that_names_the_cause() {
    let site = Site::postgres();
    let api = site.serve();
    api.stock("MUG", 250, 1);
    site.sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             RAISE disk_full;
         END $$;
         CREATE TRIGGER no_room BEFORE INSERT ON orders EXECUTE FUNCTION no_room()",
    );
    let refused = api.place("key", &mug());
    refused.is_problem(503, "storage-full");
    assert!(refused.header("retry-after").is_some());
    site.sql("DROP TRIGGER no_room ON orders");
    assert!(!api.insist("key", &mug()).replayed());
}
