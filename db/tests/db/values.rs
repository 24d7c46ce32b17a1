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
    timestamps_sort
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
        unreadable::<Timestamp>(pool, "SELECT 'infinity'::timestamptz", &[]);
        Ok(())
    });
}
