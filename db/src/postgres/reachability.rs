//! Telling a dead network from a slow statement, whose host still answers.
//!
//! The kernel does it, by keepalives and `TCP_USER_TIMEOUT`. But that limit also ends a healthy
//! connection whose peer has stopped reading, as a server does when an early statement of a large
//! batch is slow. So it is lifted for a large request, and the host is asked for a new connection
//! instead.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use selvage_io::net::TcpStream;
use selvage_runtime::time;

pub(super) struct Watch {
    server: SocketAddr,
    limit: Duration,
    /// Set while the kernel's limit is lifted.
    pub(super) next_probe: Option<Instant>,
}

impl Watch {
    /// A limit too long for the kernel is no limit.
    pub(super) fn start(stream: &TcpStream, limit: Duration) -> io::Result<Option<Self>> {
        if i32::try_from(limit.as_millis()).is_err() {
            return Ok(None);
        }
        let interval = Duration::from_secs((limit.as_secs() / 3).clamp(1, 60));
        stream.set_keepalive(Some(interval))?;
        sockopt::set_tcp_user_timeout(stream, limit.as_millis() as u32)?;
        Ok(Some(Self {
            server: stream.peer_addr()?,
            limit,
            next_probe: None,
        }))
    }

    /// Chooses who watches the request that is about to be sent.
    pub(super) fn sending(&mut self, stream: &TcpStream, large: bool) -> io::Result<()> {
        if large != self.next_probe.is_some() {
            let milliseconds = if large { 0 } else { self.limit.as_millis() };
            sockopt::set_tcp_user_timeout(stream, milliseconds as u32)?;
        }
        self.next_probe = large.then(|| time::after(self.limit / 2));
        Ok(())
    }

    pub(super) fn probe_if_due(&mut self) -> io::Result<()> {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        if self.next_probe.is_none_or(|due| time::now() < due) {
            return Ok(());
        }
        let probe = TcpStream::connect_timeout(self.server, self.limit / 2);
        self.next_probe = Some(time::after(self.limit / 2));
        let silent = [TimedOut, HostUnreachable, NetworkUnreachable];
        match probe {
            Err(error) if silent.contains(&error.kind()) => Err(error),
            // Even a refusal is an answer.
            _ => Ok(()),
        }
    }
}
