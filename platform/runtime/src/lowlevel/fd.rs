//! A non-blocking descriptor that any thread, on any driver, can wait on.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, io};

use io_uring::{opcode, types};
use rustix::event::{PollFlags, epoll};
use rustix::net::{RecvFlags, SendFlags};

use crate::core::carrier;
use crate::core::clock::Nanos;
use crate::core::driver::{Interest, Reactor, Registrations};
use crate::core::io::{reactor, submit, wait_for_edge, wait_on_os_thread};
use crate::{cancel, time};

/// `IORING_RECVSEND_POLL_FIRST`: wait for readiness before the first try.
const POLL_FIRST: u16 = 1;
/// How often a write to a half-closed peer is tried when the process is out of descriptors.
const WITHOUT_A_WATCHER: Duration = Duration::from_millis(10);

/// A pollable descriptor. It belongs to no carrier.
///
/// Each call fails with `TimedOut` past its deadline, or with the thread's cancellation. A call
/// that fails either way had no effect.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::lowlevel::{Fd, Interest};
///
/// let (left, right) = std::os::unix::net::UnixStream::pair()?;
/// left.set_nonblocking(true)?;
/// right.set_nonblocking(true)?;
/// let (left, right) = (Fd::new(left.into()), Fd::new(right.into()));
/// let sender = selvage::thread::spawn(move || left.send(b"hi", None));
///
/// // Any system call that can report `WouldBlock` parks in this way.
/// let mut buffer = [0; 2];
/// right.io(Interest::Read, None, |fd| Ok(rustix::io::read(fd, &mut buffer)?))?;
/// assert_eq!((&buffer, sender.join()??), (b"hi", 2));
/// # anyhow::Ok(())
/// ```
pub struct Fd {
    fd: OwnedFd,
    registrations: Registrations,
    /// The last read on a ring was short, so the next is likely to have to wait.
    drained: AtomicBool,
}

impl Fd {
    /// Takes a descriptor that is already non-blocking.
    pub fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            registrations: Registrations::new(),
            drained: AtomicBool::new(false),
        }
    }

    /// Reads from a connected stream socket.
    pub fn recv(&self, buffer: &mut [u8], deadline: Option<Instant>) -> io::Result<usize> {
        cancel::check()?;
        let until = deadline.into();
        if buffer.is_empty() {
            return Ok(0);
        }
        let reactor = reactor();
        match reactor {
            Some(Reactor::Ring(ring)) => {
                let drained = self.drained.load(Relaxed);
                let entry = opcode::Recv::new(self.raw(), buffer.as_mut_ptr(), length(buffer))
                    .ioprio(if drained { POLL_FIRST } else { 0 });
                // SAFETY: the buffer and descriptor are borrowed for the whole call.
                match unsafe { submit(ring, entry.build(), "read", until) } {
                    Ok(count) => {
                        self.drained.store(count < length(buffer), Relaxed);
                        return Ok(count as usize);
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // The kernel may not have tried yet, so our own timeout still gets one try.
                    Err(error)
                        if drained
                            && error.kind() == io::ErrorKind::TimedOut
                            && error.raw_os_error().is_none() => {}
                    Err(error) => return Err(error),
                }
            }
            Some(Reactor::Epoll(epoll))
                if epoll.is_drained(self.as_fd(), &self.registrations, Interest::Read) =>
            {
                // The edge may not have been collected yet, so a timeout still gets one try.
                if let Err(error) = self.wait(Interest::Read, until)
                    && error.kind() != io::ErrorKind::TimedOut
                {
                    return Err(error);
                }
            }
            _ => {}
        }
        let recv =
            |fd: BorrowedFd<'_>| Ok(rustix::net::recv(fd, &mut *buffer, RecvFlags::empty())?.0);
        let count = self.retry(Interest::Read, until, recv)?;
        // A short read emptied the socket, which saves the next one a failing call.
        if let Some(Reactor::Epoll(epoll)) = reactor
            && (1..buffer.len()).contains(&count)
        {
            epoll.set_drained(self.as_fd(), &self.registrations, Interest::Read);
        }
        Ok(count)
    }

    /// Writes to a connected stream socket.
    pub fn send(&self, buffer: &[u8], deadline: Option<Instant>) -> io::Result<usize> {
        cancel::check()?;
        let until = deadline.into();
        if let Some(Reactor::Ring(ring)) = reactor() {
            let entry = opcode::Send::new(self.raw(), buffer.as_ptr(), length(buffer));
            // Left to wait for a half-closed peer, the kernel would block one of its own threads.
            let entry = entry.flags(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
            // SAFETY: the buffer and descriptor are borrowed for the whole call.
            match unsafe { submit(ring, entry.build(), "write", until) } {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return done.map(|count| count as usize),
            }
        }
        self.retry(Interest::Write, until, |fd| {
            Ok(rustix::net::send(fd, buffer, SendFlags::NOSIGNAL)?)
        })
    }

    /// Calls `operation` until it stops reporting `WouldBlock`, parking in between.
    pub fn io<T>(
        &self,
        interest: Interest,
        deadline: Option<Instant>,
        operation: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        cancel::check()?;
        self.retry(interest, deadline.into(), operation)
    }

    #[inline]
    fn retry<T>(
        &self,
        interest: Interest,
        until: Nanos,
        mut operation: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        carrier::spend_budget();
        loop {
            match operation(self.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.wait(interest, until)?
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                done => return done,
            }
        }
    }

    fn wait(&self, interest: Interest, until: Nanos) -> io::Result<()> {
        match reactor() {
            Some(Reactor::Ring(ring)) => {
                // A descriptor that is always ready would otherwise outrun cancellation.
                cancel::check()?;
                if until != Nanos::NEVER && until <= Nanos::now() {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                let poll = |fd: BorrowedFd<'_>, events: PollFlags| {
                    let entry =
                        opcode::PollAdd::new(types::Fd(fd.as_raw_fd()), events.bits() as u32);
                    // SAFETY: the descriptor is borrowed for the whole call.
                    unsafe { submit(ring, entry.build(), interest.label(), until) }
                };
                let events = poll(self.as_fd(), interest.flags())?;
                if interest == Interest::Read || events != PollFlags::RDHUP.bits() as u32 {
                    return Ok(());
                }
                // A ring reports a half-closed peer whether or not it is asked to, so its poll
                // would end at once for ever. epoll reports only what is asked.
                match self.watch_for_room() {
                    Ok(watcher) => poll(watcher.as_fd(), PollFlags::IN).map(drop),
                    Err(_) => Ok(time::sleep(WITHOUT_A_WATCHER)?),
                }
            }
            Some(Reactor::Epoll(epoll)) => {
                wait_for_edge(epoll, self.as_fd(), &self.registrations, interest, until)
            }
            None => wait_on_os_thread(self.as_fd(), interest, until),
        }
    }

    /// Makes a descriptor that is readable when this one can be written or has failed.
    #[cold]
    fn watch_for_room(&self) -> io::Result<OwnedFd> {
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &watcher,
            self,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::OUT,
        )?;
        Ok(watcher)
    }

    fn raw(&self) -> types::Fd {
        types::Fd(self.fd.as_raw_fd())
    }
}

fn length(buffer: &[u8]) -> u32 {
    buffer.len().min(i32::MAX as usize) as u32
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        self.registrations.remove(self.fd.as_fd());
    }
}

impl fmt::Debug for Fd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fd").field(&self.fd.as_raw_fd()).finish()
    }
}
