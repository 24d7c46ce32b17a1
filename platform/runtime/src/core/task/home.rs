//! Where a wake goes: to a carrier's queue, or to a blocked OS thread.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::event::{EventfdFlags, eventfd};

use super::memory::Spares;
use super::{Mailbox, Task, TaskPtr, host};
use crate::primitive;

pub(crate) enum Home {
    None,
    Carrier(*const Mailbox),
    Os(Arc<OsParker>),
}

/// The part of a carrier that its running thread uses.
pub(crate) struct Host {
    /// Only compared, to tell this carrier's tasks from others'.
    mailbox: *const Mailbox,
    /// The threads that must run here, oldest first.
    pub(crate) ready: RefCell<VecDeque<TaskPtr>>,
    pub(crate) blocks: RefCell<Spares>,
    /// The ids that it has drawn and not used.
    pub(super) next_id: Cell<(u64, u64)>,
}

impl Host {
    pub(crate) fn new(mailbox: &Mailbox) -> Self {
        Self {
            mailbox,
            ready: RefCell::default(),
            blocks: RefCell::default(),
            next_id: Cell::default(),
        }
    }

    #[inline]
    pub(crate) fn is_home_of(&self, task: &Task) -> bool {
        matches!(task.home(), Home::Carrier(mailbox) if *mailbox == self.mailbox)
    }

    #[inline]
    pub(crate) fn push_ready(&self, task: TaskPtr) {
        self.ready.borrow_mut().push_back(task);
    }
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
    #[inline(always)]
    pub(crate) fn schedule(&self) {
        match host() {
            Some(here) if here.is_home_of(self) => here.push_ready(self.ptr()),
            _ => self.schedule_elsewhere(),
        }
    }

    /// As [`Self::schedule`], without using the caller's carrier.
    #[inline(never)]
    pub(crate) fn schedule_elsewhere(&self) {
        match self.home() {
            // SAFETY: the task cannot finish, nor its runtime end, until it is queued.
            Home::Carrier(mailbox) => unsafe { Mailbox::send(*mailbox, self.ptr()) },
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

/// An eventfd that interrupts a wait in the kernel. Carriers watch its edges and never read it.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub(crate) fn ring(&self) {
        // The only failure is a counter at 2^64.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
