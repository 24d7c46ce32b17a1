//! What each `sslmode` checks about the server's certificate.

use std::io;
use std::sync::Arc;

use selvage_io::tls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use selvage_io::tls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use selvage_io::tls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use selvage_io::tls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use selvage_io::tls::rustls::server::ParsedCertificate;
use selvage_io::tls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use selvage_io::tls::{self, Identity};

use super::config::{Config, SslMode};

/// Reads the files anew for each connection, so that renewed certificates take effect.
pub(super) fn client_config(config: &Config) -> io::Result<Arc<ClientConfig>> {
    let provider = tls::provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let roots = config.root_certificate.as_ref();
    let roots = roots.map(tls::roots_from_pem_file).transpose()?;
    let builder = match (config.ssl_mode, roots) {
        (SslMode::VerifyFull, Some(roots)) => builder.with_root_certificates(roots),
        (SslMode::VerifyFull, None) => builder.with_root_certificates(tls::native_roots()?),
        (_, roots) => {
            let verifier = Arc::new(AnyName { roots, algorithms });
            builder
                .dangerous()
                .with_custom_certificate_verifier(verifier)
        }
    };
    Ok(Arc::new(match &config.client_certificate {
        Some((certificate, key)) => {
            let identity = Identity::from_pem_files(certificate, key)?;
            builder
                .with_client_auth_cert(identity.chain, identity.key)
                .map_err(io::Error::other)?
        }
        None => builder.with_no_client_auth(),
    }))
}

/// The modes below `verify-full`: the name is not checked, and the chain only if roots are given.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let all = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
