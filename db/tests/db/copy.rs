//! `COPY` in and out.

use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use selvage_db::types::{Date, Decimal, Interval, Json, Timestamp};
use selvage_db::{Pool, Row};
use selvage_runtime::cancel::{Reason, Token};
use selvage_testkit::{Cluster, Pooler};

use crate::support::*;

const IN: &str = "COPY t FROM STDIN";
const OUT: &str = "COPY t TO STDOUT";

/// Calls its closure for each read or write.
struct Each<F>(F);

impl<F: FnMut() -> io::Result<String>> Read for Each<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0()?.as_bytes().read(buffer)
    }
}

impl<F: FnMut() -> io::Result<()>> Write for Each<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn round_trips_in_and_out_of_transactions(pool: &Pool) -> anyhow::Result<()> {
    pool.script(TABLE)?;
    let mut connection = pool.acquire()?;
    assert_eq!(connection.copy_in(IN, io::empty())?, 0);
    assert_eq!(
        connection.copy_rows(IN, (0..200_000).map(|n| (n,)))?,
        200_000
    );
    let mut undone = connection.begin()?;
    assert_eq!(undone.copy_in(IN, "-1\n".as_bytes())?, 1);
    assert_eq!(undone.copy_out(OUT, io::sink())?, 200_001);
    undone.rollback()?;

    connection.script("CREATE TEMP TABLE scratch (n bigint)")?;
    let mut text = Vec::new();
    assert_eq!(connection.copy_out(OUT, &mut text)?, 200_000);
    connection.copy_in("COPY scratch FROM STDIN", &text[..])?;
    let sum: i64 = connection.fetch_one("SELECT sum(n) FROM scratch", ())?;
    assert_eq!(sum, (0..200_000).sum::<i64>());
    Ok(())
}

#[test]
fn rows_go_in_and_come_out_directly_and_through_a_pooler() {
    on_postgres(|pool, _| round_trips_in_and_out_of_transactions(pool));
    let cluster = Cluster::start();
    let pooler = Pooler::start(&cluster, 2);
    run(|| round_trips_in_and_out_of_transactions(&patient().connect(&pooler.url())?));
}

#[test]
fn copied_values_are_those_that_binding_stores() {
    on_postgres(|pool, _| {
        pool.script(
            "CREATE TABLE v (a text, b text[], c bytea, d jsonb, e float8, f timestamptz, g date,
                 h interval, i inet, j numeric, k bool, l bigint)",
        )?;
        let texts = ["", "\\N", "\\.", "a\tb\r\n\\", "\"{NULL},(é)'", "NULL"];
        let instants = [Timestamp::MAX, Timestamp::MIN, Timestamp::UNIX_EPOCH];
        let row = |n: usize| {
            let interval = Interval {
                months: 1 - n as i32,
                days: 3,
                microseconds: 500_000 - 300_000 * n as i64,
            };
            (
                texts[n],
                vec![Some(texts[n]), None],
                texts[n].as_bytes(),
                Json(texts[n]),
                [0.1, f64::INFINITY, -1e-300][n % 3],
                instants[n % 3],
                Date::new(2 - n as i16, 2, 3).unwrap(),
                interval,
                std::net::IpAddr::from([127, 0, 0, n as u8]),
                Decimal::new(-255, 2),
                n > 2,
                None::<i64>,
            )
        };
        let mut connection = pool.acquire()?;
        connection.copy_rows("COPY v FROM STDIN", (0..6).map(row))?;
        for n in 0..6 {
            let sql = "INSERT INTO v VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";
            connection.execute(sql, row(n))?;
        }
        let sql = "SELECT v::text FROM v GROUP BY 1 HAVING count(*) <> 2";
        assert_eq!(connection.fetch_all::<String>(sql, ())?, [""; 0]);
        assert_eq!(connection.fetch_all::<Row>("TABLE v", ())?.len(), 12);
        Ok(())
    });
}

#[test]
fn a_copy_that_fails_loads_nothing_and_leaves_its_connection_usable() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let mut connection = pool.acquire()?;
        // These never end, so the failure must be noticed on the way.
        let bad_row = connection.copy_in(IN, "1\nx\n".as_bytes().chain(io::repeat(b'\n')));
        fails(bad_row, Database, &["\"x\""]);
        let unencodable = connection.copy_rows(IN, (0..).map(|n| (u64::MAX / 2 + n,)));
        fails(unencodable, Encode, &["too large"]);
        let broken = Each(|| Err(io::Error::other("the disk broke")));
        let broken = connection.copy_in(IN, "1\n".as_bytes().chain(broken));
        fails(broken, Io, &["the disk broke"]);
        fails(
            connection.copy_in("COPY absent FROM STDIN", io::empty()),
            Database,
            &["absent"],
        );

        let (token, mut n) = (Token::new(), 0);
        let rows = Each(|| {
            n += 1;
            if n == 100 {
                token.cancel(Reason::Explicit);
            }
            Ok(format!("{n}\n"))
        });
        fails(token.run(|| connection.copy_in(IN, rows)), Cancelled, &[]);
        assert_eq!(
            connection.fetch_one::<i64>("SELECT count(*) FROM t", ())?,
            0
        );
        Ok(())
    });
}

#[test]
fn a_copy_that_cannot_be_finished_ends_its_session_and_has_no_effect() {
    on_postgres(|pool, _| {
        pool.script(TABLE)?;
        let endless = "COPY (SELECT generate_series(1, 1e12)) TO STDOUT";
        times_out(50, || pool.acquire()?.copy_out(endless, io::sink()));
        let full = Each(|| Err(io::Error::other("the disk is full")));
        fails(pool.acquire()?.copy_out(endless, full), Io, &["is full"]);

        let insert = "INSERT INTO t VALUES (1)";
        fails(
            pool.acquire()?.copy_in(insert, io::empty()),
            Unsupported,
            &["FROM STDIN"],
        );
        fails(
            pool.acquire()?.copy_out(IN, io::sink()),
            Unsupported,
            &["TO STDOUT"],
        );

        let mut connection = pool.acquire()?;
        let panics = "1\n".as_bytes().chain(Each(|| panic!("no more")));
        assert!(catch_unwind(AssertUnwindSafe(|| connection.copy_in(IN, panics))).is_err());
        fails(connection.execute("SELECT 1", ()), Disconnected, &["panic"]);
        drop(connection);
        assert!(numbers(pool)?.is_empty());
        Ok(())
    });
    on_sqlite(|pool, _| {
        fails(
            pool.acquire()?.copy_in(IN, io::empty()),
            Unsupported,
            &["PostgreSQL"],
        );
        Ok(())
    });
}
