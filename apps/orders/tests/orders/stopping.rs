//! What SIGTERM does under the default settings.

use std::{
    fs,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::{
    mocks::{Mock, status, wait_for},
    site::{Run, Site, at_once, eventually, mug},
};

#[test]
fn a_slow_request_is_answered_and_the_exit_comes_before_dockers_kill() {
    let (asked, question) = mpsc::channel();
    let check = Mock::start(move |_| {
        asked.send(())?;
        wait_for(|| false).map(|()| status(204))
    });
    let site = Site::sqlite();
    let url = &check.url;
    site.configure(&format!("[approvals.slow]\nurl = '{url}'\ntimeout = '2m'"));
    let mut replica = site.serve_mugs(1);
    let api = replica.clone();
    let buyer = thread::spawn(move || api.place("key", &mug()));
    question.recv().unwrap();

    let start = Instant::now();
    replica.stop();
    assert!(start.elapsed() < Duration::from_secs(10));
    buyer.join().unwrap().is(503);
    assert_eq!(site.count("orders"), 0);
}

#[test]
fn a_commit_that_outlasts_the_drain_is_waited_for_and_answered() {
    let site = Site::postgres();
    let mut replica = site.serve_mugs(1);
    site.sql("CREATE TABLE hold AS SELECT 1");
    let dawdle = "WHILE EXISTS (SELECT FROM hold) LOOP PERFORM pg_sleep(0.05); END LOOP";
    site.on_commit("orders", dawdle);
    let api = replica.clone();
    let buyer = thread::spawn(move || api.place("key", &mug()));
    site.until_sessions(1, "wait_event = 'PgSleep'");

    replica.terminate();
    eventually("requests are cancelled", || {
        replica.log().contains("cancelling what is left")
    });
    // Twice the default grace.
    thread::sleep(Duration::from_secs(6));
    site.sql("DELETE FROM hold");
    buyer.join().unwrap().is(201);
    assert_eq!(replica.process.wait().unwrap().code(), Some(0));
    assert!(site.audit().contains(" 1 orders"));
}

/// Audits a copy of the database's own file, without its `-wal`. The report must hold `text`.
#[track_caller]
fn audit_a_copy(site: &Site, text: &str) {
    let copy = Site::sqlite();
    fs::copy(site.path("shop.db"), copy.path("shop.db")).unwrap();
    let report = copy.audit();
    assert!(report.contains(text), "{text:?} is not in {report}");
}

#[test]
fn after_a_stop_the_database_file_alone_holds_every_order() {
    let site = Site::sqlite();
    for round in 1..=10 {
        let mut replica = site.serve();
        if round == 1 {
            replica.stock("MUG", 250, 1000);
        }
        at_once(20, |n| {
            replica.place(&format!("{round}.{n}"), &mug()).is(201)
        });
        replica.stop();
        audit_a_copy(&site, &format!(" {} orders", 20 * round));
    }
}

#[test]
fn after_any_command_the_database_file_alone_holds_everything() {
    let site = Site::sqlite();
    site.write("good.csv", "sku,name,price,stock\nMUG,Mug,2.50,100\n");
    site.write("bad.csv", "sku,name,price,stock\nTEA,Tea,free,1\n");
    site.run(&["import", "good.csv"]).succeeds_with("1 new");
    audit_a_copy(&site, "100 units");

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let commands: [(&[&str], &str, bool); 5] = [
        (&["audit"], "GBP", true),
        (&["import", "good.csv"], "GBP", true),
        (&["import", "bad.csv"], "GBP", false),
        (&["serve"], "EUR", false),
        (&["serve", "--listen", &taken], "GBP", false),
    ];
    for (orders, (arguments, currency, ok)) in (1..).zip(commands) {
        // A killed replica leaves its order in the `-wal` file, for the next command to find.
        site.serve().place(&orders.to_string(), &mug()).is(201);
        let run = Run::of(site.command(arguments).env("ORDERS_CURRENCY", currency));
        assert_eq!(run.ok, ok, "{}", run.text);
        audit_a_copy(&site, &format!(" {orders} orders"));
    }
}
