//! Turning host names into addresses without blocking a carrier.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::time::Instant;

use rustix::net::{AddressFamily, SocketAddrAny};
use selvage_runtime::offload::Pool;
use selvage_runtime::sync::{self, RecvError};
use selvage_runtime::{Cancelled, cancel, thread};

use self::sealed::{Sealed, Target};
use super::socket::invalid;

/// An address, or a host name and port: the types that [`std::net::ToSocketAddrs`] covers.
///
/// `std`'s trait would keep an OS thread while it looked a name up, and could not be cancelled.
pub trait ToSocketAddrs: Sealed {}

impl<T: Sealed + ?Sized> ToSocketAddrs for T {}

/// Returns the addresses of `target`, in the order to try them.
///
/// A name goes to the system's resolver, on threads kept for that, while the caller parks. A
/// cancelled caller returns at once and leaves the look-up to finish alone.
///
/// The runtime waits for such a look-up before it stops.
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// let addresses = selvage::net::resolve("localhost:5432")?;
/// assert!(addresses[0].ip().is_loopback() && addresses[0].port() == 5432);
/// # anyhow::Ok(())
/// ```
pub fn resolve(target: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    resolve_until(&target, None)
}

pub(super) fn resolve_until(
    target: &impl ToSocketAddrs,
    deadline: Option<Instant>,
) -> io::Result<Vec<SocketAddr>> {
    cancel::check()?;
    match target.target()? {
        Target::One(address) => Ok(vec![address]),
        Target::Many([]) => Err(invalid("the list of addresses is empty")),
        Target::Many(addresses) => Ok(addresses.to_vec()),
        Target::Name(host, port) => look_up(host.to_owned(), port, deadline),
    }
}

/// The first address of `target`, with no allocation if it is a literal.
pub(super) fn first_address(target: &impl ToSocketAddrs) -> io::Result<SocketAddr> {
    match target.target()? {
        Target::One(address) => Ok(address),
        _ => Ok(resolve_until(target, None)?[0]),
    }
}

/// Calls `attempt` with each address and the number left after it, until one works or the thread
/// is cancelled.
pub(super) fn try_each<T>(
    addresses: &[SocketAddr],
    mut attempt: impl FnMut(SocketAddr, usize) -> io::Result<T>,
) -> io::Result<T> {
    let (&last, others) = addresses.split_last().expect("resolving yields an address");
    for (index, &address) in others.iter().enumerate() {
        match attempt(address, others.len() - index) {
            Err(error) if Cancelled::find(&error).is_none() => {}
            result => return result,
        }
    }
    attempt(last, 0)
}

pub(super) fn family(address: SocketAddr) -> AddressFamily {
    match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    }
}

pub(super) fn ip_address(address: Option<SocketAddrAny>) -> io::Result<SocketAddr> {
    Ok(address.ok_or(ErrorKind::AddrNotAvailable)?.try_into()?)
}

/// `getaddrinfo` cannot be interrupted and offloaded work is always awaited, so a detached thread
/// does the awaiting.
fn look_up(host: String, port: u16, deadline: Option<Instant>) -> io::Result<Vec<SocketAddr>> {
    let (reply, answer) = sync::bounded(1);
    let look_up = move || {
        let found = std::net::ToSocketAddrs::to_socket_addrs(&(host.as_str(), port));
        match found.map(Vec::from_iter) {
            Ok(addresses) if addresses.is_empty() => Err(ErrorKind::NotFound.into()),
            found => found,
        }
        .map_err(|error| io::Error::new(error.kind(), format!("cannot resolve {host:?}: {error}")))
    };
    let waiter = thread::Builder::new().name("resolve").spawn(move || {
        let found = Pool::Dns.run(look_up);
        let _abandoned = reply.try_send(found.unwrap_or_else(|error| Err(error.into())));
    });
    let waiter = waiter.map_err(io::Error::other)?;
    let answered = deadline.map_or_else(|| answer.recv(), |at| answer.recv_until(at));
    match answered.inspect_err(|_| waiter.cancel()) {
        Ok(found) => found,
        Err(RecvError::Cancelled(cancelled)) => Err(cancelled.into()),
        Err(RecvError::TimedOut) => Err(ErrorKind::TimedOut.into()),
        Err(RecvError::Closed) => Err(io::Error::other("no thread could be started to resolve it")),
    }
}

mod sealed {
    use super::*;

    pub enum Target<'a> {
        One(SocketAddr),
        Many(&'a [SocketAddr]),
        Name(&'a str, u16),
    }

    pub trait Sealed {
        fn target(&self) -> io::Result<Target<'_>>;
    }

    macro_rules! literals {
        ($($type:ty),*) => {$(
            impl Sealed for $type {
                fn target(&self) -> io::Result<Target<'_>> {
                    Ok(Target::One((*self).into()))
                }
            }
        )*};
    }

    literals!(SocketAddr, SocketAddrV4, SocketAddrV6);
    literals!((IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

    fn host_and_port(host: &str, port: u16) -> Target<'_> {
        let bracketed = host.strip_prefix('[').and_then(|ip| ip.strip_suffix(']'));
        let bare = bracketed.unwrap_or(host);
        bare.parse().map_or(Target::Name(bare, port), |ip| {
            Target::One(SocketAddr::new(ip, port))
        })
    }

    impl Sealed for str {
        fn target(&self) -> io::Result<Target<'_>> {
            if let Ok(address) = self.parse() {
                return Ok(Target::One(address));
            }
            self.rsplit_once(':')
                // A bare IPv6 address or a URL would otherwise go to the resolver in pieces.
                .filter(|(host, _)| host.starts_with('[') || !host.contains([':', '/']))
                .filter(|(host, _)| !host.is_empty())
                .and_then(|(host, port)| Some(host_and_port(host, port.parse().ok()?)))
                .ok_or_else(|| {
                    let message = format!("{self:?} is not host:port, with a port up to 65535");
                    io::Error::new(ErrorKind::InvalidInput, message)
                })
        }
    }

    impl Sealed for String {
        fn target(&self) -> io::Result<Target<'_>> {
            self.as_str().target()
        }
    }

    impl Sealed for (&str, u16) {
        fn target(&self) -> io::Result<Target<'_>> {
            Ok(host_and_port(self.0, self.1))
        }
    }

    impl Sealed for (String, u16) {
        fn target(&self) -> io::Result<Target<'_>> {
            Ok(host_and_port(&self.0, self.1))
        }
    }

    impl Sealed for [SocketAddr] {
        fn target(&self) -> io::Result<Target<'_>> {
            Ok(Target::Many(self))
        }
    }

    impl<T: Sealed + ?Sized> Sealed for &T {
        fn target(&self) -> io::Result<Target<'_>> {
            (**self).target()
        }
    }
}
