//! The orders rows: the real `orders serve` against the axum and sqlx peer.

use std::fmt::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use selvage_testkit::Database;

use super::load::load;
use selvage_bench::process::{Server, output};

use super::{Contender, Options, Sample};

const SKUS: u32 = 1000;
const CONNECTIONS: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shop {
    Postgres,
    /// Every order is for one product.
    HotSku,
    Sqlite,
}

impl Shop {
    pub(super) fn sample(self, contender: Contender, options: &Options) -> Result<Sample> {
        let folder = tempfile::tempdir()?;
        let database = (self != Self::Sqlite).then(Database::new);
        let sqlite = format!("sqlite://{}", folder.path().join("orders.db").display());
        let url = database.as_ref().map_or(sqlite.as_str(), Database::url);
        let command = || {
            let mut command = contender.command(options, "orders")?;
            command.current_dir(folder.path());
            anyhow::Ok(command)
        };
        let start = |arguments: &[&str]| Server::start(command()?, arguments, Stdio::null());

        let (server, path) = if contender == Contender::Tokio {
            (start(&["orders", "{port}", url])?, "/orders")
        } else {
            let mut catalogue = "sku,name,price,stock\n".to_owned();
            for sku in 0..SKUS {
                writeln!(catalogue, "sku-{sku},Product {sku},10.00,1000000000")?;
            }
            std::fs::write(folder.path().join("catalogue.csv"), catalogue)?;
            output(command()?.args(["import", "catalogue.csv", "--database-url", url]))?;
            let (listen, admin) = ("--listen=127.0.0.1:{port}", "--admin-listen=127.0.0.1:0");
            let serve = ["serve", listen, admin, "--database-url", url];
            (start(&serve)?, "/v1/orders")
        };

        let script = folder.path().join("orders.lua");
        let skus = if self == Self::HotSku { 1 } else { SKUS };
        let settings = format!("path, skus = {path:?}, {skus}\n");
        std::fs::write(&script, settings + include_str!("../../peers/orders.lua"))?;
        let (script, seconds) = (Some(&*script), options.seconds);
        let (sample, answered) = load(&server, path, CONNECTIONS, script, 2, seconds)?;
        drop(server);

        if let Some(database) = &database {
            let stored: u64 = database.psql("SELECT count(*) FROM orders").parse()?;
            ensure!(
                stored >= answered,
                "{answered} orders were answered, but {stored} are stored"
            );
        }
        if contender != Contender::Tokio {
            output(command()?.args(["audit", "--database-url", url]))?;
        }
        Ok(sample)
    }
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
