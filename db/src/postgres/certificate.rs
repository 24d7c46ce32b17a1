//! The certificates that libpq takes and the web does not.
//!
//! PostgreSQL's manual makes a server's certificate of X.509 version 1, or one that is its own
//! authority, and puts the host's name only in the common name. webpki refuses all of those. They
//! are checked here instead, and only against the roots that `sslrootcert` names.

use selvage_io::tls::rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    TrustAnchor, UnixTime,
};
use selvage_io::tls::rustls::{CertificateError, Error};
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_parser::asn1_rs::{Sequence, ToDer};
use x509_parser::oid_registry as oid;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate, X509Version};
use x509_parser::signature_algorithm::SignatureAlgorithm;

pub(super) type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

const MAX_INTERMEDIATES: u32 = 6;

pub(super) struct Certificate<'a>(X509Certificate<'a>);

impl<'a> Certificate<'a> {
    pub(super) fn parse(der: &'a CertificateDer<'_>) -> Result<Self, Error> {
        match X509Certificate::from_der(der) {
            Ok(([], certificate)) => Ok(Self(certificate)),
            _ => Err(CertificateError::BadEncoding.into()),
        }
    }

    pub(super) fn public_key(&self) -> SubjectPublicKeyInfoDer<'a> {
        self.0.tbs_certificate.subject_pki.raw.into()
    }

    /// Whether webpki can check it as a server's.
    pub(super) fn suits_the_web(&self) -> bool {
        self.0.version() == X509Version::V3 && !self.0.is_ca()
    }

    /// Follows its issuers up to one of `roots`. An authority that is limited to some names is not
    /// followed, since nothing here checks those limits.
    pub(super) fn check_chain(
        &self,
        intermediates: &[Self],
        roots: &[TrustAnchor<'_>],
        algorithms: Algorithms,
        now: UnixTime,
    ) -> Result<(), Error> {
        if let Ok(Some(usage)) = self.0.key_usage()
            && !(usage.value.digital_signature() || usage.value.key_encipherment())
        {
            return Err(CertificateError::InvalidPurpose.into());
        }
        let mut last = self;
        for below in 0..=MAX_INTERMEDIATES {
            last.check_use(now)?;
            if roots.iter().any(|root| last.is_from_root(root, algorithms)) {
                return Ok(());
            }
            let issued_last = |issuer: &&Self| {
                issuer.0.subject().as_raw() == last.0.issuer().as_raw()
                    && issuer.may_issue(below)
                    && last.is_signed_by(&issuer.public_key(), algorithms)
            };
            let Some(issuer) = intermediates.iter().find(issued_last) else {
                break;
            };
            last = issuer;
        }
        Err(CertificateError::UnknownIssuer.into())
    }

    fn check_use(&self, now: UnixTime) -> Result<(), CertificateError> {
        let (validity, now) = (self.0.validity(), now.as_secs() as i64);
        if now < validity.not_before.timestamp() {
            return Err(CertificateError::NotValidYet);
        }
        if now > validity.not_after.timestamp() {
            return Err(CertificateError::Expired);
        }
        for extension in self.0.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::ExtendedKeyUsage(usage) if !usage.server_auth => {
                    return Err(CertificateError::InvalidPurpose);
                }
                ParsedExtension::ParseError { .. } => return Err(CertificateError::BadEncoding),
                ParsedExtension::BasicConstraints(_)
                | ParsedExtension::KeyUsage(_)
                | ParsedExtension::ExtendedKeyUsage(_)
                | ParsedExtension::SubjectAlternativeName(_) => {}
                _ if extension.critical => {
                    return Err(CertificateError::UnhandledCriticalExtension);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether it is an authority that may have `below` others between it and the server.
    fn may_issue(&self, below: u32) -> bool {
        let Ok(Some(limits)) = self.0.basic_constraints() else {
            return false;
        };
        let signs = (self.0.key_usage()).is_ok_and(|u| u.is_none_or(|u| u.value.key_cert_sign()));
        let depth = limits.value.path_len_constraint;
        limits.value.ca && signs && depth.is_none_or(|most| below <= most) && !self.limits_names()
    }

    pub(super) fn limits_names(&self) -> bool {
        !matches!(self.0.name_constraints(), Ok(None))
    }

    fn is_from_root(&self, root: &TrustAnchor<'_>, algorithms: Algorithms) -> bool {
        // An anchor keeps only the insides of its name and key.
        let whole = |inside: &[u8]| {
            Sequence::new(inside.into())
                .to_der_vec()
                .unwrap_or_default()
        };
        root.name_constraints.is_none()
            && whole(&root.subject) == self.0.issuer().as_raw()
            && self.is_signed_by(&whole(&root.subject_public_key_info).into(), algorithms)
    }

    fn is_signed_by(&self, key: &SubjectPublicKeyInfoDer<'_>, algorithms: Algorithms) -> bool {
        let signed = self.0.tbs_certificate.as_ref();
        is_signature(&self.0.signature_value.data, signed, key, algorithms)
    }

    /// Whether its common name is `host`. As in libpq, that counts only if it has no alternative
    /// name of the host's kind.
    pub(super) fn has_common_name(&self, host: &ServerName<'_>) -> bool {
        let Ok(alternatives) = self.0.subject_alternative_name() else {
            return false;
        };
        let mut alternatives = alternatives.iter().flat_map(|all| &all.value.general_names);
        let is_address = matches!(host, ServerName::IpAddress(_));
        if alternatives.any(|name| match name {
            GeneralName::DNSName(_) => !is_address,
            GeneralName::IPAddress(_) => is_address,
            _ => false,
        }) {
            return false;
        }
        let Some(Ok(name)) = self
            .0
            .subject()
            .iter_common_name()
            .next()
            .map(|n| n.as_str())
        else {
            return false;
        };
        let host = host.to_str();
        match (name.strip_prefix("*."), host.split_once('.')) {
            (Some(domain), Some((_, parent))) if !is_address => domain.eq_ignore_ascii_case(parent),
            _ => name.eq_ignore_ascii_case(&host),
        }
    }

    /// RFC 5929's `tls-server-end-point`: the certificate, hashed as it was for its signature but
    /// with at least SHA-256. There is none for a signature that names no hash.
    pub(super) fn end_point(&self, der: &[u8]) -> Option<Vec<u8>> {
        let signature = &self.0.signature_algorithm;
        let hash = match SignatureAlgorithm::try_from(signature) {
            Ok(SignatureAlgorithm::RSASSA_PSS(with)) => with.hash_algorithm_oid().to_owned(),
            _ => signature.algorithm.to_owned(),
        };
        let is = |any: &[_]| any.contains(&hash);
        Some(
            if is(&[
                oid::OID_PKCS1_MD5WITHRSAENC,
                oid::OID_PKCS1_SHA1WITHRSA,
                oid::OID_PKCS1_SHA256WITHRSA,
                oid::OID_SIG_ECDSA_WITH_SHA256,
                oid::OID_HASH_SHA1,
                oid::OID_NIST_HASH_SHA256,
            ]) {
                Sha256::digest(der).to_vec()
            } else if is(&[oid::OID_PKCS1_SHA224WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA224]) {
                Sha224::digest(der).to_vec()
            } else if is(&[
                oid::OID_PKCS1_SHA384WITHRSA,
                oid::OID_SIG_ECDSA_WITH_SHA384,
                oid::OID_NIST_HASH_SHA384,
            ]) {
                Sha384::digest(der).to_vec()
            } else if is(&[
                oid::OID_PKCS1_SHA512WITHRSA,
                oid::OID_SIG_ECDSA_WITH_SHA512,
                oid::OID_NIST_HASH_SHA512,
            ]) {
                Sha512::digest(der).to_vec()
            } else {
                return None;
            },
        )
    }
}

/// Whether `key` made `signature` of `message`, by any of `algorithms`.
pub(super) fn is_signature(
    signature: &[u8],
    message: &[u8],
    key: &SubjectPublicKeyInfoDer<'_>,
    algorithms: Algorithms,
) -> bool {
    webpki::RawPublicKeyEntity::try_from(key).is_ok_and(|key| {
        let verifies = |&algorithm| key.verify_signature(algorithm, message, signature).is_ok();
        algorithms.iter().any(verifies)
    })
}
