//! A router answers 503 for the same errors whether or not the service shell serves it.

use std::time::Duration;

use selvage::db::Pool;
use selvage::http::{Problem, Router, StatusCode, TestClient};
use selvage::structured::{Bulkhead, ScopeError, timeout};
use selvage::time;

#[test]
fn timeouts_overloads_and_transient_database_errors_are_503() -> anyhow::Result<()> {
    selvage::run(|| {
        let brief = Duration::from_millis(1);
        let pool = Pool::connect("sqlite::memory:")?;
        pool.close();
        let bulkhead = Bulkhead::new("test", 1).acquire_timeout(brief);
        let _held = bulkhead.acquire()?;
        let router = || {
            Router::new()
                .get("/timed-out", |_| {
                    timeout(brief, || Ok(time::sleep(Duration::MAX)?))
                })
                .get("/overloaded", |_| Ok(bulkhead.acquire().map(drop)?))
                .get("/database-unavailable", |_| Ok(pool.acquire().map(drop)?))
        };

        let client = TestClient::new(router());
        for path in ["/timed-out", "/overloaded", "/database-unavailable"] {
            let reply = client.get(path).send()?;
            assert!(
                reply.status() == 503 && reply.text().contains(path),
                "{reply:?}"
            );
            assert_eq!(reply.header("retry-after"), Some("1"));
        }

        let wrappers: [fn(ScopeError) -> anyhow::Error; 2] = [
            |error| anyhow::anyhow!("no quote").context(error),
            |error| std::io::Error::from(error).into(),
        ];
        for wrap in wrappers {
            let router = Router::new().get("/", |_| Err::<(), _>(wrap(ScopeError::TimedOut)));
            assert_eq!(TestClient::new(router).get("/").send()?.status(), 503);
        }

        let own = |_: &anyhow::Error| Some(Problem::new(StatusCode::GATEWAY_TIMEOUT, "late"));
        let client = TestClient::new(router().map_error(own));
        assert_eq!(client.get("/timed-out").send()?.status(), 504);
        Ok(())
    })
}
