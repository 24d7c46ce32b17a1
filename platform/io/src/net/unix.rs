use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self as std_net, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SendFlags, SocketAddrAny, SocketAddrUnix, SocketType};
use selvage_runtime::time;

use super::socket::{DEEPEST_BACKLOG, Socket};
use crate::blocking::{on_pool, with_backoff};

/// A socket that accepts connections at a path.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// use selvage::net::{UnixListener, UnixStream};
/// use std::io::Write;
///
/// # let directory = tempfile::tempdir()?;
/// let path = directory.path().join("control.sock");
/// let listener = UnixListener::bind(&path)?;
/// UnixStream::connect(&path)?.write_all(b"reload")?;
/// let (stream, _) = listener.accept()?;
/// assert_eq!(std::io::read_to_string(stream)?, "reload");
/// # anyhow::Ok(())
/// ```
pub struct UnixListener {
    socket: Arc<Socket>,
}

socket_methods!(UnixListener, std_net::UnixListener, unix_address -> SocketAddr);
listener_methods!(UnixListener, UnixStream, unix_address -> SocketAddr);

impl UnixListener {
    /// Listens at `path`, which must not exist, and which stays after the listener is dropped.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        let socket = bound(path.as_ref(), SocketType::STREAM)?;
        rustix::net::listen(&socket, DEEPEST_BACKLOG)?;
        Ok(Self { socket })
    }
}

/// A connection to a process on this machine. [`UnixListener`] has an example.
///
/// `&UnixStream` reads and writes too, so one thread can read while another writes.
pub struct UnixStream {
    socket: Arc<Socket>,
}

socket_methods!(UnixStream, std_net::UnixStream, unix_address -> SocketAddr);
stream_methods!(UnixStream, unix_address -> SocketAddr);

impl UnixStream {
    /// Connects to `path`, parking while the listener's backlog is full.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::connect_until(path.as_ref(), None)
    }

    /// As [`connect`](Self::connect), parking for at most `timeout`.
    pub fn connect_timeout(path: impl AsRef<Path>, timeout: Duration) -> io::Result<Self> {
        Self::connect_until(path.as_ref(), Some(time::after(timeout)))
    }

    /// Creates two streams connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        Socket::pair(SocketType::STREAM).map(|(a, b)| (Self { socket: a }, Self { socket: b }))
    }

    fn connect_until(path: &Path, deadline: Option<Instant>) -> io::Result<Self> {
        let address = kernel_address(path)?;
        let socket = Socket::open(AddressFamily::UNIX, SocketType::STREAM)?;
        // The kernel signals no readiness when a full backlog gains room.
        with_backoff(deadline, || Ok(rustix::net::connect(&socket, &address)?))?;
        Ok(Self { socket })
    }
}

/// A datagram socket between processes on this machine.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// let (service, supervisor) = selvage::net::UnixDatagram::pair()?;
/// service.send(b"READY=1")?;
/// assert_eq!(supervisor.recv(&mut [0; 64])?, 7);
/// # anyhow::Ok(())
/// ```
pub struct UnixDatagram {
    socket: Arc<Socket>,
}

socket_methods!(UnixDatagram, std_net::UnixDatagram, unix_address -> SocketAddr);
datagram_methods!(UnixDatagram, unix_address -> SocketAddr);

impl UnixDatagram {
    /// Receives at `path`, which must not exist, and which stays after the socket is dropped.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        bound(path.as_ref(), SocketType::DGRAM).map(|socket| Self { socket })
    }

    /// Creates a socket with no address, which can only send.
    pub fn unbound() -> io::Result<Self> {
        Socket::open(AddressFamily::UNIX, SocketType::DGRAM).map(|socket| Self { socket })
    }

    /// Creates two sockets connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        Socket::pair(SocketType::DGRAM).map(|(a, b)| (Self { socket: a }, Self { socket: b }))
    }

    /// Makes `path` the peer of [`send`](Self::send), and the only sender that is heard.
    pub fn connect(&self, path: impl AsRef<Path>) -> io::Result<()> {
        Ok(rustix::net::connect(self, &kernel_address(path.as_ref())?)?)
    }

    /// Sends one datagram to `path`, parking while that socket's queue is full.
    pub fn send_to(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        let address = kernel_address(path.as_ref())?;
        let send = || rustix::net::sendto(self, bytes, SendFlags::NOSIGNAL, &address);
        // The kernel signals room in a receiver's queue only to a socket connected to it.
        with_backoff(self.socket.write_timeout.deadline(), || Ok(send()?))
    }

    /// Closes one or both directions.
    pub fn shutdown(&self, how: std::net::Shutdown) -> io::Result<()> {
        self.socket.shutdown(how)
    }
}

fn bound(path: &Path, kind: SocketType) -> io::Result<Arc<Socket>> {
    let address = kernel_address(path)?;
    let socket = Socket::open(AddressFamily::UNIX, kind)?;
    // Binding creates a file.
    on_pool(|| Ok(rustix::net::bind(&socket, &address)?))?;
    Ok(socket)
}

fn kernel_address(path: &Path) -> io::Result<SocketAddrUnix> {
    // `std` says why a path is too long or otherwise unfit.
    SocketAddr::from_pathname(path)?;
    Ok(SocketAddrUnix::new(path)?)
}

fn unix_address(address: Option<SocketAddrAny>) -> io::Result<SocketAddr> {
    let address = address.map_or(Ok(SocketAddrUnix::new_unnamed()), TryInto::try_into)?;
    // rustix reads an unnamed address as an empty abstract name.
    match address.abstract_name().filter(|name| !name.is_empty()) {
        Some(name) => SocketAddr::from_abstract_name(name),
        // The empty path is the unnamed address.
        None => SocketAddr::from_pathname(OsStr::from_bytes(address.path_bytes().unwrap_or(b""))),
    }
}
