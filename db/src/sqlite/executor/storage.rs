//! The files on disk: whether they can grow, and whether the main one holds every commit.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use selvage_runtime::time;

use super::Executor;
use crate::{Error, ErrorKind, Result};

impl Executor {
    /// Reads the file. After a write has found the disk full, it fails until 256 KiB fit again.
    pub(in crate::sqlite) fn ping(&mut self) -> Result<()> {
        self.query(c"PRAGMA schema_version")?;
        if !self.database.full.load(Relaxed) {
            return Ok(());
        }
        // This keeps the connection, and so goes ahead of the writers that are about to fail.
        self.written = true;
        let mut write = || {
            self.begin(true)?;
            self.command(c"CREATE TABLE selvage_space_check AS SELECT zeroblob(262144)")?;
            Ok(self.handle.flush()?)
        };
        let written: Result<()> = write();
        self.rollback()?;
        written.map_err(|error| error.wrap(ErrorKind::Full, "the disk is still full"))?;
        self.database.full.store(false, Relaxed);
        Ok(())
    }

    /// Copies the write-ahead log into the main file. A reader of an old snapshot holds part of
    /// it back, and is given `limit` to finish.
    pub(in crate::sqlite) fn checkpoint(&mut self, limit: Duration) -> Result<()> {
        let give_up = time::after(limit);
        loop {
            let row = self.query(c"PRAGMA wal_checkpoint(PASSIVE)")?;
            let row = row.expect("a checkpoint reports its progress");
            let (busy, logged, copied): (bool, i64, i64) = row.read()?;
            if !busy && copied == logged {
                return Ok(());
            }
            if time::now() >= give_up {
                return Err(Error::new(ErrorKind::Busy, "it is still in use"));
            }
            // This may run in a drop, where the thread cannot always park.
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
