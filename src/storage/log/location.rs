//! Where each queue's messages are. A location takes 12 bytes, because a deep queue has one for each message.

use std::ops::Range;

use crate::base::{LastKeyMap, QueueId, Seq, SeqMap};
use crate::storage::format::frame::CHECK_BYTES;
use crate::storage::format::segment::Slot;

/// Only queues that have messages are here.
pub type Queues = LastKeyMap<QueueId, QueueIndex>;

#[derive(Default)]
pub struct QueueIndex {
    pub places: SeqMap<Packed>,
    pub read_ahead: Option<ReadAhead>,
}

/// Once the queue reads `trigger`, its messages from `resume` on are loaded.
#[derive(Clone, Copy)]
pub struct ReadAhead {
    pub trigger: Seq,
    pub resume: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub is_staged: bool,
    pub is_durable: bool,
    /// A chunk's slot if the message is staged, and else a segment's.
    pub slot: Slot,
    pub entry: u32,
    pub offset: usize,
    pub body_bytes: usize,
}

impl Location {
    /// Where the body and its checksum are in the segment.
    pub fn record(self) -> Range<usize> {
        self.offset..self.offset + self.body_bytes + CHECK_BYTES
    }

    pub fn pack(self) -> Packed {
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
pub struct Packed([u32; 3]);

impl Packed {
    pub fn unpack(self) -> Location {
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

pub fn locate(queues: &Queues, queue: QueueId, seq: Seq) -> Option<Location> {
    queues.get(&queue)?.places.get(seq).map(Packed::unpack)
}
