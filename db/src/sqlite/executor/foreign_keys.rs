//! `PRAGMA foreign_keys` in a transaction, where SQLite ignores it without a word.
//!
//! An ignored OFF makes `DROP TABLE` delete the rows that refer to the table, so it is refused. An
//! ON takes effect when the transaction ends, and what is written until then is checked.

use super::Executor;
use crate::{Error, ErrorKind, Result, Row};

#[derive(Default)]
pub(super) struct Pending {
    turn_on: bool,
    /// Something was written that its author expects to have been checked.
    unchecked: bool,
}

impl Pending {
    pub(super) fn note_write(&mut self) {
        self.unchecked |= self.turn_on;
    }
}

impl Executor {
    pub(super) fn defer_foreign_keys(&mut self, on: bool) -> Result<()> {
        let row = self.query(c"PRAGMA foreign_keys")?;
        let are_on = row.map_or(Ok(false), |row| row.get(0))?;
        if are_on && !on {
            let message = "PRAGMA foreign_keys = OFF has no effect in a transaction; \
                           put it before the transaction and the first write";
            return Err(Error::coded(ErrorKind::Database, message, "25001"));
        }
        self.foreign_keys.turn_on = on && !are_on;
        Ok(())
    }

    pub(super) fn check_foreign_keys(&mut self) -> Result<()> {
        if self.foreign_keys.unchecked {
            refuse_orphans(self.query(c"PRAGMA foreign_key_check")?.as_slice())?;
        }
        Ok(())
    }

    pub(super) fn restore_foreign_keys(&mut self) -> Result<()> {
        if std::mem::take(&mut self.foreign_keys).turn_on {
            self.handle.execute(c"PRAGMA foreign_keys = ON")?;
        }
        Ok(())
    }
}

/// Fails if `PRAGMA foreign_key_check` returned any rows.
pub(super) fn refuse_orphans(rows: &[Row]) -> Result<()> {
    let Some(row) = rows.first() else {
        return Ok(());
    };
    let (table, parent): (&str, &str) = (row.get(0)?, row.get(2)?);
    let message = format!(
        "a row of {table} refers to one that {parent} lacks, as can happen with foreign_keys off"
    );
    let kind = ErrorKind::ForeignKeyViolation;
    Err(Error::coded(kind, message, "23503"))
}
