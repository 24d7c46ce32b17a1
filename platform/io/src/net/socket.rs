//! What every kind of socket shares: a non-blocking descriptor and two timeouts.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketFlags, SocketType,
};
use selvage_runtime::lowlevel::{Fd, Interest};
use selvage_runtime::time;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The kernel lowers this to `net.core.somaxconn`.
pub(super) const DEEPEST_BACKLOG: i32 = i32::MAX;
/// `UIO_MAXIOV`: the kernel refuses a call with more parts.
const MAX_PARTS: usize = 1024;

/// A timeout in nanoseconds, where 0 is none.
#[derive(Debug, Default)]
pub(super) struct Timeout(AtomicU64);

impl Timeout {
    pub(super) fn set(&self, timeout: Option<Duration>) -> io::Result<()> {
        let nanos = match timeout {
            None => 0,
            Some(Duration::ZERO) => return Err(invalid("a timeout cannot be zero")),
            Some(timeout) => u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX),
        };
        self.0.store(nanos, Relaxed);
        Ok(())
    }

    #[inline]
    pub(super) fn get(&self) -> Option<Duration> {
        Some(self.0.load(Relaxed))
            .filter(|&nanos| nanos != 0)
            .map(Duration::from_nanos)
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.get().map(time::after)
    }
}

/// Clones of a socket share one of these, as `std`'s share their timeouts.
#[derive(Debug)]
pub(super) struct Socket {
    pub(super) fd: Fd,
    pub(super) read_timeout: Timeout,
    pub(super) write_timeout: Timeout,
}

impl Socket {
    /// `fd` is non-blocking already.
    pub(super) fn new(fd: OwnedFd) -> Arc<Self> {
        let (read_timeout, write_timeout) = Default::default();
        Arc::new(Self {
            fd: Fd::new(fd),
            read_timeout,
            write_timeout,
        })
    }

    pub(super) fn open(family: AddressFamily, kind: SocketType) -> io::Result<Arc<Self>> {
        Ok(Self::new(net::socket_with(family, kind, FLAGS, None)?))
    }

    pub(super) fn pair(kind: SocketType) -> io::Result<(Arc<Self>, Arc<Self>)> {
        let (first, second) = net::socketpair(AddressFamily::UNIX, kind, FLAGS, None)?;
        Ok((Self::new(first), Self::new(second)))
    }

    /// Takes over one of `std`'s sockets, with its timeouts.
    pub(super) fn adopt(socket: impl Into<OwnedFd>) -> io::Result<Arc<Self>> {
        use net::sockopt::{Timeout, socket_timeout};
        let fd = socket.into();
        rustix::io::ioctl_fionbio(&fd, true)?;
        let socket = Self::new(fd);
        let read = socket_timeout(&socket, Timeout::Recv)?;
        let write = socket_timeout(&socket, Timeout::Send)?;
        socket.read_timeout.set(read)?;
        socket.write_timeout.set(write)?;
        Ok(socket)
    }

    /// Runs `call` once there is something to read, within the read timeout.
    pub(super) fn when_readable<T>(
        &self,
        mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let deadline = self.read_timeout.deadline();
        self.fd.io(Interest::Read, deadline, |fd| Ok(call(fd)?))
    }

    /// Runs `call` once there is room to write, within the write timeout.
    pub(super) fn when_writable<T>(
        &self,
        mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let deadline = self.write_timeout.deadline();
        self.fd.io(Interest::Write, deadline, |fd| Ok(call(fd)?))
    }

    pub(super) fn accept(&self) -> io::Result<(Arc<Self>, Option<SocketAddrAny>)> {
        let (fd, peer) = self.when_readable(accept)?;
        Ok((Self::new(fd), peer))
    }

    pub(super) fn try_accept(&self) -> io::Result<(Arc<Self>, Option<SocketAddrAny>)> {
        let (fd, peer) = accept(self.fd.as_fd())?;
        Ok((Self::new(fd), peer))
    }

    pub(super) fn recv(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        self.when_readable(|fd| Ok(net::recv(fd, &mut *buffer, flags)?.0))
    }

    pub(super) fn recv_from(
        &self,
        buffer: &mut [u8],
        flags: RecvFlags,
    ) -> io::Result<(usize, Option<SocketAddrAny>)> {
        let (read, _, sender) = self.when_readable(|fd| net::recvfrom(fd, &mut *buffer, flags))?;
        Ok((read, sender))
    }

    pub(super) fn send_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if let [only] = parts {
            return self.fd.send(only, self.write_timeout.deadline());
        }
        // Skipping empty parts keeps the cap from turning a write into one of nothing.
        let parts = &parts[parts.iter().take_while(|part| part.is_empty()).count()..];
        let parts = &parts[..parts.len().min(MAX_PARTS)];
        self.when_writable(|fd| {
            net::sendmsg(fd, parts, &mut Default::default(), SendFlags::NOSIGNAL)
        })
    }

    pub(super) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let how = match how {
            Shutdown::Read => net::Shutdown::Read,
            Shutdown::Write => net::Shutdown::Write,
            Shutdown::Both => net::Shutdown::Both,
        };
        Ok(net::shutdown(self, how)?)
    }
}

impl_as_fd!(Socket, this => this.fd);

pub(super) fn invalid(message: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

fn accept(listener: BorrowedFd<'_>) -> Result<(OwnedFd, Option<SocketAddrAny>), Errno> {
    loop {
        match net::acceptfrom_with(listener, FLAGS) {
            // The client gave up while it was queued, which is no fault of the listener's.
            Err(Errno::CONNABORTED) => {}
            result => return result,
        }
    }
}
