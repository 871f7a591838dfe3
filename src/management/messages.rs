//! Messages as the API takes and shows them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::direct_client::Fetched;
use super::{Error, Result};
use crate::catalog::MAX_NAME_BYTES;
use crate::definitions::commands::one_of;
use crate::definitions::json::{Object, from_table};
use crate::message::{Message, Properties};

/// What the body of a publish asks for.
pub(crate) struct Outgoing {
    pub(crate) routing_key: String,
    /// In wire form.
    pub(crate) properties: Vec<u8>,
    pub(crate) body: Vec<u8>,
}

impl Outgoing {
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let routing_key = short("routing_key", fields.required_text("routing_key")?)?.into();
        let payload = fields.required_text("payload")?;
        let body = match fields.word("payload_encoding")?.as_deref() {
            None | Some("string") => payload.into(),
            Some("base64") => {
                let unwrapped: String = payload.split_ascii_whitespace().collect();
                BASE64_STANDARD
                    .decode(unwrapped)
                    .map_err(|_| Error::bad_request("'payload' is not base64"))?
            }
            Some(other) => return Err(one_of("payload_encoding", "string or base64", other).into()),
        };
        Ok(Self {
            routing_key,
            properties: encode_properties(&fields.object("properties")?)?,
            body,
        })
    }
}

/// The wire form of an object with `content_type`, `headers` and so on.
pub(crate) fn encode_properties(fields: &Object) -> Result<Vec<u8>> {
    // Tools give `expiration` and the ids as numbers too.
    let spelt = |(name, value): (&String, &Value)| {
        (
            name.clone(),
            if value.is_number() {
                value.to_string().into()
            } else {
                value.clone()
            },
        )
    };
    let spelt = Object(fields.0.iter().map(spelt).collect());
    let text = |name| {
        spelt
            .text(name)?
            .map(|text| short(name, text).map(str::as_bytes))
            .transpose()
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

fn short<'a>(name: &str, text: &'a str) -> Result<&'a str> {
    if text.len() > MAX_NAME_BYTES {
        return Err(Error::bad_request(format!(
            "'{name}' may have at most {MAX_NAME_BYTES} bytes"
        )));
    }
    Ok(text)
}

/// How a body is to be shown.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Presentation {
    /// Otherwise a body is text if it is UTF-8.
    pub(crate) always_base64: bool,
    pub(crate) truncate_bytes: Option<usize>,
}

impl Presentation {
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let always_base64 = match fields.word("encoding")?.as_deref() {
            None | Some("auto") => false,
            Some("base64") => true,
            Some(other) => return Err(one_of("encoding", "auto or base64", other).into()),
        };
        Ok(Self {
            always_base64,
            truncate_bytes: fields.integer("truncate")?,
        })
    }

    pub(crate) fn show(self, fetched: &Fetched) -> Value {
        let message @ Message { body, .. } = fetched.message();
        let shown = &body[..body.len().min(self.truncate_bytes.unwrap_or(usize::MAX))];
        let (payload, encoding) = match str::from_utf8(shown) {
            Ok(text) if !self.always_base64 => (text.into(), "string"),
            _ => (BASE64_STANDARD.encode(shown), "base64"),
        };
        let mut content = json!({
            "exchange": message.exchange,
            "routing_key": String::from_utf8_lossy(message.routing_key),
            "redelivered": fetched.redelivered,
            "message_count": fetched.remaining,
            "payload_bytes": body.len(),
            "payload_encoding": encoding,
        });
        (content["payload"], content["properties"]) = (
            payload.into(),
            show_properties(&message.decoded_properties()),
        );
        content
    }
}

fn show_properties(properties: &Properties) -> Value {
    let text = |bytes: Option<&[u8]>| Value::from(bytes.map(String::from_utf8_lossy));
    let fields = [
        ("content_type", text(properties.content_type)),
        ("content_encoding", text(properties.content_encoding)),
        (
            "headers",
            properties
                .headers
                .map(|headers| from_table(&headers.to_table()))
                .into(),
        ),
        ("delivery_mode", properties.delivery_mode.into()),
        ("priority", properties.priority.into()),
        ("correlation_id", text(properties.correlation_id)),
        ("reply_to", text(properties.reply_to)),
        ("expiration", text(properties.expiration)),
        ("message_id", text(properties.message_id)),
        ("timestamp", properties.timestamp.into()),
        ("type", text(properties.kind)),
        ("user_id", text(properties.user_id)),
        ("app_id", text(properties.app_id)),
        ("cluster_id", text(properties.cluster_id)),
    ];
    let present = fields.into_iter().filter(|(_, value)| !value.is_null());
    present
        .map(|(name, value)| (name.into(), value))
        .collect::<Map<_, _>>()
        .into()
}
