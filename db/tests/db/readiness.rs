//! `ping` tells a busy database from a frozen or full one.

use std::time::Duration;

use selvage_runtime::{cancel, thread};

use crate::support::*;

#[test]
fn a_busy_pool_passes_and_a_frozen_database_fails() {
    behind_proxy(|proxy, _| {
        let builder = patient().max_size(1).check_timeout(Duration::from_secs(4));
        let pool = builder.connect(&proxy.url)?;
        let ping = || {
            let pool = pool.clone();
            thread::spawn(move || cancel::with_timeout(PATIENT / 4, || pool.ping())).join()
        };
        let _held = pool.acquire()?;
        ping()??;
        proxy.with(|state| state.silent_below = usize::MAX);
        fails(ping()?, Disconnected, &["did not answer"]);
        Ok(())
    });
}

#[test]
fn a_full_database_fails_until_there_is_room() {
    on_sqlite(|roomy, url| {
        let pool = patient()
            .setup_sql("PRAGMA max_page_count = 200")
            .connect(url)?;
        pool.script("CREATE TABLE t (data BLOB)")?;
        let add = || pool.execute("INSERT INTO t VALUES (zeroblob(50000))", ());
        let error = (0..100).find_map(|_| add().err()).unwrap();
        assert!(error.kind() == Full && error.is_transient());
        fails(pool.ping(), Full, &["full"]);

        roomy.script("DELETE FROM t")?;
        pool.ping()?;
        let tables: Vec<String> = pool.fetch_all("SELECT name FROM sqlite_schema", ())?;
        assert_eq!(tables, ["t"]);
        Ok(())
    });
}
