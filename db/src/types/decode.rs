//! Column values to Rust values.

use std::net::IpAddr;
use std::str::{self, FromStr};

use fallible_iterator::FallibleIterator;
use postgres_protocol::types as wire;
use postgres_types::{FromSql, Kind, Type as Pg};
use serde::Deserialize;
use sqlx_core::from_row::FromRow;

use super::*;
use crate::Row;
use crate::driver::Class::{Blob, Integer, Real, Text};
use crate::driver::SqlType::{Postgres, Sqlite};

pub(super) type Decoded<T> = Result<T, BoxDynError>;

/// Says which SQL types a Rust type reads, and names the usual one.
macro_rules! reads {
    ($($ty:ty),+: $usual:ident, $accepted:pat) => {$(
        impl Type<Db> for $ty {
            fn type_info() -> TypeInfo {
                TypeInfo::postgres(&Pg::$usual)
            }

            fn compatible(ty: &TypeInfo) -> bool {
                matches!(&ty.0, $accepted)
            }
        }
    )+};
}
pub(super) use reads;

/// Decodes a type, and lets it stand for a row of one column.
macro_rules! decode {
    ($($ty:ty),+ => |$value:ident| $body:expr) => {$(
        impl<'r> Decode<'r, Db> for $ty {
            fn decode($value: ValueRef<'r>) -> Decoded<Self> {
                $body
            }
        }

        impl<'r> FromRow<'r, Row> for $ty {
            fn from_row(row: &'r Row) -> sqlx_core::Result<Self> {
                row.only()
            }
        }
    )+};
}
pub(super) use decode;

reads!(bool: BOOL, Postgres(Pg::BOOL) | Sqlite(Integer));
decode!(bool => |value| match value.parts()? {
    (Postgres(_), raw) => wire::bool_from_sql(raw),
    (Sqlite(_), raw) => Ok(wire::int8_from_sql(raw)? != 0),
});

reads!(i16, i32, i64, u16, u32, u64, usize: INT8,
    Postgres(Pg::INT2 | Pg::INT4 | Pg::INT8 | Pg::OID | Pg::NUMERIC) | Sqlite(Integer));
decode!(i64 => |value| integer(value));
decode!(i16, i32, u16, u32, u64, usize => |value| numeric::in_range(integer(value)?));

fn integer(value: ValueRef) -> Decoded<i64> {
    match value.parts()? {
        (Postgres(Pg::INT4), raw) => wire::int4_from_sql(raw).map(i64::from),
        (Postgres(Pg::INT2), raw) => wire::int2_from_sql(raw).map(i64::from),
        (Postgres(Pg::OID), raw) => wire::oid_from_sql(raw).map(i64::from),
        (Postgres(Pg::NUMERIC), raw) => {
            let number = numeric::exact(&numeric::text(raw)?)?;
            let whole = i64::try_from(number).ok().filter(|_| number.is_integer());
            whole.ok_or_else(|| format!("{number} is not a 64-bit integer").into())
        }
        (_, raw) => wire::int8_from_sql(raw),
    }
}

reads!(f32, f64: FLOAT8, Postgres(Pg::FLOAT4 | Pg::FLOAT8 | Pg::NUMERIC) | Sqlite(Real | Integer));
decode!(f64 => |value| match value.parts()? {
    (Postgres(Pg::FLOAT4), raw) => wire::float4_from_sql(raw).map(f64::from),
    (Postgres(Pg::NUMERIC), raw) => {
        let text = numeric::text(raw)?;
        match text.parse::<f64>()? {
            number if number.is_infinite() && !text.ends_with("Infinity") => {
                Err("it is out of range".into())
            }
            number => Ok(number),
        }
    }
    (Sqlite(Integer), raw) => Ok(wire::int8_from_sql(raw)? as f64),
    (_, raw) => wire::float8_from_sql(raw),
});
decode!(f32 => |value| numeric::narrow(<f64 as Decode<Db>>::decode(value)?));

impl Type<Db> for str {
    fn type_info() -> TypeInfo {
        TypeInfo::postgres(&Pg::TEXT)
    }

    fn compatible(ty: &TypeInfo) -> bool {
        match &ty.0 {
            Postgres(Pg::JSON | Pg::JSONB) => true,
            Postgres(ty) => <&str as FromSql>::accepts(ty) || matches!(ty.kind(), Kind::Enum(_)),
            Sqlite(class) => *class == Text,
        }
    }
}

impl Type<Db> for String {
    fn type_info() -> TypeInfo {
        <str as Type<Db>>::type_info()
    }

    fn compatible(ty: &TypeInfo) -> bool {
        <str as Type<Db>>::compatible(ty)
    }
}

decode!(&'r str => |value| text(value));
decode!(String => |value| text(value).map(String::from));

pub(super) fn text(value: ValueRef<'_>) -> Decoded<&str> {
    match value.parts()? {
        (Postgres(Pg::JSONB), [1, document @ ..]) => Ok(str::from_utf8(document)?),
        (Postgres(Pg::JSONB), _) => Err("unknown jsonb version".into()),
        (Postgres(ty), raw) => FromSql::from_sql(ty, raw),
        (Sqlite(_), raw) => Ok(str::from_utf8(raw)?),
    }
}

reads!([u8], Vec<u8>: BYTEA, Postgres(Pg::BYTEA) | Sqlite(Blob));
decode!(&'r [u8] => |value| Ok(value.parts()?.1));
decode!(Vec<u8> => |value| Ok(value.parts()?.1.to_vec()));

/// A value that PostgreSQL has a type for and SQLite stores as text.
pub(super) fn native_or_parsed<'r, T>(value: ValueRef<'r>) -> Decoded<T>
where
    T: FromSql<'r> + FromStr<Err: Into<BoxDynError>>,
{
    match value.parts()? {
        (Postgres(ty), raw) => T::from_sql(ty, raw),
        (Sqlite(_), _) => text(value)?.parse().map_err(Into::into),
    }
}

reads!(IpAddr, IpNet: INET, Postgres(Pg::INET | Pg::CIDR) | Sqlite(Text));
decode!(IpNet => |value| match value.parts()? {
    (Postgres(_), raw) => {
        let network = wire::inet_from_sql(raw)?;
        Ok(IpNet::new(network.addr(), network.netmask())?)
    }
    (Sqlite(_), _) => {
        let text = text(value)?;
        text.parse::<IpAddr>().map(IpNet::from).or_else(|_| Ok(text.parse()?))
    }
});
decode!(IpAddr => |value| match <IpNet as Decode<Db>>::decode(value)? {
    network if network.prefix_len() == network.max_prefix_len() => Ok(network.addr()),
    network => Err(format!("{network} has a prefix; read it as an IpNet").into()),
});

reads!(Uuid: UUID, Postgres(Pg::UUID) | Sqlite(Text | Blob));
decode!(Uuid => |value| match value.parts()? {
    (Sqlite(Blob), raw) => Ok(Uuid::from_slice(raw)?),
    _ => native_or_parsed(value),
});

reads!(Decimal: NUMERIC,
    Postgres(Pg::NUMERIC | Pg::INT2 | Pg::INT4 | Pg::INT8) | Sqlite(Text | Integer | Real));
decode!(Decimal => |value| match value.parts()? {
    (Postgres(Pg::NUMERIC), raw) => numeric::exact(&numeric::text(raw)?),
    (Sqlite(Text), _) => numeric::exact(text(value)?),
    (Sqlite(Real), raw) => numeric::exact(&wire::float8_from_sql(raw)?.to_string()),
    _ => integer(value).map(Decimal::from),
});

impl<T> Type<Db> for Json<T> {
    fn type_info() -> TypeInfo {
        TypeInfo::postgres(&Pg::JSONB)
    }

    fn compatible(ty: &TypeInfo) -> bool {
        matches!(
            ty.0,
            Postgres(Pg::JSON | Pg::JSONB | Pg::TEXT) | Sqlite(Text)
        )
    }
}

impl<'r, T: Deserialize<'r>> Decode<'r, Db> for Json<T> {
    fn decode(value: ValueRef<'r>) -> Decoded<Self> {
        Ok(Json(serde_json::from_str(text(value)?)?))
    }
}

impl<T: Element + Type<Db>> Type<Db> for Vec<T> {
    fn type_info() -> TypeInfo {
        TypeInfo::postgres(&Pg::ANYARRAY)
    }

    fn compatible(ty: &TypeInfo) -> bool {
        ty.element().is_some_and(|element| T::compatible(&element))
    }
}

impl<T: Element + for<'a> Decode<'a, Db>> Decode<'_, Db> for Vec<T> {
    fn decode(value: ValueRef<'_>) -> Decoded<Self> {
        let array = wire::array_from_sql(value.parts()?.1)?;
        let ty = &value.ty.element().ok_or("not an array")?;
        if array.dimensions().count()? > 1 {
            return Err("the array has more than one dimension".into());
        }
        array
            .values()
            .map(|raw| T::decode(ValueRef { ty, raw }))
            .collect()
    }
}

macro_rules! single_column {
    ($([$($generics:tt)*] $ty:ty),+) => {$(
        impl<'r, $($generics)*> FromRow<'r, Row> for $ty
        where
            Self: Decode<'r, Db> + Type<Db>,
        {
            fn from_row(row: &'r Row) -> sqlx_core::Result<Self> {
                row.only()
            }
        }
    )+};
}

single_column!([T] Option<T>, [T] Json<T>, [T: Element] Vec<T>, [] JsonValue);
