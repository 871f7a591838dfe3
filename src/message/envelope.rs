//! A message as bytes: the form in which it crosses shards and lies in the log. Properties and body stay as they came.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::{Meta, Properties, Value, ValueView};
use crate::base::{Error, ErrorKind};

/// RabbitMQ's limit on a TTL: ten years.
const MAX_EXPIRATION_MS: u64 = 315_360_000_000;
const FIXED_BYTES: usize = 11;
const HAS_DIED: u8 = 1;

/// A view of one message. Its stored form is part of the data format:
///
/// | bytes | field |
/// |---|---|
/// | 1 | flags: 1 if it has been dead-lettered |
/// | 1, 1, 4, 4 | lengths of exchange, routing key, properties and BCC keys, little-endian |
/// | … | those four, then the body |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a [u8],
    /// In wire form, without the `BCC` header.
    pub properties: &'a [u8],
    /// The keys of the `BCC` header, each after a length byte. Consumers never see them, but dead-lettering uses them.
    pub bcc_keys: &'a [u8],
    pub body: &'a [u8],
    /// Whether its `x-death` header is the broker's own, and not something that a publisher sent.
    pub is_dead_lettered: bool,
}

/// All the keys that a message is routed by.
pub(crate) type RoutingKeys<'a> = smallvec::SmallVec<[&'a [u8]; 2]>;

impl<'a> Message<'a> {
    /// Reads what [`write`](Self::write) wrote. The log's checksums vouch for bytes that come from disk.
    #[inline(always)]
    pub fn read(bytes: &'a [u8]) -> Self {
        let (mut fixed, rest) = bytes.split_at(FIXED_BYTES);
        let has_died = fixed.get_u8() & HAS_DIED != 0;
        let (exchange, rest) = rest.split_at(fixed.get_u8().into());
        let (routing_key, rest) = rest.split_at(fixed.get_u8().into());
        let (properties, rest) = rest.split_at(fixed.get_u32_le() as usize);
        let (blind_keys, body) = rest.split_at(fixed.get_u32_le() as usize);
        let exchange = str::from_utf8(exchange).expect("an exchange's name is text");
        Self {
            exchange,
            routing_key,
            properties,
            bcc_keys: blind_keys,
            body,
            is_dead_lettered: has_died,
        }
    }

    /// [`has_died`](Self::has_died) of a message in its stored form, at the cost of reading one byte.
    #[inline]
    pub(crate) fn is_dead_letter(stored: &[u8]) -> bool {
        stored.first().is_some_and(|flags| flags & HAS_DIED != 0)
    }

    /// Appends the stored form, and returns its size.
    #[inline(always)]
    pub fn write(&self, out: &mut Vec<u8>) -> u32 {
        let size = self.envelope_bytes() + self.body.len();
        out.reserve(size);
        let mut fixed = [0; FIXED_BYTES];
        let mut fields = &mut fixed[..];
        fields.put_u8(if self.is_dead_lettered { HAS_DIED } else { 0 });
        fields.put_u8(
            self.exchange
                .len()
                .try_into()
                .expect("an exchange's name is a short string"),
        );
        fields.put_u8(
            self.routing_key
                .len()
                .try_into()
                .expect("a routing key is a short string"),
        );
        fields.put_u32_le(self.properties.len() as u32);
        fields.put_u32_le(self.bcc_keys.len() as u32);
        out.extend_from_slice(&fixed);
        for part in [
            self.exchange.as_bytes(),
            self.routing_key,
            self.properties,
            self.bcc_keys,
            self.body,
        ] {
            if !part.is_empty() {
                out.extend_from_slice(part);
            }
        }
        size as u32
    }

    /// The properties of a message that the broker has accepted, and so has checked.
    pub(crate) fn decoded_properties(&self) -> Properties<'a> {
        Properties::parse(self.properties).unwrap_or_default()
    }

    /// What a queue needs to know of the message. `properties` are its own, decoded.
    #[inline]
    pub(crate) fn meta(&self, properties: &Properties) -> Result<Meta, Error> {
        Ok(Meta::new(self.body.len(), self.envelope_bytes())
            .with_persistent(properties.delivery_mode == Some(2))
            .with_priority(properties.priority)
            .with_ttl(properties.expiration.map(parse_expiration).transpose()?))
    }

    /// The routing key, then those of `CC` and `BCC`.
    #[inline]
    pub(crate) fn routing_keys(
        &self,
        properties: &Properties<'a>,
    ) -> Result<RoutingKeys<'a>, Error> {
        let mut keys = RoutingKeys::new();
        keys.push(self.routing_key);
        if properties.headers.is_some() {
            keys.extend(header_keys(properties, "CC")?);
        }
        let mut blind = self.bcc_keys;
        while let [length, rest @ ..] = blind {
            let (key, rest) = rest.split_at((*length).into());
            keys.push(key);
            blind = rest;
        }
        Ok(keys)
    }

    /// Moves a `BCC` header out of sight. The message then borrows its properties from `scratch`.
    pub(crate) fn hide_bcc(&mut self, scratch: &'a mut Vec<u8>) -> Result<(), Error> {
        let properties = &self.decoded_properties();
        let Some(headers) = properties
            .headers
            .filter(|headers| headers.get("BCC").is_some())
        else {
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

    /// Sets one header. The message then borrows its properties from `scratch`.
    pub(crate) fn set_header(&mut self, name: &str, value: Value, scratch: &'a mut Vec<u8>) {
        let properties = self.decoded_properties();
        let mut headers = properties.headers.unwrap_or_default().to_table();
        headers.insert(name, value);
        properties.encode_with_headers(Some(&headers), scratch);
        self.properties = scratch;
    }

    fn envelope_bytes(&self) -> usize {
        FIXED_BYTES
            + self.exchange.len()
            + self.routing_key.len()
            + self.properties.len()
            + self.bcc_keys.len()
    }
}

/// The strings in the header `CC` or `BCC`. As in RabbitMQ, its other items are passed over.
pub(crate) fn header_keys<'a>(
    properties: &Properties<'a>,
    header: &str,
) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>, Error> {
    let not_an_array = || {
        Error::new(
            ErrorKind::PreconditionFailed,
            format!("invalid message: the header '{header}' must be an array"),
        )
    };
    let value = properties.headers.and_then(|headers| headers.get(header));
    let array = value
        .map(|value| value.as_array().ok_or_else(not_an_array))
        .transpose()?;
    Ok(array
        .into_iter()
        .flat_map(|array| array.iter())
        .filter_map(|item: ValueView<'a>| item.as_bytes()))
}

fn parse_expiration(text: &[u8]) -> Result<Duration, Error> {
    let text = String::from_utf8_lossy(text);
    text.parse()
        .ok()
        .filter(|&ms| ms <= MAX_EXPIRATION_MS)
        .map(Duration::from_millis)
        .ok_or_else(|| {
            let allowed = format!("a whole number of milliseconds from 0 to {MAX_EXPIRATION_MS}");
            Error::new(
                ErrorKind::PreconditionFailed,
                format!("invalid expiration '{text}': it must be {allowed}"),
            )
        })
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
        };
        let mut stored = Vec::new();
        assert_eq!(message.write(&mut stored), 23);
        assert_eq!(stored, b"\x01\x01\x03\x02\0\0\0\x02\0\0\0xkey\0\0\x01bbody");
        assert_eq!(Message::read(&stored), message);
    }

    #[test]
    fn bcc_keys_route_but_leave_the_headers() {
        let (mut headers, mut encoded, mut scratch) = (Table::default(), Vec::new(), Vec::new());
        headers.insert("CC", Value::Array(vec!["seen".into()]));
        headers.insert("BCC", Value::Array(vec!["unseen".into(), Value::Void]));
        Properties::default().encode_with_headers(Some(&headers), &mut encoded);
        let mut message = Message {
            routing_key: b"to",
            properties: &encoded,
            ..Message::default()
        };
        message.hide_bcc(&mut scratch).unwrap();

        let properties = message.decoded_properties();
        assert_eq!(
            message.routing_keys(&properties).unwrap()[..],
            [&b"to"[..], b"seen", b"unseen"]
        );
        assert!(properties.headers.unwrap().get("BCC").is_none());
    }
}
