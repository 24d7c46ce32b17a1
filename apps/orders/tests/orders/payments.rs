//! Payments against a provider that declines, stalls and loses its answers.

use std::thread;

use crate::{
    mocks::{Charge, Fault, Provider},
    site::{Replica, Site, at_once, eventually, id, mug, order, paid},
};

on_both_engines!(
    charged_declined_and_refunded,
    a_slow_payment_delays_no_other_buyer,
    a_lost_reply_survives_the_process,
    a_charge_that_lands_too_late_is_refunded,
);

fn open(site: &Site, settings: &str) -> (Provider, Replica) {
    let provider = Provider::start();
    site.configure(&provider.settings(settings));
    let api = site.serve_mugs(10);
    (provider, api)
}

fn charge(order: &serde_json::Value, refunds: u32) -> Charge {
    Charge {
        order: id(order).into(),
        amount: 250,
        refunds,
    }
}

fn charged_declined_and_refunded(site: Site) {
    let (provider, api) = open(&site, "timeout = '1m'");
    api.place("a", &mug())
        .is_problem(422, "payment-method-missing");
    let placed = api.place("a", &paid(mug(), "pm_ok&amount=1")).is(201);
    assert_eq!(placed["status"], "confirmed");
    assert_eq!(api.buy("a").is(201), placed);
    assert_eq!(provider.charges(), [charge(&placed, 0)]);
    assert_eq!(provider.calls(), 1);

    for method in ["pm_declined", "pm_missing"] {
        let declined = api.place(method, &paid(mug(), method));
        let problem = declined.is_problem(402, "payment-declined");
        assert_eq!(api.status(&problem), "payment_failed");
        let again = api.place(method, &paid(mug(), method));
        assert!(again.replayed() && id(&again.is(402)) == id(&problem));
        api.act(&problem, "cancel").is(409);
    }
    assert_eq!(api.available("MUG"), 9);

    api.stock("GIFT", 0, 1);
    api.place("free", &paid(order("ada", &[("GIFT", 1)]), "pm_declined"))
        .is(201);
    let slow = api.place("slow", &paid(mug(), "pm_processing")).is(201);

    at_once(5, |_| api.act(&placed, "cancel").is(200));
    site.until_none("payments WHERE due_at IS NOT NULL");
    assert_eq!(provider.charges(), [charge(&placed, 1), charge(&slow, 0)]);
    site.audit();
}

fn a_slow_payment_delays_no_other_buyer(site: Site) {
    let (provider, api) = open(&site, "timeout = '1m'");
    provider.set(Fault::StallFirst);
    thread::scope(|scope| {
        let slow = scope.spawn(|| api.buy("slow"));
        eventually("the first charge is under way", || provider.calls() == 1);
        api.buy("quick").is(201);
        let duplicate = api.buy("slow").is(202);
        api.act(&duplicate, "fulfil").is(409);
        site.audit();
        assert!(!slow.is_finished());
        provider.set(Fault::None);
        slow.join().unwrap().is(201);
    });
    assert_eq!(provider.charges().len(), 2);
}

fn a_lost_reply_survives_the_process(site: Site) {
    let (provider, api) = open(&site, "timeout = '1s'");
    provider.set(Fault::Stall);
    let client = (*api).clone();
    let buyer = thread::spawn(move || client.try_place("key", &paid(mug(), "pm_ok")));
    eventually("the money is taken", || provider.charges().len() == 1);
    drop(api);
    let outcome = buyer.join().unwrap();
    assert!(!outcome.is_ok_and(|reply| reply.status() == 201));

    provider.set(Fault::None);
    let api = site.serve();
    site.until_none("orders WHERE status <> 'confirmed'");
    let placed = api.buy("key").is(201);
    assert_eq!(provider.charges(), [charge(&placed, 0)]);
    assert_eq!(api.available("MUG"), 9);
    site.audit();
}

fn a_charge_that_lands_too_late_is_refunded(site: Site) {
    let (provider, api) = open(&site, "timeout = '1m'");
    provider.set(Fault::Garble);
    let [cancelled, expired] = ["a", "b"].map(|key| api.buy(key).is(202));
    assert_eq!(expired["status"], "pending_payment");
    api.act(&cancelled, "cancel").is(200);

    let _impatient = site.serve_with("ORDERS_PAYMENTS_EXPIRE_AFTER", "1ms");
    eventually("it expires", || api.status(&expired) == "expired");
    assert_eq!(api.available("MUG"), 10);
    site.audit();

    provider.set(Fault::None);
    site.until_none("payments WHERE state <> 'refunded'");
    let refunded = [charge(&cancelled, 1), charge(&expired, 1)];
    assert_eq!(provider.charges(), refunded);
    api.buy("a").is_problem(409, "order-cancelled");
    api.buy("b").is_problem(402, "payment-expired");
    assert_eq!(api.available("MUG"), 10);
    site.audit();
}

#[test]
fn only_the_providers_refusal_is_a_decline() {
    let site = Site::sqlite();
    let (provider, api) = open(&site, "timeout = '1m'");
    api.place("clash", &paid(mug(), "pm_clash")).is(202);
    // A 404 with no Stripe error in it is some proxy's.
    for code in [401, 404, 409, 429, 500] {
        provider.set(Fault::Refuse(code));
        api.buy(&code.to_string()).is(202);
    }
    provider.set(Fault::None);
    eventually("the worker settles them", || {
        api.all("/v1/orders?status=confirmed").len() == 5
    });
    assert_eq!(provider.charges().len(), 5);
    assert!(!api.log().contains("sk_test_mock"));
}

#[test]
fn a_charge_is_not_repeated_once_the_provider_may_have_forgotten_its_key() {
    let site = Site::sqlite();
    let (provider, api) = open(&site, "timeout = '1s'");
    provider.set(Fault::Refuse(500));
    let placed = api.buy("key").is(202);
    site.sql("UPDATE orders SET placed_at = '2020' || substr(placed_at, 5)");
    site.until_none("payments WHERE state <> 'unresolved' OR due_at IS NOT NULL");
    eventually("it expires", || api.status(&placed) == "expired");
    let warning = format!("warning: order {}", id(&placed));
    assert!(site.audit().contains(&warning));
}

#[test]
fn a_refund_is_owed_until_it_has_gone_through() {
    let site = Site::sqlite();
    let (provider, api) = open(&site, "timeout = '1m'");
    provider.set_refund_status("pending");
    let placed = api.buy("key").is(201);
    api.act(&placed, "cancel").is(200);
    site.until_none("payments WHERE attempts < 2");
    assert!(site.audit().contains("its refund has not gone through"));

    provider.set_refund_status("succeeded");
    site.until_none("payments WHERE state <> 'refunded'");
    assert!(!site.audit().contains("warning"));
    assert_eq!(provider.charges(), [charge(&placed, 1)]);
}

#[test]
fn an_order_from_before_payments_were_turned_on_still_replays() {
    let site = Site::sqlite();
    let before = site.serve();
    before.stock("CUP", 100, 1);
    let cup = order("ada", &[("CUP", 1)]);
    let placed = before.place("key", &cup).is(201);
    let (_provider, after) = open(&site, "");
    assert_eq!(after.place("key", &cup).is(201), placed);
}
