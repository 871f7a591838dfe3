//! Loads a listener's certificates and key into a rustls configuration, and loads them again when
//! they are renewed. A failed reload changes nothing.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::ParsedExtension;

use super::client_verifier::ClientVerifier;
use super::{ClientCertificates, Secret, Tls};

/// The TLS identity of a listener. Clones share it, so a reload reaches every thread.
#[derive(Clone)]
pub(crate) struct Certificates {
    tls: Arc<Tls>,
    loaded: Arc<ArcSwap<Loaded>>,
}

struct Loaded {
    server: Arc<ServerConfig>,
    expiries: Vec<Expiry>,
}

/// When one certificate stops being valid.
#[derive(Clone, Debug)]
pub(crate) struct Expiry {
    /// `certfile` or `cacertfile`.
    pub(crate) setting: &'static str,
    pub(crate) file: PathBuf,
    pub(crate) expires_on: jiff::Timestamp,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", file.display())]
pub(crate) struct CertificateError {
    file: PathBuf,
    problem: String,
}

impl Certificates {
    pub(crate) fn load(tls: &Tls) -> Result<Certificates, CertificateError> {
        Ok(Certificates {
            loaded: Arc::new(ArcSwap::from_pointee(load(tls)?)),
            tls: Arc::new(tls.clone()),
        })
    }

    /// The configuration for the next connection.
    pub(crate) fn current(&self) -> Arc<ServerConfig> {
        self.loaded.load().server.clone()
    }

    /// Reads the files again. Open connections keep what they have.
    pub(crate) fn reload(&self) -> Result<(), CertificateError> {
        self.loaded.store(Arc::new(load(&self.tls)?));
        Ok(())
    }

    /// One for each certificate in use, the listener's own first.
    pub(crate) fn expiries(&self) -> Vec<Expiry> {
        self.loaded.load().expiries.clone()
    }
}

/// The cryptography behind all of Lepus's TLS.
#[expect(
    deprecated,
    reason = "rustls deprecates ring only because it has no post-quantum key exchange"
)]
pub fn crypto_provider() -> CryptoProvider {
    ring::default_provider()
}

fn load(tls: &Tls) -> Result<Loaded, CertificateError> {
    let provider = Arc::new(CryptoProvider {
        cipher_suites: tls.cipher_suites.clone(),
        ..crypto_provider()
    });
    let own = read_certificates(&tls.certfile)?;
    let authorities = tls
        .cacertfile
        .as_deref()
        .map(read_certificates)
        .transpose()?
        .unwrap_or_default();

    let key = load_signing_key(tls, &provider, &own[0])?;

    let verifier = match &tls.cacertfile {
        Some(file) if tls.client_certificates != ClientCertificates::NotAsked => {
            let verifier = ClientVerifier::new(tls, &authorities, provider.clone());
            Arc::new(verifier.map_err(|problem| error(file, problem))?)
        }
        _ => WebPkiClientVerifier::no_client_auth(),
    };
    let identity = SingleCertAndKey::from(CertifiedKey::new(chain(&own, &authorities), key));
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|problem| error(&tls.certfile, problem))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(identity));
    server.ignore_client_order = tls.honor_cipher_order;
    // A resumed session takes over the client's certificate without verifying it again, so an
    // expired certificate would still be accepted.
    if tls.client_certificates != ClientCertificates::NotAsked || !tls.reuse_sessions {
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
    }

    let expiry = |setting, of: &Certificate| Expiry {
        setting,
        file: of.file.clone(),
        expires_on: of.expires_on,
    };
    let expiries = own
        .iter()
        .map(|certificate| expiry("certfile", certificate));
    let expiries = expiries
        .chain(
            authorities
                .iter()
                .map(|certificate| expiry("cacertfile", certificate)),
        )
        .collect();
    Ok(Loaded {
        server: Arc::new(server),
        expiries,
    })
}

/// Loads the private key, and checks that it belongs to `certificate`.
fn load_signing_key(
    tls: &Tls,
    provider: &CryptoProvider,
    certificate: &Certificate,
) -> Result<Arc<dyn SigningKey>, CertificateError> {
    let key = read_key(&tls.keyfile, tls.password.as_ref())?;
    let Ok(key) = provider.key_provider.load_private_key(key) else {
        let problem = "the key must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519";
        return Err(error(&tls.keyfile, problem));
    };
    let is_another_key = key
        .public_key()
        .is_some_and(|public| *public != *certificate.public_key);
    if is_another_key {
        let problem = format!(
            "this is not the key of the certificate {}",
            tls.certfile.display()
        );
        return Err(error(&tls.keyfile, problem));
    }
    Ok(key)
}

/// A certificate from a file, with the fields that are needed to build and date a chain.
pub(super) struct Certificate {
    pub(crate) der: CertificateDer<'static>,
    file: PathBuf,
    subject: Vec<u8>,
    issuer: Vec<u8>,
    public_key: Vec<u8>,
    key_id: Option<Vec<u8>>,
    issuer_key_id: Option<Vec<u8>>,
    pub(crate) valid_from: jiff::Timestamp,
    pub(crate) expires_on: jiff::Timestamp,
}

impl Certificate {
    fn new(parsed: &X509Certificate, der: &CertificateDer<'static>, file: &Path) -> Self {
        let mut key_id = None;
        let mut issuer_key_id = None;
        for extension in parsed.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => key_id = Some(id.0.to_vec()),
                ParsedExtension::AuthorityKeyIdentifier(issuer) => {
                    issuer_key_id = issuer.key_identifier.as_ref().map(|id| id.0.to_vec());
                }
                _ => {}
            }
        }
        Self {
            der: der.clone(),
            file: file.to_owned(),
            subject: parsed.subject().as_raw().to_vec(),
            issuer: parsed.issuer().as_raw().to_vec(),
            public_key: parsed.public_key().raw.to_vec(),
            key_id,
            issuer_key_id,
            valid_from: super::peer::timestamp(parsed.validity().not_before),
            expires_on: super::peer::timestamp(parsed.validity().not_after),
        }
    }

    /// Whether this is not a root, and names `other` as its issuer.
    pub(crate) fn is_intermediate_of(&self, other: &Self) -> bool {
        // An authority that was given a new key often keeps its name.
        let keys_agree = match (&self.issuer_key_id, &other.key_id) {
            (Some(named), Some(actual)) => named == actual,
            _ => true,
        };
        self.subject != self.issuer && self.issuer == other.subject && keys_agree
    }
}

/// Fails unless the file has at least one.
pub(super) fn read_certificates(file: &Path) -> Result<Vec<Certificate>, CertificateError> {
    let mut certificates = Vec::new();
    for der in CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()) {
        let der = der.map_err(|_| error(file, "a PEM section is damaged or cut short"))?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&der)
            .map_err(|_| error(file, "a certificate is damaged"))?;
        certificates.push(Certificate::new(&parsed, &der, file));
    }
    if certificates.is_empty() {
        return Err(error(
            file,
            "there is no PEM certificate here (it starts with -----BEGIN CERTIFICATE-----)",
        ));
    }
    Ok(certificates)
}

/// The certificates that clients are sent: those of `certfile`, and then their issuers from
/// `cacertfile`, where RabbitMQ's users often keep the intermediate certificates.
fn chain(own: &[Certificate], authorities: &[Certificate]) -> Vec<CertificateDer<'static>> {
    let mut chain: Vec<&Certificate> = own.iter().collect();
    let mut spare: Vec<&Certificate> = authorities
        .iter()
        .filter(|certificate| certificate.subject != certificate.issuer)
        .collect();
    while let Some(next) = spare.iter().position(|certificate| {
        chain
            .last()
            .is_some_and(|last| last.issuer == certificate.subject)
    }) {
        chain.push(spare.remove(next));
    }
    chain
        .into_iter()
        .map(|certificate| certificate.der.clone())
        .collect()
}

pub(super) fn read_key(
    file: &Path,
    password: Option<&Secret>,
) -> Result<PrivateKeyDer<'static>, CertificateError> {
    const END: &str = "-----END ENCRYPTED PRIVATE KEY-----";
    const CONVERT: &str =
        "`openssl pkcs8 -topk8 -v2 aes-256-cbc` converts a key to the encryption that Lepus reads";
    let text = read_pem(file)?;
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(error(
            file,
            format!("the key has OpenSSL's old encryption; {CONVERT}"),
        ));
    }
    let Some(start) = text.find("-----BEGIN ENCRYPTED PRIVATE KEY-----") else {
        return PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| error(file, "there is no PEM key here"));
    };
    let password =
        password.ok_or_else(|| error(file, "the key is encrypted, and no password is set"))?;
    let decrypt = || {
        let section = text[start..].split_inclusive(END).next()?;
        let (_, document) = pkcs8::SecretDocument::from_pem(section).ok()?;
        document
            .decode_msg::<pkcs8::EncryptedPrivateKeyInfo>()
            .ok()?
            .decrypt(password.expose())
            .ok()
    };
    let key = decrypt().ok_or_else(|| {
        error(
            file,
            format!("the password does not open the key; if it is right, {CONVERT}"),
        )
    })?;
    Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
}

fn read_pem(file: &Path) -> Result<String, CertificateError> {
    let bytes = fs::read(file)
        .map_err(|problem| error(file, format!("cannot read the file: {problem}")))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn error(file: &Path, problem: impl Display) -> CertificateError {
    CertificateError {
        file: file.to_owned(),
        problem: problem.to_string(),
    }
}
