//! Publishes the messages that the broker itself makes: events, and the copies on the firehose.

use crate::base::Address;
use crate::catalog::{Catalog, Exchange, Routes, Vhost};
use crate::message::{MAX_SHORT_STRING_BYTES, Message, Outbox, Properties, Table, Value};

/// A frame's header and end, and the class, weight and body size that precede the properties.
const CONTENT_HEADER_OVERHEAD_BYTES: usize = 8 + 12;

/// An exchange that somebody listens to.
pub(super) struct Destination<'a> {
    vhost: &'a Vhost,
    exchange: &'a Exchange,
}

pub(super) struct Announcement<'a> {
    pub(super) routing_key: &'a str,
    pub(super) headers: Table,
    /// All but the headers.
    pub(super) properties: Properties<'a>,
    pub(super) body: &'a [u8],
}

impl<'a> Destination<'a> {
    pub(super) fn if_bound(catalog: &'a Catalog, vhost: &str, exchange: &str) -> Option<Self> {
        let vhost = catalog.vhost(vhost)?;
        let exchange = vhost.exchange(exchange)?;
        (exchange.bindings().len() > 0).then_some(Self { vhost, exchange })
    }

    /// Returns the credit that will come back to `from`.
    pub(super) fn publish(
        &self,
        mut announcement: Announcement,
        from: Address,
        frame_max: u32,
        outbox: &mut Outbox,
    ) -> u64 {
        let key = announcement.routing_key;
        let key = &key[..key.floor_char_boundary(MAX_SHORT_STRING_BYTES)];
        let max_bytes = frame_max as usize - CONTENT_HEADER_OVERHEAD_BYTES;
        let encoded = announcement.encode_properties_within(max_bytes);
        let message = Message {
            exchange: &self.exchange.name,
            routing_key: key.as_bytes(),
            properties: &encoded,
            body: announcement.body,
            ..Message::default()
        };
        let properties = message.decoded_properties();
        let meta = message.meta(&properties).expect("it has no expiration");
        let mut routes = Routes::default();
        self.vhost
            .route(self.exchange, &[key.as_bytes()], &properties, &mut routes);
        let sent = outbox.publish(from.into(), &message, meta, routes.queues(), 0);
        sent.cost_bytes
    }
}

impl Announcement<'_> {
    /// Clients' tables are among the headers, so the whole may be too long for a frame or nested too
    /// deeply. That would break the connection of every consumer, so the largest are left out.
    fn encode_properties_within(&mut self, max_bytes: usize) -> Vec<u8> {
        loop {
            let mut encoded = Vec::new();
            self.properties
                .encode_with_headers(Some(&self.headers), &mut encoded);
            if encoded.len() <= max_bytes && Properties::parse(&encoded).is_ok() {
                return encoded;
            }
            let size_of = |value: &Value| {
                let alone = Table::from([("", value.clone())]);
                alone.encoded().view().as_bytes().len()
            };
            let largest = self.headers.iter().max_by_key(|(_, value)| size_of(value));
            let (name, _) = largest.expect("properties without headers are short");
            self.headers.remove(Vec::from(name));
        }
    }
}
