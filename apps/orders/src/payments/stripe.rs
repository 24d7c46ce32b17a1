//! Card payments through Stripe's PaymentIntents API.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use selvage::{
    http::{Client, Reply, RequestBuilder},
    service::settings::Secret,
};
use serde::Deserialize;

use super::Provider;
use crate::{
    domain::{Currency, Order},
    settings,
    store::Outcome,
};

pub(super) struct Stripe {
    url: String,
    key: Secret,
    /// Stripe's units in one of our minor units.
    scale: i128,
    client: Client,
}

/// A PaymentIntent or a Refund.
#[derive(Deserialize)]
struct Object {
    id: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    r#type: String,
    code: Option<String>,
}

impl Stripe {
    pub(super) fn new(
        url: &str,
        key: &Secret,
        currency: Currency,
        client: &Client,
    ) -> Result<Self> {
        settings::check_url("payments.stripe_url", url)?;
        ensure!(!key.expose().is_empty(), "payments.stripe_key is empty");
        // The currencies in which Stripe's decimal places differ from ISO 4217's.
        let scale = match currency.code() {
            "ISK" | "UGX" => 100,
            "MGA" => bail!("Stripe cannot charge the fractions of MGA that prices may have"),
            _ => 1,
        };
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            key: key.clone(),
            scale,
            client: client.clone(),
        })
    }

    /// A repeated key replays the first answer, so this asks how things stand now.
    fn latest(&self, kind: &str, id: &str) -> Result<Object> {
        let request = self.client.get(format!("{}/v1/{kind}/{id}", self.url));
        Ok(self.send(request)?.error_for_status()?.json()?)
    }

    fn post(&self, path: &str, key: &str, form: &[(&str, &str)]) -> Result<Reply> {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        let request = (self.client.post(format!("{}{path}", self.url)))
            .header("idempotency-key", key)
            .header("content-type", "application/x-www-form-urlencoded");
        self.send(request.body(form))
    }

    fn send(&self, request: RequestBuilder<'_>) -> Result<Reply> {
        let bearer = format_args!("Bearer {}", self.key.expose());
        Ok(request.header("authorization", bearer).send()?)
    }
}

impl Provider for Stripe {
    fn charge(&self, key: &str, order: &Order, method: &str) -> Result<Outcome> {
        let amount = i128::from(order.total_cents) * self.scale;
        let form = [
            ("amount", &*amount.to_string()),
            ("currency", &order.currency.code().to_ascii_lowercase()),
            ("payment_method", method),
            ("payment_method_types[]", "card"),
            ("confirm", "true"),
            ("metadata[order_id]", &order.id.to_string()),
        ];
        let reply = self.post("/v1/payment_intents", key, &form)?;
        if !reply.status().is_success() {
            // A bad card, amount or payment method is final. A wrong secret key, a rate limit, a
            // clash on the idempotency key or a 5xx says nothing about an earlier attempt.
            let refused = matches!(reply.status().as_u16(), 400 | 402 | 404)
                && failure(&reply).is_some_and(|f| f.r#type != "idempotency_error");
            ensure!(refused, unexpected(&reply));
            tracing::info!(order = %order.id, "payment declined: {}", unexpected(&reply));
            return Ok(Outcome::Declined);
        }

        let mut intent: Object = reply.json()?;
        if intent.status == "processing" {
            intent = self.latest("payment_intents", &intent.id)?;
        }
        match intent.status.as_str() {
            "succeeded" => Ok(Outcome::Charged(intent.id)),
            // 3-D Secure needs the intent's client secret, which nobody is given.
            "requires_action" | "requires_payment_method" | "canceled" => Ok(Outcome::Declined),
            status => bail!("the payment is {status}"),
        }
    }

    fn refund(&self, key: &str, charge_id: &str) -> Result<()> {
        let reply = self.post("/v1/refunds", key, &[("payment_intent", charge_id)])?;
        if !reply.status().is_success() {
            let code = failure(&reply).and_then(|failure| failure.code);
            let done = code.as_deref() == Some("charge_already_refunded");
            ensure!(done, unexpected(&reply));
            return Ok(());
        }
        let mut refund: Object = reply.json()?;
        if refund.status == "pending" {
            refund = self.latest("refunds", &refund.id)?;
        }
        let Object { id, status } = refund;
        ensure!(status == "succeeded", "refund {id} is {status}");
        Ok(())
    }

    /// Stripe keeps a key for at least 24 hours.
    fn key_lifetime(&self) -> Duration {
        Duration::from_hours(23)
    }
}

/// `None` if the body is not Stripe's, as when a proxy answers.
fn failure(reply: &Reply) -> Option<Failure> {
    #[derive(Deserialize)]
    struct Body {
        error: Failure,
    }
    reply.json::<Body>().ok().map(|body| body.error)
}

/// Leaves out Stripe's message, which can quote part of the secret key.
fn unexpected(reply: &Reply) -> anyhow::Error {
    let Failure { r#type, code } = failure(reply).unwrap_or_default();
    let cause = code.unwrap_or(r#type);
    anyhow!("Stripe answered {} {cause}", reply.status().as_u16())
}
