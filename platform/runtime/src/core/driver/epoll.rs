//! Readiness: one edge-triggered epoll instance for each carrier.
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

use super::{Interest, Ring, Transfer};
use crate::core::task::{Bell, Task, TaskPtr};
use crate::primitive::SpinLock;

const BELL: u64 = u64::MAX;
const EVENTS: EventFlags = (EventFlags::IN.union(EventFlags::OUT))
    .union(EventFlags::RDHUP.union(EventFlags::PRI))
    .union(EventFlags::ET);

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
    waiters: Vec<Waiter>,
}

struct Waiter {
    task: TaskPtr,
    /// What to receive for it before it is woken, or null.
    transfer: *const Transfer,
}

/// A descriptor, and where it is registered.
#[derive(Clone, Copy)]
pub(crate) struct Watched<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) registrations: &'a Registrations,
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

impl Direction {
    /// Acts on an edge. A transfer counts as draining the descriptor until its thread says not.
    #[inline]
    fn fire(&mut self, ring: Option<&Ring>) {
        self.drained = false;
        for waiter in self.waiters.drain(..) {
            // SAFETY: `add_waiter` asks that it stays valid, and its thread does not run, to remove
            // it, before the ring is flushed.
            unsafe {
                match (ring, waiter.transfer.as_ref()) {
                    (Some(ring), Some(transfer)) => {
                        ring.push(transfer);
                        self.drained = true;
                    }
                    _ => waiter.task.wake(),
                }
            }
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

    #[inline]
    fn with_entry<T>(&self, watched: Watched<'_>, f: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let mut table = self.table.borrow_mut();
        table
            .get_mut(watched.fd.as_raw_fd() as usize)
            .filter(|entry| entry.owner == watched.registrations.id)
            .map(f)
    }

    /// Whether trying the descriptor now would only fail.
    #[inline]
    pub(crate) fn is_drained(&self, watched: Watched<'_>, interest: Interest) -> bool {
        self.with_entry(watched, |entry| {
            !entry.always_try && entry.directions[interest as usize].drained
        }) == Some(true)
    }

    #[inline]
    pub(crate) fn set_drained(&self, watched: Watched<'_>, interest: Interest) {
        self.with_entry(watched, |entry| {
            entry.directions[interest as usize].drained = true
        });
    }

    /// For a thread whose transfer used up an edge and may have left something behind.
    pub(crate) fn set_ready(&self, watched: Watched<'_>, interest: Interest) {
        self.with_entry(watched, |entry| {
            entry.directions[interest as usize].fire(None)
        });
    }

    /// Has the kernel report the descriptor again if it is ready, in case its edge has been taken.
    #[cold]
    pub(crate) fn repeat_edge(&self, watched: Watched<'_>) {
        let data = EventData::new_u64(watched.fd.as_raw_fd() as u64);
        self.with_entry(watched, |_| {
            epoll::modify(&self.fd, watched.fd, data, EVENTS)
        });
    }

    /// Has the next edge wake `task`, which knows the descriptor not to be ready. With a `transfer`,
    /// that runs first.
    ///
    /// # Safety
    ///
    /// The task, and the transfer with its buffer, stay valid until [`Self::remove_waiter`].
    #[inline]
    pub(crate) unsafe fn add_waiter(
        &self,
        watched: Watched<'_>,
        interest: Interest,
        task: &Task,
        transfer: Option<&Transfer>,
    ) -> io::Result<()> {
        if self.with_entry(watched, |_| ()).is_none() {
            self.register(watched)?;
        }
        self.with_entry(watched, |entry| {
            let direction = &mut entry.directions[interest as usize];
            direction.drained = true;
            direction.waiters.push(Waiter {
                task: task.ptr(),
                transfer: transfer.map_or(std::ptr::null(), std::ptr::from_ref),
            });
        });
        self.waiters.set(self.waiters.get() + 1);
        Ok(())
    }

    /// Returns whether an edge came meanwhile.
    #[inline]
    pub(crate) fn remove_waiter(
        &self,
        watched: Watched<'_>,
        interest: Interest,
        task: &Task,
    ) -> bool {
        self.waiters.set(self.waiters.get() - 1);
        self.with_entry(watched, |entry| {
            let waiters = &mut entry.directions[interest as usize].waiters;
            let place = waiters.iter().position(|waiter| waiter.task == task.ptr());
            place.map(|place| waiters.remove(place)).is_none()
        }) == Some(true)
    }

    #[cold]
    fn register(&self, watched: Watched<'_>) -> io::Result<()> {
        let (fd, of) = (watched.fd, watched.registrations);
        let index = fd.as_raw_fd() as usize;
        epoll::add(&self.fd, fd, EventData::new_u64(index as u64), EVENTS)?;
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

    /// The caller flushes `ring` before any thread runs.
    pub(super) fn poll(&self, limit: Option<Duration>, ring: Option<&Ring>) {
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
                    direction.fire(ring);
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
