//! Verifies a client's certificate against the authorities that are valid at the time of the
//! handshake.
//!
//! webpki checks the dates of the certificates that a client sends, but takes an authority on trust
//! whatever its dates are. So it must only ever be shown the authorities that are in date.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme,
};

use super::certificates::Certificate;
use super::{ClientCertificates, Tls};

#[derive(Debug)]
pub(super) struct ClientVerifier {
    authorities: Vec<Authority>,
    provider: Arc<CryptoProvider>,
    /// Trusts every authority whatever its dates. It is never used to accept a certificate, only to
    /// check signatures and to find the reason for a refusal.
    undated: Arc<dyn ClientCertVerifier>,
    /// A cache, which is rebuilt when an authority's period of validity begins or ends.
    dated: ArcSwapOption<DatedVerifier>,
    /// The most intermediate certificates that a client's chain may have.
    depth: usize,
    is_mandatory: bool,
}

/// A certificate of `cacertfile`.
#[derive(Debug)]
struct Authority {
    der: CertificateDer<'static>,
    /// In seconds since 1970.
    validity: RangeInclusive<i64>,
    /// For an intermediate, the positions of the authorities in the same file that issued it.
    issuers: Vec<usize>,
}

#[derive(Debug)]
struct DatedVerifier {
    /// For each authority, whether `verifier` trusts it.
    trusted: Vec<bool>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub(crate) fn new(
        tls: &Tls,
        certificates: &[Certificate],
        provider: Arc<CryptoProvider>,
    ) -> anyhow::Result<Self> {
        let authorities: Vec<_> = certificates
            .iter()
            .map(|certificate| Authority {
                der: certificate.der.clone(),
                validity: certificate.valid_from.as_second()..=certificate.expires_on.as_second(),
                issuers: (0..certificates.len())
                    .filter(|&other| certificate.is_intermediate_of(&certificates[other]))
                    .collect(),
            })
            .collect();
        Ok(Self {
            undated: verifier_trusting(authorities.iter(), &provider)?,
            dated: ArcSwapOption::empty(),
            authorities,
            provider,
            depth: tls.depth.into(),
            is_mandatory: tls.client_certificates == ClientCertificates::Required,
        })
    }

    /// For each authority, whether it is in date and so is the chain above it, as far as the file
    /// has that chain.
    fn trusted_at(&self, now: UnixTime) -> Vec<bool> {
        let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        let mut trusted: Vec<bool> = self
            .authorities
            .iter()
            .map(|authority| authority.validity.contains(&now))
            .collect();
        // Each pass but the last removes an authority, which may be the issuer of another.
        let mut has_changed = true;
        while has_changed {
            has_changed = false;
            for (index, Authority { issuers, .. }) in self.authorities.iter().enumerate() {
                let has_lost_its_issuers =
                    !issuers.is_empty() && issuers.iter().all(|&issuer| !trusted[issuer]);
                if trusted[index] && has_lost_its_issuers {
                    trusted[index] = false;
                    has_changed = true;
                }
            }
        }
        trusted
    }

    /// `None` if no authority is in date.
    fn verifier_for(&self, trusted: &[bool]) -> Option<Arc<dyn ClientCertVerifier>> {
        if let Some(dated) = &*self.dated.load()
            && dated.trusted == trusted
        {
            return Some(dated.verifier.clone());
        }
        let authorities = self
            .authorities
            .iter()
            .zip(trusted)
            .filter_map(|(authority, is_trusted)| is_trusted.then_some(authority));
        let verifier = verifier_trusting(authorities, &self.provider).ok()?;
        self.dated.store(Some(Arc::new(DatedVerifier {
            trusted: trusted.to_vec(),
            verifier: verifier.clone(),
        })));
        Some(verifier)
    }
}

/// Fails if there is no authority.
fn verifier_trusting<'a>(
    authorities: impl Iterator<Item = &'a Authority>,
    provider: &Arc<CryptoProvider>,
) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority.der.clone())?;
    }
    Ok(WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build()?)
}

impl ClientCertVerifier for ClientVerifier {
    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        // Without the intermediates past `depth`, no longer path can be built.
        let intermediates = &intermediates[..intermediates.len().min(self.depth)];
        let trusted = self.trusted_at(now);
        if let Some(verifier) = self.verifier_for(&trusted) {
            let result = verifier.verify_client_cert(end_entity, intermediates, now);
            if result.is_ok() || !trusted.contains(&false) {
                return result;
            }
        }
        // The client is refused. If only an authority's dates are at fault, the alert and the log
        // should say so.
        self.undated
            .verify_client_cert(end_entity, intermediates, now)?;
        Err(CertificateError::Expired.into())
    }

    fn client_auth_mandatory(&self) -> bool {
        self.is_mandatory
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.undated.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.undated
            .verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.undated
            .verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.undated.supported_verify_schemes()
    }
}
