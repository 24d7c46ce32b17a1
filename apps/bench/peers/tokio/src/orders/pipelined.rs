//! With tokio-postgres: an order is one statement, and requests share connections by pipelining.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::error::DbError;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, NoTls, Statement};

use super::{Failure, Line, NewOrder, Order, POOL_SIZE, check};

const SCHEMA: &str = concat!(
    include_str!("../../../go/orders.sql"),
    include_str!("pipelined.sql")
);
const PLACE: &str = "SELECT placed, prices FROM place($1, $2, $3, $4)";
const FIND: &str = "SELECT id, prices_cents FROM orders
    WHERE idempotency_key = $1 AND customer = $2 AND skus = $3 AND quantities = $4";

/// With a second statement waiting, a connection is never idle. More would wait behind slow ones.
const DEPTH: usize = 2;

struct Pool {
    connections: Vec<Connection>,
    room: Semaphore,
}

struct Connection {
    client: Client,
    place: Statement,
    find: Statement,
    in_flight: AtomicUsize,
}

pub async fn routes(url: &str) -> crate::Result<Router> {
    let mut config: Config = url.parse()?;
    // Otherwise PostgreSQL plans a statement that takes arrays again for every order.
    config.options("-c plan_cache_mode=force_generic_plan -c enable_seqscan=off");
    let mut connections = Vec::new();
    for _ in 0..POOL_SIZE {
        let (client, connection) = config.connect(NoTls).await?;
        tokio::spawn(connection);
        if connections.is_empty() {
            client.batch_execute(SCHEMA).await?;
        }
        connections.push(Connection {
            place: client.prepare(PLACE).await?,
            find: client.prepare(FIND).await?,
            client,
            in_flight: AtomicUsize::new(0),
        });
    }
    let room = Semaphore::new(DEPTH * connections.len());
    let routes = Router::new().route("/orders", post(place));
    Ok(routes.with_state(Arc::new(Pool { connections, room })))
}

/// A place in one connection's pipeline.
struct Turn<'a> {
    connection: &'a Connection,
    _room: SemaphorePermit<'a>,
}

impl Pool {
    async fn turn(&self) -> Turn<'_> {
        let _room = self.room.acquire().await.expect("it is never closed");
        let load = |each: &&Connection| each.in_flight.load(Relaxed);
        let connection = self
            .connections
            .iter()
            .min_by_key(load)
            .expect("there are some");
        connection.in_flight.fetch_add(1, Relaxed);
        Turn { connection, _room }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.connection.in_flight.fetch_sub(1, Relaxed);
    }
}

async fn place(
    State(pool): State<Arc<Pool>>,
    headers: HeaderMap,
    Json(NewOrder {
        customer,
        mut items,
    }): Json<NewOrder>,
) -> Result<(StatusCode, Json<Order>), Failure> {
    let key = check(&headers, &mut items)?;
    let (mut skus, mut quantities) = (Vec::new(), Vec::new());
    for same in items.chunk_by(|a, b| a.sku == b.sku) {
        skus.push(same[0].sku.clone());
        quantities.push(
            same.iter()
                .map(|item| i64::from(item.quantity))
                .sum::<i64>(),
        );
    }

    let turn = pool.turn().await;
    let Connection {
        client,
        place,
        find,
        ..
    } = turn.connection;
    let arguments: [&(dyn ToSql + Sync); 4] = [&key, &customer, &skus, &quantities];
    let invalid = |reason| Failure::new(StatusCode::UNPROCESSABLE_ENTITY, reason);
    let (status, row) = match client.query_one(place, &arguments).await {
        Ok(row) => (StatusCode::CREATED, row),
        Err(error) => match error.as_db_error().and_then(DbError::constraint) {
            Some("orders_idempotency_key_key") => {
                let first = client
                    .query_opt(find, &arguments)
                    .await
                    .map_err(Failure::database)?;
                (
                    StatusCode::OK,
                    first.ok_or(invalid("the key was used for another order"))?,
                )
            }
            Some("orders_prices_cents_check") => return Err(invalid("unknown SKU")),
            Some("inventory_available_check") => {
                return Err(Failure::new(StatusCode::CONFLICT, "out of stock"));
            }
            _ => return Err(Failure::database(error)),
        },
    };

    let prices: Vec<i64> = row.get(1);
    let lines = skus.into_iter().zip(quantities).zip(prices);
    let lines = lines.map(|((sku, quantity), price_cents)| Line {
        sku,
        quantity,
        price_cents,
    });
    Ok((
        status,
        Json(Order::new(row.get(0), customer, lines.collect())),
    ))
}
