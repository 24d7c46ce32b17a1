//! A shop with its own customers and a few faults, so that the console at <http://127.0.0.1:9090> has something to show.
//!
//! `curl -X POST 127.0.0.1:8080/block/10` blocks in a foreign call for ten seconds. With
//! `--runtime-spare-threads=0`, that pins a carrier.

use std::{
    io::{self, Read},
    os::unix::net::UnixStream,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use selvage::{
    db::Pool,
    http::{Client, Json, Request, Router},
    scope,
    service::{self, Loader, PoolUsage, WithDatabase},
    sync::Semaphore,
    thread, time,
};

const CARD_LINES: usize = 4;
static CARDS: Semaphore = Semaphore::new(CARD_LINES);
static CHARGES: AtomicU64 = AtomicU64::new(0);
static WAITED_MICROS: AtomicU64 = AtomicU64::new(0);

fn main() -> anyhow::Result<()> {
    let settings = Loader::new("shop")
        .args(std::env::args().skip(1))
        .load::<()>()?;
    service::run(&settings, |service| {
        let pool = Pool::connect("sqlite::memory:")?;
        pool.script(
            "CREATE TABLE prices (sku TEXT, cents INTEGER); INSERT INTO prices VALUES ('mug', 850)",
        )?;
        let router = Router::new()
            .get("/products/{sku}", |request| {
                Ok(Json(price(&pool, &request.param::<String>("sku")?)?))
            })
            .post("/orders", |_| place_order(&pool).map(Json))
            .post("/block/{seconds}", block);
        service
            .database("main", &pool)
            .pool("card network", card_usage)
            .worker("reports", write_reports)
            .worker("mailer", send_mail)
            .on_listening(|bound| go_shopping(&bound.url()))
            .serve(router)
    })
}

fn price(pool: &Pool, sku: &str) -> anyhow::Result<i64> {
    Ok(pool.fetch_one("SELECT cents FROM prices WHERE sku = $1", (sku,))?)
}

fn place_order(pool: &Pool) -> anyhow::Result<i64> {
    scope(|scope| {
        let total = scope.fork_named("price", || price(pool, "mug"));
        scope.fork_named("fraud", check_for_fraud);
        scope.fork_named("card", reserve_on_card);
        Ok(scope.join()?.take(total))
    })
}

fn check_for_fraud() -> anyhow::Result<()> {
    Ok(time::sleep(Duration::from_millis(fastrand::u64(20..60)))?)
}

fn reserve_on_card() -> anyhow::Result<()> {
    let asked = Instant::now();
    let _line = CARDS.acquire()?;
    CHARGES.fetch_add(1, Relaxed);
    WAITED_MICROS.fetch_add(asked.elapsed().as_micros() as u64, Relaxed);
    time::sleep(Duration::from_millis(fastrand::u64(30..70)))?;
    anyhow::ensure!(fastrand::u8(..50) > 0, "the card network hung up");
    Ok(())
}

fn card_usage() -> PoolUsage {
    let mut usage = PoolUsage::default();
    usage.max_size = CARD_LINES;
    usage.idle = CARDS.available_permits();
    usage.in_use = CARD_LINES - usage.idle;
    usage.waiting = CARDS.waiting();
    usage.acquired = CHARGES.load(Relaxed);
    usage.wait_time = Duration::from_micros(WAITED_MICROS.load(Relaxed));
    usage
}

/// Stands for a library with its own sockets, which keeps an OS thread while it waits.
fn foreign_call(length: Duration) -> io::Result<()> {
    let (mut socket, _silent_peer) = UnixStream::pair()?;
    socket.set_read_timeout(Some(length))?;
    let _timed_out = socket.read(&mut [0]);
    Ok(())
}

fn block(request: &mut Request) -> anyhow::Result<()> {
    let length = Duration::from_secs(request.param("seconds")?);
    Ok(foreign_call(length)?)
}

fn write_reports() -> anyhow::Result<()> {
    loop {
        foreign_call(Duration::from_millis(fastrand::u64(80..160)))?;
        time::sleep(Duration::from_secs(20))?;
    }
}

fn send_mail() -> anyhow::Result<()> {
    time::sleep(Duration::from_secs(3))?;
    anyhow::bail!("the mail server refused <ada@example.com>")
}

/// Customers who come in waves, until shutdown cancels them.
fn go_shopping(url: &str) {
    let (client, opened) = (Client::new(), Instant::now());
    let shop = || loop {
        let request = match fastrand::u8(..4) {
            0 => client.post(format!("{url}/orders")),
            _ => client.get(format!("{url}/products/mug")),
        };
        let _ = request.send();
        let lull = 0.09 + 0.06 * (opened.elapsed().as_secs_f64() / 5.0).sin();
        if time::sleep(Duration::from_secs_f64(lull * 2.0 * fastrand::f64())).is_err() {
            break;
        }
    };
    thread::ScopeBuilder::new().name("customers").run(|scope| {
        for _ in 0..32 {
            let _ = thread::Builder::new()
                .name("customer")
                .spread()
                .spawn_scoped(scope, shop);
        }
    });
}
