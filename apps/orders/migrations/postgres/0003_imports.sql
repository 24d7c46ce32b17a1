-- A catalogue on its way into `products`. It is merged in many short transactions, so that the shop
-- goes on selling, and it is stored so that any replica can finish the merge.
CREATE TABLE imports (
    id         uuid PRIMARY KEY, -- version 7, so in order of time
    state      text NOT NULL,    -- loading, then either abandoned, or merging and then merged
    set_stock  boolean NOT NULL,
    created    bigint NOT NULL DEFAULT 0,
    updated    bigint NOT NULL DEFAULT 0,
    merged_to  bigint NOT NULL DEFAULT 0, -- the last line that has been merged
    touched_at timestamptz NOT NULL
);

CREATE TABLE import_rows (
    import_id   uuid,
    line        bigint,
    sku         text COLLATE "C" NOT NULL,
    name        text NOT NULL,
    price_cents bigint NOT NULL,
    stock       bigint NOT NULL,
    PRIMARY KEY (import_id, line)
);
