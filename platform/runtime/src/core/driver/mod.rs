//! How a carrier waits for I/O: io_uring, or epoll where that is refused.

mod epoll;
mod uring;

use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

pub(crate) use epoll::{Epoll, Registrations};
use rustix::event::PollFlags;
pub(crate) use uring::{Operation, Ring};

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
    /// io_uring, or fail to start. It needs Linux 6.1.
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

#[allow(clippy::large_enum_variant, reason = "there is one for each carrier")]
pub(crate) enum Reactor {
    Ring(Ring),
    Epoll(Epoll),
}

impl Reactor {
    /// Call it on the carrier: a ring belongs to the thread that made it.
    pub(crate) fn new(driver: Driver, ring_entries: u32, bell: &Bell) -> io::Result<Self> {
        match driver {
            Driver::Epoll => Epoll::new(bell).map(Self::Epoll),
            _ => Ring::new(ring_entries, bell).map(Self::Ring),
        }
    }

    /// Submits what is queued and wakes the threads whose I/O is done, waiting up to `limit` for
    /// the first of them or for the bell.
    #[inline]
    pub(crate) fn poll(&self, limit: Option<Duration>) {
        match self {
            Self::Ring(ring) => ring.poll(limit),
            Self::Epoll(epoll) => epoll.poll(limit),
        }
    }

    pub(crate) fn has_waiters(&self) -> bool {
        match self {
            Self::Ring(ring) => ring.has_waiters(),
            Self::Epoll(epoll) => epoll.has_waiters(),
        }
    }
}
