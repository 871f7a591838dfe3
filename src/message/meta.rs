//! What a queue knows of a message without its body. The values are raw, since a policy can change what they mean.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::Timestamp;

/// A message's index entry, packed into 16 bytes because a deep queue keeps one for each message.
///
/// | word | bits, lowest first |
/// |---|---|
/// | 0 | enqueue time (43), priority (8), has priority (1), persistent (1), envelope size class (5), TTL's top (6) |
/// | 1 | body bytes (30), rest of the TTL (34) |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta([u64; 2]);

const TIME_MASK: u64 = (1 << 43) - 1;
const PRIORITY_SHIFT: u32 = 43;
const HAS_PRIORITY: u64 = 1 << 51;
const PERSISTENT: u64 = 1 << 52;
const ENVELOPE_SHIFT: u32 = 53;
const TTL_TOP_SHIFT: u32 = 58;
const BODY_BITS: u32 = 30;
const TTL_LOW_BITS: u32 = 34;
const MAX_TTL_MS: u64 = (1 << 40) - 2;

impl Meta {
    /// Describes a transient message with no priority and no TTL. `envelope_bytes` is its size without the body.
    pub fn new(body_bytes: usize, envelope_bytes: usize) -> Self {
        assert!(
            body_bytes < 1 << BODY_BITS,
            "max_message_size keeps bodies below 1 GiB"
        );
        let size_class = u64::from(envelope_bytes.next_power_of_two().ilog2().min(31));
        Self([size_class << ENVELOPE_SHIFT, body_bytes as u64])
    }

    #[must_use]
    pub(crate) fn with_enqueued_at(mut self, time: Timestamp) -> Self {
        self.0[0] = self.0[0] & !TIME_MASK | time.0 & TIME_MASK;
        self
    }

    #[must_use]
    pub fn with_priority(mut self, priority: Option<u8>) -> Self {
        self.0[0] &= !(0xff << PRIORITY_SHIFT | HAS_PRIORITY);
        self.0[0] |= priority.map_or(0, |priority| {
            u64::from(priority) << PRIORITY_SHIFT | HAS_PRIORITY
        });
        self
    }

    #[must_use]
    pub(crate) fn with_persistent(mut self, persistent: bool) -> Self {
        self.0[0] = self.0[0] & !PERSISTENT | if persistent { PERSISTENT } else { 0 };
        self
    }

    #[must_use]
    pub fn with_ttl(mut self, ttl: Option<Duration>) -> Self {
        let stored = ttl.map_or(0, |ttl| ttl.as_millis().min(MAX_TTL_MS.into()) as u64 + 1);
        self.0[0] =
            self.0[0] & ((1 << TTL_TOP_SHIFT) - 1) | (stored >> TTL_LOW_BITS) << TTL_TOP_SHIFT;
        self.0[1] = self.body_bytes() | stored << BODY_BITS;
        self
    }

    pub(crate) fn enqueued_at(self) -> Timestamp {
        Timestamp(self.0[0] & TIME_MASK)
    }

    pub(crate) fn priority(self) -> Option<u8> {
        (self.0[0] & HAS_PRIORITY != 0).then_some((self.0[0] >> PRIORITY_SHIFT) as u8)
    }

    pub(crate) fn is_persistent(self) -> bool {
        self.0[0] & PERSISTENT != 0
    }

    /// The message's own `expiration`, or its delay while it waits in a delayed exchange.
    pub(crate) fn ttl(self) -> Option<Duration> {
        let stored = (self.0[0] >> TTL_TOP_SHIFT) << TTL_LOW_BITS | self.0[1] >> BODY_BITS;
        stored.checked_sub(1).map(Duration::from_millis)
    }

    pub(crate) fn body_bytes(self) -> u64 {
        self.0[1] & ((1 << BODY_BITS) - 1)
    }

    /// An upper estimate of the memory that a copy in transit takes, for flow control.
    pub(crate) fn weight_bytes(self) -> u32 {
        const BOOKKEEPING_BYTES: u32 = 64;
        self.body_bytes() as u32 + (1 << (self.0[0] >> ENVELOPE_SHIFT & 31)) + BOOKKEEPING_BYTES
    }

    /// The stored form. It is part of the data format.
    pub(crate) fn to_words(self) -> [u64; 2] {
        self.0
    }

    pub(crate) fn from_words(words: [u64; 2]) -> Self {
        Self(words)
    }
}

/// How often a message has come back to its queue, and when it may next go out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryState {
    pub count: u32,
    pub not_before: Timestamp,
    /// Why the message died, if it has, in the queue's own numbering. It then waits only to be dead-lettered.
    pub death: Option<std::num::NonZeroU8>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fields_do_not_disturb_each_other(
            body in 0..1usize << 30, envelope in 0..1usize << 20, time in 0..TIME_MASK,
            priority: Option<u8>, persistent: bool, ttl in proptest::option::of(0..MAX_TTL_MS),
        ) {
            let ttl = ttl.map(Duration::from_millis);
            let meta = Meta::new(body, envelope).with_ttl(Some(Duration::MAX)).with_priority(Some(255));
            let meta = meta.with_enqueued_at(Timestamp(time)).with_priority(priority).with_persistent(persistent);
            let meta = meta.with_ttl(ttl);
            prop_assert_eq!((meta.body_bytes(), meta.enqueued_at()), (body as u64, Timestamp(time)));
            prop_assert_eq!((meta.priority(), meta.is_persistent(), meta.ttl()), (priority, persistent, ttl));
            prop_assert!(meta.weight_bytes() as usize >= body + envelope);
        }
    }
}
