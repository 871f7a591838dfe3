//! Converts a message from the JSON of a publish, and to the JSON of a get or a peek.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use crate::definitions::commands::one_of;
use crate::definitions::json::{Object, from_table};
use crate::definitions::properties::{self, short_string};
use crate::management::direct_client::Fetched;
use crate::management::{Error, Result};
use crate::message::{Message, Properties};

/// A message to publish.
pub(crate) struct Outgoing {
    pub(crate) routing_key: String,
    /// In wire form.
    pub(crate) properties: Vec<u8>,
    pub(crate) body: Vec<u8>,
}

impl Outgoing {
    /// Reads `routing_key`, `payload`, `payload_encoding` and `properties`.
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let routing_key = short_string("routing_key", fields.required_text("routing_key")?)?;
        let payload = fields.required_text("payload")?;
        let body = match fields.keyword("payload_encoding")?.as_deref() {
            None | Some("string") => payload.into(),
            Some("base64") => {
                // Tools such as `base64` wrap their output into lines.
                let unwrapped: String = payload.split_ascii_whitespace().collect();
                BASE64_STANDARD
                    .decode(unwrapped)
                    .map_err(|_| Error::bad_request("'payload' is not base64"))?
            }
            Some(other) => return Err(one_of("payload_encoding", "string or base64", other).into()),
        };
        Ok(Self {
            routing_key: routing_key.into(),
            properties: properties::encode(&fields.object("properties")?)?,
            body,
        })
    }

    /// A message with only what routing looks at.
    pub(crate) fn without_body(routing_key: &str, properties: &Object) -> Result<Self> {
        Ok(Self {
            routing_key: short_string("routing_key", routing_key)?.into(),
            properties: properties::encode(properties)?,
            body: Vec::new(),
        })
    }
}

/// How the body of a fetched message is written in JSON.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PayloadFormat {
    /// If false, a body that is valid UTF-8 is written as text.
    always_base64: bool,
    truncate_bytes: Option<usize>,
}

impl PayloadFormat {
    /// Reads `encoding` and `truncate`.
    pub(crate) fn parse(fields: &Object) -> Result<Self> {
        let always_base64 = match fields.keyword("encoding")?.as_deref() {
            None | Some("auto") => false,
            Some("base64") => true,
            Some(other) => return Err(one_of("encoding", "auto or base64", other).into()),
        };
        Ok(Self {
            always_base64,
            truncate_bytes: fields.integer("truncate")?,
        })
    }

    pub(crate) fn describe(self, fetched: &Fetched) -> Value {
        let mut document = self.describe_content(&fetched.message());
        document["id"] = fetched.id.to_string().into();
        document["redelivered"] = fetched.redelivered.into();
        document["message_count"] = fetched.remaining.into();
        document
    }

    pub(super) fn describe_content(self, message: &Message) -> Value {
        let body = message.body;
        let shown = &body[..body.len().min(self.truncate_bytes.unwrap_or(usize::MAX))];
        let (payload, encoding) = match str::from_utf8(shown) {
            Ok(text) if !self.always_base64 => (text.into(), "string"),
            _ => (BASE64_STANDARD.encode(shown), "base64"),
        };
        let mut document = json!({
            "exchange": message.exchange,
            "routing_key": String::from_utf8_lossy(message.routing_key),
            "payload_bytes": body.len(),
            "payload_encoding": encoding,
        });
        // `json!` would copy these two, and they can be large.
        document["payload"] = payload.into();
        document["properties"] = describe_properties(&message.decoded_properties()).into();
        document
    }
}

/// The properties that are present, by the names that a publish gives them.
pub(crate) fn describe_properties(properties: &Properties) -> Map<String, Value> {
    let text = |bytes: Option<&[u8]>| Value::from(bytes.map(String::from_utf8_lossy));
    let headers = properties
        .headers
        .map(|headers| from_table(&headers.to_table()));
    let fields = [
        ("content_type", text(properties.content_type)),
        ("content_encoding", text(properties.content_encoding)),
        ("headers", headers.into()),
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
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.into(), value))
        .collect()
}
