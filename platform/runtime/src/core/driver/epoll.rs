//! The epoll driver: one edge-triggered instance for each carrier.
//!
//! A descriptor is registered with each carrier that waits on it. All that a carrier knows about
//! it is in that carrier's own table, indexed by descriptor number, so nothing here is shared. An
//! event left over from an earlier holder of the number only causes a spare wake.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, sockopt::socket_domain};

use super::Interest;
use crate::core::task::{Bell, Task, TaskPtr};
use crate::primitive::SpinLock;

const BELL: u64 = u64::MAX;

pub(crate) struct Epoll {
    fd: Arc<OwnedFd>,
    events: RefCell<Vec<Event>>,
    table: RefCell<Vec<Entry>>,
    waiters: Cell<usize>,
    /// Whether the kernel takes timeouts finer than a millisecond (`epoll_pwait2`, Linux 5.11).
    precise: Cell<bool>,
}

#[derive(Default)]
struct Entry {
    /// Whose registration this is; 0 for nobody's.
    owner: u64,
    /// A short read may leave something behind that no edge will announce: a close, an error, the
    /// bytes after TCP's urgent mark, or those after a Unix message that carries descriptors.
    always_try: bool,
    directions: [Direction; 2],
}

#[derive(Default)]
struct Direction {
    /// The descriptor was found not ready, and no edge has come since.
    drained: bool,
    waiters: Vec<TaskPtr>,
}

/// Where one descriptor is registered.
pub(crate) struct Registrations {
    id: u64,
    instances: SpinLock<Vec<Weak<OwnedFd>>>,
}

impl Registrations {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT.fetch_add(1, Relaxed),
            instances: SpinLock::default(),
        }
    }

    /// Closing is not enough: a registration lasts as long as any duplicate of the descriptor.
    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) {
        let instances = std::mem::take(&mut *self.instances.lock());
        for instance in instances.iter().filter_map(Weak::upgrade) {
            let _ = epoll::delete(&instance, fd);
        }
    }
}

impl Epoll {
    pub(super) fn new(bell: &Bell) -> io::Result<Self> {
        let fd = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(
            &fd,
            bell,
            EventData::new_u64(BELL),
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(Self {
            fd: Arc::new(fd),
            events: RefCell::new(Vec::with_capacity(256)),
            table: RefCell::default(),
            waiters: Cell::new(0),
            precise: Cell::new(true),
        })
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.get() > 0
    }

    fn with_entry<T>(
        &self,
        fd: BorrowedFd<'_>,
        of: &Registrations,
        f: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        let mut table = self.table.borrow_mut();
        table
            .get_mut(fd.as_raw_fd() as usize)
            .filter(|entry| entry.owner == of.id)
            .map(f)
    }

    /// Whether trying the descriptor now would only fail.
    #[inline]
    pub(crate) fn is_drained(
        &self,
        fd: BorrowedFd<'_>,
        of: &Registrations,
        interest: Interest,
    ) -> bool {
        self.with_entry(fd, of, |entry| {
            !entry.always_try && entry.directions[interest as usize].drained
        }) == Some(true)
    }

    #[inline]
    pub(crate) fn set_drained(&self, fd: BorrowedFd<'_>, of: &Registrations, interest: Interest) {
        self.with_entry(fd, of, |entry| {
            entry.directions[interest as usize].drained = true
        });
    }

    /// Has the next edge wake `waiter`, which has just found the descriptor not ready. It must call
    /// [`Self::remove_waiter`] before it finishes.
    #[inline]
    pub(crate) fn add_waiter(
        &self,
        fd: BorrowedFd<'_>,
        of: &Registrations,
        interest: Interest,
        waiter: &Task,
    ) -> io::Result<()> {
        if self.with_entry(fd, of, |_| ()).is_none() {
            self.register(fd, of)?;
        }
        self.with_entry(fd, of, |entry| {
            let direction = &mut entry.directions[interest as usize];
            direction.drained = true;
            direction.waiters.push(waiter.ptr());
        });
        self.waiters.set(self.waiters.get() + 1);
        Ok(())
    }

    /// Returns whether an edge came meanwhile.
    #[inline]
    pub(crate) fn remove_waiter(
        &self,
        fd: BorrowedFd<'_>,
        of: &Registrations,
        interest: Interest,
        waiter: &Task,
    ) -> bool {
        self.waiters.set(self.waiters.get() - 1);
        let drained = self.with_entry(fd, of, |entry| {
            let direction = &mut entry.directions[interest as usize];
            direction.waiters.retain(|&other| other != waiter.ptr());
            direction.drained
        });
        drained == Some(false)
    }

    #[cold]
    fn register(&self, fd: BorrowedFd<'_>, of: &Registrations) -> io::Result<()> {
        let index = fd.as_raw_fd() as usize;
        let flags =
            EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET;
        epoll::add(&self.fd, fd, EventData::new_u64(index as u64), flags)?;
        of.instances.lock().push(Arc::downgrade(&self.fd));
        let mut table = self.table.borrow_mut();
        if table.len() <= index {
            table.resize_with(index + 1, Entry::default);
        }
        table[index] = Entry {
            owner: of.id,
            always_try: socket_domain(fd) == Ok(AddressFamily::UNIX),
            ..Entry::default()
        };
        Ok(())
    }

    pub(super) fn poll(&self, limit: Option<Duration>) {
        if limit == Some(Duration::ZERO) && !self.has_waiters() {
            return;
        }
        let mut events = self.events.borrow_mut();
        self.fetch(&mut events, limit);
        let mut table = self.table.borrow_mut();
        for Event { flags, data, .. } in events.drain(..) {
            let Some(entry) = table.get_mut(data.u64() as usize) else {
                continue;
            };
            let failed = EventFlags::HUP | EventFlags::ERR;
            entry.always_try |= flags.intersects(failed | EventFlags::RDHUP | EventFlags::PRI);
            let masks = [EventFlags::IN | EventFlags::RDHUP, EventFlags::OUT];
            for (direction, mask) in entry.directions.iter_mut().zip(masks) {
                if flags.intersects(mask | failed) {
                    direction.drained = false;
                    direction.waiters.drain(..).for_each(|waiter| waiter.wake());
                }
            }
        }
    }

    fn fetch(&self, events: &mut Vec<Event>, limit: Option<Duration>) {
        let limit = limit.map(|limit| limit.min(Duration::from_secs(86_400)));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        if self.precise.get() {
            let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
            let (fd, room) = (self.fd.as_raw_fd(), events.capacity());
            // SAFETY: `Event` and `Timespec` have the kernel's layout, and the kernel writes at
            // most `room` events and returns how many.
            unsafe {
                let count = libc::syscall(
                    libc::SYS_epoll_pwait2,
                    fd,
                    events.as_mut_ptr(),
                    room,
                    limit,
                    0_usize,
                    0_usize,
                );
                if count >= 0 {
                    return events.set_len(count as usize);
                }
            }
            self.precise
                .set(io::Error::last_os_error().kind() == io::ErrorKind::Interrupted);
            return;
        }
        match epoll::wait(&self.fd, spare_capacity(events), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => panic!("epoll_wait failed: {error}"),
        }
    }
}
