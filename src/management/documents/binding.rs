//! Describes a binding, and gives it the key that names it in a URL.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use super::projection::{Document, Fields};
use crate::base::Name;
use crate::catalog::BindingDef;
use crate::definitions::definition_json;
use crate::management::RequestContext;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// How much of the arguments' SHA-256 a properties key holds.
const DIGEST_BYTES: usize = 9;

pub(crate) struct BindingInVhost {
    pub(crate) vhost: Name,
    pub(crate) binding: Arc<BindingDef>,
}

impl Document for BindingInVhost {
    fn name(&self) -> &str {
        self.binding.destination.name()
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        definition_json::binding(&self.vhost, &self.binding).describe(context, fields);
        fields.put_with("properties_key", || properties_key(&self.binding));
    }
}

/// Tells a binding from the others with the same source and destination. It is the routing key,
/// followed by a digest of the arguments if there are any.
pub(crate) fn properties_key(binding: &BindingDef) -> String {
    let key = percent_encoded(&binding.routing_key).replace("%20", "+");
    if !binding.arguments.is_empty() {
        let digest = Sha256::digest(binding.arguments.as_bytes());
        let digest = BASE64_URL_SAFE_NO_PAD.encode(&digest[..DIGEST_BYTES]);
        return format!("{key}~{digest}");
    }
    // A segment of a path cannot be empty.
    if key.is_empty() { "~".into() } else { key }
}

/// The routing key, unescaped, and the digest.
pub(crate) fn split_properties_key(key: &str) -> (Vec<u8>, String) {
    let (routing_key, digest) = key.split_once('~').unwrap_or((key, ""));
    let routing_key = percent_decode_str(&routing_key.replace('+', " ")).collect();
    (routing_key, digest.to_owned())
}

pub(crate) fn percent_encoded(bytes: &[u8]) -> String {
    percent_encode(bytes, ESCAPED).to_string()
}
