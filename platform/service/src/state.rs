//! What the service's runtime, the admin port and the drain share.
//!
//! The admin port must read all of this while every carrier is stuck. So each lock here is
//! held only to copy a value, never across a park or a call into the application.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use selvage_http::Server;
use selvage_runtime::{lowlevel::lock, runtime::Handle};
use serde::Serialize;

use crate::{
    check::CheckReport,
    metrics::{Metrics, PoolUsage, Routes},
    settings::Settings,
    worker::WorkerReport,
};

pub(crate) type PoolProbe = Arc<dyn Fn() -> PoolUsage + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    Starting,
    Serving,
    Draining,
}

pub(crate) struct State {
    pub(crate) name: String,
    pub(crate) started: Instant,
    pub(crate) started_at: SystemTime,
    pub(crate) stuck_after: Duration,
    pub(crate) runtime: Handle,
    pub(crate) server: Server,
    pub(crate) routes: Routes,
    pub(crate) metrics: Metrics,
    pub(crate) phase: Mutex<Phase>,
    pub(crate) pools: Mutex<Vec<(String, PoolProbe)>>,
    pub(crate) checks: Mutex<Vec<CheckReport>>,
    pub(crate) workers: Mutex<Vec<WorkerReport>>,
}

impl State {
    pub(crate) fn new<A>(settings: &Settings<A>, runtime: Handle, server: Server) -> Self {
        let stuck_after = settings.runtime.stuck_after;
        Self {
            name: settings.name.clone(),
            started: Instant::now(),
            started_at: SystemTime::now(),
            stuck_after: stuck_after.unwrap_or(Duration::from_secs(2)),
            runtime,
            server,
            routes: Routes::new(),
            metrics: Metrics::new(),
            phase: Mutex::new(Phase::Starting),
            pools: Mutex::default(),
            checks: Mutex::default(),
            workers: Mutex::default(),
        }
    }

    pub(crate) fn pool_usage(&self) -> Vec<(String, PoolUsage)> {
        let pools = lock(&self.pools).clone();
        let usage = |(name, probe): (String, PoolProbe)| (name, probe());
        pools.into_iter().map(usage).collect()
    }
}
