//! The answers of `/livez` and `/readyz`.

use std::collections::BTreeMap;

use selvage_runtime::lowlevel::lock;
use serde::Serialize;

use crate::{
    check::CheckReport,
    state::{Phase, State},
};

#[derive(Serialize)]
pub(super) struct Liveness {
    /// `live` or `stuck`.
    status: &'static str,
    carriers: usize,
    pinned_carriers: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

impl Liveness {
    pub(super) fn of(state: &State) -> Self {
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

    pub(super) fn is_live(&self) -> bool {
        self.status == "live"
    }
}

#[derive(Serialize)]
pub(super) struct Readiness {
    /// `starting`, `ready`, `failing`, `stuck` or `draining`.
    status: &'static str,
    pub(super) checks: BTreeMap<String, Verdict>,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    pub(super) ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Readiness {
    pub(super) fn of(state: &State) -> Self {
        let phase = *lock(&state.phase);
        let verdict = |check: &CheckReport| {
            let error = check.error();
            let ok = error.is_none();
            (check.name.clone(), Verdict { ok, error })
        };
        let checks: BTreeMap<_, _> = lock(&state.checks).iter().map(verdict).collect();
        let status = match phase {
            Phase::Starting => "starting",
            Phase::Draining => "draining",
            Phase::Serving if !Liveness::of(state).is_live() => "stuck",
            Phase::Serving if checks.values().all(|check| check.ok) => "ready",
            Phase::Serving => "failing",
        };
        Self { status, checks }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.status == "ready"
    }
}
