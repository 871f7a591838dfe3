//! Where each queue's messages are. A location takes 12 bytes, because a deep queue has one for each message.

use std::ops::Range;

use crate::base::{LastKeyMap, QueueId, Seq, SeqMap};
use crate::storage::format::frame::CHECK_BYTES;
use crate::storage::format::segment::Slot;

/// Only queues that have messages are here.
pub(crate) type Queues = LastKeyMap<QueueId, QueueIndex>;

#[derive(Default)]
pub(crate) struct QueueIndex {
    pub(crate) places: SeqMap<Packed>,
    pub(crate) read_ahead: Option<ReadAhead>,
}

/// Once the queue reads `trigger`, its messages from `resume` on are loaded.
#[derive(Clone, Copy)]
pub(crate) struct ReadAhead {
    pub(crate) trigger: Seq,
    pub(crate) resume: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) is_staged: bool,
    pub(crate) is_durable: bool,
    /// A chunk's slot if the message is staged, and else a segment's.
    pub(crate) slot: Slot,
    pub(crate) entry: u32,
    pub(crate) offset: usize,
    pub(crate) body_bytes: usize,
}

impl Location {
    /// Where the body and its checksum are in the segment.
    pub(crate) fn record(self) -> Range<usize> {
        self.offset..self.offset + self.body_bytes + CHECK_BYTES
    }

    pub(crate) fn pack(self) -> Packed {
        let place = u64::from(self.slot) << 44 | u64::from(self.entry) << 23 | self.offset as u64;
        let flags = u32::from(self.is_staged) << 31 | u32::from(self.is_durable) << 30;
        Packed([
            place as u32,
            (place >> 32) as u32,
            flags | self.body_bytes as u32,
        ])
    }
}

/// Offset (23 bits), entry (21), slot (20), body bytes (30) and the two flags.
#[derive(Clone, Copy)]
pub(crate) struct Packed([u32; 3]);

impl Packed {
    pub(crate) fn unpack(self) -> Location {
        let [low, high, size] = self.0;
        let place = u64::from(high) << 32 | u64::from(low);
        Location {
            is_staged: size >> 31 != 0,
            is_durable: size >> 30 & 1 != 0,
            slot: (place >> 44) as Slot,
            entry: (place >> 23) as u32 & ((1 << 21) - 1),
            offset: place as usize & ((1 << 23) - 1),
            body_bytes: size as usize & ((1 << 30) - 1),
        }
    }
}

pub(crate) fn locate(queues: &Queues, queue: QueueId, seq: Seq) -> Option<Location> {
    queues.get(&queue)?.places.get(seq).map(Packed::unpack)
}
