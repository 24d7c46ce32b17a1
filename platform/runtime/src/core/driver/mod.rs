//! How a carrier does I/O. It learns from epoll which descriptors are ready. With io_uring it then
//! receives and sends in batches, and where that is refused, each thread makes its own calls.

mod courtesy;
mod epoll;
mod files;
mod uring;

use std::cell::Cell;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use courtesy::Courtesy;
use epoll::Epoll;
pub(crate) use epoll::{Registrations, Watched};
pub(crate) use files::{FileRing, Operation};
use rustix::event::PollFlags;
pub(crate) use uring::{Ring, Transfer, length};

use super::task::Bell;

/// The kernel interface that a runtime's I/O goes through.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::runtime::Driver;
///
/// assert_eq!("io_uring".parse::<Driver>()?, Driver::IoUring);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// io_uring where a real ring can be made, and epoll otherwise.
    #[default]
    Auto,
    /// io_uring, or fail to start.
    IoUring,
    /// epoll, with files on a pool of OS threads.
    Epoll,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

impl FromStr for Driver {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        let named = |driver: &Self| driver.to_string().eq_ignore_ascii_case(name.trim());
        [Self::Auto, Self::IoUring, Self::Epoll]
            .into_iter()
            .find(named)
            .ok_or_else(|| {
                let message = format!("unknown driver {name:?}: use auto, io_uring or epoll");
                io::Error::new(io::ErrorKind::InvalidInput, message)
            })
    }
}

impl serde::Serialize for Driver {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Which way a descriptor should be ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// For reading or accepting.
    Read,
    /// For writing or connecting.
    Write,
}

impl Interest {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }

    pub(crate) fn flags(self) -> PollFlags {
        match self {
            Self::Read => PollFlags::IN,
            Self::Write => PollFlags::OUT,
        }
    }
}

pub(crate) struct Reactor {
    pub(crate) epoll: Epoll,
    pub(crate) ring: Option<Ring>,
    pub(crate) courtesy: Courtesy,
    /// Whether the last poll only sent.
    skipped: Cell<bool>,
}

impl Reactor {
    /// Call it on the carrier: closing a ring interrupts the OS thread that made it.
    pub(crate) fn new(driver: Driver, ring_entries: u32, bell: &Bell) -> io::Result<Self> {
        let ring = (driver != Driver::Epoll).then(|| Ring::new(ring_entries));
        Ok(Self {
            ring: ring.transpose()?,
            epoll: Epoll::new(bell)?,
            courtesy: Courtesy::new(),
            skipped: Cell::new(false),
        })
    }

    /// Sends what is queued and wakes the threads whose I/O is done, waiting up to `limit` for the
    /// first of them or for the bell.
    #[inline]
    pub(crate) fn poll(&self, mut limit: Option<Duration>) {
        if limit != Some(Duration::ZERO) && !self.has_sends() {
            let yielded = self.courtesy.pay();
            limit = limit.map(|limit| limit.saturating_sub(yielded));
        }
        let Some(ring) = &self.ring else {
            return self.epoll.poll(limit, None);
        };
        if !ring.is_empty() {
            ring.flush();
            // The senders are ready now, and most will wait again before anything new arrives.
            if !self.skipped.replace(true) {
                return;
            }
            limit = Some(Duration::ZERO);
        }
        self.skipped.set(false);
        self.epoll.poll(limit, Some(ring));
        ring.flush();
    }

    pub(crate) fn has_waiters(&self) -> bool {
        self.epoll.has_waiters() || self.has_sends()
    }

    /// Whether the next poll has something to send, and so will not wait.
    pub(crate) fn has_sends(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| !ring.is_empty())
    }
}
