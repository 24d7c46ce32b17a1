//! Rows of either engine. Values are kept in PostgreSQL's binary format and decoded on demand.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use sqlx_core::SmallVec;
use sqlx_core::column::ColumnIndex;
use sqlx_core::decode::Decode;
use sqlx_core::error::BoxDynError;
use sqlx_core::from_row::FromRow;
use sqlx_core::types::Type;

use super::{Class, Column, Db, TypeInfo, ValueRef};
use crate::{Error, ErrorKind, Result};

/// What a row can be read as: a tuple, a single value, a [`Row`], or a struct that derives
/// `sqlx::FromRow`.
pub trait Record: for<'r> FromRow<'r, Row> {}

impl<T: for<'r> FromRow<'r, Row>> Record for T {}

/// One row, for reading columns one at a time.
///
/// ```
/// # use selvage_db::{Pool, Row};
/// # let pool = Pool::connect("sqlite::memory:")?;
/// let row: Row = pool.fetch_one("SELECT 'tea' AS sku, 3 AS units", ())?;
/// assert_eq!(row.get::<&str>("sku")?, "tea");
/// assert_eq!(row.get::<i64>(1)?, 3);
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Row {
    pub(crate) columns: Arc<[Column]>,
    pub(crate) data: Bytes,
    /// One for each column.
    pub(crate) fields: SmallVec<[Field; 6]>,
}

/// Where a value lies in its row's data. Neither engine returns a row of 4 GiB.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) start: u32,
    pub(crate) end: u32,
    pub(crate) tag: Tag,
}

#[derive(Clone, Copy)]
pub(crate) enum Tag {
    Null,
    /// Of its column's type.
    Postgres,
    /// SQLite types each value, not each column.
    Sqlite(Class),
}

impl Row {
    /// The value of the column with this name or zero-based position.
    pub fn get<'r, T>(&'r self, column: impl ColumnIndex<Self>) -> Result<T>
    where
        T: Decode<'r, Db> + Type<Db>,
    {
        sqlx_core::row::Row::try_get(self, column).map_err(Error::from_sqlx)
    }

    /// The columns' names, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name)
    }

    pub(crate) fn read<T: Record>(&self) -> Result<T> {
        T::from_row(self).map_err(Error::from_sqlx)
    }

    /// Reads a row that must consist of a single value.
    pub(crate) fn only<'r, T: Decode<'r, Db> + Type<Db>>(&'r self) -> sqlx_core::Result<T> {
        match self.columns.len() {
            1 => sqlx_core::row::Row::try_get(self, 0),
            n => Err(sqlx_core::Error::Decode(
                format!("{} takes one column, but the row has {n}", type_name::<T>()).into(),
            )),
        }
    }

    fn value(&self, index: usize) -> ValueRef<'_> {
        let Field { start, end, tag } = self.fields[index];
        let raw = &self.data[start as usize..end as usize];
        let (ty, raw) = match tag {
            Tag::Null => (&self.columns[index].ty, None),
            Tag::Postgres => (&self.columns[index].ty, Some(raw)),
            Tag::Sqlite(class) => (TypeInfo::of(class), Some(raw)),
        };
        ValueRef { ty, raw }
    }
}

pub(crate) fn one<T: Record>(rows: &[Row]) -> Result<T> {
    optional(rows)?.ok_or_else(|| Error::new(ErrorKind::RowNotFound, "the query returned no row"))
}

pub(crate) fn optional<T: Record>(rows: &[Row]) -> Result<Option<T>> {
    rows.first().map(Row::read).transpose()
}

pub(crate) fn all<T: Record>(rows: &[Row]) -> Result<Vec<T>> {
    let mut records = Vec::with_capacity(rows.len());
    for chunk in rows.chunks(4096) {
        if !records.is_empty() {
            selvage_runtime::thread::yield_now();
        }
        for row in chunk {
            records.push(row.read()?);
        }
    }
    Ok(records)
}

impl sqlx_core::row::Row for Row {
    type Database = Db;

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn try_get_raw<I: ColumnIndex<Self>>(&self, index: I) -> sqlx_core::Result<ValueRef<'_>> {
        Ok(self.value(index.index(self)?))
    }

    // sqlx's own version would name a tuple's column by its position alone.
    fn try_get<'r, T, I>(&'r self, index: I) -> sqlx_core::Result<T>
    where
        I: ColumnIndex<Self>,
        T: Decode<'r, Db> + Type<Db>,
    {
        let index = index.index(self)?;
        let value = self.value(index);
        let decoded = match value.raw {
            Some(_) if !T::compatible(value.ty) => Err("the types do not match".into()),
            _ => T::decode(value),
        };
        decoded.map_err(|cause| undecodable(&self.columns[index], value, type_name::<T>(), cause))
    }
}

#[cold]
fn undecodable(
    column: &Column,
    value: ValueRef,
    rust: &str,
    cause: BoxDynError,
) -> sqlx_core::Error {
    sqlx_core::Error::ColumnDecode {
        index: format!("{:?}", column.name),
        source: format!("cannot read SQL {} as Rust {rust}: {cause}", value.ty).into(),
    }
}

sqlx_core::impl_column_index_for_row!(Row);

impl ColumnIndex<Row> for &str {
    fn index(&self, row: &Row) -> sqlx_core::Result<usize> {
        let found = row.names().position(|name| name == *self);
        found.ok_or_else(|| sqlx_core::Error::ColumnNotFound((*self).into()))
    }
}

impl FromRow<'_, Row> for Row {
    fn from_row(row: &Row) -> sqlx_core::Result<Self> {
        Ok(row.clone())
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Row")
            .field(&self.names().collect::<Vec<_>>())
            .finish()
    }
}
