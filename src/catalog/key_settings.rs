//! The arguments and policy keys for deduplication and for order per key.

use std::sync::Arc;
use std::time::Duration;

use super::QueueDef;
use super::exchange::ExchangeDeclare;
use super::setting::SettingValues;
use crate::base::Error;
use crate::message::{
    DEDUPLICATION_HEADER, DeduplicationSettings, KeySettings, KeySource, Table, Value,
};

pub(super) const ARGUMENTS: [&str; 7] = [
    "x-message-deduplication",
    "x-deduplication-header",
    "x-deduplication-property",
    "x-cache-ttl",
    "x-cache-size",
    "x-order-by-header",
    "x-order-by-routing-key",
];

const PROPERTY: &str = "x-deduplication-property";
const PERSISTENCE: &str = "x-cache-persistence";

/// The settings that each name a place for the same key.
const RIVALS: [[&str; 2]; 2] = [
    ["deduplication-header", "deduplication-property"],
    ["order-by-header", "order-by-routing-key"],
];

pub(super) struct Conflict {
    pub(super) name: String,
    pub(super) why: String,
}

/// Checks that arguments or a policy name one place for each key. Their names begin with `prefix`.
pub(super) fn check_one_source(table: &Table, prefix: &str) -> Result<(), Conflict> {
    let is_set = |name: &String| table.get(name).is_some_and(|it| *it != Value::Bool(false));
    for rivals in RIVALS {
        let [header, other] = rivals.map(|name| format!("{prefix}{name}"));
        if is_set(&header) && is_set(&other) {
            let why = format!("it cannot be combined with {header}");
            return Err(Conflict { name: other, why });
        }
    }
    Ok(())
}

impl SettingValues<'_> {
    /// If a policy and the queue's arguments name different places for a key, the arguments win.
    pub(super) fn key_settings(&self, queue: &QueueDef) -> Option<Arc<KeySettings>> {
        let is_on = |name| self.get(name) == Some(&Value::Bool(true));
        let header = |name| self.text(name).map(|it| KeySource::Header(it.into()));
        let choose = |header: Option<KeySource>, other: Option<KeySource>, other_argument| {
            if queue.arguments.get(other_argument).is_some() {
                other.or(header)
            } else {
                header.or(other)
            }
        };

        let deduplication = is_on("message-deduplication").then(|| {
            let property = self
                .text("deduplication-property")
                .and_then(property_source);
            let source = choose(header("deduplication-header"), property, PROPERTY);
            DeduplicationSettings {
                source: source.unwrap_or_else(default_source),
                queue: queue.name.clone(),
                window: Some(self.duration("cache-ttl").unwrap_or(Duration::ZERO)),
                allows_own_window: false,
                cache_size: self
                    .integer("cache-size")
                    .unwrap_or(DeduplicationSettings::DEFAULT_CACHE_SIZE),
            }
        });
        let routing_key = is_on("order-by-routing-key").then_some(KeySource::RoutingKey);
        let order_by = choose(
            header("order-by-header"),
            routing_key,
            "x-order-by-routing-key",
        );
        (deduplication.is_some() || order_by.is_some()).then(|| {
            Arc::new(KeySettings {
                deduplication,
                order_by,
            })
        })
    }
}

impl ExchangeDeclare<'_> {
    /// The keys of a deduplication exchange. As in RabbitMQ's plugin, without a window they stay until
    /// the cache is full.
    pub(super) fn key_settings(&self) -> Result<Arc<KeySettings>, Error> {
        let subject = self.subject();
        // Whichever it says, the keys of a durable exchange are stored.
        if !matches!(
            self.string_argument(PERSISTENCE)?,
            None | Some("memory" | "disk")
        ) {
            return Err(subject.invalid(PERSISTENCE, "expected memory or disk"));
        }
        check_one_source(self.arguments, "x-")
            .map_err(|conflict| subject.invalid(&conflict.name, conflict.why))?;
        let source = match (
            self.string_argument(DEDUPLICATION_HEADER)?,
            self.string_argument(PROPERTY)?,
        ) {
            (Some(header), _) => KeySource::Header(header.into()),
            (None, Some(name)) => property_source(name).ok_or_else(|| {
                subject.invalid(PROPERTY, "expected message_id or correlation_id")
            })?,
            (None, None) => default_source(),
        };
        let cache_size = self.positive_argument("x-cache-size")?;
        let deduplication = DeduplicationSettings {
            source,
            // No message dies in an exchange.
            queue: "".into(),
            window: self
                .positive_argument("x-cache-ttl")?
                .map(Duration::from_millis),
            allows_own_window: true,
            cache_size: cache_size.unwrap_or(DeduplicationSettings::DEFAULT_CACHE_SIZE),
        };
        Ok(Arc::new(KeySettings {
            deduplication: Some(deduplication),
            order_by: None,
        }))
    }
}

fn property_source(name: &str) -> Option<KeySource> {
    match name {
        "message_id" => Some(KeySource::MessageId),
        "correlation_id" => Some(KeySource::CorrelationId),
        _ => None,
    }
}

fn default_source() -> KeySource {
    KeySource::Header(DEDUPLICATION_HEADER.into())
}
