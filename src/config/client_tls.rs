//! The TLS settings for a server that the broker calls, such as a directory or an issuer of tokens.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, SupportedCipherSuite,
};

use super::Secret;
use super::certificates::{crypto_provider, read_certificates, read_key};
use super::settings::Settings;
use super::tls::{Verify, read_cipher_suites};

#[derive(Clone, Debug)]
pub(crate) struct ClientTls {
    verifies_server: bool,
    /// Without it, the system's authorities are trusted.
    cacertfile: Option<PathBuf>,
    /// The broker's own certificate, for a server that asks for one.
    certfile: Option<PathBuf>,
    keyfile: Option<PathBuf>,
    password: Option<Secret>,
    cipher_suites: Vec<SupportedCipherSuite>,
}

impl ClientTls {
    /// Reads the keys under `family`.
    pub(super) fn read(settings: &mut Settings, family: &str) -> Self {
        let key = |name: &str| format!("{family}.{name}");
        settings.take_word(family, "none");
        let verifies_server = settings.optional(&key("verify")) != Some(Verify::Nobody);
        if !verifies_server {
            let text = format!("{family}.verify is verify_none, so any server is trusted");
            settings.warn(&key("verify"), text);
        }
        let has_versions = settings.has(&key("versions"));
        let cipher_suites = read_cipher_suites(settings, &key("versions"), &key("ciphers"));
        if !has_versions {
            settings.unrecord(&key("versions"));
        }
        Self {
            verifies_server,
            cacertfile: settings.optional(&key("cacertfile")),
            certfile: settings.optional(&key("certfile")),
            keyfile: settings.optional(&key("keyfile")),
            password: settings.optional(&key("password")),
            cipher_suites,
        }
    }

    /// Takes the options in the query of an `amqps` URI. The error names the option.
    pub(crate) fn from_options(options: &BTreeMap<String, String>) -> Result<Self, String> {
        let verifies_server = match options.get("verify").map(String::as_str) {
            None | Some("verify_peer") => true,
            Some("verify_none") => false,
            Some(_) => return Err("'verify' must be verify_peer or verify_none".into()),
        };
        let path = |name| options.get(name).map(PathBuf::from);
        Ok(Self {
            verifies_server,
            cacertfile: path("cacertfile"),
            certfile: path("certfile"),
            keyfile: path("keyfile"),
            password: options.get("password").map(Secret::new),
            cipher_suites: crypto_provider().cipher_suites,
        })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.cacertfile, &self.certfile, &self.keyfile]
            .into_iter()
            .flatten()
    }

    /// Reads the files.
    pub(crate) fn load(&self) -> anyhow::Result<ClientConfig> {
        let provider = CryptoProvider {
            cipher_suites: self.cipher_suites.clone(),
            ..crypto_provider()
        };
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?;
        let builder = if self.verifies_server {
            builder.with_root_certificates(self.authorities()?)
        } else {
            let verifier = Arc::new(AnyServer(algorithms));
            builder
                .dangerous()
                .with_custom_certificate_verifier(verifier)
        };
        let Some(certfile) = &self.certfile else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = read_certificates(certfile)?.into_iter().map(|own| own.der);
        let keyfile = self.keyfile.as_ref().unwrap_or(certfile);
        let key = read_key(keyfile, self.password.as_ref())?;
        builder
            .with_client_auth_cert(chain.collect(), key)
            .with_context(|| keyfile.display().to_string())
    }

    fn authorities(&self) -> anyhow::Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.cacertfile {
            Some(file) => Vec::from_iter(read_certificates(file)?.into_iter().map(|it| it.der)),
            None => rustls_native_certs::load_native_certs().certs,
        });
        Ok(roots)
    }
}

/// Accepts any certificate, as `verify_none` asks. The server must still have its key.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _end_entity: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
