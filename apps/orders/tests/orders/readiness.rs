//! The probes, when the database or the process runs out of something.

use std::{
    io::Write,
    net::TcpStream,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use selvage::db::Engine;
use selvage_testkit::Cluster;

use crate::{
    mocks::Relay,
    site::{Replica, Site, at_once, eventually, mug},
};

on_both_engines!(a_busy_pool_stays_ready);

/// Runs `check` while more requests than the pool has connections wait for a lock. They all succeed.
fn while_requests_wait(site: &Site, replica: &Replica, check: impl FnOnce()) {
    replica.stock("MUG", 250, 100);
    let pool = site.pool();
    thread::scope(|scope| {
        let mut holder = pool.acquire().unwrap();
        let mut lock = holder.begin().unwrap();
        let sql = match lock.engine() {
            Engine::Postgres => "LOCK TABLE products",
            _ => "UPDATE products SET name = name",
        };
        lock.execute(sql, ()).unwrap();
        scope.spawn(|| at_once(4, |n| replica.insist(&n.to_string(), &mug()).is(201)));
        scope.spawn(|| at_once(4, |n| replica.adjust("MUG", &n.to_string(), 1).is(200)));
        if lock.engine() == Engine::Postgres {
            scope.spawn(|| at_once(4, |_| replica.available("MUG")));
        }
        eventually("the requests wait", || {
            replica.metric("http_server_requests_in_flight") >= 8.0
        });
        check();
        drop(lock.rollback());
    });
    assert!(site.audit().contains(" 4 orders"));
}

fn a_busy_pool_stays_ready(site: Site) {
    let replica = site.serve();
    while_requests_wait(&site, &replica, || {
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
    while_requests_wait(&site, &replica, || {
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
    let api = site.serve_mugs(1);
    site.sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             RAISE disk_full;
         END $$;
         CREATE TRIGGER no_room BEFORE INSERT ON orders EXECUTE FUNCTION no_room()",
    );
    api.place("key", &mug()).is_problem(503, "storage-full");
    site.sql("DROP TRIGGER no_room ON orders");
    assert!(!api.insist("key", &mug()).replayed());
}

/// `orders serve`, with a limit on descriptors that it cannot raise.
fn serve_with_descriptors(site: &Site, limit: u32) -> Replica {
    let serve = site.command(&[]);
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("ulimit -n {limit} && exec \"$0\" serve")])
        .arg(serve.get_program())
        .current_dir(site.path(""))
        .envs(serve.get_envs().map(|(name, value)| (name, value.unwrap())))
        .env("ORDERS_RUNTIME_CARRIERS", "2")
        .env("ORDERS_HTTP_HEAD_TIMEOUT", "10m");
    site.start(command)
}

#[test]
fn clients_cannot_take_the_descriptors_that_probes_and_the_pool_need() {
    let site = Site::postgres();
    let replica = serve_with_descriptors(&site, 256);
    replica.stock("MUG", 250, 1);
    let address = replica.url.trim_start_matches("http://");
    let begin_a_request = |_| {
        let mut client = TcpStream::connect(address).unwrap();
        // The server may already have refused it.
        let _ = client.write_all(b"GET /v1/shop HTTP/1.1\r\n");
        client
    };
    let crowd: Vec<_> = (0..400).map(begin_a_request).collect();

    let opened = || replica.metric(r#"selvage_pool_opened_total{pool="orders"}"#);
    let before = opened();
    site.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    eventually("the pool connects again", || {
        replica.probe("/livez").is(200);
        opened() > before && replica.probe("/readyz").status == 200
    });
    assert!(!replica.log().contains("Too many open files"));

    drop(crowd);
    eventually("an order is placed", || {
        (replica.try_place("key", &mug())).is_ok_and(|reply| reply.status() == 201)
    });
}
