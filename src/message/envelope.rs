//! A message as bytes: the form in which it passes between shards and is stored in the log. Its
//! properties and body stay exactly as they were published.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::fields::as_text;
use super::{ArrayView, Meta, Properties, Value, ValueView};
use crate::base::{Error, ErrorKind, append};

pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";

/// RabbitMQ's limit on a TTL: ten years.
const MAX_EXPIRATION_MS: u64 = 315_360_000_000;
/// The flags and the four lengths.
const FIXED_BYTES: usize = 11;
const FLAG_DEAD_LETTERED: u8 = 1;
const FLAG_MOVED: u8 = 2;
/// The `delivery-mode` of a persistent message.
const PERSISTENT: u8 = 2;

/// A view of one message. Its stored form is part of the data format:
///
/// | bytes | field |
/// |---|---|
/// | 1 | flags: 1 if it has been dead-lettered, 2 if it has been moved |
/// | 1, 1, 4, 4 | lengths of exchange, routing key, properties and BCC keys, little-endian |
/// | … | those four, then the body |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a [u8],
    /// In wire form, without the `BCC` header.
    pub properties: &'a [u8],
    /// The keys of the `BCC` header, each after a length byte. Consumers never see them, but
    /// dead-lettering uses them.
    pub bcc_keys: &'a [u8],
    pub body: &'a [u8],
    /// Whether its `x-death` header is the broker's own, and not something that a publisher sent.
    pub is_dead_lettered: bool,
    /// Whether the broker has taken it from a queue and published it again, as for a move or a replay.
    pub is_moved: bool,
}

/// All the keys that a message is routed by.
pub(crate) type RoutingKeys<'a> = smallvec::SmallVec<[&'a [u8]; 2]>;

impl<'a> Message<'a> {
    /// Reads what [`write`](Self::write) wrote, and may panic on anything else. Bytes from the disk
    /// have passed the log's checksum.
    #[inline(always)]
    pub fn read(bytes: &'a [u8]) -> Self {
        let (mut fixed, rest) = bytes.split_at(FIXED_BYTES);
        let flags = fixed.get_u8();
        let (exchange, rest) = rest.split_at(fixed.get_u8().into());
        let (routing_key, rest) = rest.split_at(fixed.get_u8().into());
        let (properties, rest) = rest.split_at(fixed.get_u32_le() as usize);
        let (bcc_keys, body) = rest.split_at(fixed.get_u32_le() as usize);
        let exchange = as_text(exchange).expect("an exchange's name is text");
        Self {
            exchange,
            routing_key,
            properties,
            bcc_keys,
            body,
            is_dead_lettered: flags & FLAG_DEAD_LETTERED != 0,
            is_moved: flags & FLAG_MOVED != 0,
        }
    }

    /// [`is_dead_lettered`](Self::is_dead_lettered) of a message in its stored form, at the cost of
    /// reading one byte.
    #[inline]
    pub(crate) fn is_dead_letter(stored: &[u8]) -> bool {
        stored
            .first()
            .is_some_and(|flags| flags & FLAG_DEAD_LETTERED != 0)
    }

    /// Appends the stored form, and returns its size.
    #[inline(always)]
    pub fn write(&self, output: &mut Vec<u8>) -> u32 {
        let size = self.stored_bytes();
        let mut fixed = [0; FIXED_BYTES];
        let mut fields = &mut fixed[..];
        fields.put_u8(
            (u8::from(self.is_dead_lettered) * FLAG_DEAD_LETTERED)
                | (u8::from(self.is_moved) * FLAG_MOVED),
        );
        let exchange_bytes = u8::try_from(self.exchange.len());
        let key_bytes = u8::try_from(self.routing_key.len());
        fields.put_u8(exchange_bytes.expect("an exchange's name is a short string"));
        fields.put_u8(key_bytes.expect("a routing key is a short string"));
        fields.put_u32_le(self.properties.len() as u32);
        fields.put_u32_le(self.bcc_keys.len() as u32);
        append(
            output,
            size,
            #[inline(always)]
            |output| {
                output.put(&fixed);
                output.put(self.exchange.as_bytes());
                output.put(self.routing_key);
                output.put(self.properties);
                output.put(self.bcc_keys);
                output.put(self.body);
            },
        );
        size as u32
    }

    /// The broker checked the properties when it accepted the message, so this cannot fail.
    pub(crate) fn decoded_properties(&self) -> Properties<'a> {
        Properties::parse(self.properties).unwrap_or_default()
    }

    /// What a queue needs to know of the message. `properties` are its own, decoded.
    #[inline(always)]
    pub(crate) fn meta(&self, properties: &Properties) -> Result<Meta, Error> {
        Ok(Meta::new(self.body.len(), self.envelope_bytes())
            .with_persistent(properties.delivery_mode == Some(PERSISTENT))
            .with_priority(properties.priority)
            .with_ttl(properties.expiration.map(parse_expiration).transpose()?))
    }

    /// Adds the routing key to `keys`, and then those of `CC` and `BCC`.
    #[inline(always)]
    pub(crate) fn add_routing_keys(
        &self,
        properties: &Properties<'a>,
        keys: &mut RoutingKeys<'a>,
    ) -> Result<(), Error> {
        keys.push(self.routing_key);
        if properties.headers.is_some() {
            keys.extend(header_keys(properties, "CC")?);
        }
        let mut encoded = self.bcc_keys;
        while let [length, rest @ ..] = encoded {
            let (key, rest) = rest.split_at((*length).into());
            keys.push(key);
            encoded = rest;
        }
        Ok(())
    }

    /// Moves the keys of a `BCC` header to `bcc_keys`, where consumers cannot see them, and encodes
    /// the other headers again, with only the types that every client reads. The message then
    /// borrows both from `scratch`, which must be empty.
    pub(crate) fn rewrite_headers(&mut self, scratch: &'a mut Vec<u8>) -> Result<(), Error> {
        let properties = &self.decoded_properties();
        let Some(headers) = properties.headers else {
            return Ok(());
        };
        // A key too long for a binding or a queue's name can match neither.
        for key in header_keys(properties, "BCC")?.filter(|key| key.len() <= u8::MAX.into()) {
            scratch.put_u8(key.len() as u8);
            scratch.put_slice(key);
        }
        let key_bytes = scratch.len();
        let mut headers = headers.to_table();
        headers.remove("BCC");
        properties.encode_with_headers(Some(&headers), scratch);
        (self.bcc_keys, self.properties) = scratch.split_at(key_bytes);
        Ok(())
    }

    /// Sets one header. The message then borrows its properties from `scratch`, which must be
    /// empty.
    pub(crate) fn set_header(&mut self, name: &str, value: Value, scratch: &'a mut Vec<u8>) {
        let properties = self.decoded_properties();
        let mut headers = properties.headers.unwrap_or_default().to_table();
        headers.insert(name, value);
        properties.encode_with_headers(Some(&headers), scratch);
        self.properties = scratch;
    }

    #[inline(always)]
    pub(crate) fn stored_bytes(&self) -> usize {
        self.envelope_bytes() + self.body.len()
    }

    /// The size of the stored form without the body.
    #[inline(always)]
    fn envelope_bytes(&self) -> usize {
        FIXED_BYTES
            + self.exchange.len()
            + self.routing_key.len()
            + self.properties.len()
            + self.bcc_keys.len()
    }
}

/// The strings in the header `CC` or `BCC`. As in RabbitMQ, its other items are ignored.
pub(crate) fn header_keys<'a>(
    properties: &Properties<'a>,
    header: &str,
) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>, Error> {
    let items = match properties.headers.and_then(|headers| headers.get(header)) {
        None => ArrayView::EMPTY,
        Some(ValueView::Array(items)) => items,
        Some(_) => {
            let text = format!("invalid message: the header '{header}' must be an array");
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
    };
    Ok(items.filter_map(ValueView::as_bytes))
}

fn parse_expiration(text: &[u8]) -> Result<Duration, Error> {
    let text = String::from_utf8_lossy(text);
    if let Ok(ms) = text.parse::<u64>()
        && ms <= MAX_EXPIRATION_MS
    {
        return Ok(Duration::from_millis(ms));
    }
    let allowed = format!("a whole number of milliseconds from 0 to {MAX_EXPIRATION_MS}");
    Err(Error::new(
        ErrorKind::PreconditionFailed,
        format!("invalid expiration '{text}': it must be {allowed}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Table;

    #[test]
    fn stored_form_is_stable() {
        let message = Message {
            exchange: "x",
            routing_key: b"key",
            properties: b"\0\0",
            bcc_keys: b"\x01b",
            body: b"body",
            is_dead_lettered: true,
            is_moved: false,
        };
        let mut stored = Vec::new();
        assert_eq!(message.write(&mut stored), 23);
        assert_eq!(stored, b"\x01\x01\x03\x02\0\0\0\x02\0\0\0xkey\0\0\x01bbody");
        assert_eq!(Message::read(&stored), message);
    }

    #[test]
    fn bcc_keys_route_but_leave_the_headers() {
        let mut headers = Table::default();
        let mut encoded = Vec::new();
        let mut scratch = Vec::new();
        headers.insert("CC", Value::Array(vec!["seen".into()]));
        headers.insert("BCC", Value::Array(vec!["unseen".into(), Value::Void]));
        Properties::default().encode_with_headers(Some(&headers), &mut encoded);
        let mut message = Message {
            routing_key: b"to",
            properties: &encoded,
            ..Message::default()
        };
        message.rewrite_headers(&mut scratch).unwrap();

        let properties = message.decoded_properties();
        let mut keys = RoutingKeys::new();
        message.add_routing_keys(&properties, &mut keys).unwrap();
        assert_eq!(keys[..], [&b"to"[..], b"seen", b"unseen"]);
        assert!(properties.headers.unwrap().get("BCC").is_none());
    }
}
