//! Blocking clients. No call is answered until the server has a whole crowd's, so they must overlap.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use postgres::NoTls;
use redis::Commands;

use crate::support::{CROWD, parks, requests_overlap, takes_os_threads, together, until};

#[test]
fn reqwest_blocking_calls_overlap() {
    parks(|| {
        let client = reqwest::blocking::Client::builder().no_proxy();
        let client = client.build().unwrap();
        requests_overlap(|url| client.get(url).send().unwrap().text().unwrap());
    });
}

#[test]
fn ureq_calls_overlap() {
    takes_os_threads(|| {
        let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        requests_overlap(|url| {
            let mut response = agent.get(url).call().unwrap();
            response.body_mut().read_to_string().unwrap()
        });
    });
}

/// Each client also enters a tokio runtime of its own, which panics if its thread is already in one.
#[test]
fn postgres_queries_overlap() {
    const WAITING: &str = "SELECT count(*) FROM pg_locks WHERE objid = $1 AND NOT granted";
    let url = std::env::var("DATABASE_URL").expect("DATABASE_URL; run this under with-postgres");
    let connect = || postgres::Client::connect(&url, NoTls).unwrap();
    let key = std::process::id();
    takes_os_threads(|| {
        let mut gate = connect();
        let close = format!("SELECT pg_advisory_lock({key})");
        gate.batch_execute(&close).unwrap();
        let gate = std::sync::Mutex::new(gate);
        together(CROWD + 1, |me| {
            if me == CROWD {
                let mut gate = gate.lock().unwrap();
                let mut waiting = || gate.query_one(WAITING, &[&key]).unwrap().get::<_, i64>(0);
                until(|| waiting() == CROWD as i64);
                let open = "SELECT pg_advisory_unlock_all()";
                return gate.batch_execute(open).unwrap();
            }
            let query = format!("SELECT {me}, pg_advisory_lock_shared({key})");
            let row = connect().query_one(&query, &[]).unwrap();
            assert_eq!(row.get::<_, i32>(0), me as i32);
        });
    });
}

#[test]
fn redis_commands_overlap() {
    let server = Redis::start();
    takes_os_threads(|| {
        together(CROWD + 1, |me| {
            let mut connection = server.client.get_connection().unwrap();
            if me == CROWD {
                until(|| {
                    let info: redis::InfoDict = redis::cmd("INFO").query(&mut connection).unwrap();
                    info.get("blocked_clients") == Some(CROWD)
                });
                return (0..CROWD).for_each(|key| connection.rpush(key, key * 10).unwrap());
            }
            let popped: (usize, usize) = connection.blpop(me, 0.0).unwrap();
            assert_eq!(popped, (me, me * 10));
        });
    });
}

/// A throwaway server on loopback.
struct Redis {
    process: Child,
    client: redis::Client,
}

impl Redis {
    fn start() -> Self {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr());
        let port = free.unwrap().port().to_string();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        // SAFETY: `prctl` is safe after a fork. It ends the server even if a stuck test exits.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        let process = command.stdout(Stdio::null()).spawn();
        let mut server = Self {
            process: process.expect("redis-server on the path"),
            client: redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap(),
        };
        until(|| {
            assert_eq!(server.process.try_wait().unwrap(), None, "redis-server");
            server.client.get_connection().is_ok()
        });
        server
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
