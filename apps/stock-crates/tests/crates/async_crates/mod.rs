//! The sample in `docs/async.md`: async crates on the user's own tokio runtime.

mod sample;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use selvage::cancel::{self, Reason, Token};
use selvage::{Cancelled, ScopedValue, thread, time};
use selvage_http::Router;
use tokio::runtime::Runtime;

use crate::support::{HANG_LIMIT, crowd, parks, requests_overlap, serving, until};
use sample::{fetch, on_tokio};

fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

#[test]
fn the_manual_shows_the_sample_that_is_tested() {
    let page = include_str!("../../../../../docs/async.md");
    assert!(page.contains(include_str!("sample.rs")));
}

#[test]
#[should_panic = "needs a multi-thread tokio runtime"]
fn a_current_thread_runtime_is_refused() {
    let tokio = tokio::runtime::Builder::new_current_thread().build();
    let _ = on_tokio(&tokio.unwrap(), async {});
}

#[test]
fn reqwest_calls_overlap() {
    let tokio = Runtime::new().unwrap();
    parks(|| {
        let client = client();
        requests_overlap(|url| fetch(&tokio, &client, url).unwrap());
    });
}

#[test]
fn cancelling_the_thread_hangs_up_on_the_server() {
    let tokio = Runtime::new().unwrap();
    parks(|| {
        let (arrived, hung_up) = (AtomicBool::new(false), AtomicBool::new(false));
        let router = Router::new().get("/", |_| {
            arrived.store(true, SeqCst);
            let cancelled = time::sleep(2 * HANG_LIMIT).unwrap_err();
            hung_up.store(cancelled.reason() != Reason::Deadline, SeqCst);
            Ok(())
        });
        let client = client();
        serving(&router, |url| {
            let error = thread::scope(|scope| {
                let caller = scope.spawn(|| fetch(&tokio, &client, url)).unwrap();
                until(|| arrived.load(SeqCst));
                caller.thread().cancel();
                caller.join().unwrap().unwrap_err()
            });
            let cancelled = Cancelled::find(error.as_ref()).unwrap();
            assert_eq!(cancelled.reason(), Reason::Explicit);
            until(|| hung_up.load(SeqCst));
        });
    });
}

#[test]
fn a_deadline_drops_the_future_before_the_call_returns() {
    let tokio = Runtime::new().unwrap();
    parks(|| {
        let owned = Arc::new(());
        let watched = Arc::downgrade(&owned);
        let future = async move {
            let _owned = owned;
            assert!(cancel::remaining().is_some());
            tokio::time::sleep(2 * HANG_LIMIT).await;
        };
        let late = cancel::with_timeout(Duration::from_millis(20), || on_tokio(&tokio, future));
        assert_eq!(late.unwrap_err().reason(), Reason::Deadline);
        assert_eq!(watched.strong_count(), 0);
    });
}

#[test]
fn a_cancelled_thread_starts_nothing() {
    let tokio = Runtime::new().unwrap();
    parks(|| {
        let token = Token::new();
        token.cancel(Reason::Explicit);
        assert!(token.run(|| on_tokio(&tokio, async {})).is_err());
    });
}

#[test]
fn a_future_sees_its_threads_scoped_values_and_only_its_thread_is_in_tokio() {
    static USER: ScopedValue<usize> = ScopedValue::new();
    let tokio = Runtime::new().unwrap();
    parks(|| {
        crowd(|me, meeting| {
            assert!(tokio::runtime::Handle::try_current().is_err());
            let future = async {
                meeting.arrive();
                while !meeting.is_full() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                USER.get()
            };
            assert_eq!(USER.bind(me, || on_tokio(&tokio, future)), Ok(me));
        });
    });
}
