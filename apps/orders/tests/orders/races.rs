//! Many requests at once, on more than one process.

use std::thread;

use crate::site::{Site, at_once, eventually, mug, order};

on_both_engines!(
    two_processes_do_not_oversell,
    duplicates_and_transitions_have_one_winner,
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

fn duplicates_and_transitions_have_one_winner(site: Site) {
    let replicas = [site.serve(), site.serve()];
    replicas[0].stock("MUG", 250, 1);
    // The last unit: a duplicate must be told of the order, not that stock is short.
    let answers = at_once(30, |n| replicas[n % 2].insist("key", &mug()));
    let placed = answers[0].is(201);
    assert!(answers.iter().all(|answer| answer.is(201) == placed));
    assert_eq!(
        answers.iter().filter(|answer| !answer.replayed()).count(),
        1
    );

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
    assert_eq!(
        (replicas[0].available("MUG"), site.count("events")),
        (left, 2)
    );
    site.audit();
}

/// A retry would hide a deadlock from the buyers, so this reads the server's own log.
#[test]
fn placing_cancelling_and_importing_never_deadlock() {
    let cluster = selvage_testkit::Cluster::builder()
        .setting("deadlock_timeout", "20ms")
        .start();
    cluster.psql("CREATE DATABASE shop TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'");
    let site = Site::at(&format!(
        "postgres://postgres@127.0.0.1:{}/shop",
        cluster.port()
    ));
    // In en-US, "a" sorts before "A". In bytes it is the other way round.
    let skus = ["85123a", "85123A", "85123b", "85123B", "85123c", "85123C"];
    let rows: Vec<_> = skus.iter().map(|sku| format!("{sku},x,1,1000")).collect();
    site.write(
        "all.csv",
        format!("sku,name,price,stock\n{}", rows.join("\n")),
    );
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
    let api = site.serve();
    api.stock("MUG", 250, 100);
    let fail_when = |condition: &str| {
        site.sql(&format!(
            "DROP SEQUENCE IF EXISTS tries; CREATE SEQUENCE tries;
             CREATE OR REPLACE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 IF nextval('tries') {condition} THEN RAISE serialization_failure; END IF;
                 RETURN NULL;
             END $$"
        ));
    };
    fail_when("% 3 <> 0");
    // Deferred, so that it is the COMMIT that fails.
    site.sql(
        "CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON events INITIALLY DEFERRED
         FOR EACH ROW EXECUTE FUNCTION fail()",
    );
    let orders: Vec<_> = (0..5)
        .map(|n| api.place(&n.to_string(), &mug()).is(201))
        .collect();
    api.act(&orders[0], "cancel").is(200);

    fail_when("> 0");
    let busy = api.place("doomed", &mug());
    assert!(
        !busy
            .is_problem(503, "unavailable")
            .to_string()
            .contains("serial")
    );
    assert!(busy.header("retry-after").is_some());
    assert_eq!(site.count("tries WHERE last_value BETWEEN 2 AND 10"), 1);
    assert_eq!(api.available("MUG"), 96);
    site.audit();
}

#[test]
fn overload_and_an_unanswered_commit_are_503s_that_a_retry_settles() {
    let site = Site::postgres();
    site.serve().stock("MUG", 250, 100);
    site.sql(
        "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF NEW.customer = 'stuck' THEN PERFORM pg_sleep(600); END IF;
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER hang AFTER INSERT ON orders INITIALLY DEFERRED
         FOR EACH ROW EXECUTE FUNCTION hang()",
    );
    let api = site.serve_with("ORDERS_POOL_WAIT", "2s");
    let sessions =
        |waiting| format!("pg_stat_activity WHERE datname = current_database() AND {waiting}");
    let committing = sessions("wait_event = 'PgSleep'");
    thread::scope(|scope| {
        // One order hangs in its commit, and three behind it take the rest of the pool.
        let stuck = scope.spawn(|| api.place("stuck", &order("stuck", &[("MUG", 1)])));
        eventually("it is committing", || site.count(&committing) == 1);
        let queued = scope.spawn(|| at_once(3, |n| api.insist(&n.to_string(), &mug()).is(201)));
        eventually("the pool is full", || {
            site.count(&sessions("wait_event_type = 'Lock'")) == 3
        });

        let shed = api.place("shed", &mug());
        site.sql(&format!(
            "SELECT pg_terminate_backend(pid) FROM {committing}"
        ));
        for (answer, kind) in [
            (shed, "overloaded"),
            (stuck.join().unwrap(), "outcome-unknown"),
        ] {
            answer.is_problem(503, kind);
            assert!(answer.header("retry-after").is_some());
        }
        queued.join().unwrap();
    });
    for key in ["shed", "stuck"] {
        assert!(!api.insist(key, &mug()).replayed());
    }
    assert_eq!(api.available("MUG"), 95);
}
