//! The sqlx-core driver: one `Database` type whose values come from either engine.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use postgres_types::{Kind, Type as PgType};
use sqlx_core::encode::Encode;
use sqlx_core::error::{BoxDynError, UnexpectedNullError};
use sqlx_core::sql_str::SqlStr;
use sqlx_core::{Either, Url};

use crate::{Arguments, Row};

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
            SqlType::Postgres(ty) => match ty.kind() {
                Kind::Array(element) => Some(Self::postgres(element)),
                _ => None,
            },
            SqlType::Sqlite(_) => None,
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

/// A value copied out of its row.
#[derive(Debug)]
pub struct Value {
    ty: TypeInfo,
    raw: Option<Box<[u8]>>,
}

impl sqlx_core::value::Value for Value {
    type Database = Db;

    fn as_ref(&self) -> ValueRef<'_> {
        ValueRef {
            ty: &self.ty,
            raw: self.raw.as_deref(),
        }
    }

    fn type_info(&self) -> Cow<'_, TypeInfo> {
        Cow::Borrowed(&self.ty)
    }

    fn is_null(&self) -> bool {
        self.raw.is_none()
    }
}

impl sqlx_core::arguments::Arguments for Arguments {
    type Database = Db;

    fn reserve(&mut self, values: usize, bytes: usize) {
        self.values.reserve(values);
        self.bytes.reserve(bytes);
    }

    fn add<'t, T: Encode<'t, Db>>(&mut self, value: T) -> Result<(), BoxDynError> {
        self.try_push(value)
    }

    fn len(&self) -> usize {
        self.values.len()
    }

    fn format_placeholder<W: fmt::Write>(&self, writer: &mut W) -> fmt::Result {
        write!(writer, "${}", self.values.len())
    }
}

sqlx_core::impl_into_arguments_for_arguments!(Arguments);

/// Fills the asynchronous roles that sqlx requires of a driver. It has no values, so the blocking
/// API is the only way to a connection.
#[derive(Clone, Copy, Debug)]
pub enum NoAsync {}

type Never<T = ()> = sqlx_core::Result<T>;

impl sqlx_core::connection::Connection for NoAsync {
    type Database = Db;
    type Options = Self;

    async fn close(self) -> Never {
        match self {}
    }

    async fn close_hard(self) -> Never {
        match self {}
    }

    async fn ping(&mut self) -> Never {
        match *self {}
    }

    async fn begin(&mut self) -> Never<sqlx_core::transaction::Transaction<'_, Db>> {
        match *self {}
    }

    fn shrink_buffers(&mut self) {
        match *self {}
    }

    async fn flush(&mut self) -> Never {
        match *self {}
    }

    fn should_flush(&self) -> bool {
        match *self {}
    }
}

impl FromStr for NoAsync {
    type Err = sqlx_core::Error;

    fn from_str(_: &str) -> Never<Self> {
        Err(sqlx_core::Error::Configuration(
            "connect through selvage::db::Pool".into(),
        ))
    }
}

impl sqlx_core::connection::ConnectOptions for NoAsync {
    type Connection = Self;

    fn from_url(url: &Url) -> Never<Self> {
        url.as_str().parse()
    }

    async fn connect(&self) -> Never<Self> {
        match *self {}
    }

    fn log_statements(self, _: log::LevelFilter) -> Self {
        self
    }

    fn log_slow_statements(self, _: log::LevelFilter, _: Duration) -> Self {
        self
    }
}

impl sqlx_core::transaction::TransactionManager for NoAsync {
    type Database = Db;

    async fn begin(connection: &mut Self, _: Option<SqlStr>) -> Never {
        match *connection {}
    }

    async fn commit(connection: &mut Self) -> Never {
        match *connection {}
    }

    async fn rollback(connection: &mut Self) -> Never {
        match *connection {}
    }

    fn start_rollback(connection: &mut Self) {
        match *connection {}
    }

    fn get_transaction_depth(connection: &Self) -> usize {
        match *connection {}
    }
}

impl sqlx_core::statement::Statement for NoAsync {
    type Database = Db;

    fn into_sql(self) -> SqlStr {
        match self {}
    }

    fn sql(&self) -> &SqlStr {
        match *self {}
    }

    fn parameters(&self) -> Option<Either<&[TypeInfo], usize>> {
        match *self {}
    }

    fn columns(&self) -> &[Column] {
        match *self {}
    }

    sqlx_core::impl_statement_query!(Arguments);
}
