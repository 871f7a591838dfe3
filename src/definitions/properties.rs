//! Reads a message's properties from JSON.

use super::json::Object;
use super::{Error, Result};
use crate::catalog::MAX_NAME_BYTES;
use crate::message::Properties;

pub(super) const NAMES: &[&str] = &[
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
];

/// The wire form of an object with `content_type`, `headers` and so on.
pub(crate) fn encode(fields: &Object) -> Result<Vec<u8>> {
    // AMQP has `expiration` and the ids as strings, but tools also send them as numbers.
    let mut as_text = fields.clone();
    for value in as_text.0.values_mut() {
        if value.is_number() {
            *value = value.to_string().into();
        }
    }
    let text = |name| match as_text.text(name)? {
        Some(text) => short_string(name, text).map(|text| Some(text.as_bytes())),
        None => Ok(None),
    };
    let headers = fields.table("headers")?.encoded();
    let properties = Properties {
        content_type: text("content_type")?,
        content_encoding: text("content_encoding")?,
        headers: fields.get("headers").map(|_| headers.view()),
        delivery_mode: fields.integer("delivery_mode")?,
        priority: fields.integer("priority")?,
        correlation_id: text("correlation_id")?,
        reply_to: text("reply_to")?,
        expiration: text("expiration")?,
        message_id: text("message_id")?,
        timestamp: fields.integer("timestamp")?,
        kind: text("type")?,
        user_id: text("user_id")?,
        app_id: text("app_id")?,
        cluster_id: text("cluster_id")?,
    };
    let mut encoded = Vec::new();
    properties.encode(&mut encoded);
    Ok(encoded)
}

/// Checks that the field `name` fits an AMQP short string.
pub(crate) fn short_string<'a>(name: &str, text: &'a str) -> Result<&'a str> {
    if text.len() > MAX_NAME_BYTES {
        return Err(Error::new(format!(
            "'{name}' may have at most {MAX_NAME_BYTES} bytes"
        )));
    }
    Ok(text)
}
