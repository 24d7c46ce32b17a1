//! Every supported type, stored and read back on both engines.

use std::fmt::Debug;

use anyhow::Result;
use selvage_db::types::{Decode, Encode, *};
use selvage_db::{Engine, ErrorKind, Pool};

use crate::support::*;

on_both_engines!(
    round_trips,
    mismatches_name_the_column_and_both_types,
    decimals_are_exact_or_refused,
    timestamps_sort,
    derived_types_round_trip,
    lengths_and_addresses_round_trip,
    the_ends_of_time_round_trip
);

trait Stored: for<'a> Encode<'a, Db> + for<'a> Decode<'a, Db> + Type<Db> + PartialEq + Debug {}

impl<T: for<'a> Encode<'a, Db> + for<'a> Decode<'a, Db> + Type<Db> + PartialEq + Debug> Stored
    for T
{
}

/// Stores each value and a null in a column of the engine's type.
fn check<T: Stored>(pool: &Pool, postgres: &str, sqlite: &str, values: &[T]) -> Result<()> {
    let column = by_engine(
        pool,
        format!("(v {postgres})"),
        format!("(v {sqlite}) STRICT"),
    );
    pool.script(&format!("DROP TABLE IF EXISTS v; CREATE TABLE v {column}"))?;
    for value in values.iter().map(Some).chain([None]) {
        let stored: Option<T> =
            pool.fetch_one("INSERT INTO v VALUES ($1) RETURNING v", (value,))?;
        assert_eq!(stored.as_ref(), value, "{column}");
    }
    Ok(())
}

fn parsed<T: std::str::FromStr<Err: Debug>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// Checks values that SQLite stores as text.
fn check_parsed<T>(pool: &Pool, postgres: &str, texts: &[&str]) -> Result<()>
where
    T: Stored + std::str::FromStr<Err: Debug>,
{
    check(pool, postgres, "TEXT", &parsed::<T>(texts))
}

fn round_trips(pool: &Pool, _: &str) -> Result<()> {
    check(pool, "bool", "INTEGER", &[true, false])?;
    check(pool, "int2", "INTEGER", &[i16::MIN, i16::MAX])?;
    check(pool, "int4", "INTEGER", &[i32::MIN, i32::MAX])?;
    check(pool, "int8", "INTEGER", &[i64::MIN, i64::MAX])?;
    check(pool, "int8", "INTEGER", &[0, u32::MAX])?;
    check(pool, "numeric", "INTEGER", &[i64::MIN, 0, 10_000, i64::MAX])?;
    let singles = [0.1_f32, f32::MAX, f32::NEG_INFINITY];
    check(pool, "float4", "REAL", &singles)?;
    let doubles = [0.1, 2.0, f64::MIN_POSITIVE, f64::INFINITY];
    check(pool, "float8", "REAL", &doubles)?;
    check_parsed::<String>(pool, "text", &["", "né 🧵", "0012"])?;
    check_parsed::<String>(pool, "varchar(9)", &["tea"])?;
    check(pool, "bytea", "BLOB", &[vec![], vec![0_u8, 255]])?;
    let uuids = [Uuid::nil(), Uuid::from_u128(0x0123_4567_89ab_cdef << 40)];
    check(pool, "uuid", "TEXT", &uuids)?;
    let instants = [
        "1969-12-31T23:59:59.999999Z",
        "2026-02-28T12:00:00Z",
        "0001-01-01T00:00:00Z",
    ];
    check_parsed::<Timestamp>(pool, "timestamptz", &instants)?;
    check_parsed::<DateTime>(pool, "timestamp", &["1999-12-31T23:59:59.5"])?;
    check_parsed::<Date>(pool, "date", &["2024-02-29", "1066-10-14"])?;
    check_parsed::<Time>(pool, "time", &["00:00", "23:59:59.999999"])?;
    let largest = "79228162514264337593543950335";
    check_parsed::<Decimal>(pool, "numeric", &["0", "-2.55", "0.0000000001", largest])?;
    for json in ["json", "jsonb"] {
        check_parsed::<JsonValue>(pool, json, &[r#"{"a": [1, null, "é"]}"#, "null", "7"])?;
        check(pool, json, "TEXT", &[Json(vec![(1, true)])])?;
        check(pool, json, "TEXT", &[String::from("[1]")])?;
    }
    let now: Timestamp = pool.fetch_one("SELECT CURRENT_TIMESTAMP", ())?;
    assert!(Timestamp::now().duration_since(now).unsigned_abs() < PATIENT);
    Ok(())
}

#[track_caller]
fn unreadable<T: selvage_db::Record + Debug>(pool: &Pool, sql: &str, words: &[&str]) {
    fails(pool.fetch_one::<T>(sql, ()), ErrorKind::Decode, words);
}

fn mismatches_name_the_column_and_both_types(pool: &Pool, _: &str) -> Result<()> {
    let (sql, text) = (
        "SELECT 1 AS id, 'tea' AS sku",
        by_engine(pool, "text", "TEXT"),
    );
    unreadable::<(i64, i64)>(pool, sql, &["\"sku\"", text, "i64"]);
    unreadable::<i16>(pool, "SELECT 70000 AS big", &["big", "i16", "range"]);
    unreadable::<u64>(pool, "SELECT -1 AS low", &["low", "u64"]);
    unreadable::<i64>(pool, "SELECT 1.5 AS part", &["part"]);
    unreadable::<String>(pool, "SELECT NULL AS gap", &["gap", "Option"]);
    unreadable::<f32>(pool, "SELECT CAST(1e300 AS DOUBLE PRECISION)", &["range"]);
    Ok(())
}

fn decimals_are_exact_or_refused(pool: &Pool, _: &str) -> Result<()> {
    let ty = by_engine(pool, "numeric", "TEXT");
    let read =
        |text: &str| pool.fetch_one::<Decimal>(&format!("SELECT CAST('{text}' AS {ty})"), ());
    for too_fine in [
        "0.12345678901234567890123456789",
        "0.00000000000000000000000000001",
        "1234567890123456789012345.678901",
        "1e-40",
    ] {
        fails(read(too_fine), ErrorKind::Decode, &["28 digits"]);
    }
    assert_eq!(read("1.50")?.to_string(), "1.50");
    assert_eq!(read("1.5e3")?, Decimal::from(1500));
    assert_eq!(read(&format!("20.{:0<40}", ""))?, Decimal::from(20));

    let mut random = fastrand::Rng::with_seed(12);
    for _ in 0..200 {
        let digits = random.i128(-(1 << 95)..1 << 95) >> random.u32(..96);
        let number = Decimal::from_i128_with_scale(digits, random.u32(..=28));
        assert_eq!(read(&number.to_string())?.to_string(), number.to_string());
    }
    if pool.engine() == Engine::Postgres {
        unreadable::<i64>(pool, "SELECT 1.0000000000000000000000000000000001", &[]);
        assert_eq!(pool.fetch_one::<f64>("SELECT 1.5e-40", ())?, 1.5e-40);
    }
    Ok(())
}

fn timestamps_sort(pool: &Pool, _: &str) -> Result<()> {
    let ty = by_engine(pool, "timestamptz", "TEXT");
    pool.script(&format!("CREATE TABLE t (at {ty})"))?;
    let sorted = parsed::<Timestamp>(&["2026-01-01T00:00:00Z", "2026-01-01T00:00:00.5Z"]);
    pool.execute("INSERT INTO t VALUES ($1), ($2)", (sorted[1], sorted[0]))?;
    let stored: Vec<Timestamp> = pool.fetch_all("SELECT at FROM t ORDER BY at", ())?;
    assert_eq!(stored, sorted);
    Ok(())
}

#[track_caller]
fn unbindable<'q>(pool: &Pool, ty: &str, value: impl Encode<'q, Db>, words: &[&str]) {
    let sql = format!("SELECT 1, $1::{ty}");
    fails(pool.execute(&sql, (value,)), ErrorKind::Encode, words);
}

#[test]
fn postgres_has_arrays_enums_and_domains() {
    crate::support::on_postgres(|pool, _| {
        pool.script(
            "CREATE TYPE mood AS ENUM ('calm', 'keen'); CREATE DOMAIN units AS int4 CHECK (VALUE >= 0)",
        )?;
        check(pool, "int4[]", "", &[vec![], vec![Some(1_i64), None]])?;
        check(pool, "text[]", "", &[parsed::<String>(&["a,\"b\"", ""])])?;
        check(pool, "bytea[]", "", &[vec![vec![1_u8], vec![]]])?;
        check(pool, "uuid[]", "", &[vec![Uuid::max()]])?;
        check(pool, "jsonb[]", "", &[vec![Json(1), Json(2)]])?;
        check(pool, "mood", "", &[String::from("keen")])?;
        check(pool, "mood[]", "", &[vec![String::from("calm")]])?;
        check(pool, "units", "", &[7])?;
        check(pool, "units[]", "", &[vec![7, 8]])?;
        assert!(pool.fetch_one::<bool>("SELECT 'b' = ANY($1)", (["a", "b"],))?);
        let interval: String = pool.fetch_one("SELECT $1::interval::text", ("90 min",))?;
        assert_eq!(interval, "01:30:00");

        unbindable(pool, "int4", "7", &["$1", "string", "int4"]);
        unbindable(pool, "int2", 70_000, &["int2", "range"]);
        unbindable(pool, "int8[]", ["x"], &["int8[]"]);
        unbindable(pool, "text", "a\0", &["NUL"]);
        unreadable::<Vec<i32>>(pool, "SELECT ARRAY[[1], [2]]", &["dimension"]);
        unreadable::<Vec<i32>>(pool, "SELECT ARRAY['a']", &["text[]"]);
        for beyond in ["'NaN'", "9e28", "1e32", "1e36", "1e40"] {
            unreadable::<Decimal>(pool, &format!("SELECT {beyond}::numeric"), &[]);
        }
        Ok(())
    });
}

#[derive(SqlType, Debug, PartialEq)]
#[sql(crate = "selvage_db", rename_all = "UPPERCASE")]
enum Currency {
    Gbp,
    #[sql(rename = "euro")]
    Eur,
}

#[derive(SqlType, Debug, PartialEq)]
#[sql(crate = "selvage_db")]
struct Cents(i64);

#[derive(SqlType, Debug, PartialEq)]
#[sql(crate = "selvage_db")]
struct Price {
    amount: Cents,
    r#in: Currency,
    notes: Option<Vec<String>>,
}

fn derived_types_round_trip(pool: &Pool, _: &str) -> Result<()> {
    check(pool, "text", "TEXT", &[Currency::Gbp, Currency::Eur])?;
    check(pool, "int8", "INTEGER", &[Cents(7)])?;
    unreadable::<(Currency,)>(pool, "SELECT 'USD'", &["\"USD\"", "\"GBP\", \"euro\""]);
    let price = |notes: Option<&str>| Price {
        amount: Cents(255),
        r#in: Currency::Eur,
        notes: notes.map(|note| vec![note.into()]),
    };
    if pool.engine() == Engine::Sqlite {
        fails(
            pool.execute("SELECT $1", (price(None),)),
            ErrorKind::Encode,
            &["composite"],
        );
        return Ok(());
    }
    pool.script(
        r#"CREATE TYPE currency AS ENUM ('GBP', 'euro');
           CREATE TYPE price AS (notes text[], "in" currency, amount int4);
           CREATE TYPE other AS (notes text[], "in" currency, amount text);
           CREATE TYPE renamed AS (notes text[], "in" currency, cents int4)"#,
    )?;
    check(pool, "currency", "", &[Currency::Gbp])?;
    check(pool, "price", "", &[price(None), price(Some("a,\"b\""))])?;
    check(pool, "price[]", "", &[vec![price(None), price(Some(""))]])?;
    let copied = (pool.acquire()?).copy_rows("COPY v FROM STDIN", [(vec![price(None)],)]);
    fails(copied, ErrorKind::Encode, &["by name"]);
    unbindable(pool, "renamed", price(None), &["\"cents\""]);
    unreadable::<(Price,)>(
        pool,
        "SELECT (NULL, 'GBP', '1')::other",
        &["\"amount\"", "text"],
    );
    Ok(())
}

fn lengths_and_addresses_round_trip(pool: &Pool, _: &str) -> Result<()> {
    let interval = |months, days, microseconds| Interval {
        months,
        days,
        microseconds,
    };
    let intervals = [interval(14, -3, -1), interval(0, 0, i64::MAX - 1)];
    check(pool, "interval", "TEXT", &intervals)?;
    check(pool, "interval", "TEXT", &[ms(0), ms(90_000_001)])?;
    check(
        pool,
        "interval",
        "TEXT",
        &[jiff::SignedDuration::from_micros(-5)],
    )?;
    check_parsed::<std::net::IpAddr>(pool, "inet", &["127.0.0.1", "::1"])?;
    check_parsed::<IpNet>(pool, "inet", &["10.1.2.3/8", "::1/128"])?;
    check_parsed::<IpNet>(pool, "cidr", &["10.0.0.0/8"])?;

    let cast = |text, ty| {
        by_engine(
            pool,
            format!("SELECT '{text}'::{ty}"),
            format!("SELECT '{text}'"),
        )
    };
    unreadable::<std::time::Duration>(pool, &cast("P1M0DT0.000000S", "interval"), &["months"]);
    unreadable::<std::net::IpAddr>(pool, &cast("10.0.0.0/8", "inet"), &["prefix"]);
    let json = serde_json::to_string(&(Uuid::nil(), Decimal::ONE, Timestamp::UNIX_EPOCH))?;
    assert!(json.ends_with(r#"0000","1","1970-01-01T00:00:00Z"]"#));
    Ok(())
}

fn the_ends_of_time_round_trip(pool: &Pool, _: &str) -> Result<()> {
    check(
        pool,
        "timestamptz",
        "TEXT",
        &[Timestamp::MIN, Timestamp::MAX],
    )?;
    check(pool, "date", "TEXT", &[Date::MIN, Date::MAX])?;
    check_parsed::<DateTime>(pool, "timestamp", &["9999-12-31T23:59:59.999999"])?;
    if pool.engine() == Engine::Postgres {
        check(pool, "timestamp", "", &[DateTime::MIN, DateTime::MAX])?;
        let sql = "SELECT 'infinity'::timestamptz, '9999-12-31Z'::timestamptz, 'infinity'::date, \
                   $1::timestamptz::text";
        let ends = (
            Timestamp::MAX,
            Timestamp::MAX,
            Date::MAX,
            "infinity".to_owned(),
        );
        assert_eq!(
            pool.fetch_one::<(_, _, _, _)>(sql, (Timestamp::MAX,))?,
            ends
        );
        unreadable::<Timestamp>(pool, "SELECT '10001-01-01'::timestamptz", &["9999"]);
    }
    Ok(())
}

#[cfg(all(feature = "chrono", feature = "time"))]
mod other_crates {
    use super::*;

    on_both_engines!(agree_with_jiff);

    fn agree_with_jiff(pool: &Pool, _: &str) -> Result<()> {
        use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};
        let instants = ["1969-12-31T23:59:59.999999Z", "9999-12-31T00:00:00Z"];
        check_parsed::<chrono::DateTime<Utc>>(pool, "timestamptz", &instants)?;
        check_parsed::<NaiveDateTime>(pool, "timestamp", &["1999-12-31T23:59:59.5"])?;
        check_parsed::<NaiveDate>(pool, "date", &["2024-02-29"])?;
        check_parsed::<NaiveTime>(pool, "time", &["23:59:59.999999"])?;
        check(pool, "interval", "TEXT", &[TimeDelta::milliseconds(-1500)])?;

        let at = time::OffsetDateTime::from_unix_timestamp_nanos(-1_500_000_000)?;
        let elsewhere = at.to_offset(time::UtcOffset::from_hms(5, 30, 0)?);
        check(pool, "timestamptz", "TEXT", &[at, elsewhere])?;
        check(pool, "timestamp", "TEXT", &[at.date().with_time(at.time())])?;
        check(pool, "date", "TEXT", &[at.date()])?;
        check(pool, "time", "TEXT", &[at.time()])?;
        check(
            pool,
            "interval",
            "TEXT",
            &[time::Duration::milliseconds(-1500)],
        )?;

        let sql = by_engine(pool, "SELECT $1::timestamptz, $1", "SELECT $1, $1");
        let (ours, chronos): (Timestamp, chrono::DateTime<Utc>) =
            pool.fetch_one(sql, (elsewhere,))?;
        assert_eq!(
            [ours.as_millisecond(), chronos.timestamp_millis()],
            [-1500; 2]
        );
        Ok(())
    }
}

#[test]
fn sqlite_reads_the_times_that_its_own_functions_write() {
    crate::support::on_sqlite(|pool, _| {
        let at = "'2026-02-28 12:30:05.250'";
        for (sql, expected) in [
            (format!("datetime({at})"), "12:30:05"),
            (format!("datetime({at}, 'subsec')"), "12:30:05.25"),
            (
                format!("strftime('%Y-%m-%dT%H:%M:%fZ', {at})"),
                "12:30:05.25",
            ),
            (format!("strftime('%Y-%m-%d %H:%M', {at})"), "12:30:00"),
            (format!("date({at})"), "00:00:00"),
            (format!("unixepoch({at})"), "12:30:05"),
            (format!("unixepoch({at}, 'subsec')"), "12:30:05.25"),
            (format!("julianday({at})"), "12:30:05.25"),
            (format!("CAST(julianday({at}) AS INTEGER)"), "12:00:00"),
        ] {
            let sql = format!("SELECT {sql}, {sql}, {sql}");
            let (instant, civil, date): (Timestamp, DateTime, Date) = pool.fetch_one(&sql, ())?;
            let read = [
                instant.to_string(),
                format!("{civil}Z"),
                format!("{date}T{expected}Z"),
            ];
            assert_eq!(
                read,
                [&format!("2026-02-28T{expected}Z"); 3].map(String::clone),
                "{sql}"
            );
        }
        let time: Time = pool.fetch_one(&format!("SELECT time({at})"), ())?;
        assert_eq!(time.to_string(), "12:30:05");
        unreadable::<Timestamp>(pool, "SELECT 1772281805250", &["9999"]);
        Ok(())
    });
}

#[test]
fn a_statement_can_have_as_many_parameters_as_the_protocol_counts() {
    crate::support::on_postgres(|pool, _| {
        let count = |n: i32| {
            let (mut arguments, mut list) = (selvage_db::Arguments::new(), Vec::new());
            (1..=n).for_each(|n| list.push(format!("${}::int", arguments.push(n).len())));
            let sql = format!("SELECT cardinality(ARRAY[{}])", list.join(","));
            pool.fetch_one::<i32>(&sql, arguments)
        };
        assert_eq!(count(65_535)?, 65_535);
        fails(count(65_536), ErrorKind::Encode, &["65,535"]);
        Ok(())
    });
}
