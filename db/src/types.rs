//! The Rust types that bind to parameters and read from columns.
//!
//! | Rust | PostgreSQL | SQLite |
//! |---|---|---|
//! | `bool` | `bool` | `INTEGER` |
//! | `i16`, `i32`, `i64`, `u16`, `u32`, `u64`, `usize` | any integer, whole `numeric` | `INTEGER` |
//! | `f32`, `f64` | `float4`, `float8` | `REAL` |
//! | `&str`, `String` | text types, enums, `json`, `jsonb` | `TEXT` |
//! | `&[u8]`, `Vec<u8>` | `bytea` | `BLOB` |
//! | [`Uuid`] | `uuid` | `TEXT` |
//! | [`Timestamp`], [`DateTime`] | `timestamptz`, `timestamp` | `TEXT` |
//! | [`Date`], [`Time`] | `date`, `time` | `TEXT` |
//! | [`Decimal`] | `numeric` | `TEXT` |
//! | [`Json<T>`], [`JsonValue`] | `json`, `jsonb` | `TEXT` |
//! | `&[T]`, `Vec<T>` | one-dimensional arrays | none |
//! | `Option<T>` | null | null |
//!
//! Integers are range-checked. The time types are jiff's. They are kept to the microsecond, and
//! sort correctly as SQLite's text. A `Decimal` has 28 digits, and reading a longer number is an
//! error. A mismatch names the column or parameter and both types.
//!
//! PostgreSQL infers each parameter's type from the SQL. Where it cannot, give the type yourself,
//! as in `CAST($1 AS BIGINT)`. For a type that is not listed, such as `inet` or `interval`, bind a
//! string and cast the column to text.
//!
//! A type of your own delegates to one of these, with `#[sqlx(transparent)]` or by hand:
//!
//! ```
//! # mod selvage { pub use selvage_db as db; }
//! use selvage::db::types::{BoxDynError, Db, Decode, Encode, IsNull, Type, TypeInfo, ValueRef};
//! use selvage::db::{Arguments, Pool};
//!
//! #[derive(Debug, PartialEq)]
//! struct Sku(String);
//!
//! impl Type<Db> for Sku {
//!     fn type_info() -> TypeInfo {
//!         <String as Type<Db>>::type_info()
//!     }
//!     fn compatible(ty: &TypeInfo) -> bool {
//!         <String as Type<Db>>::compatible(ty)
//!     }
//! }
//! impl Encode<'_, Db> for Sku {
//!     fn encode_by_ref(&self, arguments: &mut Arguments) -> Result<IsNull, BoxDynError> {
//!         Encode::<Db>::encode_by_ref(&self.0, arguments)
//!     }
//! }
//! impl Decode<'_, Db> for Sku {
//!     fn decode(value: ValueRef<'_>) -> Result<Self, BoxDynError> {
//!         Decode::<Db>::decode(value).map(Sku)
//!     }
//! }
//!
//! let pool = Pool::connect("sqlite::memory:")?;
//! let (sku,): (Sku,) = pool.fetch_one("SELECT upper($1)", (Sku("tea".into()),))?;
//! assert_eq!(sku, Sku("TEA".into()));
//! # anyhow::Ok(())
//! ```

pub use jiff::Timestamp;
pub use jiff::civil::{Date, DateTime, Time};
pub use rust_decimal::Decimal;
pub use sqlx_core::decode::Decode;
pub use sqlx_core::encode::{Encode, IsNull};
pub use sqlx_core::error::BoxDynError;
pub use sqlx_core::types::{Json, JsonValue, Type};
pub use uuid::Uuid;

pub use crate::driver::{Db, TypeInfo, ValueRef};

mod decode;
mod encode;
pub(crate) mod numeric;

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
