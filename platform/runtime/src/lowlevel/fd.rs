//! A non-blocking descriptor that any thread, on any driver, can wait on.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;
use std::{fmt, io};

use rustix::net::{RecvFlags, SendFlags};

use crate::cancel;
use crate::core::clock::Nanos;
use crate::core::driver::{Interest, Registrations, Watched};
use crate::core::io::{send_in_batch, wait_for_edge, wait_on_os_thread};
use crate::core::{carrier, task};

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
}

impl Fd {
    /// Takes a descriptor that is already non-blocking.
    pub fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            registrations: Registrations::new(),
        }
    }

    /// Reads from a connected stream socket.
    pub fn recv(&self, buffer: &mut [u8], deadline: Option<Instant>) -> io::Result<usize> {
        cancel::check()?;
        let until = deadline.into();
        if buffer.is_empty() {
            return Ok(0);
        }
        carrier::spend_budget();
        let Some(carrier) = carrier::hold() else {
            return self.retry(Interest::Read, until, |fd| receive(fd, buffer));
        };
        let (epoll, watched) = (&carrier.reactor.epoll, self.watched());
        let mut must_wait = epoll.is_drained(watched, Interest::Read);
        let mut has_tried = false;
        loop {
            if must_wait {
                match wait_for_edge(&carrier, watched, Interest::Read, Some(buffer), until) {
                    Ok(Some(count)) => {
                        carrier.reactor.courtesy.note_receive();
                        return Ok(count);
                    }
                    // The edge may not have been collected yet, so our own timeout gets one try.
                    Err(error) if has_tried || !is_own_timeout(&error) => return Err(error),
                    Ok(None) | Err(_) => {}
                }
            }
            match receive(self.as_fd(), buffer) {
                // A short read emptied the socket, which saves the next one a failing call.
                Ok(count) if (1..buffer.len()).contains(&count) => {
                    epoll.set_drained(watched, Interest::Read);
                    carrier.reactor.courtesy.note_receive();
                    return Ok(count);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return done,
            }
            (must_wait, has_tried) = (true, true);
        }
    }

    /// Writes to a connected stream socket.
    pub fn send(&self, buffer: &[u8], deadline: Option<Instant>) -> io::Result<usize> {
        cancel::check()?;
        // With nobody to share a system call with, a plain one costs less.
        if let Some(carrier) = carrier::hold()
            && (carrier.has_others() || carrier.reactor.has_sends())
        {
            carrier.reactor.courtesy.note_send();
            if let Some(ring) = &carrier.reactor.ring {
                match send_in_batch(&carrier, ring, self.as_fd(), buffer) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    done => return done,
                }
            }
        }
        carrier::spend_budget();
        self.retry(Interest::Write, deadline.into(), |fd| {
            Ok(rustix::net::send(
                fd,
                buffer,
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            )?)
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
        carrier::spend_budget();
        self.retry(interest, deadline.into(), operation)
    }

    #[inline]
    fn retry<T>(
        &self,
        interest: Interest,
        until: Nanos,
        mut operation: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let run = task::current().own.runs.get();
            match operation(self.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.wait(interest, until, run)?
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                done => return done,
            }
        }
    }

    fn wait(&self, interest: Interest, until: Nanos, tried_in: u32) -> io::Result<()> {
        let Some(carrier) = carrier::hold() else {
            return wait_on_os_thread(self.as_fd(), interest, until);
        };
        // If the carrier has run without this thread since its try, the edge may be gone.
        if task::current().own.runs.get() != tried_in {
            carrier.reactor.epoll.repeat_edge(self.watched());
        }
        wait_for_edge(&carrier, self.watched(), interest, None, until).map(drop)
    }

    #[inline]
    fn watched(&self) -> Watched<'_> {
        Watched {
            fd: self.as_fd(),
            registrations: &self.registrations,
        }
    }
}

/// It never blocks, even on a descriptor that would, since the caller may be holding its carrier.
#[inline]
fn receive(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(fd, buffer, RecvFlags::DONTWAIT)?.0)
}

fn is_own_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut && error.raw_os_error().is_none()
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
