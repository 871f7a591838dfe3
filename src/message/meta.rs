//! What a queue knows of a message without its body. The values are as they were published, since a
//! policy can change what they mean.

use std::num::NonZeroU8;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{Columnar, Timestamp};

/// A message's index entry, packed into 16 bytes because it is copied and stored for each message.
/// The layout is part of the data format.
///
/// | Word | Bits | Field |
/// |---|---|---|
/// | 0 | 0 to 42 | Enqueue time, in milliseconds |
/// | 0 | 43 to 50 | Priority |
/// | 0 | 51 | Whether it has a priority |
/// | 0 | 52 | Whether it is persistent |
/// | 0 | 53 to 57 | Size without the body, rounded up to a power of two, as the exponent |
/// | 0 | 58 to 63 | The high 6 bits of the TTL |
/// | 1 | 0 to 29 | Size of the body |
/// | 1 | 30 to 63 | The low 34 bits of the TTL |
///
/// A priority of 1 without the bit for having one marks a key record, which is no message.
///
/// The TTL is stored as its milliseconds plus one, and 0 means that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta([u64; 2]);

const TIME_MASK: u64 = (1 << 43) - 1;
const PRIORITY_SHIFT: u32 = 43;
const PRIORITY_MASK: u64 = 0xff << PRIORITY_SHIFT;
const HAS_PRIORITY: u64 = 1 << 51;
const KEY_RECORD: u64 = 1 << PRIORITY_SHIFT;
const PERSISTENT: u64 = 1 << 52;
const ENVELOPE_SHIFT: u32 = 53;
const MAX_ENVELOPE_EXPONENT: u32 = 31;
const FLAGS_SHIFT: u32 = 52;
const TTL_HIGH_SHIFT: u32 = 58;
const TTL_HIGH_MASK: u64 = u64::MAX << TTL_HIGH_SHIFT;
const BODY_BITS: u32 = 30;
const TTL_LOW_BITS: u32 = 34;
const MAX_TTL_MS: u64 = (1 << 40) - 2;

impl Meta {
    // The places of fields among the columns.
    pub(crate) const TIME_COLUMN: usize = 0;
    pub(crate) const BODY_BYTES_COLUMN: usize = 1;
    pub(crate) const PRIORITY_COLUMN: usize = 2;
    pub(crate) const TTL_COLUMN: usize = 3;

    /// Describes a transient message with no priority and no TTL. `envelope_bytes` is its size
    /// without the body.
    pub fn new(body_bytes: usize, envelope_bytes: usize) -> Self {
        assert!(
            body_bytes < 1 << BODY_BITS,
            "max_message_size keeps bodies below 1 GiB"
        );
        let exponent = envelope_bytes.next_power_of_two().ilog2();
        let envelope_exponent = u64::from(exponent.min(MAX_ENVELOPE_EXPONENT));
        Self([envelope_exponent << ENVELOPE_SHIFT, body_bytes as u64])
    }

    /// Describes a record of the keys that a queue remembers.
    pub(crate) fn of_key_record(body_bytes: usize, envelope_bytes: usize) -> Self {
        Self::new(body_bytes, envelope_bytes).with_bits(0, KEY_RECORD | PERSISTENT)
    }

    #[inline]
    pub(crate) fn is_key_record(self) -> bool {
        self.0[0] & (PRIORITY_MASK | HAS_PRIORITY) == KEY_RECORD
    }

    #[must_use]
    pub(crate) fn with_enqueued_at(self, time: Timestamp) -> Self {
        self.with_bits(TIME_MASK, time.0 & TIME_MASK)
    }

    #[must_use]
    pub fn with_priority(self, priority: Option<u8>) -> Self {
        let bits = match priority {
            Some(priority) => (u64::from(priority) << PRIORITY_SHIFT) | HAS_PRIORITY,
            None => 0,
        };
        self.with_bits(PRIORITY_MASK | HAS_PRIORITY, bits)
    }

    #[must_use]
    pub(crate) fn with_persistent(self, persistent: bool) -> Self {
        self.with_bits(PERSISTENT, if persistent { PERSISTENT } else { 0 })
    }

    #[must_use]
    pub fn with_ttl(mut self, ttl: Option<Duration>) -> Self {
        let stored = match ttl {
            Some(ttl) => ttl.as_millis().min(MAX_TTL_MS.into()) as u64 + 1,
            None => 0,
        };
        self.0[1] = self.body_bytes() | (stored << BODY_BITS);
        self.with_bits(TTL_HIGH_MASK, (stored >> TTL_LOW_BITS) << TTL_HIGH_SHIFT)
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
        self.stored_ttl().checked_sub(1).map(Duration::from_millis)
    }

    pub(crate) fn body_bytes(self) -> u64 {
        self.0[1] & ((1 << BODY_BITS) - 1)
    }

    /// An upper estimate of the memory that a copy in transit takes, for flow control.
    pub(crate) fn weight_bytes(self) -> u32 {
        const BOOKKEEPING_BYTES: u32 = 64;
        let envelope_exponent = (self.0[0] >> ENVELOPE_SHIFT) as u32 & MAX_ENVELOPE_EXPONENT;
        self.body_bytes() as u32 + (1 << envelope_exponent) + BOOKKEEPING_BYTES
    }

    /// The stored form. It is part of the data format.
    pub(crate) fn to_words(self) -> [u64; 2] {
        self.0
    }

    pub(crate) fn from_words(words: [u64; 2]) -> Self {
        Self(words)
    }

    /// A `Meta` that has only the field which one column stands for.
    #[inline(always)]
    pub(crate) fn from_column(column: usize, number: u64) -> Self {
        let mut columns = [0; 5];
        columns[column] = number;
        Self::from_columns(columns)
    }

    #[inline(always)]
    fn stored_ttl(self) -> u64 {
        let high = self.0[0] >> TTL_HIGH_SHIFT;
        let low = self.0[1] >> BODY_BITS;
        (high << TTL_LOW_BITS) | low
    }

    /// Replaces the bits of `mask` in the first word.
    #[inline(always)]
    fn with_bits(mut self, mask: u64, bits: u64) -> Self {
        self.0[0] = (self.0[0] & !mask) | bits;
        self
    }
}

/// The enqueue time, the body's size, the priority, the TTL, and the remaining bits.
impl Columnar for Meta {
    type Columns = [u64; 5];

    #[inline(always)]
    fn to_columns(self) -> [u64; 5] {
        [
            self.enqueued_at().0,
            self.body_bytes(),
            (self.0[0] & (PRIORITY_MASK | HAS_PRIORITY)) >> PRIORITY_SHIFT,
            self.stored_ttl(),
            (self.0[0] & !TTL_HIGH_MASK) >> FLAGS_SHIFT,
        ]
    }

    #[inline(always)]
    fn from_columns([time, body_bytes, priority, ttl, flags]: [u64; 5]) -> Self {
        let ttl_high = (ttl >> TTL_LOW_BITS) << TTL_HIGH_SHIFT;
        Self([
            time | (priority << PRIORITY_SHIFT) | (flags << FLAGS_SHIFT) | ttl_high,
            body_bytes | (ttl << BODY_BITS),
        ])
    }
}

/// What a queue must remember about a message that has been requeued or dead-lettered. A message
/// that has one is flagged as redelivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryState {
    /// How often it has been requeued.
    pub count: u32,
    /// The end of its retry delay.
    pub not_before: Timestamp,
    /// If the message has died, the number of the reason. It then waits only to be dead-lettered.
    pub death: Option<NonZeroU8>,
}

impl DeliveryState {
    // The places of fields among the columns.
    pub(crate) const NOT_BEFORE_COLUMN: usize = 1;
    pub(crate) const DEATH_COLUMN: usize = 2;
}

impl Columnar for DeliveryState {
    type Columns = [u64; 3];

    #[inline]
    fn to_columns(self) -> [u64; 3] {
        let death = self.death.map_or(0, NonZeroU8::get);
        [self.count.into(), self.not_before.0, death.into()]
    }

    #[inline]
    fn from_columns([count, not_before, death]: [u64; 3]) -> Self {
        Self {
            count: count as u32,
            not_before: Timestamp(not_before),
            death: NonZeroU8::new(death as u8),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn columns_keep_every_bit(words: [u64; 2]) {
            let meta = Meta::from_words(words);
            prop_assert_eq!(Meta::from_columns(meta.to_columns()), meta);
        }

        #[test]
        fn fields_do_not_disturb_each_other(
            body in 0..1usize << 30,
            envelope in 0..1usize << 20,
            time in 0..TIME_MASK,
            priority: Option<u8>,
            persistent: bool,
            ttl in proptest::option::of(0..MAX_TTL_MS),
        ) {
            let ttl = ttl.map(Duration::from_millis);
            let meta = Meta::new(body, envelope)
                .with_ttl(Some(Duration::MAX))
                .with_priority(Some(255))
                .with_enqueued_at(Timestamp(time))
                .with_priority(priority)
                .with_persistent(persistent)
                .with_ttl(ttl);
            prop_assert_eq!(meta.body_bytes(), body as u64);
            prop_assert_eq!(meta.enqueued_at(), Timestamp(time));
            prop_assert_eq!(meta.priority(), priority);
            prop_assert_eq!(meta.is_persistent(), persistent);
            prop_assert_eq!(meta.ttl(), ttl);
            prop_assert!(!meta.is_key_record());
            prop_assert!(meta.weight_bytes() as usize >= body + envelope);
        }
    }
}
