use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{SendFlags, SocketType, sockopt};

use super::resolve::{ToSocketAddrs, family, first_address, ip_address, resolve, try_each};
use super::socket::Socket;

/// A UDP socket. For an option that it lacks, set up `std`'s and use [`from_std`](Self::from_std).
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// let socket = selvage::net::UdpSocket::bind("127.0.0.1:0")?;
/// socket.send_to(b"ping", socket.local_addr()?)?;
/// let mut datagram = [0; 16];
/// let (length, _sender) = socket.recv_from(&mut datagram)?;
/// assert_eq!(&datagram[..length], b"ping");
/// # anyhow::Ok(())
/// ```
pub struct UdpSocket {
    socket: Arc<Socket>,
}

socket_methods!(UdpSocket, std::net::UdpSocket, ip_address -> SocketAddr);
datagram_methods!(UdpSocket, ip_address -> SocketAddr);

impl UdpSocket {
    /// Binds to the first address of `target` that works. Port 0 picks a free port.
    pub fn bind(target: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(&resolve(target)?, |address, _| {
            let socket = Socket::open(family(address), SocketType::DGRAM)?;
            rustix::net::bind(&socket, &address)?;
            Ok(Self { socket })
        })
    }

    /// Makes `target` the peer of [`send`](Self::send), and the only sender that is heard.
    pub fn connect(&self, target: impl ToSocketAddrs) -> io::Result<()> {
        try_each(&resolve(target)?, |address, _| {
            Ok(rustix::net::connect(self, &address)?)
        })
    }

    /// Sends one datagram to the first address of `target`.
    pub fn send_to(&self, bytes: &[u8], target: impl ToSocketAddrs) -> io::Result<usize> {
        let address = first_address(&target)?;
        self.socket
            .when_writable(|fd| rustix::net::sendto(fd, bytes, SendFlags::NOSIGNAL, &address))
    }

    /// Sets whether datagrams may go to a broadcast address.
    pub fn set_broadcast(&self, allowed: bool) -> io::Result<()> {
        Ok(sockopt::set_socket_broadcast(self, allowed)?)
    }

    /// Sets how many hops a datagram may make.
    pub fn set_ttl(&self, hops: u32) -> io::Result<()> {
        Ok(sockopt::set_ip_ttl(self, hops)?)
    }

    /// Joins an IPv4 multicast group on the interface with that address.
    pub fn join_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        Ok(sockopt::set_ip_add_membership(self, group, interface)?)
    }

    /// Leaves an IPv4 multicast group.
    pub fn leave_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        Ok(sockopt::set_ip_drop_membership(self, group, interface)?)
    }

    /// Joins an IPv6 multicast group on the interface with that index.
    pub fn join_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        Ok(sockopt::set_ipv6_add_membership(self, group, interface)?)
    }

    /// Leaves an IPv6 multicast group.
    pub fn leave_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        Ok(sockopt::set_ipv6_drop_membership(self, group, interface)?)
    }
}
