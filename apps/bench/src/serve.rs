//! The servers that every peer has: two HTTP routes, and an echo.

use std::time::Duration;

use selvage::http::{self, Json, Router};
use selvage::net::TcpListener;
use selvage::{scope, time};

use crate::workloads::echo_server;

#[derive(serde::Serialize)]
struct Sum {
    sum: u64,
}

pub(crate) fn serve(port: u16) -> anyhow::Result<()> {
    let router = Router::new()
        .get("/plaintext", |_| Ok("Hello, World!"))
        .get("/fanout", |_| fanout());
    selvage::run(|| Ok(http::serve(format!("127.0.0.1:{port}"), &router)?))
}

pub(crate) fn echo(port: u16) -> anyhow::Result<()> {
    selvage::run(|| echo_server(&TcpListener::bind(format!("127.0.0.1:{port}"))?, u64::MAX))
}

fn fanout() -> anyhow::Result<Json<Sum>> {
    scope(|scope| {
        let children = [1, 2, 3].map(|value| {
            scope.fork(move || {
                time::sleep(Duration::from_millis(10))?;
                Ok(value)
            })
        });
        let joined = scope.join()?;
        let sum = children.map(|child| joined.take(child)).iter().sum();
        Ok(Json(Sum { sum }))
    })
}
