//! Where a wake goes: to a carrier's queue, or to a blocked OS thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use super::Task;
use crate::carrier::Remote;
use crate::driver::Bell;
use crate::{context, primitive};

pub(crate) enum Home {
    None,
    Carrier(*const Remote),
    Os(Arc<OsParker>),
}

/// Wakes an OS thread from either of its two ways to block.
pub(crate) struct OsParker {
    thread: primitive::os::Thread,
    /// Made when the thread first waits in `poll(2)`.
    bell: OnceLock<Bell>,
}

impl OsParker {
    pub(crate) fn current() -> Arc<Self> {
        Arc::new(Self {
            thread: primitive::os::current(),
            bell: OnceLock::new(),
        })
    }
}

impl Task {
    /// Makes the task's current or next park return.
    #[inline]
    pub(crate) fn wake(&self) {
        if self.signal.wake() {
            self.schedule();
        }
    }

    /// Gets a task running again, for the waker that found it parked.
    #[inline]
    pub(crate) fn schedule(&self) {
        match (self.home(), context::carrier()) {
            (Home::Carrier(remote), Some(here)) if here.is(*remote) => here.push_ready(self.ptr()),
            _ => self.schedule_elsewhere(),
        }
    }

    #[inline(never)]
    fn schedule_elsewhere(&self) {
        match self.home() {
            // SAFETY: the task cannot finish, nor its runtime end, until it is queued.
            Home::Carrier(remote) => unsafe { Remote::send(*remote, self.ptr()) },
            Home::Os(parker) => {
                parker.thread.unpark();
                if let Some(bell) = parker.bell.get() {
                    bell.ring();
                }
            }
            Home::None => unreachable!("a task settles before it parks"),
        }
    }

    /// For the task itself, and for wakers that have seen it parked.
    #[inline]
    pub(crate) fn home(&self) -> &Home {
        // SAFETY: for those callers the one write, in `settle`, has already happened.
        self.home.with(|home| unsafe { &*home })
    }

    /// A descriptor that turns readable when this task, on its OS thread, is woken.
    pub(crate) fn bell(&self) -> io::Result<BorrowedFd<'_>> {
        let Home::Os(parker) = self.home() else {
            unreachable!("virtual threads wait through their carrier's driver")
        };
        if parker.bell.get().is_none() {
            let _ = parker.bell.set(Bell::new()?);
        }
        Ok(parker.bell.wait().as_fd())
    }
}
