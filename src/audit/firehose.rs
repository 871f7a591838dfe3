//! A message that is being published or delivered, and its copy on RabbitMQ's firehose.

use super::publish::{Announcement, Destination};
use super::{Actor, Audit, Output};
use crate::base::SteadyTime;
use crate::base::{Address, Name, QueueId, QueueRef};
use crate::catalog::Catalog;
use crate::catalog::{TRACE_EXCHANGE, Vhost};
use crate::message::{Message, Properties, Table, Value, header_keys};

pub(crate) struct Sighting<'a> {
    pub(crate) kind: SightingKind<'a>,
    pub(crate) vhost: &'a Vhost,
    pub(crate) message: Message<'a>,
    /// The publisher, or the consumer.
    pub(crate) client: Actor,
    pub(crate) channel_number: u16,
}

#[derive(Clone, Copy)]
pub(crate) enum SightingKind<'a> {
    Published { queues: &'a [QueueRef] },
    Delivered { queue: &'a Name, redelivered: bool },
}

/// Finds queues' names by their ids, which the catalog has no index for.
#[derive(Debug, Default)]
pub(crate) struct QueueNames(foldhash::HashMap<QueueId, Name>);

impl Audit {
    /// Whether anybody wants to see the messages of this vhost.
    #[inline]
    pub(crate) fn observes(&self, vhost: &str, catalog: &Catalog, now: SteadyTime) -> bool {
        let is_traced = || {
            catalog.is_traced(vhost)
                && Destination::if_bound(catalog, vhost, TRACE_EXCHANGE).is_some()
        };
        (catalog.has_traced_vhosts() && is_traced())
            || (self.follows.are_any_active(now) && self.follows.are_any_active_in(vhost, now))
    }

    /// Copies a message to the firehose of its vhost, if that is on. Returns the credit that will
    /// come back to `from`.
    pub(crate) fn trace(
        &self,
        sighting: &Sighting,
        from: Address,
        names: &mut QueueNames,
        output: &mut Output,
    ) -> u64 {
        let vhost = &sighting.vhost.name;
        let message = &sighting.message;
        // A copy of a copy would be delivered and copied again, without end.
        let is_wanted = output.catalog.is_traced(vhost) && message.exchange != TRACE_EXCHANGE;
        let to = Destination::if_bound(output.catalog, vhost, TRACE_EXCHANGE);
        let Some(to) = to.filter(|_| is_wanted) else {
            return 0;
        };

        let properties = message.decoded_properties();
        let further_keys = header_keys(&properties, "CC").into_iter().flatten();
        let keys = [message.routing_key].into_iter().chain(further_keys);
        let mut headers = Table::from([
            ("exchange_name", message.exchange.into()),
            (
                "routing_keys",
                Value::Array(keys.map(Value::from).collect()),
            ),
            ("properties", as_table(&properties).into()),
            ("node", (&*self.node_name).into()),
            ("vhost", (&**vhost).into()),
            ("connection", (&*sighting.client.peer).into()),
            ("channel", i32::from(sighting.channel_number).into()),
            ("user", (&*sighting.client.user).into()),
        ]);
        let routing_key = match sighting.kind {
            SightingKind::Published { queues } => {
                let names = names.of(queues, sighting.vhost);
                let names = names.iter().map(|name| (&**name).into());
                headers.insert("routed_queues", Value::Array(names.collect()));
                format!("publish.{}", message.exchange)
            }
            SightingKind::Delivered { queue, redelivered } => {
                headers.insert("redelivered", i32::from(redelivered).into());
                format!("deliver.{queue}")
            }
        };
        let copy = Announcement {
            routing_key: &routing_key,
            headers,
            properties: Properties::default(),
            body: message.body,
        };
        to.publish(copy, from, self.frame_max, output.outbox)
    }
}

impl QueueNames {
    /// The hidden queue of a delayed exchange is left out.
    pub(super) fn of(&mut self, queues: &[QueueRef], vhost: &Vhost) -> Vec<Name> {
        if queues.iter().any(|queue| !self.0.contains_key(&queue.id)) {
            self.learn(queues, vhost);
        }
        let names = queues.iter().filter_map(|queue| self.0.get(&queue.id));
        names.filter(|name| !name.is_empty()).cloned().collect()
    }

    fn learn(&mut self, queues: &[QueueRef], vhost: &Vhost) {
        /// Beyond this many more names than the vhost has queues, most are of deleted ones.
        const MAX_SURPLUS: usize = 10_000;
        if self.0.len() > vhost.queues().len() + MAX_SURPLUS {
            self.0.clear();
        }
        for def in vhost.all_queues().filter(|def| !def.is_hidden()) {
            self.0
                .entry(def.queue.id)
                .or_insert_with(|| def.name.clone());
        }
        for queue in queues {
            self.0.entry(queue.id).or_default();
        }
    }
}

fn as_table(properties: &Properties) -> Table {
    let text = |bytes: Option<&[u8]>| bytes.map(Value::from);
    let octet = |number: Option<u8>| number.map(|number| Value::I32(number.into()));
    let fields = [
        ("content_type", text(properties.content_type)),
        ("content_encoding", text(properties.content_encoding)),
        ("headers", properties.headers.map(|it| it.to_table().into())),
        ("delivery_mode", octet(properties.delivery_mode)),
        ("priority", octet(properties.priority)),
        ("correlation_id", text(properties.correlation_id)),
        ("reply_to", text(properties.reply_to)),
        ("expiration", text(properties.expiration)),
        ("message_id", text(properties.message_id)),
        (
            "timestamp",
            properties.timestamp.map(|it| it.cast_signed().into()),
        ),
        ("type", text(properties.kind)),
        ("user_id", text(properties.user_id)),
        ("app_id", text(properties.app_id)),
        ("cluster_id", text(properties.cluster_id)),
    ];
    let present = fields
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    present.collect()
}
