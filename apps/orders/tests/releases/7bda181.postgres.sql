-- A dump of the rows that release 7bda181 stored in the tables of 0001_shop.sql.
CREATE TABLE _sqlx_migrations (version bigint PRIMARY KEY, description text NOT NULL, installed_on timestamptz NOT NULL DEFAULT CURRENT_TIMESTAMP, success boolean NOT NULL, checksum bytea NOT NULL, execution_time bigint NOT NULL);
INSERT INTO public._sqlx_migrations VALUES (1, 'shop', '2026-12-29 21:28:32.063421+00', true, '\x0072fa22ddf912210dc5f2b3374c86eeffaf80e3ea6be16bb3dfaf6676cd6bcef86ff16b60e8c16759566b280c723599', 17770137);
INSERT INTO public.adjustments OVERRIDING SYSTEM VALUE VALUES (1, 'MUG', 5, '2026-12-29 21:28:32.153+00', 'till', 'delivery', '{"sku":"MUG","name":"Mug","price_cents":250,"available":15}');
INSERT INTO public.events VALUES ('01a2c3b4-709e-766e-8d20-0a863307d3a4', '2026-12-29 21:28:32.159+00', 'confirmed');
INSERT INTO public.events VALUES ('01a2c3b4-70a3-76ad-a308-478145251ba2', '2026-12-29 21:28:32.163+00', 'confirmed');
INSERT INTO public.events VALUES ('01a2c3b4-70a5-762f-bded-7ca04f135b75', '2026-12-29 21:28:32.166+00', 'confirmed');
INSERT INTO public.events VALUES ('01a2c3b4-70a3-76ad-a308-478145251ba2', '2026-12-29 21:28:32.17+00', 'cancelled');
INSERT INTO public.order_keys VALUES ('first', 'till', '01a2c3b4-709e-766e-8d20-0a863307d3a4');
INSERT INTO public.order_keys VALUES ('second', 'till', '01a2c3b4-70a3-76ad-a308-478145251ba2');
INSERT INTO public.order_keys VALUES ('third', 'till', '01a2c3b4-70a5-762f-bded-7ca04f135b75');
INSERT INTO public.orders VALUES ('01a2c3b4-709e-766e-8d20-0a863307d3a4', '2026-12-29 21:28:32.159+00', 250, 'confirmed', 'ada', 'till', '[{"sku":"MUG","quantity":1,"price_cents":250}]', 'confirmed', '');
INSERT INTO public.orders VALUES ('01a2c3b4-70a5-762f-bded-7ca04f135b75', '2026-12-29 21:28:32.166+00', 250, 'confirmed', 'zoë', 'till', '[{"sku":"MUG","quantity":1,"price_cents":250}]', 'confirmed', '');
INSERT INTO public.orders VALUES ('01a2c3b4-70a3-76ad-a308-478145251ba2', '2026-12-29 21:28:32.163+00', 250, 'cancelled', 'ada', 'till', '[{"sku":"MUG","quantity":1,"price_cents":250}]', 'confirmed cancelled', '');
INSERT INTO public.products VALUES ('MUG', 'Mug', 250, 10, 13);
INSERT INTO public.shop VALUES (1, 'GBP');
SELECT pg_catalog.setval('public.adjustments_id_seq', 1, true);
