//! The servers that are overloaded. None has any setting but its address and its database.

use std::fmt::Write;
use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use selvage::db::Pool;
use selvage::http::{self, Request, Router};
use selvage::lowlevel::OsThread;
use selvage::structured::Bulkhead;
use selvage::time;
use selvage_bench::process::{Server, output};
use selvage_testkit::Cluster;
use tempfile::TempDir;

const SKUS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Case {
    /// Each request computes for 1 ms.
    Compute,
    /// Each computes for 30 ms, and so loses its carrier.
    LongCompute,
    /// Each computes for 100 ms, through `offload`.
    Offload,
    /// Each waits 10 ms, in one of a bulkhead's ten places.
    Pool,
    /// Each runs a statement of 50 ms on PostgreSQL.
    SlowPostgres,
    /// `orders serve` on PostgreSQL, with baskets of 100 lines.
    Orders,
    /// The same with one line, and a trigger that takes 5 ms for each order.
    SlowOrders,
    /// `orders serve` on SQLite, with baskets of 100 lines.
    SqliteOrders,
    /// Not overload: thousands of statements of 2 ms on PostgreSQL, all at once.
    Burst,
    /// Not overload: requests that each wait a second, all at once.
    Sleepers,
    /// Not overload: `compute`, from clients that each wait for their answer.
    ClosedLoop,
}

pub(super) struct Subject {
    pub(super) server: Server,
    case: Case,
    postgres: Option<Cluster>,
    _folder: TempDir,
}

impl Subject {
    pub(super) fn start(case: Case) -> Result<Self> {
        use Case::{Burst, Orders, SlowOrders, SlowPostgres, SqliteOrders};
        let folder = tempfile::tempdir()?;
        let postgres = matches!(case, SlowPostgres | Orders | SlowOrders | Burst)
            .then(|| Cluster::builder().setting("fsync", "on").start());
        let url = match &postgres {
            Some(cluster) => {
                cluster.psql("CREATE DATABASE shop");
                format!("postgres://postgres@127.0.0.1:{}/shop", cluster.port())
            }
            None => format!("sqlite://{}/shop.db", folder.path().display()),
        };
        let server = match case {
            Orders | SlowOrders | SqliteOrders => start_shop(&url, &folder)?,
            _ => {
                let command = Command::new(env::current_exe()?);
                Server::start(command, &["serve-work", "{port}", &url], Stdio::null())?
            }
        };
        if case == SlowOrders {
            Pool::connect(&url)?.script(
                "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
                   AS 'BEGIN PERFORM pg_sleep(0.005); RETURN NEW; END';
                 CREATE TRIGGER slow BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION slow()",
            )?;
        }
        Ok(Self {
            server,
            case,
            postgres,
            _folder: folder,
        })
    }

    /// How many clients keep it busy, to find its capacity.
    pub(super) fn connections(&self) -> usize {
        match self.case {
            Case::LongCompute | Case::Offload => 6,
            Case::Orders | Case::SqliteOrders => 512,
            _ => 64,
        }
    }

    pub(super) fn request(&self) -> String {
        let path = match self.case {
            Case::Compute | Case::ClosedLoop => "/compute/1",
            Case::LongCompute => "/compute/30",
            Case::Offload => "/offload/100",
            Case::Pool => "/pool/10",
            Case::SlowPostgres => "/postgres/50",
            Case::Burst => "/postgres/2",
            Case::Sleepers => "/sleep/1000",
            Case::Orders | Case::SqliteOrders => return order(100),
            Case::SlowOrders => return order(1),
        };
        format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
    }

    /// How many connections PostgreSQL has ever had, if the server uses it.
    pub(super) fn sessions_opened(&self) -> Option<u64> {
        // The question is put to another database, so that it does not count itself.
        let sql = "SELECT sessions FROM pg_stat_database WHERE datname = 'shop'";
        self.postgres.as_ref()?.psql(sql).parse().ok()
    }
}

fn start_shop(url: &str, folder: &TempDir) -> Result<Server> {
    let orders = || {
        let mut command = Command::new(env::current_exe()?.with_file_name("orders"));
        command.current_dir(folder.path());
        anyhow::Ok(command)
    };
    let mut catalogue = "sku,name,price,stock\n".to_owned();
    for sku in 0..SKUS {
        writeln!(catalogue, "sku-{sku},Product {sku},10.00,1000000000")?;
    }
    fs::write(folder.path().join("catalogue.csv"), catalogue)?;
    output(orders()?.args(["import", "catalogue.csv", "--database-url", url]))?;
    let (listen, admin) = ("--listen=127.0.0.1:{port}", "--admin-listen=127.0.0.1:0");
    let arguments = ["serve", listen, admin, "--database-url", url];
    Server::start(orders()?, &arguments, Stdio::null())
}

fn order(lines: usize) -> String {
    let first = fastrand::usize(..SKUS - lines);
    let item = |sku| format!(r#"{{"sku":"sku-{sku}","quantity":1}}"#);
    let items = Vec::from_iter((first..first + lines).map(item)).join(",");
    let body = format!(r#"{{"customer":"c1","items":[{items}]}}"#);
    format!(
        "POST /v1/orders HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Idempotency-Key: {:x}\r\nContent-Length: {}\r\n\r\n{body}",
        fastrand::u128(..),
        body.len()
    )
}

pub(crate) fn serve(port: u16, database_url: &str) -> Result<()> {
    let (pool, bulkhead) = (Pool::connect(database_url)?, Bulkhead::new("pool", 10));
    let length = |request: &Request| request.param("millis").map(Duration::from_millis);
    let router = Router::new()
        .get("/compute/{millis}", |request| {
            compute(length(request)?);
            Ok(())
        })
        .get("/offload/{millis}", |request| {
            let length = length(request)?;
            Ok(selvage::offload(|| compute(length))?)
        })
        .get("/sleep/{millis}", |request| {
            Ok(time::sleep(length(request)?)?)
        })
        .get("/pool/{millis}", |request| {
            bulkhead.run(|| Ok(time::sleep(length(request)?)?))
        })
        .get("/postgres/{millis}", |request| {
            pool.execute("SELECT pg_sleep($1)", (length(request)?.as_secs_f64(),))?;
            Ok(())
        });
    Ok(http::serve(("127.0.0.1", port), &router)?)
}

/// Goes by processor time. By the clock, threads that share a processor would all finish on time.
fn compute(length: Duration) {
    let me = OsThread::current();
    let until = me.processor_time() + length;
    while me.processor_time() < until {
        (0..10_000).for_each(|n| _ = black_box(n));
    }
}
