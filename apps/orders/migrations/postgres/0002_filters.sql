-- Each combination of a list's filters gets an index on their values joined into one key. With
-- separate columns, the planner may take an index on just one of them and read every order that
-- has that value. Only the last part, the customer, can contain a space.

CREATE INDEX orders_by_status_and_customer ON orders ((status || ' ' || customer), id);
CREATE INDEX orders_by_owner_and_customer ON orders ((owner || ' ' || customer), id)
    WHERE (owner || ' ' || customer) IS NOT NULL;
CREATE INDEX orders_by_owner_and_status_and_customer
    ON orders ((owner || ' ' || status || ' ' || customer), id)
    WHERE (owner || ' ' || status || ' ' || customer) IS NOT NULL;
CREATE INDEX replacement ON orders ((owner || ' ' || status), id)
    WHERE (owner || ' ' || status) IS NOT NULL;
-- Last, because dropping holds up readers as well as writers.
DROP INDEX orders_by_owner_and_status;
ALTER INDEX replacement RENAME TO orders_by_owner_and_status;
