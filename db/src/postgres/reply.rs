//! Reading the bodies of the server's messages.

use std::io;
use std::sync::Arc;

use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{DataRowBody, ErrorResponseBody, NoticeResponseBody};
use sqlx_core::SmallVec;

use crate::driver::Column;
use crate::driver::row::{Field, Tag};
use crate::error::Report;
use crate::{Error, ErrorKind, Row};

/// The server's error. One that ends the session is of kind `Disconnected`.
pub(super) fn error(body: &ErrorResponseBody) -> Error {
    let (mut message, mut report, mut fatal) = (String::new(), Report::default(), false);
    let mut fields = body.fields();
    while let Ok(Some(field)) = fields.next() {
        let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
        match field.type_() {
            b'S' | b'V' => fatal |= value == "FATAL" || value == "PANIC",
            b'M' => message = value,
            b'C' => report.sqlstate = Some(value),
            b'n' => report.constraint = Some(value),
            b'D' => report.detail = Some(value),
            _ => {}
        }
    }
    let code = report.sqlstate.as_deref().unwrap_or("unknown");
    let kind = match code {
        _ if fatal => ErrorKind::Disconnected,
        "23502" => ErrorKind::NotNullViolation,
        "23001" | "23503" => ErrorKind::ForeignKeyViolation,
        "23505" => ErrorKind::UniqueViolation,
        "23514" => ErrorKind::CheckViolation,
        "25P02" => ErrorKind::Aborted,
        "40001" => ErrorKind::SerializationFailure,
        "40P01" => ErrorKind::Deadlock,
        "55P03" => ErrorKind::LockTimeout,
        "57014" => ErrorKind::StatementTimeout,
        "53100" => ErrorKind::Full,
        _ => ErrorKind::Database,
    };
    Error::reported(kind, format!("{message} (SQLSTATE {code})"), report)
}

/// Whether this is the warning that a commit stopped waiting for its synchronous standby. It has no
/// code of its own and its text is translated, so it is known by the routine that sent it.
pub(super) fn warns_of_no_replica(body: &NoticeResponseBody) -> bool {
    let mut fields = body.fields();
    let found = fields.any(|f| Ok(f.type_() == b'R' && f.value_bytes() == b"SyncRepWaitForLSN"));
    found.unwrap_or(false)
}

/// A row in text format. A null is an empty string.
pub(super) fn texts(row: &DataRowBody) -> io::Result<Vec<String>> {
    let text = |range: Option<_>| String::from_utf8_lossy(&row.buffer()[range.unwrap_or(0..0)]);
    row.ranges().map(|range| Ok(text(range).into())).collect()
}

pub(super) fn row(body: &DataRowBody, columns: &Arc<[Column]>) -> io::Result<Row> {
    let mut fields = SmallVec::with_capacity(columns.len());
    let mut ranges = body.ranges();
    while let Some(range) = ranges.next()? {
        let (range, tag) = range.map_or((0..0, Tag::Null), |range| (range, Tag::Postgres));
        let (start, end) = (range.start as u32, range.end as u32);
        fields.push(Field { start, end, tag });
    }
    if fields.len() != columns.len() {
        return Err(io::Error::other("a row does not match its description"));
    }
    Ok(Row {
        columns: columns.clone(),
        data: body.buffer_bytes().clone(),
        fields,
    })
}

/// The count that ends a command tag such as `INSERT 0 3`.
pub(super) fn affected(tag: &str) -> u64 {
    tag.rsplit_once(' ')
        .and_then(|(_, count)| count.parse().ok())
        .unwrap_or(0)
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("the server sent a message out of turn")
}
