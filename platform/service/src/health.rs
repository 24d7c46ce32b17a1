//! Liveness and readiness.
//!
//! Checks run on the service's runtime, where they can borrow its state, and leave their results for
//! the admin port to read. So a probe never waits for a carrier, and probing harder adds no load.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use selvage_runtime::{cancel, time};
use serde::Serialize;

use crate::{
    state::{Phase, State},
    worker::Task,
};

const INTERVAL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(2);
/// A check that has given no result for this long is blocked, and its last one no longer counts.
const STALE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct CheckReport {
    name: String,
    last: Option<(Instant, Result<(), String>)>,
}

impl CheckReport {
    pub(crate) fn new(task: &Task) -> Self {
        Self {
            name: task.name.clone(),
            last: None,
        }
    }

    fn verdict(self) -> (String, Verdict) {
        let error = match self.last {
            None => Some("it has not run yet".to_owned()),
            Some((at, _)) if at.elapsed() > STALE => {
                Some(format!("no result for {} s", at.elapsed().as_secs()))
            }
            Some((_, result)) => result.err(),
        };
        (
            self.name,
            Verdict {
                ok: error.is_none(),
                error,
            },
        )
    }
}

pub(crate) fn poll(state: &State, index: usize, check: &Task) {
    while time::sleep(INTERVAL).is_ok() {
        run(state, index, check);
    }
}

pub(crate) fn run(state: &State, index: usize, check: &Task) {
    let result = cancel::with_timeout(DEADLINE, || cancel::complete(|| check.attempt()))
        .map_err(|error| format!("{error:#}"));
    if cancel::check().is_err() {
        return; // shutdown says nothing about the thing checked
    }
    let before = state.checks.lock()[index]
        .last
        .replace((Instant::now(), result.clone()));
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

#[derive(Serialize)]
pub(crate) struct Liveness {
    /// `live` or `stuck`.
    status: &'static str,
    carriers: usize,
    pinned_carriers: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

impl Liveness {
    pub(crate) fn of(state: &State) -> Self {
        let carriers = state.runtime.stats().carriers;
        // `None` is the least of the options, so this is `Some` only when every carrier is pinned.
        let all_pinned_for = carriers
            .iter()
            .map(|carrier| carrier.pinned_for)
            .min()
            .flatten();
        Self {
            status: if all_pinned_for >= Some(state.stuck_after) {
                "stuck"
            } else {
                "live"
            },
            carriers: carriers.len(),
            pinned_carriers: carriers
                .iter()
                .filter(|carrier| carrier.pinned_for.is_some())
                .count(),
            detail: all_pinned_for.map(|time| {
                format!(
                    "every carrier has been pinned for {} ms; /threads shows by what",
                    time.as_millis()
                )
            }),
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.status == "live"
    }
}

#[derive(Serialize)]
pub(crate) struct Readiness {
    /// `starting`, `ready`, `failing`, `stuck` or `draining`.
    status: &'static str,
    pub(crate) checks: BTreeMap<String, Verdict>,
}

#[derive(Serialize)]
pub(crate) struct Verdict {
    pub(crate) ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Readiness {
    pub(crate) fn of(state: &State) -> Self {
        let phase = state.phase.get();
        let checks: BTreeMap<_, _> = state
            .checks
            .get()
            .into_iter()
            .map(CheckReport::verdict)
            .collect();
        let status = match phase {
            Phase::Starting => "starting",
            Phase::Draining => "draining",
            Phase::Serving if !Liveness::of(state).is_live() => "stuck",
            Phase::Serving if checks.values().all(|check| check.ok) => "ready",
            Phase::Serving => "failing",
        };
        Self { status, checks }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.status == "ready"
    }
}
