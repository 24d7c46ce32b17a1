//! Times 1,000 threads that each call a server with ureq. The server takes 200 ms to answer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvage::{scope, thread, time};
use selvage_http::{Router, Server};
use selvage_io::net::TcpListener;

const CALLS: usize = 1000;
const DELAY: Duration = Duration::from_millis(200);

fn main() -> Result<()> {
    let router = Router::new().get("/", |_| Ok(time::sleep(DELAY).map(|()| "slow")?));
    let server = Server::builder().build();
    selvage::run(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}/", listener.local_addr()?);
        thread::scope(|threads| {
            threads.spawn(|| server.serve(listener, &router))?;
            let took = call_at_once(&url);
            server.shutdown(Duration::ZERO);
            println!("{CALLS} calls of {DELAY:?} took {:.2?}", took?);
            Ok(())
        })
    })
}

fn call_at_once(url: &str) -> Result<Duration> {
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let start = Instant::now();
    scope(|scope| {
        for _ in 0..CALLS {
            scope.fork(|| {
                let answer = agent.get(url).call()?.body_mut().read_to_string()?;
                ensure!(answer == "slow", "the server said {answer:?}");
                Ok(())
            });
        }
        scope.join().map(|_| start.elapsed())
    })
}
