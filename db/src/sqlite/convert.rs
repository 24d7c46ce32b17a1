//! Arguments, rows and errors between `sqlx-sqlite`'s forms and ours.

use std::sync::Arc;

use sqlx_core::SmallVec;
use sqlx_core::arguments::Arguments as _;
use sqlx_core::column::Column as _;
use sqlx_core::decode::Decode;
use sqlx_core::error::BoxDynError;
use sqlx_core::row::Row as _;
use sqlx_core::type_info::TypeInfo as _;
use sqlx_core::value::ValueRef as _;
use sqlx_sqlite::{Sqlite, SqliteArguments, SqliteRow};

use crate::arguments::Argument;
use crate::driver::{Class, Column, TypeInfo};
use crate::error::Report;
use crate::request::Statement;
use crate::row::{Field, Tag};
use crate::{Arguments, Error, ErrorKind, Result, Row};

pub(super) fn arguments(statement: &Statement, all: &Arguments) -> Result<SqliteArguments> {
    let mut bound = SqliteArguments::default();
    for (number, value) in (1..).zip(&all.values[statement.arguments.clone()]) {
        add(value, &all.bytes, &mut bound).map_err(|cause| {
            let message = format!("cannot bind {} to ${number}: {cause}", value.describe());
            Error::new(ErrorKind::Encode, message)
        })?;
    }
    Ok(bound)
}

fn add(value: &Argument, bytes: &[u8], bound: &mut SqliteArguments) -> Result<(), BoxDynError> {
    match value {
        Argument::Null => bound.add(None::<i64>),
        Argument::Bool(value) => bound.add(value),
        Argument::Integer(value) => bound.add(value),
        Argument::Float(value) if value.is_nan() => Err("SQLite would store NaN as null".into()),
        Argument::Float(value) => bound.add(value),
        Argument::Text(range) | Argument::Json(range) => {
            bound.add(str::from_utf8(&bytes[range.clone()])?)
        }
        Argument::Bytes(range) => bound.add(&bytes[range.clone()]),
        Argument::Uuid(value) => bound.add(value.to_string()),
        // A fixed width sorts correctly, and microseconds are what PostgreSQL keeps.
        Argument::Timestamp(value) => bound.add(format!("{value:.6}")),
        Argument::DateTime(value) => bound.add(format!("{value:.6}")),
        Argument::Time(value) => bound.add(format!("{value:.6}")),
        Argument::Date(value) => bound.add(value.to_string()),
        Argument::Decimal(value) => bound.add(value.to_string()),
        Argument::Array(_) => Err("SQLite has no arrays; bind Json and use json_each".into()),
    }
}

/// Converts `source`, sharing one list of `columns` among a statement's rows.
pub(super) fn row(source: &SqliteRow, columns: &mut Option<Arc<[Column]>>) -> Result<Row> {
    let columns = columns.get_or_insert_with(|| {
        let column = |column: &sqlx_sqlite::SqliteColumn| Column {
            ordinal: column.ordinal(),
            name: column.name().into(),
            ty: TypeInfo::of(Class::Null).clone(),
        };
        source.columns().iter().map(column).collect()
    });
    let mut data = Vec::with_capacity(16 * columns.len());
    let fields = (0..columns.len()).map(|index| field(source, index, &mut data));
    let fields = fields.collect::<Result<SmallVec<_>, BoxDynError>>();
    let fields = fields.map_err(|cause| Error::new(ErrorKind::Decode, cause))?;
    Ok(Row {
        columns: columns.clone(),
        data: data.into(),
        fields,
    })
}

fn field(source: &SqliteRow, index: usize, data: &mut Vec<u8>) -> Result<Field, BoxDynError> {
    let value = source.try_get_raw(index)?;
    let start = data.len().try_into()?;
    let class = match value.type_info().name() {
        _ if value.is_null() => {
            return Ok(Field {
                start,
                end: start,
                tag: Tag::Null,
            });
        }
        "INTEGER" => Class::Integer,
        "REAL" => Class::Real,
        "TEXT" => Class::Text,
        _ => Class::Blob,
    };
    match class {
        Class::Integer => data.extend(<i64 as Decode<Sqlite>>::decode(value)?.to_be_bytes()),
        Class::Real => data.extend(<f64 as Decode<Sqlite>>::decode(value)?.to_be_bytes()),
        _ => data.extend(<&[u8] as Decode<Sqlite>>::decode(value)?),
    }
    Ok(Field {
        start,
        end: data.len().try_into()?,
        tag: Tag::Sqlite(class),
    })
}

/// SQLite's extended result code.
pub(super) fn code(error: &sqlx_core::Error) -> Option<i32> {
    error.as_database_error()?.code()?.parse().ok()
}

pub(super) fn error(error: &sqlx_core::Error) -> Error {
    let (Some(code), Some(reported)) = (code(error), error.as_database_error()) else {
        return Error::new(ErrorKind::Disconnected, error);
    };
    let message = reported.message();
    let (kind, sqlstate) = match code {
        1555 | 2067 | 2579 => (ErrorKind::UniqueViolation, Some("23505")),
        275 => (ErrorKind::CheckViolation, Some("23514")),
        1299 => (ErrorKind::NotNullViolation, Some("23502")),
        // ON DELETE RESTRICT reports itself as a trigger.
        787 | 1811 if message.starts_with("FOREIGN KEY") => {
            (ErrorKind::ForeignKeyViolation, Some("23503"))
        }
        13 => (ErrorKind::Full, Some("53100")),
        517 => (ErrorKind::SerializationFailure, Some("40001")),
        _ if code & 0xff == 5 => (ErrorKind::Busy, None),
        _ => (ErrorKind::Database, None),
    };
    let constraint = message
        .split_once(" constraint failed: ")
        .map(|(_, name)| name.into());
    let report = Report {
        sqlstate: sqlstate.map(String::from),
        constraint,
        detail: None,
    };
    Error::reported(kind, format_args!("{message} (SQLite code {code})"), report)
}
