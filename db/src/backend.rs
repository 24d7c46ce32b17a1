//! What the pool and its sessions need from an engine. `postgres` and `sqlite` implement it.
//!
//! A method with a default concerns one engine only, and the default is right for the other.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::cancel;
use selvage_runtime::overload::Permit;

use crate::request::{Copy, Output, Request};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result, Row, TransactionOptions};

/// A database engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// PostgreSQL, for `postgres://` and `postgresql://` URLs.
    Postgres,
    /// SQLite, for `sqlite:` URLs.
    Sqlite,
}

/// The database that a URL names.
pub(crate) trait Target: Any + Send + Sync {
    fn engine(&self) -> Engine;
    /// Overrides the settings that the URL or the engine decides.
    fn adjust(&self, settings: &mut Settings);
    fn connect(self: Arc<Self>, settings: &Settings) -> Result<Box<dyn Client>>;

    /// Whether the data lives in its one connection, which must then never be replaced.
    fn is_in_memory(&self) -> bool {
        false
    }

    /// The file that holds the data, if this process opens it.
    fn file(&self) -> Option<&Path> {
        None
    }

    /// Makes that file hold every commit, even on a cancelled thread.
    fn checkpoint(self: Arc<Self>, _settings: &Settings, _limit: Duration) -> Result<()> {
        Ok(())
    }

    /// How many writers wait without a connection.
    fn queued_writers(&self) -> usize {
        0
    }

    /// Notes a writer that found too many of them waiting.
    fn turn_writer_away(&self) {}

    /// Parks until the caller is the first of those writers.
    fn queue_to_write(&self, _limit: Duration) -> Result<Permit> {
        unreachable!("only SQLite queues its writers")
    }
}

/// One connection. The methods that take `&self` never park.
pub(crate) trait Client: Any + Send {
    fn run(&mut self, request: Request, output: &mut Output) -> Result<()>;
    fn script(&mut self, sql: &str, transaction: Option<TransactionOptions>) -> Result<()>;
    /// Runs SQL of the driver's own, which neither commits nor changes the session.
    fn control(&mut self, sql: &str) -> Result<()>;
    fn start_stream(&mut self, request: Request) -> Result<()>;
    /// The next row of the stream that has started.
    fn next_row(&mut self) -> Result<Option<Row>>;
    /// Ends a stream that was not read to its end.
    fn finish_pending(&mut self) -> Result<()>;
    fn rollback(&mut self) -> Result<()>;
    fn ping(&mut self) -> Result<()>;
    /// Ends the session and waits until the database has let go of it.
    fn close(self: Box<Self>);

    fn in_transaction(&self) -> bool;
    /// Whether the database's last word was that this session has nothing in progress.
    fn is_idle(&self) -> bool;
    /// Whether a borrower may have left something that the next must not meet.
    fn is_changed(&self) -> bool;
    /// Takes the session as it now is for the state that every borrower starts from.
    fn mark_unchanged(&mut self);
    /// Clears what borrowers and the set-up SQL have left. Returns `false` if that takes a new
    /// connection.
    fn reset(&mut self) -> Result<bool>;

    /// Runs a `COPY` to or from the client, and returns its number of rows.
    fn copy(&mut self, _sql: &str, _: Option<TransactionOptions>, _: Copy) -> Result<u64> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "only PostgreSQL has COPY",
        ))
    }

    /// Whether an idle session's socket is open and silent, as it should be.
    fn is_quiet(&self) -> bool {
        true
    }

    /// Whether the network or the server ended the session, and so perhaps the others too.
    fn was_lost(&self) -> bool {
        false
    }

    /// Whether the session has state that a pooler would pass on to its other clients.
    fn shares_session(&self) -> bool {
        false
    }

    /// Lets go of a stream, if that takes no waiting. Never parks.
    fn drop_stream(&mut self) {}

    /// Rolls back if that takes no waiting. Never parks.
    fn try_rollback(&mut self) {}

    /// Forgets the borrower. Never parks.
    fn end_loan(&mut self) {}

    /// Takes over the contents of another connection's database in memory.
    fn copy_from(&mut self, _source: &mut dyn Client) -> Result<()> {
        unreachable!("only SQLite has databases in memory")
    }

    /// Moves the connection into a new client, so that its borrower can queue to write without it.
    fn detach(&mut self) -> Box<dyn Client> {
        unreachable!("only SQLite queues its writers")
    }

    fn is_detached(&self) -> bool {
        false
    }

    /// Lets the next write go ahead, since its borrower has reached the front of the queue.
    fn admit_writer(&mut self, _place: Permit) {}

    /// Passes that place on, unless a transaction needs it. The write may never have started.
    fn release_turn(&mut self) {}
}

/// Runs `work` for at most `limit`. If that passes, and the caller is not itself cancelled, the
/// error is of `kind` and says what the database did not do.
pub(crate) fn within<T>(
    limit: Duration,
    kind: ErrorKind,
    missed: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    cancel::with_timeout(limit, work).map_err(|error| match error.kind() {
        ErrorKind::Cancelled if cancel::check().is_ok() => {
            Error::new(kind, format!("the database did not {missed} in {limit:?}"))
        }
        _ => error,
    })
}

pub(crate) fn connect_within<T>(limit: Duration, connect: impl FnOnce() -> Result<T>) -> Result<T> {
    within(limit, ErrorKind::Connect, "accept a connection", connect)
}
