//! Request context: scoped values and a `tracing` span reach every fork and offloaded call of a
//! request, with no parameter passed, while other requests interleave on the same carriers.

use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::structured::parallel_map;
use selvage::{ScopedValue, scope, time};

static REQUEST_ID: ScopedValue<u64> = ScopedValue::new();
static CALLER: ScopedValue<str> = ScopedValue::new();

fn check_fraud() -> Result<()> {
    time::sleep(Duration::from_millis(10))?;
    tracing::info!("{} looks honest", CALLER.get());
    Ok(())
}

/// Computation belongs on the offload pool, which sees the bindings too.
fn render_receipt() -> Result<String> {
    Ok(selvage::offload(|| {
        format!("receipt {} for {}", REQUEST_ID.get(), CALLER.get())
    })?)
}

fn write_audit_log() -> Result<()> {
    ensure!(CALLER.with(|caller| caller == "system"), "not allowed");
    tracing::info!("audited request {}", REQUEST_ID.get());
    Ok(())
}

fn place_order() -> Result<String> {
    scope(|scope| {
        scope.fork(check_fraud);
        scope.fork(|| CALLER.bind_ref("system", write_audit_log)); // its siblings keep the caller
        let receipt = scope.fork(render_receipt);
        Ok(scope.join()?.take(receipt))
    })
}

fn handle(id: u64, caller: &str) -> Result<String> {
    let _span = tracing::info_span!("request", id).entered();
    REQUEST_ID
        .to(id)
        .and(CALLER.to_ref(caller))
        .run(place_order)
}

fn main() -> Result<()> {
    tracing_subscriber::fmt().without_time().init();
    let requests = [(1, "ada"), (2, "grace"), (3, "edsger")];
    let receipts = selvage::run(|| parallel_map(requests, 3, |(id, caller)| handle(id, caller)))?;
    println!("{}", receipts.join("\n"));
    Ok(())
}
