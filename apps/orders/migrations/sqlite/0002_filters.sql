-- The PostgreSQL migration explains these indexes.

CREATE INDEX orders_by_status_and_customer ON orders ((status || ' ' || customer), id);
CREATE INDEX orders_by_owner_and_customer ON orders ((owner || ' ' || customer), id)
    WHERE (owner || ' ' || customer) IS NOT NULL;
CREATE INDEX orders_by_owner_and_status_and_customer
    ON orders ((owner || ' ' || status || ' ' || customer), id)
    WHERE (owner || ' ' || status || ' ' || customer) IS NOT NULL;
DROP INDEX orders_by_owner_and_status;
CREATE INDEX orders_by_owner_and_status ON orders ((owner || ' ' || status), id)
    WHERE (owner || ' ' || status) IS NOT NULL;
