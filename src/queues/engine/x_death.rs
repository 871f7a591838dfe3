//! The story that a dead letter carries in its headers: `x-death`, and the first and last death.

use super::Reason;
use crate::base::Timestamp;
use crate::message::{
    DeadLetter, MAX_SHORT_STRING_BYTES, Message, Properties, Table, Value, header_keys,
};

/// One message's death in one queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeathRecord<'a> {
    pub(crate) queue: &'a str,
    pub(crate) reason: Reason,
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
        // As in RabbitMQ 4, a history that a client published is not believed, and starts afresh.
        let mut history = if message.is_dead_lettered {
            XDeath::of(&properties)
        } else {
            XDeath::default()
        };
        self.add_to(&mut history, &message, &properties);

        let mut headers = properties.headers.unwrap_or_default().to_table();
        headers.insert(
            "x-death",
            Value::Array(history.0.iter().cloned().map(Value::Table).collect()),
        );
        let mut summarise = |names: [&str; 3]| {
            for (name, fact) in
                names
                    .into_iter()
                    .zip([self.reason.name(), self.queue, message.exchange])
            {
                headers.insert(name, fact.into());
            }
        };
        if !message.is_dead_lettered {
            summarise([
                "x-first-death-reason",
                "x-first-death-queue",
                "x-first-death-exchange",
            ]);
        }
        summarise([
            "x-last-death-reason",
            "x-last-death-queue",
            "x-last-death-exchange",
        ]);

        let mut letter = Message {
            exchange: &self.route.exchange,
            is_dead_lettered: true,
            ..message
        };
        if let Some(key) = &self.route.routing_key {
            headers.remove("CC");
            (letter.routing_key, letter.bcc_keys) = (key.as_bytes(), &[]);
        }
        scratch.clear();
        Properties {
            expiration: None,
            ..properties
        }
        .encode_with_headers(Some(&headers), scratch);
        letter.properties = scratch;
        (letter, history)
    }

    fn add_to(&self, history: &mut XDeath, message: &Message, properties: &Properties) {
        let is_repeat = |entry: &Table| {
            text(entry, "queue") == Some(self.queue)
                && text(entry, "reason") == Some(self.reason.name())
        };
        let mut entry = match history.0.iter().position(is_repeat) {
            Some(index) => history.0.remove(index),
            None => self.first_entry(message, properties),
        };
        let count = entry.get("count").and_then(Value::as_i64).unwrap_or(0);
        entry.insert("count", Value::I64(count.saturating_add(1)));
        history.0.insert(0, entry);
    }

    fn first_entry(&self, message: &Message, properties: &Properties) -> Table {
        let keys = [message.routing_key]
            .into_iter()
            .chain(header_keys(properties, "CC").into_iter().flatten());
        let mut entry = Table::from([
            ("count", Value::I64(0)),
            ("reason", self.reason.name().into()),
            ("queue", self.queue.into()),
            ("time", Value::Timestamp(self.time.0 / 1000)),
            ("exchange", message.exchange.into()),
            (
                "routing-keys",
                Value::Array(keys.map(|key| Value::String(key.to_vec())).collect()),
            ),
        ]);
        if let Some(expiration) = properties.expiration {
            entry.insert("original-expiration", Value::String(expiration.to_vec()));
        }
        entry
    }
}

impl XDeath {
    pub(crate) fn of(properties: &Properties) -> Self {
        let entries = properties
            .headers
            .and_then(|headers| headers.get("x-death")?.as_array());
        Self(
            entries
                .into_iter()
                .flatten()
                .filter_map(|entry| Some(entry.as_table()?.to_table()))
                .collect(),
        )
    }

    pub(crate) fn last_queue(&self) -> Option<&str> {
        text(self.0.first()?, "queue")
    }

    /// The exchange and the routing key by which the message came to the queue that it last died in.
    pub(crate) fn last_address(&self) -> Option<(&str, &[u8])> {
        let entry = self.0.first()?;
        let (exchange, key) = (
            text(entry, "exchange")?,
            entry.get("routing-keys")?.as_array()?.first()?.as_bytes()?,
        );
        (exchange.len().max(key.len()) <= MAX_SHORT_STRING_BYTES).then_some((exchange, key))
    }

    /// The queues that the message has died in since a client last rejected it. To enter one again would be a cycle.
    pub(crate) fn cycle_queues(&self) -> impl Iterator<Item = &str> {
        let by_the_broker = |entry: &&Table| text(entry, "reason") != Some(Reason::Rejected.name());
        self.0
            .iter()
            .take_while(by_the_broker)
            .filter_map(|entry| text(entry, "queue"))
    }
}

fn text<'a>(entry: &'a Table, name: &str) -> Option<&'a str> {
    entry.get(name)?.as_str()
}
