//! Bulk loading and unloading with PostgreSQL's `COPY`.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use crate::driver::literal::write_copy_row;
use crate::request::Copy;
use crate::{Arguments, Connection, Params, Result};

impl Connection {
    /// Runs a `COPY … FROM STDIN` with `data`, in the format that the statement names, and returns
    /// how many rows it loaded. It loads all of them or none, in constant memory.
    ///
    /// It parks, and can be cancelled between reads. If `data` fails, the error is of kind
    /// [`Io`](crate::ErrorKind::Io). On SQLite it fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported), as the other `copy` methods do.
    ///
    /// ```
    /// # let database = selvage_testkit::Database::new();
    /// # let pool = selvage_db::Pool::connect(database.url())?;
    /// let mut connection = pool.acquire()?;
    /// connection.script("CREATE TABLE stock (sku text, units bigint)")?;
    /// let file = "tea,3\njam,4\n".as_bytes();
    /// assert_eq!(connection.copy_in("COPY stock FROM STDIN (FORMAT csv)", file)?, 2);
    /// assert_eq!(connection.copy_rows("COPY stock FROM STDIN", [("a\tb", 5)])?, 1);
    ///
    /// let mut saved = Vec::new();
    /// assert_eq!(connection.copy_out("COPY stock TO STDOUT (FORMAT csv)", &mut saved)?, 3);
    /// assert_eq!(saved, b"tea,3\njam,4\na\tb,5\n");
    /// # anyhow::Ok(())
    /// ```
    pub fn copy_in(&mut self, sql: &str, mut data: impl Read) -> Result<u64> {
        self.session().copy(sql, Copy::In(&mut data))
    }

    /// As [`copy_in`](Self::copy_in), with a tuple of values for each row. The statement must leave
    /// the format, the delimiter and the spelling of null at their defaults.
    ///
    /// Each value goes as its text, which the server reads as its column's type. So a `DateTime` in a
    /// `timestamptz` column is in the session's time zone. A composite value is refused.
    pub fn copy_rows(&mut self, sql: &str, rows: impl IntoIterator<Item: Params>) -> Result<u64> {
        let rows = Rows {
            rows: rows.into_iter().fuse(),
            arguments: Arguments::new(),
            text: VecDeque::new(),
        };
        self.copy_in(sql, rows)
    }

    /// Runs a `COPY … TO STDOUT` into `data`, in constant memory, and returns how many rows it had.
    ///
    /// It parks. If it is cancelled or `data` fails, the connection is closed, since PostgreSQL
    /// would otherwise send the rest.
    pub fn copy_out(&mut self, sql: &str, mut data: impl Write) -> Result<u64> {
        self.session().copy(sql, Copy::Out(&mut data))
    }
}

/// Rows of values, read as the text format of `COPY`.
struct Rows<I> {
    rows: I,
    arguments: Arguments,
    text: VecDeque<u8>,
}

impl<I: Iterator<Item: Params>> Read for Rows<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.text.len() < buffer.len()
            && let Some(row) = self.rows.next()
        {
            self.arguments.clear();
            self.arguments.append(row);
            self.arguments.check().map_err(io::Error::other)?;
            write_copy_row(&self.arguments, &mut self.text).map_err(io::Error::other)?;
        }
        self.text.read(buffer)
    }
}
