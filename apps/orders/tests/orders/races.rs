//! Many requests at once, on more than one process.

use std::thread;

use crate::site::{Site, at_once, mug, order};

on_both_engines!(
    two_processes_do_not_oversell,
    duplicates_and_transitions_have_one_winner,
    no_order_is_refused_while_there_is_stock_for_it,
    an_order_that_the_database_rejects_fails_alone,
    a_replica_never_sells_on_what_it_remembers,
);

fn two_processes_do_not_oversell(site: Site) {
    // They also race to migrate.
    let replicas = thread::scope(|scope| {
        [(); 2]
            .map(|()| scope.spawn(|| site.serve()))
            .map(|start| start.join().unwrap())
    });
    replicas[0].stock("MUG", 250, 10);
    let answers = at_once(200, |n| {
        replicas[n % 2].insist(&n.to_string(), &mug()).status
    });
    let count = |status| answers.iter().filter(|&&answer| answer == status).count();
    assert_eq!((count(201), count(409)), (10, 190));
    assert!(site.audit().contains(" 0 units available, 10 orders"));
}

fn no_order_is_refused_while_there_is_stock_for_it(site: Site) {
    const SKUS: [&str; 4] = ["A", "B", "C", "D"];
    let replicas = [site.serve(), site.serve()];
    (SKUS.iter()).for_each(|sku| replicas[0].stock(sku, 100, 300));
    let answers = at_once(150, |n| {
        let mut random = fastrand::Rng::with_seed(n as u64);
        let mut lines = SKUS.map(|sku| (sku, [1, 1, 2, 7, 40][random.usize(..5)]));
        random.shuffle(&mut lines);
        let lines = lines[..random.usize(1..=3)].to_vec();
        let answer = replicas[n % 2].insist(&n.to_string(), &order("ada", &lines));
        (lines, answer)
    });
    // Stock only fell, so what is left was there throughout.
    let left = SKUS.map(|sku| (sku, replicas[0].available(sku)));
    let is_short = |&(sku, units): &(&str, i64)| left.iter().any(|l| l.0 == sku && l.1 < units);
    let refused = answers.iter().filter(|(_, answer)| answer.status != 201);
    for (lines, answer) in refused.clone() {
        answer.is_problem(409, "insufficient-stock");
        assert!(lines.iter().any(is_short), "{lines:?} of {left:?}");
    }
    let placed = 150 - refused.count() as i64;
    assert!(placed > 0 && placed < 150);
    assert_eq!(
        [site.count("orders"), site.count("order_keys")],
        [placed; 2]
    );
    site.audit();
}

fn a_replica_never_sells_on_what_it_remembers(site: Site) {
    let both = order("ada", &[("MUG", 1), ("TEA", 1)]);
    let changes = [
        ("UPDATE products SET price_cents = 300", 201),
        ("UPDATE products SET available = 0", 409),
        ("DELETE FROM products", 422),
    ];
    for (basket, others) in [(&mug(), 0), (&both, 100)] {
        for (change, status) in changes {
            let api = site.serve();
            site.sql("DELETE FROM products; DELETE FROM order_keys");
            api.stock("MUG", 250, 10);
            api.stock("TEA", 100, 10);
            api.place("first", basket).is(201);
            site.sql(&format!("{change} WHERE sku = 'MUG'"));
            let answer = api.place("second", basket).is(status);
            if status == 201 {
                assert_eq!(answer["total_cents"], 300 + others);
            }
            assert_eq!(site.count("order_keys"), 1 + i64::from(status == 201));
        }
    }
}

fn an_order_that_the_database_rejects_fails_alone(site: Site) {
    let api = site.serve_mugs(1000);
    site.sql("CREATE UNIQUE INDEX one_each ON orders (customer)");
    let answers = at_once(100, |n| {
        let customer = if n < 10 { 0 } else { n }.to_string();
        (api.insist(&n.to_string(), &order(&customer, &[("MUG", 1)]))).status
    });
    assert_eq!(answers[..10].iter().filter(|&&a| a == 500).count(), 9);
    assert_eq!(answers[10..], [201; 90]);
    assert_eq!(api.available("MUG"), 909);
    site.audit();
}

fn duplicates_and_transitions_have_one_winner(site: Site) {
    let replicas = [site.serve(), site.serve()];
    replicas[0].stock("MUG", 250, 1);
    // The last unit: a duplicate must be told of the order, not that stock is short.
    let answers = at_once(30, |n| replicas[n % 2].insist("key", &mug()));
    let placed = answers[0].is(201);
    assert!(answers.iter().all(|answer| answer.is(201) == placed));
    assert_eq!(answers.iter().filter(|a| !a.replayed()).count(), 1);

    at_once(20, |n| replicas[n % 2].adjust("MUG", "key", 5).is(200));
    let action = |n: usize| ["cancel", "fulfil"][n / 2 % 2];
    let answers = at_once(20, |n| replicas[n % 2].act(&placed, action(n)).status);
    let (winner, left) = match replicas[0].status(&placed).as_str().unwrap() {
        "cancelled" => ("cancel", 6),
        _ => ("fulfil", 5),
    };
    for (n, status) in answers.into_iter().enumerate() {
        assert_eq!(status, if action(n) == winner { 200 } else { 409 });
    }
    assert_eq!(replicas[0].available("MUG"), left);
    assert_eq!(site.count("events"), 2);
    site.audit();
}

/// A retry would hide a deadlock from the buyers, so this reads the server's own log.
#[test]
fn placing_cancelling_and_importing_never_deadlock() {
    let cluster = selvage_testkit::Cluster::builder()
        .setting("deadlock_timeout", "20ms")
        .start();
    cluster.psql("CREATE DATABASE shop TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'");
    let port = cluster.port();
    let site = Site::at(&format!("postgres://postgres@127.0.0.1:{port}/shop"));
    // In en-US, "a" sorts before "A". In bytes it is the other way round.
    let skus = ["85123a", "85123A", "85123b", "85123B", "85123c", "85123C"];
    site.write_catalogue("all.csv", skus.map(|sku| format!("{sku},x,1,1000")));
    site.run(&["import", "all.csv"]).succeeds_with("6 new");
    let api = site.serve();
    thread::scope(|scope| {
        let buyers = scope.spawn(|| {
            at_once(8, |buyer| {
                let mut random = fastrand::Rng::with_seed(buyer as u64);
                for n in 0..25 {
                    let mut lines = skus.map(|sku| (sku, 1));
                    random.shuffle(&mut lines);
                    let placed = api.insist(&format!("{buyer}-{n}"), &order("ada", &lines[..4]));
                    api.act(&placed.is(201), "cancel").is(200);
                }
            })
        });
        while !buyers.is_finished() {
            site.run(&["import", "all.csv", "--set-stock"])
                .succeeds_with("6 updated");
            site.audit();
        }
    });
    assert!(!cluster.log().contains("deadlock detected"));
    site.audit();
}

#[test]
fn serialization_failures_are_retried_a_bounded_number_of_times() {
    let site = Site::postgres();
    let api = site.serve_mugs(100);
    site.sql("CREATE SEQUENCE tries; CREATE TABLE luck AS SELECT true AS is_left");
    let fail = "IF nextval('tries') % 3 <> 0 OR NOT (SELECT is_left FROM luck)
                THEN RAISE serialization_failure; END IF";
    site.on_commit("events", fail);
    let orders: Vec<_> = (0..5)
        .map(|n| api.place(&n.to_string(), &mug()).is(201))
        .collect();
    api.act(&orders[0], "cancel").is(200);

    site.sql("DROP SEQUENCE tries; CREATE SEQUENCE tries; UPDATE luck SET is_left = false");
    let busy = api.place("doomed", &mug()).is_problem(503, "unavailable");
    assert!(!busy.to_string().contains("serial"));
    assert_eq!(site.count("tries WHERE last_value BETWEEN 2 AND 10"), 1);
    assert_eq!(api.available("MUG"), 96);
    site.audit();
}

#[test]
fn overload_and_an_unanswered_commit_are_503s_that_a_retry_settles() {
    let site = Site::postgres();
    let skus = ["MUG", "TEA", "JAM"];
    skus.iter()
        .for_each(|sku| site.serve().stock(sku, 250, 100));
    let hang = "IF NEW.customer = 'stuck' THEN PERFORM pg_sleep(600); END IF";
    site.on_commit("orders", hang);
    let api = site.serve_with("ORDERS_POOL_WAIT", "2s");
    let place = |sku, customer| api.place(sku, &order(customer, &[(sku, 1)]));
    thread::scope(|scope| {
        // Both of the batches that may be in flight hang in their commits.
        let stuck = [("MUG", 1), ("TEA", 2)].map(|(sku, hanging)| {
            let stuck = scope.spawn(move || place(sku, "stuck"));
            site.until_sessions(hanging, "wait_event = 'PgSleep'");
            stuck
        });
        let shed = place("JAM", "ada");
        site.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND wait_event = 'PgSleep'",
        );
        shed.is_problem(503, "overloaded");
        for stuck in stuck {
            stuck.join().unwrap().is_problem(503, "outcome-unknown");
        }
    });
    for sku in skus {
        assert!(!api.insist(sku, &order("ada", &[(sku, 1)])).replayed());
        assert_eq!(api.available(sku), 99);
    }
}
