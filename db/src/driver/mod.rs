//! The sqlx-core driver: one `Database` type, with arguments, rows and values of either engine.
//! It is what makes sqlx's `Encode`, `Decode` and `FromRow` work here.

pub(crate) mod arguments;
mod interval;
pub(crate) mod literal;
mod required;
pub(crate) mod row;

use std::borrow::Cow;
use std::fmt;

use postgres_types::{Kind, Type as PgType};
use sqlx_core::error::{BoxDynError, UnexpectedNullError};

pub use arguments::{Arguments, Params};
pub use interval::Interval;
use required::{NoAsync, Value};
pub use row::{Record, Row};

/// The sqlx database of both engines, for implementing `Type`, `Encode` and `Decode`.
#[derive(Debug)]
pub enum Db {}

impl sqlx_core::database::Database for Db {
    type Row = Row;
    type Column = Column;
    type TypeInfo = TypeInfo;
    type Value = Value;
    type ValueRef<'r> = ValueRef<'r>;
    type Arguments = Arguments;
    type ArgumentBuffer = Arguments;
    type QueryResult = ();
    type Connection = NoAsync;
    type TransactionManager = NoAsync;
    type Statement = NoAsync;

    const NAME: &'static str = "Selvage";
    const URL_SCHEMES: &'static [&'static str] = &["postgres", "postgresql", "sqlite"];
}

/// The SQL type of a value.
#[derive(Clone, Debug, PartialEq)]
pub struct TypeInfo(pub(crate) SqlType);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SqlType {
    Postgres(PgType),
    Sqlite(Class),
}

/// SQLite's storage classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    Null,
    Integer,
    Real,
    Text,
    Blob,
}

impl TypeInfo {
    pub(crate) fn of(class: Class) -> &'static Self {
        static CLASSES: [TypeInfo; 5] = [
            TypeInfo(SqlType::Sqlite(Class::Null)),
            TypeInfo(SqlType::Sqlite(Class::Integer)),
            TypeInfo(SqlType::Sqlite(Class::Real)),
            TypeInfo(SqlType::Sqlite(Class::Text)),
            TypeInfo(SqlType::Sqlite(Class::Blob)),
        ];
        &CLASSES[class as usize]
    }

    pub(crate) fn postgres(ty: &PgType) -> Self {
        Self(SqlType::Postgres(base(ty).clone()))
    }

    /// The type of an array's members.
    pub(crate) fn element(&self) -> Option<Self> {
        match &self.0 {
            SqlType::Postgres(ty) if let Kind::Array(of) = ty.kind() => Some(Self::postgres(of)),
            _ => None,
        }
    }
}

/// The type under any domains.
pub(crate) fn base(mut ty: &PgType) -> &PgType {
    while let Kind::Domain(inner) = ty.kind() {
        ty = inner;
    }
    ty
}

impl sqlx_core::type_info::TypeInfo for TypeInfo {
    fn is_null(&self) -> bool {
        self.0 == SqlType::Sqlite(Class::Null)
    }

    fn name(&self) -> &str {
        match &self.0 {
            SqlType::Postgres(ty) => ty.name(),
            SqlType::Sqlite(class) => ["NULL", "INTEGER", "REAL", "TEXT", "BLOB"][*class as usize],
        }
    }
}

impl fmt::Display for TypeInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element() {
            Some(element) => write!(f, "{element}[]"),
            None => f.write_str(sqlx_core::type_info::TypeInfo::name(self)),
        }
    }
}

/// A column of a result.
#[derive(Debug)]
pub struct Column {
    pub(crate) ordinal: usize,
    pub(crate) name: Box<str>,
    pub(crate) ty: TypeInfo,
}

impl sqlx_core::column::Column for Column {
    type Database = Db;

    fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn type_info(&self) -> &TypeInfo {
        &self.ty
    }
}

/// A value in a row. Decode it through a type that this crate supports.
#[derive(Clone, Copy, Debug)]
pub struct ValueRef<'r> {
    pub(crate) ty: &'r TypeInfo,
    pub(crate) raw: Option<&'r [u8]>,
}

impl<'r> ValueRef<'r> {
    pub(crate) fn parts(self) -> Result<(&'r SqlType, &'r [u8]), BoxDynError> {
        Ok((&self.ty.0, self.raw.ok_or(UnexpectedNullError)?))
    }
}

impl<'r> sqlx_core::value::ValueRef<'r> for ValueRef<'r> {
    type Database = Db;

    fn to_owned(&self) -> Value {
        Value {
            ty: self.ty.clone(),
            raw: self.raw.map(Box::from),
        }
    }

    fn type_info(&self) -> Cow<'_, TypeInfo> {
        Cow::Borrowed(self.ty)
    }

    fn is_null(&self) -> bool {
        self.raw.is_none()
    }
}
