//! A prepared statement, with what SQLite says that it does.

use std::ffi::{CStr, CString};

use libsqlite3_sys as c;

use super::ffi::{Action, Handle, Slot};
use crate::{Error, ErrorKind, Result};

/// PRAGMAs whose argument changes nothing on the connection, or nothing past the transaction.
const PASSING_PRAGMAS: [&str; 15] = [
    "application_id",
    "foreign_key_check",
    "foreign_key_list",
    "incremental_vacuum",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
    "optimize",
    "quick_check",
    "table_info",
    "table_list",
    "table_xinfo",
    "user_version",
    "wal_checkpoint",
];

pub(super) struct Prepared {
    pub(super) slot: Slot,
    /// For each of SQLite's parameters, the argument that fills it.
    pub(super) parameters: Vec<usize>,
    pub(super) kind: Kind,
    pub(super) writes: bool,
    /// It leaves something on the connection that the next borrower must not meet.
    pub(super) changes_session: bool,
    /// Running it again does what preparing it again would. A PRAGMA acts as it is prepared.
    pub(super) reusable: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// An INSERT, UPDATE or DELETE.
    ChangesRows,
    Begin,
    Rollback,
    /// A COMMIT or a savepoint's statement.
    Control,
    /// A DETACH, or a PRAGMA that cannot run in a transaction.
    Maintenance,
    /// `PRAGMA foreign_keys = …`, which SQLite ignores in a transaction.
    ForeignKeys(bool),
    ForeignKeyCheck,
    Other,
}

impl Prepared {
    /// Prepares the first statement of `sql`, if there is one, and moves `sql` past it. A PRAGMA
    /// can set `session_changed` even if a syntax error follows it.
    pub(super) fn next(
        handle: &mut Handle,
        sql: &mut &CStr,
        session_changed: &mut bool,
    ) -> Result<Option<Self>> {
        let mut actions = Vec::new();
        let slot = handle.prepare(sql, &mut actions);
        let changes_session = actions.iter().any(changes_session);
        *session_changed |= changes_session;
        let Some(slot) = slot? else {
            return Ok(None);
        };
        let statement = handle.statement(&slot);
        let explains = statement.is_explain();
        let writes = !statement.is_read_only() && !explains;
        let parameters = match statement.parameter_names().map(argument_of).collect() {
            Ok(parameters) => parameters,
            Err(error) => {
                handle.finalize(slot);
                return Err(error);
            }
        };
        let kind = if explains {
            Kind::Other
        } else {
            kind_of(&actions, writes)
        };
        let pragma = actions
            .iter()
            .find(|action| action.code == c::SQLITE_PRAGMA);
        let only_asks = kind == Kind::Maintenance
            && pragma.is_some_and(|p| is_pragma(p, "journal_mode") && p.argument.is_none());
        Ok(Some(Self {
            slot,
            parameters,
            kind,
            writes: writes && !only_asks,
            changes_session,
            reusable: !explains && pragma.is_none(),
        }))
    }

    /// How many arguments it takes.
    pub(super) fn arity(&self) -> usize {
        self.parameters.iter().max().map_or(0, |last| last + 1)
    }
}

pub(super) fn c_string(sql: &str) -> Result<CString> {
    let message = "cannot send the statement: it contains a NUL";
    CString::new(sql).map_err(|_| Error::new(ErrorKind::Encode, message))
}

/// SQLite takes `$2` as a name, and numbers the names in the order that it meets them.
fn argument_of(placeholder: String) -> Result<usize> {
    let number = placeholder.strip_prefix('$').map(str::parse::<usize>);
    if let Some(Ok(number @ 1..)) = number {
        return Ok(number - 1);
    }
    let message = format!("write placeholders as $1, $2, …, not as {placeholder}");
    Err(Error::new(ErrorKind::Encode, message))
}

fn kind_of(actions: &[Action], writes: bool) -> Kind {
    match actions {
        [action] if action.code == c::SQLITE_TRANSACTION => match action.subject.as_deref() {
            Some("BEGIN") => Kind::Begin,
            Some("ROLLBACK") => Kind::Rollback,
            _ => Kind::Control,
        },
        [action] if action.code == c::SQLITE_SAVEPOINT => Kind::Control,
        [action] if action.code == c::SQLITE_DETACH => Kind::Maintenance,
        [action, ..] if is_pragma(action, "foreign_key_check") => Kind::ForeignKeyCheck,
        [action] if is_pragma(action, "journal_mode") || is_pragma(action, "wal_checkpoint") => {
            Kind::Maintenance
        }
        [action]
            if is_pragma(action, "foreign_keys")
                && let Some(value) = &action.argument =>
        {
            Kind::ForeignKeys(is_on(value))
        }
        // Changing the schema also reports changes to the rows of `sqlite_schema`.
        _ if writes && actions.iter().any(changes_rows) && !actions.iter().any(changes_schema) => {
            Kind::ChangesRows
        }
        _ => Kind::Other,
    }
}

fn changes_rows(action: &Action) -> bool {
    matches!(
        action.code,
        c::SQLITE_INSERT | c::SQLITE_UPDATE | c::SQLITE_DELETE
    )
}

fn changes_schema(action: &Action) -> bool {
    !changes_rows(action) && action.code != c::SQLITE_PRAGMA
}

fn changes_session(action: &Action) -> bool {
    match action.code {
        c::SQLITE_PRAGMA => {
            action.argument.is_some() && !PASSING_PRAGMAS.iter().any(|name| is_pragma(action, name))
        }
        c::SQLITE_ATTACH | c::SQLITE_DETACH | c::SQLITE_CREATE_TEMP_TRIGGER => true,
        // Altering any table also looks through the temporary schema.
        _ if action.subject.as_deref() == Some("sqlite_temp_master") => false,
        _ => action.database.as_deref() == Some("temp"),
    }
}

fn is_pragma(action: &Action, name: &str) -> bool {
    let subject = action.subject.as_deref().unwrap_or_default();
    action.code == c::SQLITE_PRAGMA && subject.eq_ignore_ascii_case(name)
}

/// SQLite's spellings of true. It reads all others as false.
fn is_on(value: &str) -> bool {
    let is = |word: &str| value.eq_ignore_ascii_case(word);
    is("on") || is("yes") || is("true") || value.parse::<u8>().is_ok_and(|number| number > 0)
}
