//! A scope's cancellation, where it meets the database.

use anyhow::{Result, bail};
use selvage::cancel::{Cancelled, Reason};
use selvage::db::Pool;
use selvage::{scope, time};
use std::time::Duration;

const ENDLESS: &str =
    "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT max(n) FROM c";

#[test]
fn cancellation_reaches_children_parked_in_a_query_and_in_the_pool() -> Result<()> {
    selvage::run(|| {
        let pool = Pool::builder()
            .max_size(1)
            .acquire_timeout(Duration::from_secs(600))
            .connect("sqlite::memory:")?;
        let query = || {
            let error = pool.fetch_one::<i64>(ENDLESS, ()).unwrap_err();
            Ok(Cancelled::find(&error).map(Cancelled::reason))
        };
        scope(|scope| {
            let queries = [scope.fork(query), scope.fork(query)];
            scope.fork_unit(|| {
                while (pool.stats().in_use, pool.stats().waiting) != (1, 1) {
                    time::sleep(Duration::from_millis(5))?;
                }
                bail!("planned")
            });
            let failed = scope.settle().unwrap_err();
            assert_eq!(failed.error().to_string(), "planned");
            for query in queries {
                assert_eq!(failed.take(query).flatten(), Some(Reason::SiblingFailed));
            }
            Ok(())
        })?;
        assert_eq!(pool.fetch_one::<i64>("SELECT 7", ())?, 7);
        Ok(())
    })
}
