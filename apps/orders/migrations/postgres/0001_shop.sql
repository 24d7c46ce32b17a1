-- Placing an order is the hot path. The tables it writes have no foreign keys or triggers, and
-- `orders audit` checks what those would. Text that is sorted uses "C", which is byte order.

-- One row. It keeps a changed setting from relabelling every stored amount.
CREATE TABLE shop (
    id       integer PRIMARY KEY CHECK (id = 1),
    currency text NOT NULL
);

-- Spare room in each page lets a change of stock stay there and touch no index.
CREATE TABLE products (
    sku           text COLLATE "C" PRIMARY KEY,
    name          text NOT NULL,
    price_cents   bigint NOT NULL,
    opening_stock bigint NOT NULL,
    available     bigint NOT NULL
) WITH (fillfactor = 70);

-- The stock ledger: every change to stock that is not an order.
CREATE TABLE adjustments (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sku     text COLLATE "C" NOT NULL,
    delta   bigint NOT NULL,
    made_at timestamptz NOT NULL,
    caller  text COLLATE "C" NOT NULL,
    key     text COLLATE "C", -- null for an import
    answer  text,             -- the product as first answered, in JSON
    UNIQUE (key, caller)
);
CREATE INDEX adjustments_by_sku ON adjustments (sku, id);

CREATE TABLE order_keys (
    key      text COLLATE "C",
    caller   text COLLATE "C",
    order_id uuid NOT NULL,
    PRIMARY KEY (key, caller)
);

CREATE TABLE orders (
    id          uuid PRIMARY KEY, -- version 7, so in order of time
    placed_at   timestamptz NOT NULL,
    total_cents bigint NOT NULL,
    status      text COLLATE "C" NOT NULL,
    customer    text COLLATE "C" NOT NULL,
    owner       text COLLATE "C", -- the name of the bearer key, if there was one
    items       text NOT NULL,    -- JSON: [{"sku", "quantity", "price_cents"}]
    history     text NOT NULL,    -- every status so far, separated by spaces
    pruned      text NOT NULL DEFAULT '' -- those whose events were delivered and deleted
);
CREATE INDEX orders_by_status ON orders (status, id);
CREATE INDEX orders_by_customer ON orders (customer, id);
CREATE INDEX orders_by_owner ON orders (owner, id) WHERE owner IS NOT NULL;
CREATE INDEX orders_by_owner_and_status ON orders (owner, status, id) WHERE owner IS NOT NULL;

-- The outbox. An event's payload is its order with this status.
CREATE TABLE events (
    order_id    uuid,
    happened_at timestamptz NOT NULL,
    status      text COLLATE "C",
    PRIMARY KEY (order_id, status)
);

-- An event that one destination has yet to accept.
CREATE TABLE deliveries (
    id          uuid PRIMARY KEY,
    order_id    uuid NOT NULL,
    status      text COLLATE "C" NOT NULL,
    destination text COLLATE "C" NOT NULL,
    due_at      timestamptz, -- the next attempt or the end of a lease; null for a dead letter
    attempts    integer NOT NULL DEFAULT 0,
    last_error  text NOT NULL DEFAULT ''
);
CREATE INDEX deliveries_by_order ON deliveries (order_id);
CREATE INDEX deliveries_due ON deliveries (destination, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_dead ON deliveries (id) WHERE due_at IS NULL;

CREATE TABLE payments (
    order_id  uuid PRIMARY KEY,
    method    text NOT NULL,
    state     text NOT NULL, -- charging, charged, declined, refunding, refunded or unresolved
    charge_id text,
    due_at    timestamptz,   -- the next attempt or the end of a lease; null when nothing is owed
    attempts  integer NOT NULL DEFAULT 0
);
CREATE INDEX payments_due ON payments (due_at) WHERE due_at IS NOT NULL;
