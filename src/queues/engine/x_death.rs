//! The headers that record a dead letter's history, as RabbitMQ writes them: `x-death`,
//! `x-first-death-*` and `x-last-death-*`.

use super::Reason;
use crate::base::Timestamp;
use crate::message::{
    DELIVERY_COUNT, DeadLetter, MAX_SHORT_STRING_BYTES, Message, Properties, QueueKind, Table,
    Value, header_keys,
};

/// One message's death in one queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeathRecord<'a> {
    pub(crate) queue: &'a str,
    pub(crate) reason: Reason,
    pub(crate) queue_kind: QueueKind,
    pub(crate) time: Timestamp,
    pub(crate) route: &'a DeadLetter,
}

/// The entries of `x-death`, newest first: one for each queue and reason.
#[derive(Debug, Default)]
pub(crate) struct XDeath(Vec<Table>);

impl<'a> DeathRecord<'a> {
    /// The dead letter that `message` becomes, with its properties in `scratch`, and its history.
    pub(crate) fn apply(
        &self,
        message: Message<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> (Message<'a>, XDeath) {
        let properties = message.decoded_properties();
        // As in RabbitMQ 4, an `x-death` header that a client published is not trusted.
        let mut history = if message.is_dead_lettered {
            XDeath::of(&properties)
        } else {
            XDeath::default()
        };
        self.add_to(&mut history, &message, &properties);

        let mut headers = properties.headers.unwrap_or_default().to_table();
        let entries = history.0.iter().cloned().map(Value::Table).collect();
        headers.insert("x-death", Value::Array(entries));
        if !message.is_dead_lettered {
            headers.insert("x-first-death-reason", self.reason.name().into());
            headers.insert("x-first-death-queue", self.queue.into());
            headers.insert("x-first-death-exchange", message.exchange.into());
        }
        headers.insert("x-last-death-reason", self.reason.name().into());
        headers.insert("x-last-death-queue", self.queue.into());
        headers.insert("x-last-death-exchange", message.exchange.into());
        // A consumer that gives up by this header would otherwise go round a retry loop for ever.
        if self.queue_kind == QueueKind::Quorum && self.reason == Reason::Rejected {
            let earlier = headers
                .get(DELIVERY_COUNT)
                .filter(|_| message.is_dead_lettered);
            let count = earlier
                .and_then(Value::as_i64)
                .unwrap_or(0)
                .saturating_add(1);
            headers.insert(DELIVERY_COUNT, Value::I64(count));
        }

        let mut letter = Message {
            exchange: &self.route.exchange,
            is_dead_lettered: true,
            ..message
        };
        if let Some(key) = &self.route.routing_key {
            // The queue's dead-letter routing key replaces all of the message's own.
            headers.remove("CC");
            letter.routing_key = key.as_bytes();
            letter.bcc_keys = &[];
        }
        // With its TTL, the dead letter would expire again in its next queue.
        let properties = Properties {
            expiration: None,
            ..properties
        };
        scratch.clear();
        properties.encode_with_headers(Some(&headers), scratch);
        letter.properties = scratch;
        (letter, history)
    }

    /// Counts this death in the entry for its queue and reason, and moves that entry to the front.
    fn add_to(&self, history: &mut XDeath, message: &Message, properties: &Properties) {
        let is_same_queue_and_reason = |entry: &Table| {
            text_field(entry, "queue") == Some(self.queue)
                && text_field(entry, "reason") == Some(self.reason.name())
        };
        let mut entry = match history.0.iter().position(is_same_queue_and_reason) {
            Some(index) => history.0.remove(index),
            None => self.new_entry(message, properties),
        };
        let count = entry.get("count").and_then(Value::as_i64).unwrap_or(0);
        entry.insert("count", Value::I64(count.saturating_add(1)));
        history.0.insert(0, entry);
    }

    fn new_entry(&self, message: &Message, properties: &Properties) -> Table {
        let mut keys = vec![Value::String(message.routing_key.to_vec())];
        if let Ok(cc_keys) = header_keys(properties, "CC") {
            keys.extend(cc_keys.map(|key| Value::String(key.to_vec())));
        }
        let mut entry = Table::from([
            ("count", Value::I64(0)),
            ("reason", self.reason.name().into()),
            ("queue", self.queue.into()),
            ("time", Value::Timestamp(self.time.0 / 1000)),
            ("exchange", message.exchange.into()),
            ("routing-keys", Value::Array(keys)),
        ]);
        if let Some(expiration) = properties.expiration {
            entry.insert("original-expiration", Value::String(expiration.to_vec()));
        }
        entry
    }
}

impl XDeath {
    /// Reads the `x-death` header. Whatever in it is not a table is ignored.
    pub(crate) fn of(properties: &Properties) -> Self {
        let header = properties
            .headers
            .and_then(|headers| headers.get("x-death"));
        let Some(entries) = header.and_then(|header| header.as_array()) else {
            return Self::default();
        };
        let tables = entries.filter_map(|entry| entry.as_table());
        Self(tables.map(|table| table.to_table()).collect())
    }

    pub(crate) fn last_queue(&self) -> Option<&str> {
        text_field(self.0.first()?, "queue")
    }

    /// The exchange and the routing key by which the message came to the queue that it last died
    /// in.
    pub(crate) fn last_address(&self) -> Option<(&str, &[u8])> {
        let entry = self.0.first()?;
        let exchange = text_field(entry, "exchange")?;
        let key = entry.get("routing-keys")?.as_array()?.first()?.as_bytes()?;
        let can_be_published = exchange.len().max(key.len()) <= MAX_SHORT_STRING_BYTES;
        can_be_published.then_some((exchange, key))
    }

    /// The queues that the message has died in since a client last rejected it. To enter one again
    /// would be a cycle.
    pub(crate) fn cycle_queues(&self) -> impl Iterator<Item = &str> {
        let was_not_rejected =
            |entry: &&Table| text_field(entry, "reason") != Some(Reason::Rejected.name());
        self.0
            .iter()
            .take_while(was_not_rejected)
            .filter_map(|entry| text_field(entry, "queue"))
    }
}

fn text_field<'a>(entry: &'a Table, name: &str) -> Option<&'a str> {
    entry.get(name)?.as_str()
}
