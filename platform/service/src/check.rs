//! Readiness checks.
//!
//! Checks run on the service's runtime, where they can borrow its state, and leave their results for
//! the admin port to read. So a probe never waits for a carrier, and probing harder adds no load.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use selvage_runtime::{cancel, lowlevel::lock, time};

use crate::worker::Task;

const INTERVAL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(2);
/// A check that has given no result for this long is blocked, and its last one no longer counts.
const STALE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct CheckReport {
    pub(crate) name: String,
    last: Option<(Instant, Result<(), String>)>,
}

impl CheckReport {
    pub(crate) fn new(task: &Task) -> Self {
        Self {
            name: task.name.clone(),
            last: None,
        }
    }

    /// Why the check does not pass, if it does not.
    pub(crate) fn error(&self) -> Option<String> {
        match &self.last {
            None => Some("it has not run yet".to_owned()),
            Some((at, _)) if at.elapsed() > STALE => {
                Some(format!("no result for {} s", at.elapsed().as_secs()))
            }
            Some((_, result)) => result.clone().err(),
        }
    }
}

pub(crate) fn poll(reports: &Mutex<Vec<CheckReport>>, index: usize, check: &Task) {
    while time::sleep(INTERVAL).is_ok() {
        run(reports, index, check);
    }
}

pub(crate) fn run(reports: &Mutex<Vec<CheckReport>>, index: usize, check: &Task) {
    let result = cancel::with_timeout(DEADLINE, || cancel::complete(|| check.attempt()))
        .map_err(|error| format!("{error:#}"));
    if cancel::check().is_err() {
        return; // shutdown says nothing about the thing checked
    }
    let latest = (Instant::now(), result.clone());
    let before = lock(reports)[index].last.replace(latest);
    match (before.is_none_or(|(_, result)| result.is_ok()), result) {
        (true, Err(error)) => {
            tracing::warn!(target: "selvage::health", check = check.name, error, "check failed")
        }
        (false, Ok(())) => {
            tracing::info!(target: "selvage::health", check = check.name, "check passed")
        }
        _ => {}
    }
}
