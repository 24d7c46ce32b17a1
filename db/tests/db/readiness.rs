//! `ping` tells a busy database from a frozen or full one.

use std::time::Duration;

use selvage_db::ErrorKind;
use selvage_runtime::{cancel, thread};

use crate::proxy::Proxy;
use crate::support::*;

#[test]
fn a_busy_pool_passes_and_a_frozen_database_fails() {
    let local = Local::new(-1);
    let proxy = Proxy::new(local.port);
    run(|| {
        let builder = patient().max_size(1).check_timeout(Duration::from_secs(4));
        let pool = builder.connect(&local.url_through(proxy.port))?;
        let ping = || {
            let pool = pool.clone();
            thread::spawn(move || cancel::with_timeout(PATIENT / 4, || pool.ping())).join()
        };
        let _held = pool.acquire()?;
        ping()??;
        proxy.with(|state| state.silent_below = usize::MAX);
        fails(ping()?, ErrorKind::Disconnected, &["did not answer"]);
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
        assert!(error.kind() == ErrorKind::Full && error.is_transient());
        fails(pool.ping(), ErrorKind::Full, &["full"]);

        roomy.script("DELETE FROM t")?;
        pool.ping()?;
        assert_eq!(
            pool.fetch_all::<String>("SELECT name FROM sqlite_schema", ())?,
            ["t"]
        );
        Ok(())
    });
}
