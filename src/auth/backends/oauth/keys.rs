//! The keys that verify tokens. A key serves only algorithms of its own kind, so that a token
//! cannot have a public key taken for a shared secret.

use std::fs;

use anyhow::{Context, anyhow, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::Algorithm::{self, *};
use jsonwebtoken::DecodingKey;
use serde::Deserialize;

use super::token::Token;
use crate::config::KeySource;

const RSA: &[Algorithm] = &[RS256, RS384, RS512, PS256, PS384, PS512];
const ELLIPTIC: &[Algorithm] = &[ES256, ES384];
const EDWARDS: &[Algorithm] = &[EdDSA];
const SHARED: &[Algorithm] = &[HS256, HS384, HS512];

pub(super) struct SigningKey {
    key: DecodingKey,
    algorithms: Vec<Algorithm>,
}

/// A JSON web key (RFC 7517). A member that its kind does not have is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WebKey {
    pub(super) kid: Option<String>,
    kty: String,
    #[serde(rename = "use")]
    purpose: Option<String>,
    alg: Option<String>,
    n: String,
    e: String,
    x: String,
    y: String,
    k: String,
    /// The shared secret as UAA gives it, in plain text.
    value: String,
}

impl SigningKey {
    pub(super) fn load(id: &str, source: &KeySource) -> anyhow::Result<Self> {
        match source {
            KeySource::Text(text) => {
                Self::parse(text.expose()).with_context(|| format!("the signing key '{id}'"))
            }
            KeySource::File(path) => {
                let read = || Self::parse(&encoding_rs::UTF_8.decode(&fs::read(path)?).0);
                read().with_context(|| path.display().to_string())
            }
        }
    }

    pub(super) fn has_signed(&self, token: &Token) -> bool {
        let algorithm = token.header.alg;
        let signed = token.signed.as_bytes();
        self.algorithms.contains(&algorithm)
            && jsonwebtoken::crypto::verify(token.signature, signed, &self.key, algorithm)
                .unwrap_or(false)
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        if text.trim_start().starts_with('{') {
            // serde's error could quote the secret.
            let key = serde_json::from_str::<WebKey>(text);
            return key
                .map_err(|_| anyhow!("this is no JSON web key"))?
                .into_key();
        }
        if text.contains("PRIVATE KEY-----") {
            bail!("this is a private key, and the issuer's public key is needed");
        }
        let pem = text.as_bytes();
        let (key, algorithms) = (DecodingKey::from_rsa_pem(pem).map(|key| (key, RSA)))
            .or_else(|_| DecodingKey::from_ec_pem(pem).map(|key| (key, ELLIPTIC)))
            .or_else(|_| DecodingKey::from_ed_pem(pem).map(|key| (key, EDWARDS)))
            .map_err(|_| anyhow!("there is no PEM public key or certificate here"))?;
        Ok(Self {
            key,
            algorithms: algorithms.to_vec(),
        })
    }
}

impl WebKey {
    pub(super) fn is_shared_secret(&self) -> bool {
        matches!(self.kty.as_str(), "oct" | "MAC")
    }

    pub(super) fn into_key(self) -> anyhow::Result<SigningKey> {
        if self
            .purpose
            .as_ref()
            .is_some_and(|purpose| purpose != "sig")
        {
            bail!("the key is not for signatures");
        }
        let (key, algorithms) = match self.kty.as_str() {
            "RSA" => (DecodingKey::from_rsa_components(&self.n, &self.e)?, RSA),
            "EC" => (DecodingKey::from_ec_components(&self.x, &self.y)?, ELLIPTIC),
            "OKP" => (DecodingKey::from_ed_components(&self.x)?, EDWARDS),
            "oct" => (
                shared_secret(&BASE64_URL_SAFE_NO_PAD.decode(&self.k)?)?,
                SHARED,
            ),
            "MAC" => (shared_secret(self.value.as_bytes())?, SHARED),
            "" => bail!("it has no kty. Of a key set, each key needs a file of its own"),
            _ => bail!("kty must be RSA, EC, OKP, oct or MAC"),
        };
        let mut algorithms = algorithms.to_vec();
        if let Some(named) = self.alg.and_then(|name| name.parse::<Algorithm>().ok()) {
            algorithms.retain(|&algorithm| algorithm == named);
        }
        Ok(SigningKey { key, algorithms })
    }
}

fn shared_secret(secret: &[u8]) -> anyhow::Result<DecodingKey> {
    if secret.is_empty() {
        bail!("the secret is empty");
    }
    Ok(DecodingKey::from_secret(secret))
}
