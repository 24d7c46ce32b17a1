//! Binds the service's ports.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use rustix::io::Errno;
use selvage_io::net::TcpListener;
use selvage_runtime::time;

/// The kernel takes a killed process's rings apart after it has gone, and until then they hold its ports.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);

/// Parks for a little while the port is in use. `[::]` is every address, even with no IPv6.
pub(crate) fn bind(address: SocketAddr, setting: &str) -> anyhow::Result<TcpListener> {
    let give_up = time::after(BIND_TIMEOUT);
    let mut bound = TcpListener::bind(address);
    let no_ipv6 = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT);
    if address.ip() == Ipv6Addr::UNSPECIFIED && bound.as_ref().is_err_and(no_ipv6) {
        return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), setting);
    }
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    while bound.as_ref().is_err_and(is_taken) && time::now() < give_up {
        time::sleep(BIND_TIMEOUT / 50)?;
        bound = TcpListener::bind(address);
    }
    bound.with_context(|| format!("cannot listen on {address} (setting `{setting}`)"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_includes_ipv4() {
        let listener = bind((Ipv6Addr::UNSPECIFIED, 0).into(), "listen").unwrap();
        let port = listener.local_addr().unwrap().port();
        let _client = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        assert_eq!(
            listener.accept().unwrap().1.ip().to_canonical(),
            Ipv4Addr::LOCALHOST
        );
    }

    #[test]
    fn a_port_that_is_about_to_be_freed_is_waited_for() {
        selvage_runtime::testing::run(|| {
            let taken = TcpListener::bind("127.0.0.1:0")?;
            let address = taken.local_addr()?;
            selvage_runtime::thread::spawn(|| time::sleep(BIND_TIMEOUT / 2).map(|()| drop(taken)));
            assert_eq!(bind(address, "listen")?.local_addr()?, address);
            Ok(())
        })
        .unwrap();
    }
}
