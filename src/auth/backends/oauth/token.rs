//! The parts of a JSON web token. Nothing in it can be trusted until its signature is verified.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::Algorithm;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::base::Timestamp;

/// Keeps every deadline far from overflow. It is in the year 9999.
const MAX_SECONDS: f64 = 253_402_214_400.0;

pub(super) struct Token<'a> {
    pub(super) header: Header,
    claims: Map<String, Value>,
    /// The header and the claims, as they were signed.
    pub(super) signed: &'a str,
    pub(super) signature: &'a str,
}

/// The algorithm `none` is not among those that can be read.
#[derive(Deserialize)]
pub(super) struct Header {
    pub(super) alg: Algorithm,
    pub(super) kid: Option<String>,
}

impl<'a> Token<'a> {
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (signed, signature) = text.trim().rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        Some(Self {
            header: decode(header)?,
            claims: decode(claims)?,
            signed,
            signature,
        })
    }

    pub(super) fn claim(&self, name: &str) -> Option<&Value> {
        self.claims.get(name)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.claim(name)?.as_str()
    }

    /// A claim in seconds since 1970, which may have a fraction.
    pub(super) fn time(&self, name: &str) -> Option<Timestamp> {
        let seconds = self.claim(name)?.as_f64()?.clamp(0.0, MAX_SECONDS);
        Some(Timestamp((seconds * 1000.0) as u64))
    }

    pub(super) fn audiences(&self) -> impl Iterator<Item = &str> {
        self.claim("aud").into_iter().flat_map(words)
    }
}

/// The strings of an array, or the words of a string.
pub(super) fn words(value: &Value) -> impl Iterator<Item = &str> {
    let items = value.as_array().into_iter().flatten();
    let words = value.as_str().into_iter().flat_map(str::split_whitespace);
    items.filter_map(Value::as_str).chain(words)
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}
