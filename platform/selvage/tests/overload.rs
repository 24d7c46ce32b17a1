//! Whole requests against a bulkhead and a batcher, on default settings and in virtual time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use selvage::batch::Batcher;
use selvage::http::{Router, Server, TestClient};
use selvage::structured::{Bulkhead, parallel_map};
use selvage::{cancel, overload, testing, time};

const SECOND: Duration = Duration::from_secs(1);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Debug, Default)]
struct Outcome {
    /// Latencies, in rising order.
    served: Vec<Duration>,
    shed: usize,
}

impl Outcome {
    fn p99(&self) -> Duration {
        self.served[self.served.len() * 99 / 100]
    }
}

/// Sends `count` requests, evenly over `length`. Each client gives up after `patience`.
fn offer(client: &TestClient, count: u32, length: Duration, patience: Duration) -> Result<Outcome> {
    let replies = parallel_map(0..count, count as usize, |n| {
        time::sleep(length * n / count)?;
        let start = time::now();
        let reply = cancel::with_timeout(patience, || client.get("/").send());
        Ok((reply, time::now() - start))
    })?;
    let mut outcome = Outcome::default();
    for (reply, latency) in replies.into_iter().filter(|(_, took)| *took < patience) {
        let reply = reply?;
        if reply.status() == 204 {
            outcome.served.push(latency);
        } else {
            assert!(reply.status() == 503 && reply.text().contains("overloaded"));
            assert!(reply.header("retry-after").is_some());
            outcome.shed += 1;
        }
    }
    outcome.served.sort();
    Ok(outcome)
}

fn client<'a>(handler: impl Fn() -> Result<()> + Send + Sync + 'a) -> TestClient<'a> {
    TestClient::new(Router::new().get("/", move |_| handler()))
}

/// Serves 200 calls a second.
fn downstream() -> impl Fn() -> Result<()> + Send + Sync {
    let bulkhead = Bulkhead::new("downstream", 4).acquire_timeout(30 * SECOND);
    move || bulkhead.run(|| Ok(time::sleep(ms(20))?))
}

#[test]
fn a_bulkhead_sheds_three_times_its_capacity_and_recovers() -> Result<()> {
    testing::run(|| {
        let client = client(downstream());
        let during = offer(&client, 3000, 5 * SECOND, SECOND)?;
        assert!(during.served.len() > 950 && during.shed > 1900);
        assert!(during.p99() < ms(290));

        assert_eq!(offer(&client, 150, ms(1500), SECOND)?.shed, 0);
        let burst = offer(&client, 400, Duration::ZERO, 5 * SECOND)?;
        assert_eq!(burst.served.len(), 400);
        Ok(())
    })
}

#[test]
fn a_request_is_never_shed_between_its_calls() -> Result<()> {
    testing::run(|| {
        let (call, begun) = (downstream(), AtomicUsize::new(0));
        let client = client(|| {
            call()?;
            begun.fetch_add(1, Relaxed);
            parallel_map(0..3, 3, |_| call()).map(drop)
        });
        let outcome = offer(&client, 750, 5 * SECOND, 30 * SECOND)?;
        assert!(outcome.shed > 450);
        assert_eq!(outcome.served.len(), begun.load(Relaxed));
        Ok(())
    })
}

#[test]
fn an_overload_of_protected_requests_keeps_its_goodput() -> Result<()> {
    testing::run(|| {
        let call = downstream();
        let client = client(|| {
            overload::protect();
            call()
        });
        let outcome = offer(&client, 3000, 5 * SECOND, SECOND)?;
        assert!(outcome.served.len() > 950 && outcome.shed == 0);
        Ok(())
    })
}

#[test]
fn a_limit_on_requests_in_flight_does_not_hide_an_overload() -> Result<()> {
    testing::run(|| {
        let (call, server) = (downstream(), Server::builder().max_in_flight(150).build());
        let client = TestClient::with_server(server, Router::new().get("/", |_| call()));
        let outcome = offer(&client, 3000, 5 * SECOND, SECOND)?;
        assert!(outcome.served.len() > 950 && outcome.p99() < ms(290));
        Ok(())
    })
}

#[test]
fn a_limit_on_waiters_does_not_hide_an_overload() -> Result<()> {
    testing::run(|| {
        let bulkhead = Bulkhead::new("downstream", 4).max_waiters(150);
        let batcher = Batcher::new("work", |_: Vec<()>| vec![time::sleep(ms(5))]);
        let batcher = batcher.max_batch(1).max_waiters(150);
        for client in [
            client(|| bulkhead.run(|| Ok(time::sleep(ms(20))?))),
            client(|| Ok(batcher.call(())??)),
        ] {
            let outcome = offer(&client, 3000, 5 * SECOND, SECOND)?;
            assert!(outcome.served.len() > 950 && outcome.p99() < ms(260));
        }
        Ok(())
    })
}

#[test]
fn requests_that_only_wait_are_not_shed() -> Result<()> {
    testing::run(|| {
        let client = client(|| Ok(time::sleep(SECOND)?));
        let outcome = offer(&client, 10_000, Duration::ZERO, 2 * SECOND)?;
        assert_eq!(outcome.served.len(), 10_000);
        Ok(())
    })
}

/// Offers 600 requests a second to batches that take `fixed`, and `each` for every item.
fn offer_to_batches(fixed: Duration, each: Duration) -> Result<Outcome> {
    testing::run(|| {
        let batcher = Batcher::new("work", move |items: Vec<()>| {
            let slept = time::sleep(fixed + each * items.len() as u32);
            vec![slept; items.len()]
        });
        let client = client(|| Ok(batcher.call(())??));
        offer(&client, 3000, 5 * SECOND, SECOND)
    })
}

#[test]
fn overloaded_batches_stay_prompt() -> Result<()> {
    let outcome = offer_to_batches(ms(1), ms(5))?;
    assert!(outcome.served.len() > 950 && outcome.shed > 1800);
    assert!(outcome.p99() < ms(262), "{:?}", outcome.p99());
    Ok(())
}

#[test]
fn batches_with_a_slow_commit_stay_large_enough() -> Result<()> {
    for commit in [ms(30), ms(70), ms(200)] {
        let outcome = offer_to_batches(commit, Duration::ZERO)?;
        assert_eq!(outcome.served.len(), 3000, "{commit:?}");
    }
    Ok(())
}
