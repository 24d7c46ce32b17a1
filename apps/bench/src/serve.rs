//! The two routes that every peer serves.

use std::time::Duration;

use selvage::http::{self, Json, Router};
use selvage::{scope, time};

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
