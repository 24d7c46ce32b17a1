//! The usual ways to a rustls configuration.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use selvage_runtime::sync::OnceLock;

use crate::blocking::on_pool;
use crate::fs;

/// The cryptography behind every configuration made here, for building others.
///
/// It is `ring`, which has no post-quantum key exchange. For that, build the configuration with
/// another provider: [`TlsStream`](super::TlsStream) takes any.
#[allow(deprecated, reason = "for the lack documented above")]
pub fn provider() -> Arc<CryptoProvider> {
    static RING: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
    Arc::clone(&RING)
}

/// A client configuration for TLS 1.2 and 1.3 that trusts `roots`. The [module](super) has an
/// example.
pub fn client_config(roots: RootCertStore) -> ClientConfig {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// A server configuration for TLS 1.2 and 1.3. Fails if the key is not the certificate's.
pub fn server_config(identity: Identity) -> io::Result<ServerConfig> {
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_no_client_auth()
        .with_single_cert(identity.chain, identity.key)
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                unusable("the private key does not belong to the first certificate of the chain")
            }
            error => unusable(format_args!("the certificate or key is unusable: {error}")),
        })
}

/// The system's trusted roots, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name. They are read
/// once, which parks. Finding none is an error.
pub fn native_roots() -> io::Result<RootCertStore> {
    static ROOTS: OnceLock<RootCertStore> = OnceLock::new();
    let load = || {
        let found = rustls_native_certs::load_native_certs();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.certs);
        if roots.is_empty() {
            let cause = found.errors.first();
            let cause = cause.map_or_else(String::new, |error| format!(" ({error})"));
            let message = format!(
                "found no trusted certificates{cause}: install ca-certificates or set SSL_CERT_FILE"
            );
            return Err(io::Error::new(ErrorKind::NotFound, message));
        }
        Ok(roots)
    };
    ROOTS.get_or_try_init(|| on_pool(load)).cloned()
}

/// Trusts every certificate in `pem`. Finding none is an error.
pub fn roots_from_pem(pem: &[u8]) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for (number, certificate) in (1..).zip(certificates(pem)?) {
        let bad = |error| unusable(format_args!("certificate {number} is unusable: {error}"));
        roots.add(certificate).map_err(bad)?;
    }
    Ok(roots)
}

/// As [`roots_from_pem`], reading a file. Errors name it.
pub fn roots_from_pem_file(path: impl AsRef<Path>) -> io::Result<RootCertStore> {
    from_file(path.as_ref(), roots_from_pem)
}

/// A certificate chain and its private key. The [module](super) has an example.
#[derive(Debug)]
#[non_exhaustive]
pub struct Identity {
    /// The holder's own certificate, then any intermediates.
    pub chain: Vec<CertificateDer<'static>>,
    /// The key of the first certificate.
    pub key: PrivateKeyDer<'static>,
}

impl Identity {
    /// Parses a chain and an unencrypted PKCS #8, PKCS #1 or SEC1 key. The two may be the same text.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> io::Result<Self> {
        Ok(Self {
            chain: certificates(chain)?,
            key: private_key(key)?,
        })
    }

    /// As [`from_pem`](Self::from_pem), reading files. Errors name the one at fault.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            chain: from_file(chain.as_ref(), certificates)?,
            key: from_file(key.as_ref(), private_key)?,
        })
    }
}

fn from_file<T>(path: &Path, parse: fn(&[u8]) -> io::Result<T>) -> io::Result<T> {
    fs::read(path).and_then(|pem| parse(&pem)).map_err(|error| {
        if selvage_runtime::Cancelled::find(&error).is_some() {
            return error;
        }
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    })
}

fn certificates(pem: &[u8]) -> io::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(tidy(pem).as_bytes()).collect::<Result<Vec<_>, _>>();
    match found {
        Ok(chain) if chain.is_empty() => Err(missing("CERTIFICATE")),
        found => found.map_err(malformed),
    }
}

fn private_key(pem: &[u8]) -> io::Result<PrivateKeyDer<'static>> {
    let pem = tidy(pem);
    if pem.contains("ENCRYPTED PRIVATE KEY-") || pem.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(unusable(
            "the private key is encrypted: decrypt it with `openssl pkey`",
        ));
    }
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => missing("PRIVATE KEY"),
        error => malformed(error),
    })
}

/// The parser skips, without a word, a section whose first line has an indent or a byte-order mark,
/// or was joined to the line before when files were concatenated.
fn tidy(pem: &[u8]) -> String {
    let blank = |c: char| c.is_whitespace() || c == '\u{feff}';
    let text = String::from_utf8_lossy(pem).replace("-----BEGIN", "\n-----BEGIN");
    text.split(['\r', '\n'])
        .flat_map(|line| [line.trim_matches(blank), "\n"])
        .collect()
}

fn missing(label: &str) -> io::Error {
    unusable(format_args!(
        "found no -----BEGIN {label}----- line: expected PEM text in UTF-8"
    ))
}

fn malformed(error: pem::Error) -> io::Error {
    // Its own message would quote the input as a list of byte values.
    unusable(match error {
        pem::Error::MissingSectionEnd { .. } => "a PEM section has no -----END line",
        pem::Error::IllegalSectionStart { .. } => "a PEM section has a malformed -----BEGIN line",
        pem::Error::Base64Decode(_) => "a PEM section holds something other than base64",
        error => return unusable(format_args!("the PEM text is malformed: {error}")),
    })
}

fn unusable(message: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.to_string())
}
