-- tokio-postgres ends a transaction after each statement, so the order's statements go in a function.
-- Stock comes last, to hold its locks briefly, and is taken in the order of `wanted`.
CREATE OR REPLACE FUNCTION place(
    key text, buyer text, wanted text[], counts bigint[], OUT placed bigint, OUT prices bigint[]
) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO orders (idempotency_key, customer, skus, quantities, prices_cents)
    VALUES (key, buyer, wanted, counts, ARRAY(
        SELECT (SELECT price_cents FROM inventory WHERE sku = one) FROM unnest(wanted) AS one))
    RETURNING id, prices_cents INTO placed, prices;
    INSERT INTO outbox (order_id, topic) VALUES (placed, 'order.placed');
    FOR line IN 1 .. cardinality(wanted) LOOP
        UPDATE inventory SET available = available - counts[line] WHERE sku = wanted[line];
    END LOOP;
END $$;
