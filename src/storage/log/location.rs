//! Where each queue's messages are: in the write buffer, or in a segment.

use std::ops::Range;

use crate::base::{Columnar, LastKeyMap, QueueId, Seq, SeqMap};
use crate::storage::Target;
use crate::storage::format::frame::CHECKSUM_BYTES;
use crate::storage::format::segment::Slot;

/// One message in one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MessageId {
    pub(super) queue: QueueId,
    pub(super) seq: Seq,
}

impl From<Target> for MessageId {
    fn from(Target { queue, seq, .. }: Target) -> Self {
        Self { queue, seq }
    }
}

/// The index of each queue that has messages.
pub(super) type QueueIndexes = LastKeyMap<QueueId, QueueIndex>;

#[derive(Default)]
pub(super) struct QueueIndex {
    pub(super) locations: SeqMap<PackedLocation>,
    pub(super) read_ahead: Option<ReadAhead>,
}

/// How read-ahead continues: once the queue reads `trigger` or a later message, its messages from
/// `resume` on are loaded.
#[derive(Clone, Copy)]
pub(super) struct ReadAhead {
    pub(super) trigger: Seq,
    pub(super) resume: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    /// Whether the body is still in the write buffer, and not in a segment.
    pub(super) is_buffered: bool,
    pub(super) is_durable: bool,
    /// The slot of the segment, or of the write buffer's chunk.
    pub(super) slot: Slot,
    /// The number of the message's entry in its segment. It is 0 in the write buffer.
    pub(super) entry: u32,
    /// Where the message starts in the segment or the chunk.
    pub(super) offset: usize,
    pub(super) message_bytes: usize,
}

/// A [`Location`] in 12 bytes, because a deep queue has one for each message.
///
/// | Words | Bits, lowest first |
/// |---|---|
/// | 0 and 1 | offset (23), entry (21), slot (20) |
/// | 2 | body bytes (30), is durable (1), is buffered (1) |
#[derive(Clone, Copy)]
pub(super) struct PackedLocation([u32; 3]);

const OFFSET_BITS: u32 = 23;
const ENTRY_BITS: u32 = 21;
const SLOT_SHIFT: u32 = OFFSET_BITS + ENTRY_BITS;
const BODY_BITS: u32 = 30;
const DURABLE_SHIFT: u32 = 30;
const BUFFERED_SHIFT: u32 = 31;

impl Location {
    /// Where the body and its checksum are in the segment.
    pub(super) fn record(self) -> Range<usize> {
        self.offset..self.offset + self.message_bytes + CHECKSUM_BYTES
    }

    pub(super) fn pack(self) -> PackedLocation {
        debug_assert!(self.offset < 1 << OFFSET_BITS && self.entry < 1 << ENTRY_BITS);
        let position = (u64::from(self.slot) << SLOT_SHIFT)
            | (u64::from(self.entry) << OFFSET_BITS)
            | self.offset as u64;
        let flags = (u32::from(self.is_buffered) << BUFFERED_SHIFT)
            | (u32::from(self.is_durable) << DURABLE_SHIFT);
        PackedLocation([
            position as u32,
            (position >> 32) as u32,
            flags | self.message_bytes as u32,
        ])
    }
}

impl PackedLocation {
    pub(super) fn unpack(self) -> Location {
        let [low, high, size_and_flags] = self.0;
        let position = (u64::from(high) << 32) | u64::from(low);
        Location {
            is_buffered: size_and_flags & (1 << BUFFERED_SHIFT) != 0,
            is_durable: size_and_flags & (1 << DURABLE_SHIFT) != 0,
            slot: (position >> SLOT_SHIFT) as Slot,
            entry: (position >> OFFSET_BITS) as u32 & ((1 << ENTRY_BITS) - 1),
            offset: position as usize & ((1 << OFFSET_BITS) - 1),
            message_bytes: size_and_flags as usize & ((1 << BODY_BITS) - 1),
        }
    }
}

/// The offset, the entry, the slot, and the size with the flags.
impl Columnar for PackedLocation {
    type Columns = [u64; 4];

    #[inline]
    fn to_columns(self) -> [u64; 4] {
        let location = self.unpack();
        [
            location.offset as u64,
            location.entry.into(),
            location.slot.into(),
            self.0[2].into(),
        ]
    }

    #[inline]
    fn from_columns([offset, entry, slot, size_and_flags]: [u64; 4]) -> Self {
        let position = (slot << SLOT_SHIFT) | (entry << OFFSET_BITS) | offset;
        Self([
            position as u32,
            (position >> 32) as u32,
            size_and_flags as u32,
        ])
    }
}

/// Returns `None` if the message has been removed.
pub(super) fn locate(queues: &QueueIndexes, id: MessageId) -> Option<Location> {
    let packed = queues.get(&id.queue)?.locations.get(id.seq)?;
    Some(packed.unpack())
}
