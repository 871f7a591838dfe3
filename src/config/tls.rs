//! The TLS settings of one listener. Nothing here opens a file: that is for `Certificates`.

use std::path::PathBuf;

use rustls::crypto::ring::ALL_CIPHER_SUITES;
use rustls::version::{TLS12, TLS13};
use rustls::{CipherSuite, SupportedCipherSuite};

use super::Secret;
use super::settings::{Settings, bare};
use super::value::keywords;

#[derive(Clone, Debug)]
pub struct Tls {
    pub(crate) certfile: PathBuf,
    pub(crate) keyfile: PathBuf,
    pub(crate) cacertfile: Option<PathBuf>,
    /// Decrypts the key.
    pub(crate) password: Option<Secret>,
    pub(crate) client_certificates: ClientCertificates,
    /// How many intermediate certificates may stand between a client's and a trusted one.
    pub(crate) depth: u8,
    /// Those of the allowed protocol versions only, so this also says which versions are spoken.
    pub(crate) cipher_suites: Vec<SupportedCipherSuite>,
    pub(crate) honor_cipher_order: bool,
    /// Whether sessions may be resumed. They never are where clients are asked for certificates.
    pub(crate) reuse_sessions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientCertificates {
    NotAsked,
    /// A client may show none, but one that it shows must be trusted.
    Optional,
    Required,
}

#[derive(PartialEq)]
pub(super) enum Verify {
    Peer,
    Nobody,
}

keywords!(Verify { Peer = "verify_peer", Nobody = "verify_none" });

#[derive(PartialEq)]
enum Version {
    V13,
    V12,
    V11,
    V10,
}

keywords!(Version { V13 = "tlsv1.3", V12 = "tlsv1.2", V11 = "tlsv1.1", V10 = "tlsv1" });

impl Tls {
    /// Reads the keys under `family`. They are checked even if no listener `is_wanted`.
    pub(super) fn read(settings: &mut Settings, family: &str, is_wanted: bool) -> Option<Tls> {
        let key = |name: &str| format!("{family}.{name}");
        let certfile: Option<PathBuf> = settings.optional(&key("certfile"));
        let keyfile = settings.optional(&key("keyfile"));
        let cacertfile = settings.optional(&key("cacertfile"));
        let password = settings.optional(&key("password"));
        let verifies_peer = settings.get(&key("verify"), Verify::Nobody) == Verify::Peer;
        let requires_certificate = settings.get(&key("fail_if_no_peer_cert"), verifies_peer);
        let depth = settings.get(&key("depth"), 10);
        let honor_cipher_order = settings.get(&key("honor_cipher_order"), false);
        let reuse_sessions = settings.optional(&key("reuse_sessions")).unwrap_or(true);
        let cipher_suites = read_cipher_suites(settings, &key("versions"), &key("ciphers"));

        if !is_wanted {
            if certfile.is_some() {
                settings.warn(
                    &key("certfile"),
                    format!("{family}.* has no effect, as there is no TLS listener"),
                );
            }
            settings.unrecord(family);
            return None;
        }
        if requires_certificate && !verifies_peer {
            let text =
                format!("{family}.fail_if_no_peer_cert = true needs {family}.verify = verify_peer");
            settings.fail(&key("fail_if_no_peer_cert"), text);
        }
        if verifies_peer && cacertfile.is_none() {
            settings.fail(
                &key("verify"),
                format!("verify_peer needs {family}.cacertfile, to say whom to trust"),
            );
        }
        let Some(certfile) = certfile else {
            settings.fail(
                family,
                format!("a TLS listener needs {family}.certfile and {family}.keyfile"),
            );
            return None;
        };
        let client_certificates = match (verifies_peer, requires_certificate) {
            (false, _) => ClientCertificates::NotAsked,
            (true, false) => ClientCertificates::Optional,
            (true, true) => ClientCertificates::Required,
        };
        let keyfile = keyfile.unwrap_or_else(|| certfile.clone());
        Some(Tls {
            certfile,
            keyfile,
            cacertfile,
            password,
            client_certificates,
            depth,
            cipher_suites,
            honor_cipher_order,
            reuse_sessions,
        })
    }
}

/// The versions and the ciphers are both lists of what is allowed, so it is safe to offer only
/// those of them that rustls has.
pub(super) fn read_cipher_suites(
    settings: &mut Settings,
    versions_key: &str,
    ciphers_key: &str,
) -> Vec<SupportedCipherSuite> {
    let versions = settings.list(versions_key, vec![Version::V13, Version::V12]);
    let names = settings.list::<String>(ciphers_key, Vec::new());

    let mut suites = if names.is_empty() {
        ALL_CIPHER_SUITES.to_vec()
    } else {
        Vec::new()
    };
    let mut missing = Vec::new();
    for name in &names {
        match ALL_CIPHER_SUITES
            .iter()
            .find(|suite| is_named(suite.suite(), bare(name)))
        {
            Some(suite) => suites.push(*suite),
            None => missing.push(name.as_str()),
        }
    }
    suites.retain(|suite| {
        (suite.version() == &TLS13 && versions.contains(&Version::V13))
            || (suite.version() == &TLS12 && versions.contains(&Version::V12))
    });

    if suites.is_empty() {
        let text = "Lepus speaks TLS 1.3, and TLS 1.2 with ECDHE and AES-GCM or ChaCha20";
        let key = if names.is_empty() {
            versions_key
        } else {
            ciphers_key
        };
        settings.fail(key, format!("{key} leaves nothing to offer: {text}"));
        return suites;
    }
    if versions.contains(&Version::V11) || versions.contains(&Version::V10) {
        settings.warn(
            versions_key,
            format!("{versions_key}: versions before TLS 1.2 are not offered"),
        );
    }
    if !missing.is_empty() {
        settings.warn(
            ciphers_key,
            format!(
                "{ciphers_key}: these are not offered: {}",
                missing.join(", ")
            ),
        );
    }
    suites
}

/// Whether `name` is IANA's or OpenSSL's name for `suite`.
fn is_named(suite: CipherSuite, name: &str) -> bool {
    let iana = suite.as_str().unwrap_or_default().replace("TLS13_", "TLS_");
    let openssl = iana
        .replace("TLS_", "")
        .replace("WITH_", "")
        .replace("AES_", "AES")
        .replace("POLY1305_SHA256", "POLY1305")
        .replace('_', "-");
    name.eq_ignore_ascii_case(&iana) || name.eq_ignore_ascii_case(&openssl)
}
