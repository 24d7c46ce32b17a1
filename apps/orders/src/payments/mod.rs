//! Charging for orders, exactly once, through a provider that may be slow, down or silent.
//!
//! A charge is always sent under a key derived from its order. So whoever does not know the
//! outcome, whether a request or a worker on any replica, finds out by sending it again.

mod stripe;

use std::time::Duration;

use anyhow::{Context, Result};
use selvage::{cancel, http::Client, structured::Bulkhead};

use crate::{
    domain::{Currency, Order, after, ago},
    jobs, settings,
    store::{Outcome, Owed, Payment, Store},
};

/// How long the write that follows a provider's answer may take, even in a cancelled request.
const TIME_TO_RECORD: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_mins(5);

/// A payment provider. An `Err` means that the outcome is unknown, and the call is repeated.
trait Provider: Send + Sync {
    /// Takes the order's total, at most once for each `key`.
    fn charge(&self, key: &str, order: &Order, method: &str) -> Result<Outcome>;

    /// Gives a whole charge back, at most once.
    fn refund(&self, key: &str, charge_id: &str) -> Result<()>;

    /// How long the provider is sure to remember a key.
    fn key_lifetime(&self) -> Duration;
}

pub(crate) struct Payments {
    provider: Box<dyn Provider>,
    bulkhead: Bulkhead,
    settings: settings::Payments,
}

impl Payments {
    /// `None` if no provider is configured.
    pub(crate) fn new(
        settings: &settings::Payments,
        currency: Currency,
        client: &Client,
    ) -> Result<Option<Self>> {
        let Some(key) = &settings.stripe_key else {
            return Ok(None);
        };
        let stripe = stripe::Stripe::new(&settings.stripe_url, key, currency, client)?;
        Ok(Some(Self {
            provider: Box::new(stripe),
            bulkhead: Bulkhead::new("payments", settings.concurrency.get()),
            settings: settings.clone(),
        }))
    }

    /// How long one attempt has a payment to itself.
    pub(crate) fn lease(&self) -> Duration {
        self.settings.timeout.saturating_mul(2)
    }

    /// Makes the first attempt. If that settles nothing, the order stays pending for `recover`.
    pub(crate) fn collect(&self, store: &Store, order: Order, method: &str) -> Order {
        self.charge(store, &order, method).unwrap_or_else(|error| {
            // Failing to postpone only leaves the lease to run out.
            let _ = self.retry_later(store, order.id, 1, &error);
            order
        })
    }

    /// A worker: repeats charges until their outcome is known, and makes refunds.
    pub(crate) fn recover(&self, store: &Store) -> Result<()> {
        jobs::run(
            "payments",
            self.settings.concurrency,
            self.settings.timeout,
            |room| store.claim_payments(room, after(self.lease())),
            |payment| {
                self.settle(store, &payment).or_else(|error| {
                    self.retry_later(store, payment.order_id, payment.attempts, &error)
                })
            },
        )
    }

    fn settle(&self, store: &Store, payment: &Payment) -> Result<()> {
        let id = payment.order_id;
        match &payment.owed {
            Owed::Charge { method } => {
                let order = store.order(id)?.context("a payment has no order")?;
                if order.placed_at < ago(self.provider.key_lifetime()) {
                    // Under a key that the provider has forgotten, a repeat could charge again.
                    tracing::error!(order = %id, "payment unresolved: look it up at the provider");
                    return store.record_unresolved(id);
                }
                self.charge(store, &order, method).map(drop)
            }
            Owed::Refund { charge_id } => {
                self.call(|provider| provider.refund(&format!("order-{id}-refund"), charge_id))?;
                cancel::shield(TIME_TO_RECORD, || store.record_refund(id))
            }
        }
    }

    fn charge(&self, store: &Store, order: &Order, method: &str) -> Result<Order> {
        let key = format!("order-{}-charge", order.id);
        let outcome = self.call(|provider| provider.charge(&key, order, method))?;
        // Money has moved: write that down even if the buyer has hung up or the service is stopping.
        cancel::shield(TIME_TO_RECORD, || store.record_charge(order.id, &outcome))
    }

    fn call<T>(&self, call: impl FnOnce(&dyn Provider) -> Result<T>) -> Result<T> {
        cancel::with_timeout(self.settings.timeout, || {
            self.bulkhead.run(|| call(&*self.provider))
        })
    }

    fn retry_later(
        &self,
        store: &Store,
        order: uuid::Uuid,
        attempt: u32,
        error: &anyhow::Error,
    ) -> Result<()> {
        tracing::warn!(%order, attempt, "payment outcome unknown: {error:#}");
        let wait = jobs::backoff(self.settings.backoff, attempt, LONGEST_BACKOFF);
        store.postpone_payment(order, after(wait))
    }
}
