//! The value of a `shovel` parameter.

use serde_json::Value;

use super::{AckMode, AmqpUri, Forwarding, check_keys, name, object, short_text, uris};
use crate::definitions::commands::one_of;
use crate::definitions::json::Object;
use crate::definitions::{Error, Result, properties};
use crate::message::{Message, Properties, Table};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "src-protocol", "src-uri", "src-queue", "src-queue-args", "src-predeclared", "src-exchange",
    "src-exchange-key", "src-consumer-args", "src-consumer-name", "src-prefetch-count",
    "src-delete-after",
    "dest-protocol", "dest-uri", "dest-queue", "dest-queue-args", "dest-predeclared",
    "dest-exchange", "dest-exchange-key", "dest-publish-properties", "dest-add-forward-headers",
    "dest-add-timestamp-header",
    "ack-mode", "reconnect-delay",
    // Older names of keys above.
    "prefetch-count", "delete-after", "publish-properties", "add-forward-headers",
    "add-timestamp-header",
    // RabbitMQ marks the shovels that it makes for itself with these. They have no effect.
    "internal", "internal_owner",
];

#[derive(Debug)]
pub(crate) struct ShovelSpec {
    pub(crate) source: ShovelSource,
    pub(crate) destination: ShovelDestination,
    pub(crate) forwarding: Forwarding,
    pub(crate) delete_after: DeleteAfter,
}

#[derive(Debug)]
pub(crate) struct ShovelSource {
    pub(crate) uris: Vec<AmqpUri>,
    pub(crate) kind: SourceKind,
    pub(crate) queue_arguments: Table,
    pub(crate) is_predeclared: bool,
    pub(crate) consumer_tag: Option<String>,
    pub(crate) consumer_arguments: Table,
}

#[derive(Debug, PartialEq)]
pub(crate) enum SourceKind {
    Queue(String),
    Exchange { name: String, binding_key: String },
}

#[derive(Debug)]
pub(crate) struct ShovelDestination {
    pub(crate) uris: Vec<AmqpUri>,
    /// It is never set together with `exchange`.
    pub(crate) queue: Option<String>,
    pub(crate) queue_arguments: Table,
    pub(crate) is_predeclared: bool,
    /// Without this or the next, a message keeps its own.
    pub(crate) exchange: Option<String>,
    pub(crate) routing_key: Option<String>,
    /// The properties that replace those of each message, in wire form.
    pub(crate) properties: Option<Vec<u8>>,
    pub(crate) adds_forward_headers: bool,
    pub(crate) adds_timestamp_header: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeleteAfter {
    Never,
    /// As many messages as the queue has when the shovel starts.
    QueueLength,
    Count(u64),
}

impl ShovelSpec {
    pub(crate) fn parse(value: &Value) -> Result<Self> {
        let fields = &object(value)?;
        for key in ["src-protocol", "dest-protocol"] {
            match fields.keyword(key)?.as_deref() {
                None | Some("amqp091" | "local") => {}
                Some(other) => return Err(one_of(key, "amqp091 or local", other)),
            }
        }
        check_keys(fields, KEYS)?;
        let forwarding = Forwarding::parse(fields, key_in_use(fields, "src-prefetch-count"))?;
        let delete_after_key = key_in_use(fields, "src-delete-after");
        let delete_after = DeleteAfter::parse(fields, delete_after_key)?;
        if forwarding.ack_mode == AckMode::NoAck && matches!(delete_after, DeleteAfter::Count(_)) {
            return Err(Error::new(format!(
                "'{delete_after_key}' cannot be a number while 'ack-mode' is no-ack"
            )));
        }
        Ok(Self {
            source: ShovelSource::parse(fields)?,
            destination: ShovelDestination::parse(fields)?,
            forwarding,
            delete_after,
        })
    }
}

impl ShovelSource {
    fn parse(fields: &Object) -> Result<Self> {
        let kind = match (name(fields, "src-queue")?, name(fields, "src-exchange")?) {
            (Some(queue), None) => SourceKind::Queue(queue),
            (None, Some(name)) => SourceKind::Exchange {
                name,
                binding_key: short_text(fields, "src-exchange-key")?.unwrap_or_default(),
            },
            _ => {
                return Err(Error::new(
                    "give just one of 'src-queue' and 'src-exchange'",
                ));
            }
        };
        Ok(Self {
            uris: uris(fields, "src-uri")?,
            kind,
            queue_arguments: fields.settings("src-queue-args")?,
            is_predeclared: fields.flag("src-predeclared")?.unwrap_or(false),
            consumer_tag: name(fields, "src-consumer-name")?,
            consumer_arguments: fields.settings("src-consumer-args")?,
        })
    }
}

impl ShovelDestination {
    fn parse(fields: &Object) -> Result<Self> {
        let queue = name(fields, "dest-queue")?;
        let exchange = short_text(fields, "dest-exchange")?;
        if queue.is_some() && exchange.as_ref().is_some_and(|name| !name.is_empty()) {
            return Err(Error::new(
                "give at most one of 'dest-queue' and 'dest-exchange'",
            ));
        }
        let flag = |key| Ok::<_, Error>(fields.flag(key_in_use(fields, key))?.unwrap_or(false));
        let properties_key = key_in_use(fields, "dest-publish-properties");
        Ok(Self {
            uris: uris(fields, "dest-uri")?,
            exchange: exchange.filter(|_| queue.is_none()),
            queue,
            queue_arguments: fields.settings("dest-queue-args")?,
            is_predeclared: fields.flag("dest-predeclared")?.unwrap_or(false),
            routing_key: short_text(fields, "dest-exchange-key")?,
            properties: publish_properties(&fields.object(properties_key)?)
                .map_err(|error| error.within(properties_key))?,
            adds_forward_headers: flag("dest-add-forward-headers")?,
            adds_timestamp_header: flag("dest-add-timestamp-header")?,
        })
    }
}

impl DeleteAfter {
    fn parse(fields: &Object, key: &str) -> Result<Self> {
        match fields.get(key).and_then(Value::as_str).map(str::trim) {
            Some("never") => Ok(Self::Never),
            Some("queue-length") => Ok(Self::QueueLength),
            _ => match fields.integer(key) {
                Ok(count) => Ok(count.map_or(Self::Never, Self::Count)),
                Err(_) => Err(Error::new(format!(
                    "'{key}' must be never, queue-length or a number of messages"
                ))),
            },
        }
    }
}

fn publish_properties(fields: &Object) -> Result<Option<Vec<u8>>> {
    if fields.0.is_empty() {
        return Ok(None);
    }
    check_keys(fields, properties::NAMES)?;
    let encoded = properties::encode(fields)?;
    let checked = Properties::parse(&encoded).and_then(|parsed| Message::default().meta(&parsed));
    checked.map_err(|error| Error::new(error.text))?;
    Ok(Some(encoded))
}

/// `key` itself if the value has it, and otherwise its older name, which has no prefix.
fn key_in_use<'a>(fields: &Object, key: &'a str) -> &'a str {
    match key.split_once('-') {
        Some((_, older)) if fields.get(key).is_none() => older,
        _ => key,
    }
}
