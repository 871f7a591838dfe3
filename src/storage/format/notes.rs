//! The notes of a segment. *Entries* say which queues each body belongs to; *changes* say what became of entries.
//!
//! Every note starts with a tag, so a later format can add kinds, such as Raft's entries and hard state.

use std::num::NonZeroU8;

use bytes::{Buf, BufMut};

use super::frame::CHECK_BYTES;
use super::segment::{MAX_SLOTS, Slot};
use crate::base::{QueueId, Seq, Timestamp};
use crate::message::{DeliveryState, Meta};

/// A segment's entries are numbered from zero in the order they were written, and stay below this.
pub(crate) const MAX_ENTRIES: u32 = 1 << 21;
/// A body starts before this offset, though it may end far past it.
pub(crate) const MAX_BODY_OFFSET: usize = 1 << 23;
pub(crate) const MAX_BODY_BYTES: usize = 1 << 30;
pub(crate) const MAX_TARGETS: usize = 1 << 16;
pub(crate) const MAX_CHANGE_BYTES: usize = 32;

const BASE: u8 = 1;
const MESSAGE: u8 = 2;
const DEAD: u8 = 1;
const RETURNED: u8 = 2;
const RETIRED: u8 = 3;

/// One place where a message is enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub queue: QueueId,
    pub seq: Seq,
    /// Whether it is to be there after a restart.
    pub durable: bool,
}

/// Notes that pass their checksum and still make no sense.
#[derive(Debug)]
pub struct Malformed;

/// What the numbers of the next note are relative to.
#[derive(Default)]
struct Previous {
    meta: [u64; 2],
    queue: u64,
    seq: u64,
}

/// Writes the entries of one commit.
#[derive(Default)]
pub(crate) struct EntryWriter {
    bytes: Vec<u8>,
    previous: Previous,
}

impl EntryWriter {
    pub(crate) fn max_bytes(target_count: usize) -> usize {
        48 + 20 * target_count
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Notes the body that follows the last one. Durable targets must come first.
    pub(crate) fn push(&mut self, message: &Message) {
        let &Message {
            offset,
            body_bytes,
            meta,
            first_entry,
            targets,
        } = message;
        let (out, previous) = (&mut self.bytes, &mut self.previous);
        if out.is_empty() {
            out.push(BASE);
            put_varint(out, offset as u64);
            put_varint(out, first_entry.into());
        }
        let (meta, durable_count) = (
            meta.to_words(),
            targets.partition_point(|target| target.durable),
        );
        out.push(MESSAGE);
        put_varint(out, body_bytes as u64);
        put_delta(out, &mut previous.meta[0], meta[0]);
        put_delta(out, &mut previous.meta[1], meta[1]);
        put_varint(out, durable_count as u64);
        put_varint(out, (targets.len() - durable_count) as u64);
        for target in targets {
            put_delta(out, &mut previous.queue, target.queue.0);
            put_delta(out, &mut previous.seq, target.seq.0);
        }
    }
}

/// A body and its entries, one for each target.
pub struct Message<'a> {
    pub offset: usize,
    pub body_bytes: usize,
    pub meta: Meta,
    pub first_entry: u32,
    pub targets: &'a [Target],
}

impl Message<'_> {
    /// Where the body and its checksum are in the file.
    pub fn record(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.body_bytes + CHECK_BYTES
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, Target)> {
        (self.first_entry..).zip(self.targets.iter().copied())
    }
}

/// Reads the entries of one commit, or of several joined together.
pub struct EntryReader<'a> {
    bytes: &'a [u8],
    previous: Previous,
    offset: usize,
    entry_count: u32,
    targets: Vec<Target>,
}

impl<'a> EntryReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            previous: Previous::default(),
            offset: 0,
            entry_count: 0,
            targets: Vec::new(),
        }
    }

    pub fn next_message(&mut self) -> Result<Option<Message<'_>>, Malformed> {
        let input = &mut self.bytes;
        loop {
            match input.try_get_u8() {
                Err(_) => return Ok(None),
                Ok(BASE) => {
                    self.offset = get_below(input, MAX_BODY_OFFSET)?;
                    self.entry_count = get_below(input, MAX_ENTRIES as usize)? as u32;
                    self.previous = Previous::default();
                }
                Ok(MESSAGE) => break,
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
        let (offset, first_entry) = (self.offset, self.entry_count);
        self.offset += body_bytes + CHECK_BYTES;
        self.entry_count += target_count as u32;
        if target_count == 0 || offset >= MAX_BODY_OFFSET || self.entry_count > MAX_ENTRIES {
            return Err(Malformed);
        }
        Ok(Some(Message {
            offset,
            body_bytes,
            meta: Meta::from_words(meta),
            first_entry,
            targets: &self.targets,
        }))
    }
}

/// Something that happened to a segment, which is named by its number. A later note on the same thing replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// Which of the 64 entries from `64 * word` on are gone.
    Dead { segment: u64, word: u32, bits: u64 },
    Returned {
        segment: u64,
        entry: u32,
        returns: DeliveryState,
    },
    /// The segment that was in this slot when the note's own segment began is no longer needed.
    Retired { slot: Slot },
}

impl Change {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Dead {
                segment,
                word,
                bits,
            } => {
                out.push(DEAD);
                put_varint(out, segment);
                put_varint(out, word.into());
                out.put_u64_le(bits);
            }
            Self::Returned {
                segment,
                entry,
                returns,
            } => {
                out.push(RETURNED);
                for number in [
                    segment,
                    entry.into(),
                    returns.count.into(),
                    returns.not_before.0,
                ] {
                    put_varint(out, number);
                }
                out.push(returns.death.map_or(0, NonZeroU8::get));
            }
            Self::Retired { slot } => {
                out.push(RETIRED);
                put_varint(out, slot.into());
            }
        }
    }

    /// Takes the next change from `input`.
    pub(crate) fn read(input: &mut &[u8]) -> Result<Option<Self>, Malformed> {
        let Ok(tag) = input.try_get_u8() else {
            return Ok(None);
        };
        Ok(Some(match tag {
            DEAD => Self::Dead {
                segment: get_varint(input)?,
                word: get_below(input, MAX_ENTRIES as usize / 64)? as u32,
                bits: input.try_get_u64_le().or(Err(Malformed))?,
            },
            RETURNED => Self::Returned {
                segment: get_varint(input)?,
                entry: get_below(input, MAX_ENTRIES as usize)? as u32,
                returns: DeliveryState {
                    count: get_varint(input)?.try_into().or(Err(Malformed))?,
                    not_before: Timestamp(get_varint(input)?),
                    death: NonZeroU8::new(input.try_get_u8().or(Err(Malformed))?),
                },
            },
            RETIRED => Self::Retired {
                slot: get_below(input, MAX_SLOTS as usize)? as Slot,
            },
            _ => return Err(Malformed),
        }))
    }
}

fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

fn get_varint(input: &mut &[u8]) -> Result<u64, Malformed> {
    let (mut number, mut shift) = (0, 0);
    while let ([byte, rest @ ..], ..64) = (*input, shift) {
        *input = rest;
        number |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Ok(number);
        }
        shift += 7;
    }
    Err(Malformed)
}

fn get_below(input: &mut &[u8], limit: usize) -> Result<usize, Malformed> {
    let number = get_varint(input)?;
    if number < limit as u64 {
        Ok(number as usize)
    } else {
        Err(Malformed)
    }
}

fn put_delta(out: &mut Vec<u8>, previous: &mut u64, number: u64) {
    let delta = number.wrapping_sub(std::mem::replace(previous, number)) as i64;
    put_varint(out, (delta << 1 ^ delta >> 63) as u64);
}

fn get_delta(input: &mut &[u8], previous: &mut u64) -> Result<u64, Malformed> {
    let zigzag = get_varint(input)?;
    *previous = previous.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
    Ok(*previous)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn entries_read_back(messages in vec((0..9000usize, any::<[u64; 2]>(), vec(any::<(u64, u64, bool)>(), 1..4)), 0..20)) {
            let (mut writer, mut offset, mut written) = (EntryWriter::default(), 44, Vec::new());
            for (body_bytes, meta, targets) in messages {
                let target = |(queue, seq, durable)| Target { queue: QueueId(queue), seq: Seq(seq), durable };
                let mut targets: Vec<_> = targets.into_iter().map(target).collect();
                targets.sort_by_key(|target| !target.durable);
                let before = writer.bytes().len();
                writer.push(&Message { offset, body_bytes, meta: Meta::from_words(meta), first_entry: 0, targets: &targets });
                prop_assert!(writer.bytes().len() - before <= EntryWriter::max_bytes(targets.len()));
                written.push((offset, body_bytes, meta, targets));
                offset += body_bytes + CHECK_BYTES;
            }
            let mut reader = EntryReader::new(writer.bytes());
            for expected in written {
                let read = reader.next_message().unwrap().unwrap();
                prop_assert_eq!((read.offset, read.body_bytes, read.meta.to_words(), read.targets.to_vec()), expected);
            }
            prop_assert!(reader.next_message().unwrap().is_none());
        }

        #[test]
        fn changes_read_back(segment: u64, entry in 0..MAX_ENTRIES, bits: u64, count: u32, death: u8) {
            let returns = DeliveryState { count, not_before: Timestamp(bits), death: NonZeroU8::new(death) };
            let dead = Change::Dead { segment, word: entry / 64, bits };
            for change in [dead, Change::Returned { segment, entry, returns }, Change::Retired { slot: entry / 2 }] {
                let mut bytes = Vec::new();
                change.write(&mut bytes);
                prop_assert!(bytes.len() <= MAX_CHANGE_BYTES);
                prop_assert_eq!(Change::read(&mut &bytes[..]).unwrap(), Some(change));
            }
        }
    }
}
