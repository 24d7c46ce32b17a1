//! What the service's runtime, the admin port and the drain share.
//!
//! The admin port must read all of this while every carrier is stuck. So each lock here is an OS
//! mutex that is held only to copy a value, never across a park or a call into the application.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use selvage_http::Server;
use selvage_runtime::runtime::Handle;
use serde::Serialize;

use crate::{
    health::CheckReport,
    metrics::{Metrics, PoolUsage, Routes},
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
    pub(crate) phase: Shared<Phase>,
    pub(crate) pools: Shared<Vec<(String, PoolProbe)>>,
    pub(crate) checks: Shared<Vec<CheckReport>>,
    pub(crate) workers: Shared<Vec<WorkerReport>>,
}

impl State {
    pub(crate) fn new(name: &str, stuck_after: Duration, runtime: Handle, server: Server) -> Self {
        Self {
            name: name.to_owned(),
            started: Instant::now(),
            started_at: SystemTime::now(),
            stuck_after,
            runtime,
            server,
            routes: Routes::new(),
            metrics: Metrics::new(),
            phase: Shared::new(Phase::Starting),
            pools: Shared::default(),
            checks: Shared::default(),
            workers: Shared::default(),
        }
    }

    pub(crate) fn pool_usage(&self) -> Vec<(String, PoolUsage)> {
        self.pools
            .get()
            .into_iter()
            .map(|(name, probe)| (name, probe()))
            .collect()
    }
}

/// A mutex that ignores poisoning: no update here can be left half done.
#[derive(Debug, Default)]
pub(crate) struct Shared<T>(Mutex<T>);

impl<T> Shared<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get(&self) -> T
    where
        T: Clone,
    {
        self.lock().clone()
    }
}
