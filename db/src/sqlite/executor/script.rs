//! Several statements in one text, which take effect together or not at all.

use std::ffi::CStr;

use super::{Context, Executor, foreign_keys, is_refused_vacuum};
use crate::request::{Output, Statement};
use crate::sqlite::prepared::{Kind, Prepared, c_string};
use crate::{Arguments, ErrorKind, Result, TransactionOptions};

impl Executor {
    pub(in crate::sqlite) fn script(
        &mut self,
        sql: &str,
        transaction: Option<TransactionOptions>,
    ) -> Result<()> {
        let text = c_string(sql)?;
        let mut rest = text.as_c_str();
        // VACUUM and the like cannot run in the script's transaction, so they follow it.
        let mut afterwards = String::new();
        self.atomically(transaction, |executor| {
            loop {
                let start = sql.len() - rest.count_bytes();
                // Each statement is prepared only when those before it have made its tables.
                let Some(prepared) = executor.prepare_next(&mut rest)? else {
                    return Ok(());
                };
                let ran = executor.run_unless_it_must_wait(&prepared, transaction, rest);
                executor.handle.finalize(prepared.slot);
                if !ran? {
                    afterwards += &sql[start..sql.len() - rest.count_bytes()];
                }
            }
        })?;
        if afterwards.is_empty() {
            return Ok(());
        }
        let context = "the script's writes are committed, but the rest failed";
        let ran = self.script(&afterwards, None);
        ran.map_err(|error| error.wrap(ErrorKind::Database, context))
    }

    /// Returns whether the statement ran.
    fn run_unless_it_must_wait(
        &mut self,
        prepared: &Prepared,
        transaction: Option<TransactionOptions>,
        rest: &CStr,
    ) -> Result<bool> {
        if self.implicit && prepared.kind == Kind::Maintenance {
            return Ok(false);
        }
        let statement = Statement::prepared(usize::from(prepared.kind == Kind::ForeignKeyCheck));
        let context = Context {
            arguments: &Arguments::new(),
            transaction,
            last: rest.to_bytes().trim_ascii_start().is_empty(),
        };
        let mut output = Output::default();
        match self.execute(prepared, &statement, context, &mut output) {
            Err(error) if self.implicit && is_refused_vacuum(&error) => Ok(false),
            // A script returns no rows, so this is the only way that it can report them.
            result => result
                .and_then(|()| foreign_keys::refuse_orphans(&output.rows))
                .map(|()| true),
        }
    }
}
