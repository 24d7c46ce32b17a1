//! The service's own settings. `selvage::service` adds the addresses, limits, logs and TLS.

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use anyhow::{Result, ensure};
use selvage::{
    db::Pool,
    service::settings::{Secret, duration},
};
use serde::Deserialize;

use crate::domain::{Currency, Role};

#[derive(Deserialize)]
#[serde(default)]
pub(crate) struct App {
    pub(crate) database_url: Secret,
    pub(crate) pool_size: NonZeroUsize,
    /// How long a request may wait for a connection before it is answered with 503.
    #[serde(deserialize_with = "duration")]
    pub(crate) pool_wait: Duration,
    /// How many may wait for a connection. Any more are answered with 503 at once.
    pub(crate) pool_queue: usize,
    /// Prepared statements kept on each connection.
    pub(crate) statement_cache: usize,
    pub(crate) currency: Currency,
    /// The bearer key that `orders submit` sends.
    pub(crate) api_key: Option<Secret>,
    pub(crate) keys: BTreeMap<String, Key>,
    pub(crate) approvals: BTreeMap<String, Approval>,
    pub(crate) payments: Payments,
    pub(crate) webhooks: BTreeMap<String, Webhook>,
    pub(crate) outbox: Outbox,
}

#[derive(Deserialize)]
pub(crate) struct Key {
    pub(crate) secret: Secret,
    pub(crate) role: Role,
}

#[derive(Deserialize)]
#[serde(default)]
pub(crate) struct Approval {
    pub(crate) url: String,
    pub(crate) concurrency: NonZeroUsize,
    #[serde(deserialize_with = "duration")]
    pub(crate) timeout: Duration,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub(crate) struct Payments {
    /// Payments are off without it.
    pub(crate) stripe_key: Option<Secret>,
    pub(crate) stripe_url: String,
    pub(crate) concurrency: NonZeroUsize,
    #[serde(deserialize_with = "duration")]
    pub(crate) timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) backoff: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) expire_after: Duration,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub(crate) struct Webhook {
    pub(crate) url: String,
    pub(crate) secret: Secret,
    pub(crate) concurrency: NonZeroUsize,
    pub(crate) attempts: NonZeroU32,
    #[serde(deserialize_with = "duration")]
    pub(crate) timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub(crate) backoff: Duration,
}

#[derive(Deserialize)]
#[serde(default)]
pub(crate) struct Outbox {
    /// How long a delivered event is kept.
    #[serde(deserialize_with = "duration")]
    pub(crate) retention: Duration,
}

impl Default for App {
    fn default() -> Self {
        Self {
            database_url: "sqlite://orders.db".into(),
            pool_size: const { NonZeroUsize::new(16).unwrap() },
            pool_wait: Duration::from_secs(5),
            pool_queue: 2000,
            statement_cache: 256,
            currency: Currency::default(),
            api_key: None,
            keys: BTreeMap::new(),
            approvals: BTreeMap::new(),
            payments: Payments::default(),
            webhooks: BTreeMap::new(),
            outbox: Outbox::default(),
        }
    }
}

impl Default for Approval {
    fn default() -> Self {
        Self {
            url: String::new(),
            concurrency: const { NonZeroUsize::new(100).unwrap() },
            timeout: Duration::from_secs(5),
        }
    }
}

impl Default for Payments {
    fn default() -> Self {
        Self {
            stripe_key: None,
            stripe_url: "https://api.stripe.com".into(),
            concurrency: const { NonZeroUsize::new(100).unwrap() },
            timeout: Duration::from_secs(10),
            backoff: Duration::from_secs(1),
            expire_after: Duration::from_mins(15),
        }
    }
}

impl Default for Webhook {
    fn default() -> Self {
        Self {
            url: String::new(),
            secret: Secret::default(),
            concurrency: const { NonZeroUsize::new(20).unwrap() },
            attempts: const { NonZeroU32::new(20).unwrap() },
            timeout: Duration::from_secs(15),
            backoff: Duration::from_secs(5),
        }
    }
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            retention: Duration::from_hours(7 * 24),
        }
    }
}

impl App {
    /// Connects, runs `work`, and closes the pool whatever came of it. Closing is what leaves a
    /// SQLite database whole in its one file.
    pub(crate) fn with_pool<T>(&self, work: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
        let pool = Pool::builder()
            .max_size(self.pool_size.get())
            .acquire_timeout(self.pool_wait)
            .max_waiters(self.pool_queue)
            .statement_cache(self.statement_cache)
            .connect(self.database_url.expose())?;
        let result = work(&pool);
        pool.close();
        result
    }
}

/// Catches a missing or mistyped address at start-up, not at the first order.
pub(crate) fn check_url(setting: &str, url: &str) -> Result<()> {
    let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"));
    ensure!(
        rest.is_some_and(|rest| !rest.is_empty() && !rest.contains(char::is_whitespace)),
        "{setting} must be an address that starts with http:// or https://"
    );
    Ok(())
}
