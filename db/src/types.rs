//! The Rust types that bind to parameters and read from columns.
//!
//! | Rust | PostgreSQL | SQLite |
//! |---|---|---|
//! | `bool` | `bool` | `INTEGER` |
//! | `i16`, `i32`, `i64`, `u16`, `u32`, `u64`, `usize` | any integer, whole `numeric` | `INTEGER` |
//! | `f32`, `f64` | `float4`, `float8`; they also read `numeric` | `REAL` |
//! | `&str`, `String` | text types, enums, `json`, `jsonb` | `TEXT` |
//! | `&[u8]`, `Vec<u8>` | `bytea` | `BLOB` |
//! | [`Uuid`] | `uuid` | `TEXT` |
//! | [`Timestamp`], [`DateTime`] | `timestamptz`, `timestamp` | `TEXT` |
//! | [`Date`], [`Time`] | `date`, `time` | `TEXT` |
//! | [`Interval`], `Duration`, `jiff::SignedDuration` | `interval` | `TEXT` |
//! | `IpAddr`, [`IpNet`] | `inet`, `cidr` | `TEXT` |
//! | [`Decimal`] | `numeric` | `TEXT` |
//! | [`Json<T>`], [`JsonValue`] | `json`, `jsonb` | `TEXT` |
//! | `&[T]`, `Vec<T>` | one-dimensional arrays | none |
//! | `Option<T>` | null | null |
//!
//! Integers are range-checked. A `Decimal` has 28 digits, and reading a longer number is an error. A
//! mismatch names the column or parameter and both types. The types that this module exports work
//! with serde.
//!
//! PostgreSQL infers each parameter's type from the SQL. Where it cannot, give the type yourself,
//! as in `CAST($1 AS BIGINT)`. For a type that is not listed, bind a string and cast the column to
//! text. For an enum, a newtype or a composite of your own, derive [`SqlType`].
//!
//! # Dates and times
//!
//! The time types are jiff's. The features `chrono` and `time` add those crates' dates, times,
//! instants in UTC and durations. All are kept to the microsecond, and all but durations sort
//! correctly as SQLite's text. They also read what SQLite's own functions write: text, Unix times and Julian days.
//!
//! | PostgreSQL | Reads as | And that binds as |
//! |---|---|---|
//! | `infinity` or `-infinity`, with a time | the type's `MAX` or `MIN` | the same infinity |
//! | a `timestamptz` past `Timestamp::MAX`, such as 9999-12-31 | `Timestamp::MAX` | `infinity` |
//! | the `date` `infinity` | 9999-12-31 | 9999-12-31 |

pub use ipnet::IpNet;
pub use jiff::Timestamp;
pub use jiff::civil::{Date, DateTime, Time};
pub use rust_decimal::Decimal;
pub use sqlx_core::decode::Decode;
pub use sqlx_core::encode::{Encode, IsNull};
pub use sqlx_core::error::BoxDynError;
pub use sqlx_core::types::{Json, JsonValue, Type};
pub use uuid::Uuid;

pub use self::composite::{FieldReader, FieldWriter};
pub use crate::driver::{Db, Interval, TypeInfo, ValueRef};

/// Lets a type of your own be bound as a parameter and read from a column.
///
/// | Rust | SQL |
/// |---|---|
/// | An enum without fields | A PostgreSQL enum or text. Each variant is its name in `snake_case`. |
/// | A struct with one unnamed field | Whatever that field is |
/// | A struct with named fields | A PostgreSQL composite type, matched by the fields' names |
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::{Pool, types::SqlType};
///
/// #[derive(SqlType, Debug, PartialEq)]
/// struct Sku(String);
///
/// #[derive(SqlType, Debug, PartialEq)]
/// enum Status {
///     OnHold,
///     #[sql(rename = "sent")]
///     Shipped,
/// }
///
/// let pool = Pool::connect("sqlite::memory:")?;
/// let row: (Sku, Status) = pool.fetch_one("SELECT upper($1), 'sent'", (Status::OnHold,))?;
/// assert_eq!(row, (Sku("ON_HOLD".into()), Status::Shipped));
/// # anyhow::Ok(())
/// ```
///
/// `#[sql(rename_all = "UPPERCASE")]` on the type takes serde's names for a case. If you depend on
/// `selvage-db` itself, add `#[sql(crate = "selvage_db")]`. Read a row of just such a value as a
/// tuple of one.
pub use selvage_db_derive::SqlType;

#[cfg(any(feature = "chrono", feature = "time"))]
mod adapt;
#[cfg(feature = "chrono")]
mod chrono;
mod composite;
mod decode;
mod encode;
pub(crate) mod numeric;
#[cfg(feature = "time")]
mod time;
pub(crate) mod times;

/// A type that can be a member of a PostgreSQL array. Implement it for your own types too.
// `u8` is left out, so that `Vec<u8>` means bytes.
pub trait Element {}

impl<T: Element + ?Sized> Element for &T {}
impl<T: Element> Element for Option<T> {}
impl<T> Element for Json<T> {}

macro_rules! elements {
    ($($ty:ty),*) => { $(impl Element for $ty {})* };
}

elements!(bool, i16, i32, i64, u16, u32, u64, usize, f32, f64);
elements!(str, String, [u8], Vec<u8>);
elements!(Uuid, Timestamp, DateTime, Date, Time, Decimal, JsonValue);
elements!(Interval, std::time::Duration, jiff::SignedDuration);
elements!(std::net::IpAddr, IpNet);
