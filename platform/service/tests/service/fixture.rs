//! The service that the other tests start, by running this binary again.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use selvage_http::{Client, Request, Router};
use selvage_runtime::{cancel, thread, time};
use selvage_service::{Loader, PoolUsage, Service, request_id, settings::Secret};
use tracing::info;

const FOREVER: Duration = Duration::from_secs(3600);

#[derive(Debug, Default, serde::Deserialize)]
#[serde(default)]
struct App {
    slow_start: bool,
    flaky_worker: bool,
    queue_worker: bool,
    password: Secret,
}

#[test]
#[ignore = "not a test: the service that the tests start"]
fn service() -> anyhow::Result<()> {
    if std::env::var_os("FIXTURE_LISTEN").is_none() {
        return Ok(());
    }
    let settings = Loader::new("fixture").load::<App>()?;
    selvage_service::run(&settings, |service| {
        tracing::debug!(?settings, password = %settings.app.password, "loaded");
        if settings.app.slow_start {
            info!("migrating");
            time::sleep(FOREVER)?;
        }
        serve(service, &settings.app)
    })
}

fn serve(service: Service, app: &App) -> anyhow::Result<()> {
    let (healthy, attempts) = (AtomicBool::new(true), AtomicU32::new(0));
    let released = AtomicBool::new(false);
    let metrics = service.metrics();
    let labels = [("from", "a \"friend\"")];
    let pings = metrics.counter("pings_total", "Pings \\ so\nfar", &labels);
    let temperature = metrics.gauge("temperature", "How warm it is", &[]);
    let weight = metrics.histogram("weight", "How heavy", &[], &[1.0, 10.0]);
    temperature.set(-1.5);
    weight.observe(3.0);
    let router = Router::new()
        .get("/ping", |_| {
            pings.inc();
            Ok("pong")
        })
        .post("/order", |request| {
            info!("order begun");
            Ok(format!("placed {}", request.text()?))
        })
        .get("/forever", |_| {
            info!("waiting");
            Ok(time::sleep(FOREVER)
                .inspect_err(|cancelled| info!(reason = ?cancelled.reason(), "wait ended"))?)
        })
        .post("/commit", |_| {
            // Like a commit, it cannot be cancelled, and the test decides when it ends.
            cancel::shield(Duration::from_mins(5), || {
                info!("committing");
                selvage_io::stdio::stdin().read_line(&mut String::new())?;
                Ok("committed")
            })
        })
        .post("/shields", |_| -> anyhow::Result<()> {
            info!("shielding");
            loop {
                let _ = cancel::shield(Duration::from_millis(20), || time::sleep(FOREVER));
            }
        })
        .get("/forks/{text}", forks)
        .get("/call", |request| {
            let url = request.header("x-url").unwrap();
            Ok(Client::new().get(url).send()?.into_body())
        })
        .get("/panic", |_| -> anyhow::Result<()> { panic!("two\nlines") })
        .get("/flood", |_| {
            (0..20_000).for_each(|_| info!(filler = "x".repeat(1000), "flood"));
            Ok(())
        })
        .post("/stick", |_| stick())
        .post("/hold/{how}", |request| hold(request, &released))
        .post("/release", |_| {
            released.store(true, SeqCst);
            Ok(())
        })
        .get("/slow", |_| Ok(time::sleep(FOREVER)?))
        .route_timeout(FOREVER)
        .get("/events", |request| {
            request.events(|_| Ok(time::sleep(FOREVER)?))
        })
        .put("/healthy", |request| {
            healthy.store(request.json()?, SeqCst);
            Ok(())
        });

    let mut service = service
        .check("disk", || {
            anyhow::ensure!(healthy.load(SeqCst), "the disk is full");
            Ok(())
        })
        .pool("printers", || {
            let mut usage = PoolUsage::default();
            (usage.max_size, usage.in_use, usage.waiting) = (4, 3, 7);
            usage
        })
        .worker("steady", || {
            let stopped = time::sleep(FOREVER);
            info!("worker cancelled");
            Ok(stopped?)
        });
    let (_sender, queue) = selvage_runtime::sync::unbounded::<()>();
    if app.queue_worker {
        service = service.worker("queue", move || {
            info!("reading the queue");
            queue.iter().for_each(drop);
            Ok(())
        });
    }
    if app.flaky_worker {
        service = service.worker("flaky", || match attempts.fetch_add(1, SeqCst) {
            0 => Err(anyhow::anyhow!("no luck").context("first try")),
            1 => panic!("second try"),
            2 => Ok(cancel::with_timeout(Duration::ZERO, || {
                time::sleep(FOREVER)
            })?),
            _ => {
                info!("fourth try");
                Ok(())
            }
        });
    }
    service
        .on_listening(|bound| println!("\nbound {} {}", bound.addr(), bound.admin_addr().unwrap()))
        .serve(router)
}

/// Logs from a fork, after a park, and answers with the id that the fork saw.
fn forks(request: &mut Request) -> anyhow::Result<String> {
    let text: String = request.param("text")?;
    thread::scope(|scope| {
        let fork = scope.spawn(|| {
            let _span = tracing::info_span!("pricing").entered();
            time::sleep(Duration::from_millis(2))?;
            tracing::warn!(text, "in a fork");
            Ok(request_id().unwrap().to_string())
        })?;
        fork.join().unwrap()
    })
}

/// A system call that Selvage knows nothing of. It returns when standard input closes.
fn block() {
    let _ = rustix::io::read(std::io::stdin(), &mut [0]);
}

/// Waits in a way that cannot be cancelled: until `/release` if it spins, and otherwise as `block`.
fn hold(request: &mut Request, released: &AtomicBool) -> anyhow::Result<()> {
    static LOCK: Mutex<()> = Mutex::new(());
    info!(carrier = thread::current().carrier(), "holding");
    match &*request.param::<String>("how")? {
        "spin" => {
            while !released.load(SeqCst) {
                std::hint::spin_loop();
            }
        }
        "lock" => {
            let _held = LOCK.lock();
            block();
        }
        _ => block(),
    }
    Ok(())
}

/// Without spare threads, this pins every carrier until standard input closes.
fn stick() -> anyhow::Result<()> {
    thread::scope(|scope| {
        for _ in 0..32 {
            thread::Builder::new()
                .name("blocker")
                .spread()
                .spawn_scoped(scope, block)?;
        }
        Ok(())
    })
}
