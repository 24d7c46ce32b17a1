-- The PostgreSQL migration explains these tables. SQLite compares text by bytes already.

CREATE TABLE shop (
    id       INTEGER PRIMARY KEY CHECK (id = 1),
    currency TEXT NOT NULL
) STRICT;

CREATE TABLE products (
    sku           TEXT PRIMARY KEY,
    name          TEXT NOT NULL,
    price_cents   INTEGER NOT NULL,
    opening_stock INTEGER NOT NULL,
    available     INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE adjustments (
    id      INTEGER PRIMARY KEY,
    sku     TEXT NOT NULL,
    delta   INTEGER NOT NULL,
    made_at TEXT NOT NULL,
    caller  TEXT NOT NULL,
    key     TEXT,
    answer  TEXT,
    UNIQUE (key, caller)
) STRICT;
CREATE INDEX adjustments_by_sku ON adjustments (sku, id);

CREATE TABLE order_keys (
    key      TEXT,
    caller   TEXT,
    order_id TEXT NOT NULL,
    PRIMARY KEY (key, caller)
) STRICT, WITHOUT ROWID;

CREATE TABLE orders (
    id          TEXT PRIMARY KEY,
    placed_at   TEXT NOT NULL,
    total_cents INTEGER NOT NULL,
    status      TEXT NOT NULL,
    customer    TEXT NOT NULL,
    owner       TEXT,
    items       TEXT NOT NULL,
    history     TEXT NOT NULL,
    pruned      TEXT NOT NULL DEFAULT ''
) STRICT;
CREATE INDEX orders_by_status ON orders (status, id);
CREATE INDEX orders_by_customer ON orders (customer, id);
CREATE INDEX orders_by_owner ON orders (owner, id) WHERE owner IS NOT NULL;
CREATE INDEX orders_by_owner_and_status ON orders (owner, status, id) WHERE owner IS NOT NULL;

CREATE TABLE events (
    order_id    TEXT,
    status      TEXT,
    happened_at TEXT NOT NULL,
    PRIMARY KEY (order_id, status)
) STRICT, WITHOUT ROWID;

CREATE TABLE deliveries (
    id          TEXT PRIMARY KEY,
    order_id    TEXT NOT NULL,
    status      TEXT NOT NULL,
    destination TEXT NOT NULL,
    due_at      TEXT,
    attempts    INTEGER NOT NULL DEFAULT 0,
    last_error  TEXT NOT NULL DEFAULT ''
) STRICT;
CREATE INDEX deliveries_by_order ON deliveries (order_id);
CREATE INDEX deliveries_due ON deliveries (destination, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_dead ON deliveries (id) WHERE due_at IS NULL;

CREATE TABLE payments (
    order_id  TEXT PRIMARY KEY,
    method    TEXT NOT NULL,
    state     TEXT NOT NULL,
    charge_id TEXT,
    due_at    TEXT,
    attempts  INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;
CREATE INDEX payments_due ON payments (due_at) WHERE due_at IS NOT NULL;
