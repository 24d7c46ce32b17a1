//! TLS over any stream, with [rustls] and its `ring` provider.
//!
//! ```
//! # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
//! use selvage::net::{TcpListener, TcpStream};
//! use selvage::tls::{self, Identity, TlsStream};
//! use std::{io::Write, sync::Arc};
//!
//! # let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
//! # let (certificate, key) = (issued.cert.pem(), issued.signing_key.serialize_pem());
//! let mut server = tls::server_config(Identity::from_pem(certificate.as_bytes(), key.as_bytes())?)?;
//! server.alpn_protocols = vec![b"greet/1".to_vec()];
//! let mut client = tls::client_config(tls::roots_from_pem(certificate.as_bytes())?);
//! client.alpn_protocols = vec![b"greet/2".to_vec(), b"greet/1".to_vec()];
//!
//! selvage::run(|| {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let socket = TcpStream::connect(listener.local_addr()?)?;
//!     selvage::thread::spawn(move || {
//!         let mut stream = TlsStream::accept(Arc::new(server), listener.accept()?.0)?;
//!         stream.write_all(b"hello")?;
//!         stream.close()
//!     });
//!     let stream = TlsStream::connect(Arc::new(client), "localhost", socket)?;
//!     assert_eq!(stream.alpn_protocol(), Some(&b"greet/1"[..]));
//!     assert_eq!(std::io::read_to_string(stream)?, "hello");
//!     Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

mod config;
mod split;
mod stream;
mod tickets;

pub use config::{
    Identity, client_config, native_roots, provider, roots_from_pem, roots_from_pem_file,
    server_config,
};
pub use rustls;
#[doc(no_inline)]
pub use rustls::{ClientConfig, RootCertStore, ServerConfig};
pub use split::{TlsReader, TlsWriter};
pub use stream::TlsStream;

/// Keeps `error` as the cause, so that callers can downcast to it.
fn invalid_data(error: rustls::Error) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, error)
}
