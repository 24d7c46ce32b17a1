//! `orders submit`

use std::{
    io::{BufRead, BufReader, Read},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use selvage::{
    fs::File,
    http::{Client, StatusCode},
    service::settings::Loader,
    structured::{Retry, parallel_map},
};
use serde::{Deserialize, Deserializer, de::Error};

use super::{decode, output, progress_bar, run_with};
use crate::{
    domain::{Item, OrderRequest},
    settings::{self, App},
};

/// Above the server's limit on a body, so that the server is the one to apply it.
const MAX_LINE_BYTES: u64 = 2 << 20;
const RETRY: Retry = Retry::new()
    .attempts(8)
    .backoff(Duration::from_millis(200), Duration::from_secs(5));

#[derive(clap::Args)]
pub(super) struct Submit {
    /// One JSON object on each line, with key, customer and items
    file: PathBuf,
    /// The service's address, such as http://127.0.0.1:8080. Put its key in ORDERS_API_KEY
    #[arg(long)]
    url: String,
    /// How many orders to place at once
    #[arg(long, value_name = "N", default_value = "16")]
    concurrency: NonZeroUsize,
}

struct Entry {
    line: u64,
    key: String,
    order: OrderRequest,
}

enum Answer {
    Placed { total_cents: i64 },
    Replayed { total_cents: i64 },
    Pending,
    Refused,
}

impl Submit {
    pub(super) fn run(self, loader: Loader) -> Result<()> {
        settings::check_url("--url", &self.url)?;
        run_with(loader, |app| {
            let entries = (File::open(&self.file).map_err(Into::into))
                .and_then(|file| read(decode(file, None)))
                .with_context(|| format!("no order in {} was sent", self.file.display()))?;

            let (client, bar) = (
                Client::new(),
                progress_bar(entries.len() as u64, "{pos}/{len}")?,
            );
            // A refusal concerns one order. An error stops them all.
            let answers = parallel_map(&entries, self.concurrency.get(), |entry| {
                let complain = |why: &str| {
                    let Entry { line, key, .. } = entry;
                    bar.suspend(|| {
                        output::complain(format_args!("line {line}, key {key:?}: {why}"))
                    });
                };
                let answer = RETRY.run(|| self.send(&client, app, entry, complain))?;
                bar.inc(1);
                answer
            });
            bar.finish_and_clear();
            summarise(&answers.context("stopped early; it is safe to run this again")?)
        })
    }

    /// The outer error is worth retrying. The inner one is not.
    fn send(
        &self,
        client: &Client,
        app: &App,
        entry: &Entry,
        complain: impl Fn(&str),
    ) -> Result<Result<Answer>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Body {
            total_cents: Option<i64>,
            detail: String,
        }

        let url = format!("{}/v1/orders", self.url.trim_end_matches('/'));
        let mut request = client.post(&url).header("idempotency-key", &entry.key);
        if let Some(key) = &app.api_key {
            request = request.header("authorization", format_args!("Bearer {}", key.expose()));
        }
        let reply = (request.json(&entry.order).send()).with_context(|| url.clone())?;
        let (status, body) = (reply.status(), reply.json::<Body>().unwrap_or_default());
        let why = || format!("{status}: {}", body.detail.escape_debug());
        let replayed = reply.header("idempotent-replayed").is_some();
        Ok(Ok(match (status.as_u16(), body.total_cents) {
            (201, Some(total_cents)) if replayed => Answer::Replayed { total_cents },
            (201, Some(total_cents)) => Answer::Placed { total_cents },
            (202, Some(_)) => Answer::Pending,
            (400 | 402 | 409 | 413 | 422, _) => {
                complain(&why());
                Answer::Refused
            }
            (408 | 429 | 500.., _) => bail!("{url} answered {}", why()),
            _ if status == StatusCode::UNAUTHORIZED => {
                return Ok(Err(anyhow!("{url} needs a valid key in ORDERS_API_KEY")));
            }
            _ => return Ok(Err(anyhow!("{url} answered {}", why()))),
        }))
    }
}

/// Reads the whole file first, so that a slip on its last line does not leave it half sent.
fn read(text: impl Read) -> Result<Vec<Entry>> {
    let (mut text, mut bytes, mut entries) = (BufReader::new(text), Vec::new(), Vec::new());
    for line in 1.. {
        bytes.clear();
        let length = (text.by_ref().take(MAX_LINE_BYTES)).read_until(b'\n', &mut bytes)?;
        if length == 0 {
            break;
        }
        ensure!(
            (length as u64) < MAX_LINE_BYTES,
            "line {line}: it is longer than an order can be"
        );
        if !bytes.trim_ascii().is_empty() {
            entries.push(parse(line, bytes.trim_ascii_end())?);
        }
    }
    ensure!(!entries.is_empty(), "the file has no orders");
    Ok(entries)
}

fn parse(line: u64, bytes: &[u8]) -> Result<Entry> {
    #[derive(Deserialize)]
    struct Fields {
        key: Id,
        customer: Id,
        items: Vec<ItemFields>,
        payment_method: Option<String>,
    }

    #[derive(Deserialize)]
    struct ItemFields {
        sku: Id,
        #[serde(deserialize_with = "quantity")]
        quantity: i64,
    }

    /// Exports often write invoice, customer and product numbers without quotes.
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "key, customer and sku must be text or whole numbers"
    )]
    enum Id {
        Text(String),
        Number(u64),
    }

    let text = |id| match id {
        Id::Text(text) => text,
        Id::Number(number) => number.to_string(),
    };
    ensure!(
        bytes.trim_ascii().starts_with(b"{"),
        "line {line}: expected JSON Lines, which has one {{…}} object on each line"
    );
    let fields: Fields = serde_json::from_slice(bytes).map_err(|error| {
        let (message, column) = (error.to_string(), error.column());
        let cause = message.rsplit_once(" at line ").map_or(&*message, |m| m.0);
        let hint = if error.is_eof() {
            "; each order must be on one line"
        } else {
            ""
        };
        anyhow!("line {line}, column {column}: {cause}{hint}")
    })?;
    let key = text(fields.key);
    ensure!(
        (1..=255).contains(&key.len()) && key == key.trim() && !key.contains(char::is_control),
        "line {line}: key must be 1 to 255 bytes, with no control characters or outer spaces"
    );
    let item = |ItemFields { sku, quantity }| Item {
        sku: text(sku),
        quantity,
    };
    let order = OrderRequest {
        customer: text(fields.customer),
        items: fields.items.into_iter().map(item).collect(),
        payment_method: fields.payment_method,
    };
    Ok(Entry { line, key, order })
}

/// Reads `6`, and also `6.0` and `"6"`, which exports write for it.
fn quantity<'de, D: Deserializer<'de>>(json: D) -> Result<i64, D::Error> {
    let value = serde_json::Value::deserialize(json)?;
    let text = value.to_string();
    let digits = text.trim_matches('"');
    (digits.strip_suffix(".0").unwrap_or(digits).parse())
        .map_err(|_| D::Error::custom(format!("quantity must be a whole number, not {text:.40}")))
}

fn summarise(answers: &[Answer]) -> Result<()> {
    let (mut placed, mut replayed, mut pending, mut refused, mut total) = (0, 0, 0, 0, 0_i128);
    for answer in answers {
        let (count, cents) = match *answer {
            Answer::Placed { total_cents } => (&mut placed, total_cents),
            Answer::Replayed { total_cents } => (&mut replayed, total_cents),
            Answer::Pending => (&mut pending, 0),
            Answer::Refused => (&mut refused, 0),
        };
        *count += 1;
        total += i128::from(cents);
    }
    output::say(format_args!(
        "{} orders: {placed} placed, {replayed} already placed, {pending} awaiting payment, \
         {refused} refused; total_cents {total}",
        answers.len()
    ));
    ensure!(refused == 0, "not every order was placed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantity_is_whole_however_it_is_written() {
        let read = |quantity| {
            let line =
                format!(r#"{{"key":1,"customer":2,"items":[{{"sku":3,"quantity":{quantity}}}]}}"#);
            parse(1, line.as_bytes()).map(|entry| entry.order.items)
        };
        for six in ["6", "6.0", "6.00", r#""6""#] {
            assert_eq!(
                read(six).unwrap(),
                [Item {
                    sku: "3".into(),
                    quantity: 6
                }]
            );
        }
        for wrong in ["6.5", "null", r#""6.000""#, r#""n/a""#] {
            assert!(
                read(wrong)
                    .unwrap_err()
                    .to_string()
                    .contains("whole number")
            );
        }
    }
}
