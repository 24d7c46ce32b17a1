-- The PostgreSQL migration explains these tables.

CREATE TABLE imports (
    id         TEXT PRIMARY KEY,
    state      TEXT NOT NULL,
    set_stock  INTEGER NOT NULL,
    created    INTEGER NOT NULL DEFAULT 0,
    updated    INTEGER NOT NULL DEFAULT 0,
    merged_to  INTEGER NOT NULL DEFAULT 0,
    touched_at TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE import_rows (
    import_id   TEXT,
    line        INTEGER,
    sku         TEXT NOT NULL,
    name        TEXT NOT NULL,
    price_cents INTEGER NOT NULL,
    stock       INTEGER NOT NULL,
    PRIMARY KEY (import_id, line)
) STRICT, WITHOUT ROWID;
