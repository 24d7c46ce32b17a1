//! TCP, UDP and Unix sockets, and name resolution.
//!
//! A socket belongs to no carrier or runtime: share it or move it freely. A read or write timeout
//! applies to each call and fails it with [`TimedOut`](std::io::ErrorKind::TimedOut). To bound a whole
//! exchange, use [`cancel::with_timeout`](selvage_runtime::cancel::with_timeout).
//!
//! ```
//! # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
//! use selvage::net::{Shutdown, TcpListener, TcpStream};
//! use std::io::{self, Write};
//!
//! let reply = selvage::run(|| {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let mut client = TcpStream::connect(listener.local_addr()?)?;
//!     selvage::thread::spawn(move || {
//!         let (stream, _) = listener.accept()?;
//!         io::copy(&mut &stream, &mut &stream)
//!     });
//!     client.write_all(b"hello")?;
//!     client.shutdown(Shutdown::Write)?;
//!     Ok(io::read_to_string(client)?)
//! })?;
//! assert_eq!(reply, "hello");
//! # anyhow::Ok(())
//! ```

#[macro_use]
mod methods;
mod resolve;
mod socket;
mod tcp;
mod udp;
mod unix;

pub use resolve::{ToSocketAddrs, resolve};
#[doc(no_inline)]
pub use std::net::{Shutdown, SocketAddr};
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;
pub use unix::{UnixDatagram, UnixListener, UnixStream};
