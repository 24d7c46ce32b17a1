//! What sqlx requires of a driver and this crate never calls.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use sqlx_core::encode::Encode;
use sqlx_core::error::BoxDynError;
use sqlx_core::sql_str::SqlStr;
use sqlx_core::{Either, Url};

use super::{Arguments, Column, Db, TypeInfo, ValueRef};

/// A value copied out of its row.
#[derive(Debug)]
pub struct Value {
    pub(super) ty: TypeInfo,
    pub(super) raw: Option<Box<[u8]>>,
}

impl sqlx_core::value::Value for Value {
    type Database = Db;

    fn as_ref(&self) -> ValueRef<'_> {
        let (ty, raw) = (&self.ty, self.raw.as_deref());
        ValueRef { ty, raw }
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
