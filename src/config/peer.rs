//! What a TLS handshake tells about a client, in the words that RabbitMQ uses for it.

use std::fmt::Write;
use std::net::IpAddr;

use rustls::{ProtocolVersion, SupportedCipherSuite};
use x509_parser::asn1_rs::{Any, FromDer, Tag};
use x509_parser::extensions::GeneralName;
use x509_parser::time::ASN1Time;
use x509_parser::x509::{AttributeTypeAndValue, RelativeDistinguishedName, X509Name};

use serde::{Deserialize, Serialize};

use super::value::keywords;

/// The part of a certificate that names the user in an `EXTERNAL` login.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(
    clippy::enum_variant_names,
    reason = "they are the values of the setting"
)]
pub(crate) enum CertificateLogin {
    #[default]
    DistinguishedName,
    CommonName,
    /// The `index`th alternative name of that kind, from 0.
    SubjectAlternativeName {
        kind: SanType,
        index: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SanType {
    Dns,
    Ip,
    Email,
    Uri,
    OtherName,
}

keywords!(SanType { Dns = "dns", Ip = "ip", Email = "email", Uri = "uri", OtherName = "other_name" });

/// A client's certificate, which the handshake has already verified.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PeerCertificate {
    /// As RFC 4514 writes it: `CN=shop-orders,O=Shop`.
    pub(crate) subject: String,
    pub(crate) issuer: String,
    /// `2026-01-01T00:00:00Z - 2027-01-01T00:00:00Z`
    pub(crate) validity: String,
    common_name: String,
    /// These two are as Lepus first spelt them. A catalog may have users under such names.
    #[serde(skip)]
    former_subject: String,
    #[serde(skip)]
    former_common_name: String,
    #[serde(skip)]
    alternative_names: Vec<(SanType, String)>,
}

impl PeerCertificate {
    pub(crate) fn parse(der: &[u8]) -> Option<PeerCertificate> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let validity = certificate.validity();
        let extension = certificate.subject_alternative_name().ok().flatten();
        let alternative_names = extension
            .iter()
            .flat_map(|extension| &extension.value.general_names);
        Some(PeerCertificate {
            subject: distinguished_name(certificate.subject(), Spelling::RabbitMq),
            issuer: distinguished_name(certificate.issuer(), Spelling::RabbitMq),
            former_subject: distinguished_name(certificate.subject(), Spelling::Former),
            validity: format!(
                "{} - {}",
                timestamp(validity.not_before),
                timestamp(validity.not_after)
            ),
            common_name: common_name(certificate.subject(), Spelling::RabbitMq),
            former_common_name: common_name(certificate.subject(), Spelling::Former),
            alternative_names: alternative_names.filter_map(alternative_name).collect(),
        })
    }

    /// `None` if the certificate lacks that part.
    pub(crate) fn login_name(&self, from: CertificateLogin) -> Option<String> {
        let name = match from {
            CertificateLogin::DistinguishedName => self.subject.clone(),
            CertificateLogin::CommonName => self.common_name.clone(),
            CertificateLogin::SubjectAlternativeName { kind, index } => {
                let mut of_kind = self
                    .alternative_names
                    .iter()
                    .filter(|(other, _)| *other == kind);
                let (_, name) = of_kind.nth(index)?;
                name.clone()
            }
        };
        Some(name).filter(|name| !name.is_empty())
    }

    /// The name to try in the catalog if it has no user with the [`login_name`](Self::login_name).
    pub(crate) fn former_login_name(&self, from: CertificateLogin) -> Option<String> {
        match from {
            CertificateLogin::DistinguishedName => Some(self.former_subject.clone()),
            CertificateLogin::CommonName => Some(self.former_common_name.clone()),
            CertificateLogin::SubjectAlternativeName { .. } => None,
        }
    }
}

/// Such as `tlsv1.3`.
pub(crate) fn protocol_name(version: ProtocolVersion) -> &'static str {
    if version == ProtocolVersion::TLSv1_3 {
        "tlsv1.3"
    } else {
        "tlsv1.2"
    }
}

/// Such as `aes_256_gcm`.
pub(crate) fn cipher_name(suite: SupportedCipherSuite) -> &'static str {
    name_by_iana_part(
        suite,
        &[("AES_128", "aes_128_gcm"), ("AES_256", "aes_256_gcm")],
        "chacha20_poly1305",
    )
}

/// Such as `sha384`.
pub(crate) fn hash_name(suite: SupportedCipherSuite) -> &'static str {
    name_by_iana_part(suite, &[("SHA384", "sha384")], "sha256")
}

/// `ecdhe_rsa`, or `any` in TLS 1.3, whose suites leave it open.
pub(crate) fn key_exchange_name(suite: SupportedCipherSuite) -> &'static str {
    name_by_iana_part(
        suite,
        &[("ECDHE_RSA", "ecdhe_rsa"), ("ECDHE_ECDSA", "ecdhe_ecdsa")],
        "any",
    )
}

/// The name paired with the first part that occurs in the suite's IANA name.
fn name_by_iana_part(
    suite: SupportedCipherSuite,
    names: &[(&str, &'static str)],
    otherwise: &'static str,
) -> &'static str {
    let iana = suite.suite().as_str().unwrap_or_default();
    names
        .iter()
        .find(|(part, _)| iana.contains(part))
        .map_or(otherwise, |(_, name)| name)
}

/// A certificate that never ends says the last second of 9999, which is just past jiff's range.
pub(super) fn timestamp(time: ASN1Time) -> jiff::Timestamp {
    jiff::Timestamp::from_second(time.timestamp()).unwrap_or(jiff::Timestamp::MAX)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Spelling {
    /// Each byte from `~` upwards is escaped.
    RabbitMq,
    Former,
}

impl Spelling {
    /// The attributes that only this spelling has names for.
    fn own_names(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::RabbitMq => &[("2.5.4.5", "SERIALNUMBER")],
            Self::Former => &[("2.5.4.9", "STREET"), ("2.5.4.46", "DNQUALIFIER")],
        }
    }
}

/// Any other attribute is known by its number.
const ATTRIBUTE_NAMES: &[(&str, &str)] = &[
    ("2.5.4.3", "CN"),
    ("2.5.4.4", "SN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("2.5.4.12", "TITLE"),
    ("2.5.4.42", "GIVENNAME"),
    ("2.5.4.43", "INITIALS"),
    ("2.5.4.44", "GENERATIONQUALIFIER"),
    ("2.5.4.65", "PSEUDONYM"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("1.2.840.113549.1.9.1", "EMAILADDRESS"),
];

fn distinguished_name(name: &X509Name, spelling: Spelling) -> String {
    let part = |part: &RelativeDistinguishedName| {
        Vec::from_iter(part.iter().map(|each| attribute(each, spelling))).join("+")
    };
    let mut parts: Vec<String> = name.iter().map(part).collect();
    parts.reverse();
    parts.join(",")
}

fn common_name(name: &X509Name, spelling: Spelling) -> String {
    let values = name
        .iter_common_name()
        .map(AttributeTypeAndValue::attr_value);
    Vec::from_iter(values.filter_map(|value| text(value, spelling))).join(",")
}

/// Escaping keeps a name with a comma in it from passing for another user's.
fn attribute(attribute: &AttributeTypeAndValue, spelling: Spelling) -> String {
    let oid = attribute.attr_type().to_id_string();
    let name = ATTRIBUTE_NAMES
        .iter()
        .chain(spelling.own_names())
        .find(|(known, _)| *known == oid)
        .map_or(oid.as_str(), |(_, name)| name);
    let mut written = format!("{name}=");
    let Some(value) = text(attribute.attr_value(), spelling) else {
        // RFC 4514 writes a value that is not text in hexadecimal.
        written.push('#');
        for byte in attribute.as_slice() {
            let _ = write!(written, "{byte:02X}");
        }
        return written;
    };
    for (at, c) in value.char_indices() {
        let at_edge = (at == 0 && matches!(c, ' ' | '#')) || (at + 1 == value.len() && c == ' ');
        if c.is_ascii_control() || (spelling == Spelling::RabbitMq && c >= '~') {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(written, "\\{byte:02X}");
            }
        } else if at_edge || matches!(c, ',' | '+' | '"' | '\\' | '<' | '>' | ';') {
            written.extend(['\\', c]);
        } else {
            written.push(c);
        }
    }
    written
}

fn text(value: &Any, spelling: Spelling) -> Option<String> {
    if value.tag() == Tag::TeletexString && spelling == Spelling::RabbitMq {
        return Some(encoding_rs::mem::decode_latin1(value.data).into_owned());
    }
    let encoding = if value.tag() == Tag::BmpString {
        encoding_rs::UTF_16BE
    } else {
        encoding_rs::UTF_8
    };
    Some(
        encoding
            .decode_without_bom_handling_and_without_replacement(value.data)?
            .into_owned(),
    )
}

fn alternative_name(name: &GeneralName) -> Option<(SanType, String)> {
    Some(match *name {
        GeneralName::DNSName(name) => (SanType::Dns, name.to_owned()),
        GeneralName::RFC822Name(address) => (SanType::Email, address.to_owned()),
        GeneralName::URI(uri) => (SanType::Uri, uri.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address = match <[u8; 4]>::try_from(bytes) {
                Ok(v4) => IpAddr::from(v4),
                Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
            };
            (SanType::Ip, address.to_string())
        }
        GeneralName::OtherName(_, tagged) => {
            let (_, wrapper) = Any::from_der(tagged).ok()?;
            let (_, value) = Any::from_der(wrapper.data).ok()?;
            (SanType::OtherName, text(&value, Spelling::RabbitMq)?)
        }
        _ => return None,
    })
}
