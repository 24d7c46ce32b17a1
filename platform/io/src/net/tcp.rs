use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};
use selvage_runtime::lowlevel::Interest;
use selvage_runtime::{cancel, time};

use super::resolve::{ToSocketAddrs, family, ip_address, resolve, resolve_until, try_each};
use super::socket::{DEEPEST_BACKLOG, Socket, invalid};

/// A socket that accepts TCP connections. The [module](super) has an example.
pub struct TcpListener {
    socket: Arc<Socket>,
}

socket_methods!(TcpListener, std::net::TcpListener, ip_address -> SocketAddr);
listener_methods!(TcpListener, TcpStream, ip_address -> SocketAddr);

impl TcpListener {
    /// Listens on the first address of `target` that works. Port 0 picks a free port.
    ///
    /// The socket has `SO_REUSEADDR` and the deepest backlog that the system allows, and its
    /// connections start with `TCP_NODELAY`.
    pub fn bind(target: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(&resolve(target)?, |address, _| {
            let socket = Socket::open(family(address), SocketType::STREAM)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            if address.is_ipv6() {
                // So that `[::]` takes IPv4 too, whatever `net.ipv6.bindv6only` says.
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
            // Accepted sockets inherit it, which saves a system call for each.
            sockopt::set_tcp_nodelay(&socket, true)?;
            rustix::net::bind(&socket, &address)?;
            rustix::net::listen(&socket, DEEPEST_BACKLOG)?;
            Ok(Self { socket })
        })
    }
}

/// A TCP connection. The [module](super) has an example.
///
/// `&TcpStream` reads and writes too, so one thread can read while another writes. Unlike `std`'s,
/// a connection starts with `TCP_NODELAY`: wrap it in a `BufWriter` to gather small writes.
pub struct TcpStream {
    socket: Arc<Socket>,
}

socket_methods!(TcpStream, std::net::TcpStream, ip_address -> SocketAddr);
stream_methods!(TcpStream, ip_address -> SocketAddr);

impl TcpStream {
    /// Parks until it has connected to one of the addresses of `target`, tried in order.
    ///
    /// If it is cancelled, the server may see a connection that closes at once.
    pub fn connect(target: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_until(&target, None)
    }

    /// As [`connect`](Self::connect), within `timeout` for the look-up and all the attempts.
    ///
    /// Each address gets an equal share of the time that is left.
    pub fn connect_timeout(target: impl ToSocketAddrs, timeout: Duration) -> io::Result<Self> {
        Self::connect_until(&target, Some(time::after(timeout)))
    }

    /// Whether small writes are sent at once (`TCP_NODELAY`).
    pub fn nodelay(&self) -> io::Result<bool> {
        Ok(sockopt::tcp_nodelay(self)?)
    }

    /// Sets whether small writes are sent at once.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        Ok(sockopt::set_tcp_nodelay(self, nodelay)?)
    }

    /// Probes the peer after `idle` without traffic, and again at that interval, so that a dead
    /// connection fails. `None` stops probing. The kernel counts whole seconds, from 1 to 32,767.
    pub fn set_keepalive(&self, idle: Option<Duration>) -> io::Result<()> {
        if let Some(idle) = idle {
            sockopt::set_tcp_keepidle(self, idle)?;
            sockopt::set_tcp_keepintvl(self, idle)?;
        }
        Ok(sockopt::set_socket_keepalive(self, idle.is_some())?)
    }

    /// With zero, dropping the stream resets the connection; with `None` it closes in order.
    /// Anything else would block in `drop`, and is refused.
    pub fn set_linger(&self, linger: Option<Duration>) -> io::Result<()> {
        if linger.is_some_and(|linger| !linger.is_zero()) {
            return Err(invalid(
                "a linger time other than zero would block when the socket closes",
            ));
        }
        Ok(sockopt::set_socket_linger(self, linger)?)
    }

    fn connect_until(target: &impl ToSocketAddrs, deadline: Option<Instant>) -> io::Result<Self> {
        try_each(&resolve_until(target, deadline)?, |address, later| {
            if later == 0 {
                return Self::connect_to(address, deadline);
            }
            // An address that never answers must leave time for the others.
            let end = deadline.into_iter().chain(cancel::deadline()).min();
            let ways = u32::try_from(later + 1).unwrap_or(u32::MAX);
            let share = end.map(|end| end.saturating_duration_since(time::now()) / ways);
            Self::connect_to(address, share.map(time::after))
        })
    }

    fn connect_to(address: SocketAddr, deadline: Option<Instant>) -> io::Result<Self> {
        let socket = Socket::open(family(address), SocketType::STREAM)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        // On Linux, connecting again reports how the first call is getting on.
        socket.fd.io(Interest::Write, deadline, |fd| {
            match rustix::net::connect(fd, &address) {
                Ok(()) | Err(Errno::ISCONN) => Ok(()),
                Err(Errno::INPROGRESS | Errno::ALREADY) => Err(ErrorKind::WouldBlock.into()),
                // Not a reason to wait: the routing cache or the local ports have run out.
                Err(Errno::AGAIN) => Err(ErrorKind::AddrNotAvailable.into()),
                Err(error) => Err(error.into()),
            }
        })?;
        Ok(Self { socket })
    }
}
