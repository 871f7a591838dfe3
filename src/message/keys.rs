//! The keys by which a queue drops duplicates and keeps order: where they are in a message, and the
//! digests that stand for them. A queue never keeps a key itself, so a long key costs no more memory
//! than a short one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Message, Properties, Table, ValueView};
use crate::base::Name;

/// The header with a message's key, unless the queue names another place.
pub(crate) const DEDUPLICATION_HEADER: &str = "x-deduplication-header";
const WINDOW_HEADER: &str = "x-cache-ttl";

/// What a queue does with keys. At least one of the two is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeySettings {
    pub(crate) deduplication: Option<DeduplicationSettings>,
    pub(crate) order_by: Option<KeySource>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeduplicationSettings {
    pub(crate) source: KeySource,
    /// The name by which a message's `x-death` header shows that it has been in the queue.
    pub(crate) queue: Name,
    /// How long a key is remembered after its message was enqueued. `None` is for ever.
    pub(crate) window: Option<Duration>,
    /// Whether a message may set its own window with a header, as in a deduplication exchange.
    pub(crate) allows_own_window: bool,
    /// The most keys that are remembered beyond those of the messages in the queue.
    pub(crate) cache_size: u64,
}

/// Where a message has its key. Key records store it, so the order of the variants is part of the
/// data format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum KeySource {
    Header(Name),
    MessageId,
    CorrelationId,
    RoutingKey,
}

/// The first 128 bits of the SHA-256 of a key. Nobody can find a key that has the digest of another.
/// How it is computed is part of the data format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct KeyDigest(pub(crate) [u8; 16]);

/// The first half of a [`KeyDigest`]. Two keys that shared one would only wait for each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OrderKey(pub(crate) [u8; 8]);

/// The keys of one message in one queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MessageKeys {
    pub(crate) deduplication: Option<DeduplicationKey>,
    pub(crate) order: Option<OrderKey>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeduplicationKey {
    pub(crate) digest: KeyDigest,
    pub(crate) own_window: Option<Duration>,
    /// Whether the message comes from a queue, and so may have been in this one before.
    pub(crate) may_be_returning: bool,
}

impl KeySettings {
    /// `stored` is a message in its stored form.
    pub(crate) fn keys_of(&self, stored: &[u8]) -> MessageKeys {
        let message = Message::read(stored);
        let properties = message.decoded_properties();
        let deduplication = self.deduplication.as_ref();
        let order_by = self.order_by.as_ref();
        MessageKeys {
            deduplication: deduplication.and_then(|it| it.key_of(&message, &properties)),
            order: order_by
                .and_then(|source| source.find(&message, &properties))
                .map(|key| KeyDigest::of(key).into()),
        }
    }
}

impl DeduplicationSettings {
    /// It takes about 450 MB when it is full.
    pub(crate) const DEFAULT_CACHE_SIZE: u64 = 10_000_000;

    fn key_of(&self, message: &Message, properties: &Properties) -> Option<DeduplicationKey> {
        let key = self.source.find(message, properties)?;
        // Some clients send an empty id for none. Taking it for a key would drop all their messages.
        if key.as_bytes().is_some_and(<[u8]>::is_empty) {
            return None;
        }
        let headers = properties.headers.filter(|_| self.allows_own_window);
        Some(DeduplicationKey {
            digest: KeyDigest::of(key),
            own_window: headers.and_then(|headers| as_millis(headers.get(WINDOW_HEADER)?)),
            may_be_returning: message.is_dead_lettered
                || message.is_moved
                || self.has_died_here(properties),
        })
    }

    /// A shovel, or an application, sends dead letters back as a publisher does.
    fn has_died_here(&self, properties: &Properties) -> bool {
        let history = properties
            .headers
            .and_then(|it| it.get("x-death")?.as_array());
        let is_of_queue =
            |death: ValueView<'_>| Some(death.as_table()?.get("queue")?.as_str()? == &*self.queue);
        history.is_some_and(|mut deaths| deaths.any(|death| is_of_queue(death) == Some(true)))
    }
}

impl KeySource {
    pub(crate) fn find<'a>(
        &self,
        message: &Message<'a>,
        properties: &Properties<'a>,
    ) -> Option<ValueView<'a>> {
        match self {
            Self::Header(name) => {
                let value = properties.headers?.get(&**name);
                value.filter(|value| *value != ValueView::Void)
            }
            Self::MessageId => properties.message_id.map(ValueView::String),
            Self::CorrelationId => properties.correlation_id.map(ValueView::String),
            Self::RoutingKey => Some(ValueView::String(message.routing_key)),
        }
    }
}

impl KeyDigest {
    /// Clients differ in the width that they give an integer, and in whether they send bytes as a
    /// string. So only the kind of a value counts, and not its type on the wire.
    pub(crate) fn of(key: ValueView) -> Self {
        let mut hasher = Sha256::new();
        if let Some(bytes) = key.as_bytes() {
            hasher.update(b"S");
            hasher.update(bytes);
        } else if let Some(number) = key.as_i64() {
            hasher.update(b"l");
            hasher.update(number.to_be_bytes());
        } else {
            hasher.update(b"F");
            let table = Table::from([("", key.to_value())]);
            hasher.update(table.encoded().view().as_bytes());
        }
        let hash = hasher.finalize();
        Self(*hash.first_chunk().expect("a hash has 32 bytes"))
    }
}

impl From<KeyDigest> for OrderKey {
    fn from(digest: KeyDigest) -> Self {
        Self(*digest.0.first_chunk().expect("a digest has 16 bytes"))
    }
}

/// A number of milliseconds, or the text of one.
fn as_millis(value: ValueView) -> Option<Duration> {
    let millis = value.as_i64().or_else(|| value.as_str()?.parse().ok())?;
    millis.try_into().ok().map(Duration::from_millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digest_does_not_change() {
        // The start of `printf Sorder-1 | sha256sum`.
        let expected = 0x5ae37a46_91e466cb_6504c9aa_42f40912_u128.to_be_bytes();
        assert_eq!(KeyDigest::of(ValueView::String(b"order-1")).0, expected);
    }

    #[test]
    fn only_the_kind_and_the_value_of_a_key_count() {
        use ValueView::*;
        let of = KeyDigest::of;
        assert_eq!(of(U8(1)), of(I64(1)));
        assert_eq!(of(String(b"1")), of(Bytes(b"1")));
        let distinct = [I64(1), String(b"1"), Bool(true), F64(1.0), Timestamp(1)];
        let digests: std::collections::HashSet<_> = distinct.map(of).into();
        assert_eq!(digests.len(), distinct.len());
    }
}
