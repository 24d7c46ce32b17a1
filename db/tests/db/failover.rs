//! Several hosts, and servers that change their roles.

use std::collections::HashSet;
use std::net::TcpListener;

use anyhow::Result;
use selvage_db::{Pool, TransactionOptions};
use selvage_runtime::thread;
use selvage_testkit::Cluster;

use crate::proxy::Proxy;
use crate::support::*;

fn url(ports: &[u16], query: &str) -> String {
    let hosts: Vec<_> = ports.iter().map(|p| format!("127.0.0.1:{p}")).collect();
    format!("postgres://postgres@{}/postgres?{query}", hosts.join(","))
}

const PORT: &str = "SELECT inet_server_port()";

fn port_of(url: &str) -> selvage_db::Result<u16> {
    patient().connect(url)?.fetch_one(PORT, ())
}

#[test]
fn each_target_gets_the_server_that_libpq_picks() {
    let primary = Cluster::start();
    let standby = primary.synchronous_standby();
    let (a, b) = (primary.port(), standby.port());
    run(|| {
        for (ports, target, expected) in [
            (&[1, b, a][..], "any", Some(b)),
            (&[b, a], "read-write", Some(a)),
            (&[b, a], "primary", Some(a)),
            (&[a, b], "read-only", Some(b)),
            (&[a, b], "standby", Some(b)),
            (&[a, b], "prefer-standby", Some(b)),
            (&[1, a], "prefer-standby", Some(a)),
            (&[1, b], "primary", None),
            (&[a], "standby", None),
        ] {
            let url = url(ports, &format!("target_session_attrs={target}"));
            assert_eq!(port_of(&url).ok(), expected, "{url}");
            let theirs = selvage_testkit::psql(&url, PORT).ok();
            assert_eq!(theirs, expected.map(|port| port.to_string()), "{url}");
        }
        let neither = port_of(&url(&[1, b], "target_session_attrs=primary"));
        fails(neither, Connect, &["127.0.0.1:1:", "it is a standby"]);

        let random = url(&[a, b], "load_balance_hosts=random");
        let mut seen = HashSet::new();
        eventually(|| (seen.insert(port_of(&random).unwrap()), seen.len()).1 == 2);

        // It accepts connections, and never answers.
        let silent = TcpListener::bind("127.0.0.1:0")?;
        assert_eq!(port_of(&url(&[silent.local_addr()?.port(), a], ""))?, a);
        Ok(())
    });
}

/// Writes until it works. Every failure on the way must be one that a service answers with 503.
fn write_eventually(pool: &Pool, n: i64) {
    let sql = "INSERT INTO t VALUES ($1) ON CONFLICT DO NOTHING";
    eventually(|| match pool.execute(sql, (n,)) {
        Err(error) if !error.is_transient() => panic!("{error:?}"),
        written => written.is_ok(),
    });
}

#[test]
fn a_pool_follows_a_promotion() {
    for query in ["", "target_session_attrs=read-write"] {
        let primary = Cluster::start();
        let standby = primary.synchronous_standby();
        run(|| {
            let pool = Pool::connect(&url(&[primary.port(), standby.port()], query))?;
            pool.script(TABLE)?;
            write_eventually(&pool, 1);
            primary.crash();
            eventually(|| pool.execute(INSERT, (2,)).is_err() && pool.ping().is_err());
            standby.promote();
            write_eventually(&pool, 3);
            assert_eq!(numbers(&pool)?, [1, 3]);
            Ok(pool.ping()?)
        });
    }
}

#[test]
fn a_pool_leaves_a_server_that_stays_up_but_stops_taking_writes() {
    let [old, new] = [(); 2].map(|()| Cluster::start());
    let set_read_only = |cluster: &Cluster, value| {
        cluster.psql(&format!(
            "ALTER SYSTEM SET default_transaction_read_only = {value}"
        ));
        cluster.psql("SELECT pg_reload_conf()");
        eventually(|| cluster.psql("SHOW transaction_read_only") == value);
    };
    old.psql(TABLE);
    new.psql(TABLE);
    run(|| -> Result<()> {
        let both = url(&[old.port(), new.port()], "");
        let pool = patient().min_size(4).connect(&both)?;
        eventually(|| pool.stats().idle == 4);

        let read_only = TransactionOptions::new().read_only();
        let mistake = pool.transaction_with(read_only, |tx| tx.execute(INSERT, (0,)));
        assert!(!fails(mistake, Database, &["read-only"]).is_transient());

        set_read_only(&old, "on");
        fails(pool.execute(INSERT, (0,)), ReadOnly, &["takes no writes"]);
        write_eventually(&pool, 1);
        assert_eq!(new.psql("SELECT n FROM t"), "1");
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'selvage'";
        eventually(|| old.psql(sessions) == "0");

        // With nowhere to write, reads go on and the probe fails.
        set_read_only(&new, "on");
        eventually(|| pool.ping().is_err() && pool.execute("SELECT 1", ()).is_ok());
        set_read_only(&old, "off");
        write_eventually(&pool, 2);
        Ok(())
    });
}

#[test]
fn calls_to_a_primary_that_has_vanished_end_once_another_takes_over() {
    let primary = Cluster::start();
    let standby = primary.synchronous_standby();
    let proxy = Proxy::new(&primary.url(), primary.port());
    run(|| {
        let both = format!("127.0.0.1:{},127.0.0.1:{}", proxy.port(), standby.port());
        let url = format!("postgres://postgres@{both}/postgres?sslmode=disable");
        let pool = patient()
            .min_size(3)
            .network_timeout(PATIENT)
            .connect(&url)?;
        pool.script(TABLE)?;
        eventually(|| pool.stats().idle == 3);
        // A statement that is only slow is left alone.
        pool.execute("SELECT pg_sleep(1.5)", ())?;

        let mut connection = pool.acquire()?;
        connection.execute(INSERT, (1,))?;
        proxy.unplug();
        let writer = thread::spawn(move || connection.execute(INSERT, (2,)));
        standby.promote();
        fails(writer.join()?, CommitUnknown, &["taken over"]);
        write_eventually(&pool, 3);
        assert_eq!(numbers(&pool)?, [1, 3]);
        Ok(())
    });
}

#[test]
fn calls_through_a_proxy_with_nothing_behind_it_end_once_another_takes_over() {
    let primary = Cluster::start();
    let standby = primary.synchronous_standby();
    let proxy = Proxy::new(&primary.url(), primary.port());
    run(|| {
        let url = url(&[proxy.port(), standby.port()], "sslmode=disable");
        let pool = patient().network_timeout(PATIENT).connect(&url)?;
        pool.script(TABLE)?;
        let mut connection = pool.acquire()?;
        connection.execute(INSERT, (0,))?;
        proxy.with(|state| state.silent_below = state.connections);
        primary.crash();
        standby.promote();
        fails(
            connection.execute(INSERT, (1,)),
            CommitUnknown,
            &["taken over"],
        );
        Ok(())
    });
}

#[test]
fn a_mistaken_write_costs_a_pool_for_reading_nothing() {
    let cluster = Cluster::start();
    cluster.psql(TABLE);
    run(|| {
        let reading = patient().setup_sql("SET default_transaction_read_only = on");
        let pool = reading.max_size(1).connect(&cluster.url())?;
        fails(pool.execute(INSERT, (1,)), ReadOnly, &[]);
        pool.execute("SELECT 1", ())?;
        pool.ping()?;
        assert_eq!(pool.stats().opened, 1);
        Ok(())
    });
}

#[test]
fn a_slow_login_is_not_taken_for_a_silent_host() {
    let hba = "local all postgres trust\nhost all postgres 127.0.0.1/32 password\n";
    let cluster = Cluster::builder().hba(hba).start();
    cluster.psql("ALTER USER postgres PASSWORD 'pw'");
    run(|| {
        let (asked, askings) = selvage_runtime::sync::unbounded();
        let slow = patient().password(move |_, _| {
            asked.send(())?;
            selvage_runtime::time::sleep(ms(1500))?;
            Ok("pw".into())
        });
        slow.connect(&url(&[cluster.port(); 2], ""))?;
        assert!(askings.try_recv().is_ok() && askings.try_recv().is_err());
        Ok(())
    });
}

#[test]
fn another_way_to_the_same_server_is_no_successor() {
    let cluster = Cluster::start();
    let proxy = Proxy::new(&cluster.url(), cluster.port());
    run(|| {
        let pool = patient().connect(&url(&[proxy.port(), cluster.port()], "sslmode=disable"))?;
        let mut connection = pool.acquire()?;
        proxy.with(|state| state.allowance = Some(0));
        let call = thread::spawn(move || connection.execute("SELECT 1", ()));
        eventually(|| proxy.with(|state| state.connections) >= 3);
        proxy.with(|state| state.allowance = None);
        assert_eq!(call.join()??, 1);
        Ok(())
    });
}
