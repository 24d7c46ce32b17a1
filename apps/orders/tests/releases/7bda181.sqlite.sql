-- A dump of the rows that release 7bda181 stored in the tables of 0001_shop.sql.
CREATE TABLE _sqlx_migrations (version BIGINT PRIMARY KEY, description TEXT NOT NULL, installed_on TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, success BOOLEAN NOT NULL, checksum BLOB NOT NULL, execution_time BIGINT NOT NULL);
INSERT INTO _sqlx_migrations VALUES(1,'shop','2026-12-29 21:28:30',1,X'469537cd7abcc9fef657b9a372c7e953b187df83b6b1b48dfc2ba09674ec11eebf0d0b28c0702035692dec6b8505aaf1',4766960);
INSERT INTO shop VALUES(1,'GBP');
INSERT INTO products VALUES('MUG','Mug',250,10,13);
INSERT INTO adjustments VALUES(1,'MUG',5,'2026-12-29T21:28:30.683000Z','till','delivery','{"sku":"MUG","name":"Mug","price_cents":250,"available":15}');
INSERT INTO order_keys VALUES('first','till','01a2c3b4-6adf-72e6-b7e1-4a33d1601665');
INSERT INTO order_keys VALUES('second','till','01a2c3b4-6ae4-7702-aa8b-b23c9f10f3d6');
INSERT INTO order_keys VALUES('third','till','01a2c3b4-6ae8-76f1-aa2b-bbc489805ea1');
INSERT INTO orders VALUES('01a2c3b4-6adf-72e6-b7e1-4a33d1601665','2026-12-29T21:28:30.688000Z',250,'confirmed','ada','till','[{"sku":"MUG","quantity":1,"price_cents":250}]','confirmed','');
INSERT INTO orders VALUES('01a2c3b4-6ae4-7702-aa8b-b23c9f10f3d6','2026-12-29T21:28:30.692000Z',250,'cancelled','ada','till','[{"sku":"MUG","quantity":1,"price_cents":250}]','confirmed cancelled','');
INSERT INTO orders VALUES('01a2c3b4-6ae8-76f1-aa2b-bbc489805ea1','2026-12-29T21:28:30.697000Z',250,'confirmed','zoë','till','[{"sku":"MUG","quantity":1,"price_cents":250}]','confirmed','');
INSERT INTO events VALUES('01a2c3b4-6adf-72e6-b7e1-4a33d1601665','confirmed','2026-12-29T21:28:30.688000Z');
INSERT INTO events VALUES('01a2c3b4-6ae4-7702-aa8b-b23c9f10f3d6','cancelled','2026-12-29T21:28:30.701000Z');
INSERT INTO events VALUES('01a2c3b4-6ae4-7702-aa8b-b23c9f10f3d6','confirmed','2026-12-29T21:28:30.692000Z');
INSERT INTO events VALUES('01a2c3b4-6ae8-76f1-aa2b-bbc489805ea1','confirmed','2026-12-29T21:28:30.697000Z');
