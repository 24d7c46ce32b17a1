//! `orders audit`

use anyhow::{Context, Result, ensure};

use super::output::say;
use crate::{settings::App, store};

pub(super) fn run(app: &App) -> Result<()> {
    let report = app.with_pool(|pool| {
        store::audit(pool, say).context("cannot read the shop; is this the right database?")
    })?;
    for id in &report.unresolved {
        say(format_args!(
            "warning: order {id}: its charge is unresolved; look it up at the provider"
        ));
    }
    for id in &report.refunding {
        say(format_args!(
            "warning: order {id}: its refund has not gone through yet"
        ));
    }
    ensure!(report.faults == 0, "audit failed: {} found", report.faults);
    say(format_args!(
        "audit passed: {} products, {} units available, {} orders, sold_cents {}",
        report.products, report.units_available, report.orders, report.sold_cents
    ));
    Ok(())
}
