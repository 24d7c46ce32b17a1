//! The orders rows: the real `orders serve` against the peers' order servers.

use std::fmt::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use selvage::http::{Client, StatusCode};
use selvage_bench::process::{Server, output};
use selvage_testkit::Database;
use serde_json::{Value, json};

use super::load::load;
use super::{Contender, Options, Sample};

const SKUS: u32 = 1000;
/// Of each product. The peers' schemas have the same figure.
const STOCK: u32 = 1_000_000_000;

#[derive(Clone, Copy)]
pub(super) struct Shop {
    pub(super) engine: Engine,
    pub(super) traffic: Traffic,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    /// One line, for any product.
    Spread,
    /// One line, always for the same product.
    Hot,
    /// Baskets of many sizes, in which some products are popular.
    Mixed,
    /// As `Spread`, but one order at a time.
    Lone,
}

impl Shop {
    pub(super) fn sample(self, contender: Contender, options: &Options) -> Result<Sample> {
        let folder = tempfile::tempdir()?;
        let database = (self.engine == Engine::Postgres).then(Database::new);
        let sqlite = format!("sqlite://{}", folder.path().join("orders.db").display());
        let url = database.as_ref().map_or(sqlite.as_str(), Database::url);
        let command = || {
            let mut command = contender.command(options, "orders")?;
            command.current_dir(folder.path());
            anyhow::Ok(command)
        };
        let start = |arguments: &[&str]| Server::start(command()?, arguments, Stdio::null());

        let is_peer = Contender::PEERS.contains(&contender);
        let (server, path) = if contender == Contender::TokioPostgres {
            (start(&["orders-pipelined", "{port}", url])?, "/orders")
        } else if is_peer {
            (start(&["orders", "{port}", url])?, "/orders")
        } else {
            let mut catalogue = "sku,name,price,stock\n".to_owned();
            for sku in 0..SKUS {
                writeln!(catalogue, "sku-{sku},Product {sku},10.00,{STOCK}")?;
            }
            std::fs::write(folder.path().join("catalogue.csv"), catalogue)?;
            output(command()?.args(["import", "catalogue.csv", "--database-url", url]))?;
            let (listen, admin) = ("--listen=127.0.0.1:{port}", "--admin-listen=127.0.0.1:0");
            let serve = ["serve", listen, admin, "--database-url", url];
            (start(&serve)?, "/v1/orders")
        };
        check_answers(&server.url(path))?;

        let script = folder.path().join("orders.lua");
        let skus = if self.traffic == Traffic::Hot {
            1
        } else {
            SKUS
        };
        let mixed = self.traffic == Traffic::Mixed;
        let settings = format!("path, skus, mixed = {path:?}, {skus}, {mixed}\n");
        std::fs::write(&script, settings + include_str!("../../peers/orders.lua"))?;
        let connections = if self.traffic == Traffic::Lone { 1 } else { 64 };
        let (script, seconds) = (Some(&*script), options.seconds);
        let (sample, answered) = load(&server, path, connections, script, 1, seconds)?;
        drop(server);

        if let Some(database) = &database {
            let stored: u64 = database.psql("SELECT count(*) FROM orders").parse()?;
            ensure!(
                stored > answered,
                "{answered} orders were answered after the first, but {stored} are stored"
            );
            if is_peer {
                audit_peer(database)?;
            }
        }
        if !is_peer {
            output(command()?.args(["audit", "--database-url", url]))?;
        }
        Ok(sample)
    }
}

/// Places one order. The load never repeats a key or runs out of stock, so those are tried here.
fn check_answers(url: &str) -> Result<()> {
    let client = Client::new();
    let place = |key: &str, quantity: u32| {
        let items = [("sku-2", quantity), ("sku-1", 1)];
        let items = items.map(|(sku, quantity)| json!({"sku": sku, "quantity": quantity}));
        let order = json!({"customer": "c0", "items": items});
        let request = client.post(url).header("idempotency-key", key);
        let reply = request.json(&order).send()?;
        anyhow::Ok((reply.status(), reply.json::<Value>()?))
    };
    let (status, first) = place("first", 2)?;
    ensure!(
        status == StatusCode::CREATED && first["total_cents"] == 3000,
        "an order got {status}: {first}"
    );
    let (status, again) = place("first", 2)?;
    ensure!(
        status.is_success() && again == first,
        "a repeat of {first} got {status}: {again}"
    );
    let (status, short) = place("short", STOCK)?;
    ensure!(
        status == StatusCode::CONFLICT,
        "an order for more than the stock got {status}: {short}"
    );
    Ok(())
}

/// What `orders audit` does for the shop. It is one statement, so that it has one snapshot.
fn audit_peer(database: &Database) -> Result<()> {
    let faults = database.psql(&format!(
        "SELECT 'the stock of ' || sku || ' does not match its orders'
         FROM inventory
         FULL JOIN (SELECT sku, sum(quantity) AS sold FROM order_lines GROUP BY sku) AS sales USING (sku)
         WHERE available + coalesce(sold, 0) IS DISTINCT FROM {STOCK}
         UNION ALL SELECT 'some orders have no priced lines'
         WHERE (SELECT count(*) FROM orders)
            <> (SELECT count(DISTINCT order_id) FROM order_lines WHERE price_cents = 1000)
         UNION ALL SELECT 'orders and events differ in number'
         WHERE (SELECT count(*) FROM orders) <> (SELECT count(*) FROM outbox)"
    ));
    ensure!(faults.is_empty(), "{faults}");
    Ok(())
}

/// Checks the server on which each PostgreSQL run makes and drops a database of its own.
pub(super) fn check_postgres() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a PostgreSQL server")?;
    let sql = "SELECT current_setting('fsync'), current_setting('synchronous_commit')";
    let flags = ["--no-psqlrc", "--tuples-only", "--no-align", "--command"];
    let settings = output(Command::new("psql").args(flags).args([sql, &url]))?;
    ensure!(
        settings.trim() == "on|on",
        "PostgreSQL must have fsync and synchronous_commit on"
    );
    Ok(())
}
