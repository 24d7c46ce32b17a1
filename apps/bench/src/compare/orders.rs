//! The orders rows: the real `orders serve` against the axum and sqlx peer.

use std::fmt::Write;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::load::{Server, free_port};
use super::{Contender, Options, Sample, output};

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
        let database = (self != Self::Sqlite)
            .then(|| Database::create(options))
            .transpose()?;
        let sqlite = format!("sqlite://{}", folder.path().join("orders.db").display());
        let url = database.as_ref().map_or(&sqlite, |database| &database.url);
        let program = std::env::current_exe()?.with_file_name("orders");
        let command = || {
            let mut command = contender.command(options, &program);
            command.current_dir(folder.path());
            command
        };

        let port = free_port()?;
        let (server, path) = if contender == Contender::Tokio {
            (
                Server::start(command().args(["orders", &port.to_string(), url]), port)?,
                "/orders",
            )
        } else {
            let mut catalogue = "sku,name,price,stock\n".to_owned();
            (0..SKUS).try_for_each(|sku| {
                writeln!(catalogue, "sku-{sku},Product {sku},10.00,1000000000")
            })?;
            std::fs::write(folder.path().join("catalogue.csv"), catalogue)?;
            output(command().args(["import", "catalogue.csv", "--database-url", url]))?;
            let listen = format!("127.0.0.1:{port}");
            let serve = [
                "serve",
                "--listen",
                &listen,
                "--admin-listen",
                "127.0.0.1:0",
                "--database-url",
                url,
            ];
            (Server::start(command().args(serve), port)?, "/v1/orders")
        };

        let script = folder.path().join("orders.lua");
        let skus = if self == Self::HotSku { 1 } else { SKUS };
        let settings = format!("path, skus = {path:?}, {skus}\n");
        std::fs::write(&script, settings + include_str!("../../peers/orders.lua"))?;
        let (sample, answered) =
            server.load(path, CONNECTIONS, Some(&script), 2, options.seconds)?;
        drop(server);

        if database.is_some() {
            let stored: u64 = psql(url, "SELECT count(*) FROM orders")?.trim().parse()?;
            ensure!(
                stored >= answered,
                "{answered} orders were answered, but {stored} are stored"
            );
        }
        if contender != Contender::Tokio {
            output(command().args(["audit", "--database-url", url]))?;
        }
        Ok(sample)
    }
}

/// An empty database, dropped with this.
struct Database<'a> {
    server: &'a str,
    name: String,
    url: String,
}

impl<'a> Database<'a> {
    fn create(options: &'a Options) -> Result<Self> {
        let server = options
            .database_url
            .as_deref()
            .context("this row needs --database-url")?;
        let durable = psql(
            server,
            "SELECT current_setting('fsync'), current_setting('synchronous_commit')",
        )?;
        ensure!(
            durable.trim() == "on|on",
            "the comparison needs fsync and synchronous_commit on"
        );
        let name = format!("selvage_bench_{}", std::process::id());
        psql(server, &format!("CREATE DATABASE {name}"))?;
        let (address, query) = server.split_at(server.find('?').unwrap_or(server.len()));
        let (host, _) = address
            .rsplit_once('/')
            .filter(|(host, _)| !host.ends_with('/'))
            .unwrap_or((address, ""));
        Ok(Self {
            server,
            url: format!("{host}/{name}{query}"),
            name,
        })
    }
}

impl Drop for Database<'_> {
    fn drop(&mut self) {
        if let Err(error) = psql(
            self.server,
            &format!("DROP DATABASE {} WITH (FORCE)", self.name),
        ) {
            eprintln!("{error:#}");
        }
    }
}

fn psql(url: &str, sql: &str) -> Result<String> {
    output(Command::new("psql").args([
        "--no-psqlrc",
        "--tuples-only",
        "--no-align",
        "--command",
        sql,
        url,
    ]))
}
