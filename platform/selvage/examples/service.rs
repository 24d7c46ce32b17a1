//! A whole service: settings, logs, metrics, probes, a console and a clean stop. Try `--help`.

use selvage::http::Router;
use selvage::service::{self, Loader};

#[derive(serde::Deserialize)]
struct App {
    greeting: Option<String>, // from hello.toml, HELLO_GREETING or --greeting
}

fn main() -> anyhow::Result<()> {
    let args = std::env::args().skip(1);
    let settings = Loader::new("hello").args(args).load::<App>()?;
    let greeting = settings.app.greeting.as_deref().unwrap_or("Hello");
    service::run(&settings, |service| {
        service.serve(Router::new().get("/hello/{name}", |request| {
            Ok(format!(
                "{greeting}, {}!\n",
                request.param::<String>("name")?
            ))
        }))
    })
}
