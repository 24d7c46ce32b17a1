//! A real handler, on SQLite and behind a real socket, in virtual time.

use std::time::Duration;

use selvage::db::Scratch;
use selvage::http::{Client, Router, Server};
use selvage::{net, testing, thread, time};

#[test]
fn a_handler_with_a_database_is_served_over_loopback_in_exact_time() -> anyhow::Result<()> {
    let seconds = Duration::from_secs;
    for seed in 0..4 {
        testing::run_seeded(seed, || {
            let (start, scratch) = (time::now(), Scratch::sqlite()?);
            let pool = scratch.pool();
            pool.script("CREATE TABLE visits (n BIGINT)")?;
            let router = Router::new().post("/{seconds}", |request| {
                pool.transaction(|tx| {
                    tx.execute("INSERT INTO visits VALUES (1)", ())?;
                    Ok(time::sleep(seconds(request.param("seconds")?))?)
                })
            });
            let (listener, server) = (net::TcpListener::bind("127.0.0.1:0")?, Server::new());
            let url = format!("http://localhost:{}", listener.local_addr()?.port());
            let client = Client::builder().timeout(seconds(100)).build();
            let visit = |path| {
                let status = client.post(format!("{url}/{path}")).send()?.status();
                anyhow::Ok((status.as_u16(), time::now() - start))
            };
            let answers = thread::scope(|scope| {
                scope.spawn(|| server.serve(listener, &router))?;
                let answers = [visit(0), visit(20), visit(3600)];
                server.shutdown(Duration::ZERO);
                answers.into_iter().collect::<anyhow::Result<Vec<_>>>()
            })?;
            assert_eq!(
                answers,
                [(204, seconds(0)), (204, seconds(20)), (503, seconds(50))]
            );
            assert_eq!(pool.fetch_one::<i64>("SELECT count(*) FROM visits", ())?, 2);
            Ok(())
        })?;
    }
    Ok(())
}
