//! What each `sslmode` checks about the server's certificate.

use std::io;
use std::sync::Arc;

use selvage_io::tls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use selvage_io::tls::rustls::client::{
    verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use selvage_io::tls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use selvage_io::tls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use selvage_io::tls::rustls::server::ParsedCertificate;
use selvage_io::tls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use selvage_io::tls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use selvage_io::tls::{self, Identity};

use super::certificate::{Certificate, is_signature};
use super::config::{Config, SslMode};

/// Reads the files anew for each connection, so that renewed certificates take effect.
pub(super) fn client_config(config: &Config) -> io::Result<Arc<ClientConfig>> {
    let provider = tls::provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let roots = config.root_certificate.as_ref();
    let roots = roots.map(tls::roots_from_pem_file).transpose()?;
    let builder = match (config.ssl_mode, roots) {
        (SslMode::VerifyFull, None) => builder.with_root_certificates(tls::native_roots()?),
        (mode, roots) => {
            let verifier = Arc::new(LikeLibpq {
                roots,
                checks_name: mode == SslMode::VerifyFull,
                algorithms,
            });
            builder
                .dangerous()
                .with_custom_certificate_verifier(verifier)
        }
    };
    Ok(Arc::new(match &config.client_certificate {
        Some((certificate, key)) => {
            let identity = Identity::from_pem_files(certificate, key)?;
            let key = provider.key_provider.load_private_key(identity.key);
            // `with_client_auth_cert` would refuse a certificate of version 1.
            let identity = CertifiedKey::new(identity.chain, key.map_err(io::Error::other)?);
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    }))
}

/// Checks the chain only if roots are given, and the name only for `verify-full`.
#[derive(Debug)]
struct LikeLibpq {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for LikeLibpq {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let (certificate, all) = (Certificate::parse(der)?, self.algorithms.all);
        let issuers = intermediates.iter().map(Certificate::parse);
        let issuers: Vec<_> = issuers.collect::<Result<_, _>>()?;
        let parsed = || ParsedCertificate::try_from(der);
        if certificate.suits_the_web() {
            verify_server_cert_signed_by_trust_anchor(&parsed()?, roots, intermediates, now, all)?;
        } else {
            certificate.check_chain(&issuers, &roots.roots, all, now)?;
        }

        // webpki holds only alternative names to an authority's limits.
        let limited = issuers.iter().any(Certificate::limits_names)
            || (roots.roots.iter()).any(|root| root.name_constraints.is_some());
        if self.checks_name && (limited || !certificate.has_common_name(host)) {
            let parsed = parsed().map_err(|_| CertificateError::NotValidForName)?;
            verify_server_name(&parsed, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = Certificate::parse(certificate)?.public_key();
        let verifies = |&(scheme, algorithms)| {
            scheme == signed.scheme && is_signature(signed.signature(), message, &key, algorithms)
        };
        match self.algorithms.mapping.iter().any(verifies) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = Certificate::parse(certificate)?.public_key();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
