-- The tables of the peers that place an order in one round trip. A constraint that fails undoes the
-- whole order, so the server need not look at one statement's result before it sends the next.

-- Spare room in each page lets a change of stock stay there and touch no index.
CREATE TABLE IF NOT EXISTS inventory (
    sku         text COLLATE "C" PRIMARY KEY,
    available   bigint NOT NULL CHECK (available >= 0),
    price_cents bigint NOT NULL
) WITH (fillfactor = 70);

-- The lines are three arrays, so that an order of any size is one row. An unknown SKU has no price.
CREATE TABLE IF NOT EXISTS orders (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    idempotency_key text COLLATE "C" NOT NULL UNIQUE,
    customer        text NOT NULL,
    skus            text[] NOT NULL,
    quantities      bigint[] NOT NULL,
    prices_cents    bigint[] NOT NULL CHECK (array_position(prices_cents, NULL) IS NULL)
);

CREATE TABLE IF NOT EXISTS outbox (
    order_id bigint,
    topic    text COLLATE "C",
    PRIMARY KEY (order_id, topic)
);

-- For checking the results. The sqlx peer has a table of this name.
CREATE OR REPLACE VIEW order_lines AS
SELECT id AS order_id, line.*
FROM orders, unnest(skus, quantities, prices_cents) AS line (sku, quantity, price_cents);

INSERT INTO inventory (sku, available, price_cents)
SELECT 'sku-' || n, 1000000000, 1000 FROM generate_series(0, 999) AS n
ON CONFLICT (sku) DO NOTHING;
ANALYZE inventory;
