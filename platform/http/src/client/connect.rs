//! Selvage's sockets under ureq. Its pool's lock is held across `is_open` and drops, so neither
//! may park.

#[cfg(feature = "tls")]
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use http::Uri;
use selvage_io::net::TcpStream;
#[cfg(feature = "tls")]
use selvage_io::tls::{self, TlsStream, rustls::ClientConfig};
use selvage_runtime::cancel::{self, Cancelled};
use ureq::config::Config;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{self, Buffers, ConnectionDetails, LazyBuffers, NextTimeout};

use super::ClientError;
use crate::transport::Transport;
use crate::wire::BATCH;

pub(super) const MAX_HEAD: usize = 32 * 1024;

/// ureq resolves before it looks in its pool. Leaving that to [`Connector`] spares a reused
/// connection the lookup.
#[derive(Debug)]
pub(super) struct NoResolver;

impl Resolver for NoResolver {
    fn resolve(
        &self,
        _: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Connector {
    pub(super) timeout: Duration,
    /// Filled from the system's roots by the first call that needs it.
    #[cfg(feature = "tls")]
    pub(super) tls: OnceLock<Arc<ClientConfig>>,
}

impl Connector {
    fn open(&self, uri: &Uri, needs_tls: bool) -> io::Result<Transport> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = uri.port_u16().unwrap_or(if needs_tls { 443 } else { 80 });
        let socket = TcpStream::connect((host, port))?;
        if needs_tls {
            self.secure(host, socket)
        } else {
            Ok(Transport::Plain(socket))
        }
    }

    #[cfg(feature = "tls")]
    fn secure(&self, host: &str, socket: TcpStream) -> io::Result<Transport> {
        let config = match self.tls.get() {
            Some(config) => config,
            None => {
                // Loading may park, so it stays outside the cell's lock.
                let config = Arc::new(tls::client_config(tls::native_roots()?));
                self.tls.get_or_init(|| config)
            }
        };
        let socket = crate::transport::Timed {
            socket,
            deadline: None,
        };
        Ok(Transport::Tls(Box::new(TlsStream::connect(
            config.clone(),
            host,
            socket,
        )?)))
    }

    #[cfg(not(feature = "tls"))]
    fn secure(&self, _: &str, _: TcpStream) -> io::Result<Transport> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "https needs Selvage's `tls` feature",
        ))
    }
}

impl transport::Connector for Connector {
    type Out = Link;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Link>, ureq::Error> {
        let opened =
            cancel::with_timeout(self.timeout, || self.open(details.uri, details.needs_tls()));
        let transport = opened.map_err(|error| {
            let error = match (Cancelled::find(&error), cancel::check()) {
                (None, _) => ClientError::Connect(error),
                (Some(_), Ok(())) => ClientError::Connect(io::ErrorKind::TimedOut.into()),
                (Some(_), Err(cancelled)) => ClientError::Cancelled(cancelled),
            };
            ureq::Error::Other(error.into())
        })?;
        // One byte over the limit lets ureq tell a head that is too long from a stalled one.
        let buffers = LazyBuffers::new(MAX_HEAD + 1, BATCH);
        Ok(Some(Link {
            transport,
            buffers,
            held: Vec::new(),
            is_sending: false,
        }))
    }
}

pub(super) struct Link {
    transport: Transport,
    buffers: LazyBuffers,
    /// A request's head, held back to leave in one packet with the start of its body.
    held: Vec<u8>,
    is_sending: bool,
}

impl Link {
    fn send_held(&mut self) -> io::Result<()> {
        cancel::check()?;
        let mut rest = &self.held[..];
        while !rest.is_empty() {
            rest = &rest[self.transport.write(rest, None)?..];
        }
        self.held.clear();
        self.transport.flush(None)
    }
}

impl transport::Transport for Link {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        self.held
            .extend_from_slice(&self.buffers.output()[..amount]);
        if std::mem::replace(&mut self.is_sending, true) {
            self.send_held()?;
        }
        Ok(())
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        self.is_sending = false;
        self.send_held()?;
        let len = self
            .transport
            .read(self.buffers.input_append_buf(), None)
            .map_err(|error| {
                // ureq would take these for the proper end of a body that runs until the close.
                use io::ErrorKind::{ConnectionAborted, ConnectionReset};
                match error.kind() {
                    ConnectionReset | ConnectionAborted => {
                        ureq::Error::Other(ClientError::Io(error).into())
                    }
                    _ => error.into(),
                }
            })?;
        self.buffers.input_appended(len);
        Ok(len > 0)
    }

    fn is_open(&mut self) -> bool {
        self.transport.is_quiet()
    }

    fn is_tls(&self) -> bool {
        self.transport.is_tls()
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}
