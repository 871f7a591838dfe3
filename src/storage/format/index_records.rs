//! The index records of a segment, which give its bodies their meaning. There are two sections:
//!
//! - *Entries* say which queues each body belongs to. An entry is one body's place in one queue.
//! - *Changes* say what became of entries, in this segment or an earlier one.
//!
//! Every record starts with a tag, so a later format can add kinds.

use std::num::NonZeroU8;

use bytes::{Buf, BufMut};

use super::frame::CHECKSUM_BYTES;
use super::segment::{MAX_SLOTS, Slot};
use crate::base::{QueueId, Seq, Timestamp};
use crate::message::{DeliveryState, Meta};

/// A segment's entries are numbered from zero in the order they were written, and stay below this.
pub(crate) const MAX_ENTRIES: u32 = 1 << 21;
/// A body starts before this offset, though it may end far past it.
pub(crate) const MAX_BODY_OFFSET: usize = 1 << 23;
pub(crate) const MAX_BODY_BYTES: usize = 1 << 30;
/// The most targets of one record. A larger fan-out is stored as several.
pub(crate) const MAX_TARGETS: usize = 1 << 16;
/// An upper bound on the size of an encoded [`Change`].
pub(crate) const MAX_CHANGE_BYTES: usize = 32;
/// Tombstones are stored as a bitmap, in words of this many entries.
pub(crate) const ENTRIES_PER_WORD: u32 = 64;

// The tags of the entries section. A base record opens each commit. It gives the offset of the next
// body and the number of the next entry, and resets the deltas.
const TAG_BASE: u8 = 1;
const TAG_MESSAGE: u8 = 2;

// The tags of the changes section.
const TAG_TOMBSTONES: u8 = 1;
const TAG_DELIVERY_STATE: u8 = 2;
const TAG_RETIRED: u8 = 3;

/// One place where a message is enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub queue: QueueId,
    pub seq: Seq,
    /// Whether the message must still be in this queue after a restart.
    pub durable: bool,
}

/// Index records that pass their checksum and still cannot be decoded.
#[derive(Debug)]
pub struct Malformed;

/// The last value of each field that is stored as a difference from the one before.
#[derive(Default)]
struct DeltaBase {
    meta: [u64; 2],
    queue: u64,
    seq: u64,
}

/// Writes the entries of one commit.
#[derive(Default)]
pub(crate) struct EntryWriter {
    bytes: Vec<u8>,
    previous: DeltaBase,
}

impl EntryWriter {
    /// An upper bound on what one [`push`](Self::push) adds.
    pub(crate) fn max_bytes(target_count: usize) -> usize {
        48 + 20 * target_count
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Adds a message whose body directly follows that of the last one. Its durable targets must
    /// come first.
    pub(crate) fn push(&mut self, message: &MessageRecord) {
        let targets = message.targets;
        debug_assert!(targets.is_sorted_by_key(|target| !target.durable));
        let Self {
            bytes: output,
            previous,
        } = self;
        if output.is_empty() {
            output.push(TAG_BASE);
            put_varint(output, message.offset as u64);
            put_varint(output, message.first_entry.into());
        }
        let meta = message.meta.to_words();
        let durable_count = targets.partition_point(|target| target.durable);
        output.push(TAG_MESSAGE);
        put_varint(output, message.body_bytes as u64);
        put_delta(output, &mut previous.meta[0], meta[0]);
        put_delta(output, &mut previous.meta[1], meta[1]);
        put_varint(output, durable_count as u64);
        put_varint(output, (targets.len() - durable_count) as u64);
        for target in targets {
            put_delta(output, &mut previous.queue, target.queue.0);
            put_delta(output, &mut previous.seq, target.seq.0);
        }
    }
}

/// Describes one stored body. It has one entry for each target, numbered from `first_entry`.
pub struct MessageRecord<'a> {
    pub(crate) offset: usize,
    pub(crate) body_bytes: usize,
    pub(crate) meta: Meta,
    pub(crate) first_entry: u32,
    pub targets: &'a [Target],
}

impl MessageRecord<'_> {
    /// Where the body and its checksum are in the file.
    pub fn record(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.body_bytes + CHECKSUM_BYTES
    }

    /// Each target with the number of its entry.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, Target)> {
        (self.first_entry..).zip(self.targets.iter().copied())
    }
}

/// Reads the entries of one commit, or of several joined together.
pub struct EntryReader<'a> {
    bytes: &'a [u8],
    previous: DeltaBase,
    offset: usize,
    entry_count: u32,
    targets: Vec<Target>,
}

impl<'a> EntryReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            previous: DeltaBase::default(),
            offset: 0,
            entry_count: 0,
            targets: Vec::new(),
        }
    }

    pub fn next_message(&mut self) -> Result<Option<MessageRecord<'_>>, Malformed> {
        let input = &mut self.bytes;
        loop {
            match input.try_get_u8() {
                Err(_) => return Ok(None),
                Ok(TAG_BASE) => {
                    self.offset = get_below(input, MAX_BODY_OFFSET)?;
                    self.entry_count = get_below(input, MAX_ENTRIES as usize)? as u32;
                    self.previous = DeltaBase::default();
                }
                Ok(TAG_MESSAGE) => break,
                Ok(_) => return Err(Malformed),
            }
        }
        let previous = &mut self.previous;
        let body_bytes = get_below(input, MAX_BODY_BYTES)?;
        let meta = [
            get_delta(input, &mut previous.meta[0])?,
            get_delta(input, &mut previous.meta[1])?,
        ];
        let durable_count = get_below(input, MAX_TARGETS + 1)?;
        let target_count = durable_count + get_below(input, MAX_TARGETS + 1)?;
        self.targets.clear();
        for index in 0..target_count {
            let queue = QueueId(get_delta(input, &mut previous.queue)?);
            let seq = Seq(get_delta(input, &mut previous.seq)?);
            self.targets.push(Target {
                queue,
                seq,
                durable: index < durable_count,
            });
        }
        let offset = self.offset;
        let first_entry = self.entry_count;
        self.offset += body_bytes + CHECKSUM_BYTES;
        self.entry_count += target_count as u32;
        if target_count == 0 || offset >= MAX_BODY_OFFSET || self.entry_count > MAX_ENTRIES {
            return Err(Malformed);
        }
        Ok(Some(MessageRecord {
            offset,
            body_bytes,
            meta: Meta::from_words(meta),
            first_entry,
            targets: &self.targets,
        }))
    }
}

/// A change to an earlier entry, or to the set of segments. `segment` is a segment's number. A
/// later change to the same word or entry replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// Which of the 64 entries from `64 * word` on have been removed.
    Tombstones { segment: u64, word: u32, bits: u64 },
    /// An entry's message has been requeued or dead-lettered.
    DeliveryState {
        segment: u64,
        entry: u32,
        state: DeliveryState,
    },
    /// The segment that was in this slot when this record's own segment began is no longer needed.
    Retired { slot: Slot },
}

impl Change {
    pub(crate) fn write(self, output: &mut Vec<u8>) {
        match self {
            Self::Tombstones {
                segment,
                word,
                bits,
            } => {
                output.push(TAG_TOMBSTONES);
                put_varint(output, segment);
                put_varint(output, word.into());
                output.put_u64_le(bits);
            }
            Self::DeliveryState {
                segment,
                entry,
                state,
            } => {
                output.push(TAG_DELIVERY_STATE);
                put_varint(output, segment);
                put_varint(output, entry.into());
                put_varint(output, state.count.into());
                put_varint(output, state.not_before.0);
                output.push(state.death.map_or(0, NonZeroU8::get));
            }
            Self::Retired { slot } => {
                output.push(TAG_RETIRED);
                put_varint(output, slot.into());
            }
        }
    }

    /// Takes the next change from `input`.
    pub(crate) fn read(input: &mut &[u8]) -> Result<Option<Self>, Malformed> {
        let Ok(tag) = input.try_get_u8() else {
            return Ok(None);
        };
        Ok(Some(match tag {
            TAG_TOMBSTONES => Self::Tombstones {
                segment: get_varint(input)?,
                word: get_below(input, (MAX_ENTRIES / ENTRIES_PER_WORD) as usize)? as u32,
                bits: input.try_get_u64_le().or(Err(Malformed))?,
            },
            TAG_DELIVERY_STATE => Self::DeliveryState {
                segment: get_varint(input)?,
                entry: get_below(input, MAX_ENTRIES as usize)? as u32,
                state: DeliveryState {
                    count: get_varint(input)?.try_into().or(Err(Malformed))?,
                    not_before: Timestamp(get_varint(input)?),
                    death: NonZeroU8::new(input.try_get_u8().or(Err(Malformed))?),
                },
            },
            TAG_RETIRED => Self::Retired {
                slot: get_below(input, MAX_SLOTS as usize)? as Slot,
            },
            _ => return Err(Malformed),
        }))
    }
}

/// LEB128: seven bits to a byte, lowest first, with the top bit set in all bytes but the last.
fn put_varint(output: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        output.push(number as u8 | 0x80);
        number >>= 7;
    }
    output.push(number as u8);
}

fn get_varint(input: &mut &[u8]) -> Result<u64, Malformed> {
    let mut number = 0;
    let mut shift = 0;
    while shift < u64::BITS
        && let [byte, rest @ ..] = *input
    {
        *input = rest;
        number |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Ok(number);
        }
        shift += 7;
    }
    Err(Malformed)
}

/// Reads a varint that must be less than `limit`.
fn get_below(input: &mut &[u8], limit: usize) -> Result<usize, Malformed> {
    let number = get_varint(input)?;
    if number < limit as u64 {
        Ok(number as usize)
    } else {
        Err(Malformed)
    }
}

/// Writes the difference from `previous` in zigzag form (0, -1, 1, -2 become 0, 1, 2, 3), so that a
/// small difference of either sign is a short varint.
fn put_delta(output: &mut Vec<u8>, previous: &mut u64, number: u64) {
    let delta = number.wrapping_sub(*previous) as i64;
    *previous = number;
    let zigzag = (delta << 1) ^ (delta >> 63);
    put_varint(output, zigzag as u64);
}

fn get_delta(input: &mut &[u8], previous: &mut u64) -> Result<u64, Malformed> {
    let zigzag = get_varint(input)?;
    let delta = (zigzag >> 1) ^ (zigzag & 1).wrapping_neg();
    *previous = previous.wrapping_add(delta);
    Ok(*previous)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn any_target() -> impl Strategy<Value = Target> {
        any::<(u64, u64, bool)>().prop_map(|(queue, seq, durable)| Target {
            queue: QueueId(queue),
            seq: Seq(seq),
            durable,
        })
    }

    proptest! {
        #[test]
        fn entries_read_back(
            messages in vec((0..9000usize, any::<[u64; 2]>(), vec(any_target(), 1..4)), 0..20),
        ) {
            let mut writer = EntryWriter::default();
            let mut offset = 44;
            let mut written = Vec::new();
            for (body_bytes, meta, mut targets) in messages {
                targets.sort_by_key(|target| !target.durable);
                let before = writer.bytes().len();
                writer.push(&MessageRecord {
                    offset,
                    body_bytes,
                    meta: Meta::from_words(meta),
                    first_entry: 0,
                    targets: &targets,
                });
                let added_bytes = writer.bytes().len() - before;
                prop_assert!(added_bytes <= EntryWriter::max_bytes(targets.len()));
                written.push((offset, body_bytes, meta, targets));
                offset += body_bytes + CHECKSUM_BYTES;
            }
            let mut reader = EntryReader::new(writer.bytes());
            for expected in written {
                let read = reader.next_message().unwrap().unwrap();
                prop_assert_eq!(
                    (read.offset, read.body_bytes, read.meta.to_words(), read.targets.to_vec()),
                    expected
                );
            }
            prop_assert!(reader.next_message().unwrap().is_none());
        }

        #[test]
        fn changes_read_back(
            segment: u64, entry in 0..MAX_ENTRIES, bits: u64, count: u32, death: u8,
        ) {
            let death = NonZeroU8::new(death);
            let state = DeliveryState { count, not_before: Timestamp(bits), death };
            for change in [
                Change::Tombstones { segment, word: entry / ENTRIES_PER_WORD, bits },
                Change::DeliveryState { segment, entry, state },
                Change::Retired { slot: entry / 2 },
            ] {
                let mut bytes = Vec::new();
                change.write(&mut bytes);
                prop_assert!(bytes.len() <= MAX_CHANGE_BYTES);
                prop_assert_eq!(Change::read(&mut &bytes[..]).unwrap(), Some(change));
            }
        }
    }
}
