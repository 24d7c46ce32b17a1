//! Telling a busy database from one that does not answer.

use std::sync::atomic::Ordering::Relaxed;

use selvage_runtime::cancel;

use super::Pool;
use crate::backend::within;
use crate::session::Session;
use crate::{Engine, ErrorKind, Result};

impl Pool {
    /// Parks until the database has answered, or `check_timeout` has passed. It suits a readiness
    /// probe: a busy pool passes, and a frozen database or a full SQLite disk fails.
    ///
    /// If no connection comes free and no borrower gets an answer meanwhile, it opens one more than
    /// `max_size` for a moment.
    ///
    /// ```
    /// let pool = selvage_db::Pool::connect("sqlite::memory:")?;
    /// assert!(pool.ping().is_ok());
    /// pool.close();
    /// assert!(pool.ping().is_err());
    /// # anyhow::Ok(())
    /// ```
    pub fn ping(&self) -> Result<()> {
        let limit = self.source().settings.pool.check_timeout;
        let ping = || self.ping_any_connection();
        within(limit, ErrorKind::Disconnected, "answer", ping)
    }

    fn ping_any_connection(&self) -> Result<()> {
        let pool = self.source();
        let answers = pool.answers.load(Relaxed);
        match cancel::with_timeout(pool.settings.pool.check_timeout / 4, || self.for_one_call()) {
            Ok(mut connection) => return connection.session().ping(),
            Err(error) => match error.kind() {
                ErrorKind::Cancelled | ErrorKind::PoolTimeout | ErrorKind::Overloaded => {
                    cancel::check()?
                }
                _ => return Err(error),
            },
        }
        // That SQLite answers says nothing of its disk, and a connection to it is cheap.
        if self.engine() == Engine::Postgres && pool.answers.load(Relaxed) > answers {
            return Ok(());
        }
        match Session::open(&pool.target, &pool.settings) {
            Ok(mut session) => {
                let answer = session.ping();
                session.client.close();
                answer
            }
            // The server has no room for one more connection, but this pool has some.
            Err(error) if error.sqlstate() == Some("53300") && self.stats().in_use > 0 => Ok(()),
            Err(error) => Err(error),
        }
    }
}
