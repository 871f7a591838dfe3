//! Where each queue's messages are: in the write buffer, or in a segment.

use std::ops::Range;

use smallvec::SmallVec;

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

/// The index of each queue that has messages. They are boxed, so that growing a map of 100,000
/// does not hold up the shard.
pub(super) type QueueIndexes = LastKeyMap<QueueId, Box<QueueIndex>>;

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

/// It has no offset and no size, so that the locations of a run differ only by a fixed step. The
/// segment or the chunk knows those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    /// Whether the body is still in the write buffer, and not in a segment.
    pub(super) is_buffered: bool,
    pub(super) is_durable: bool,
    /// The slot of the segment, or of the write buffer's chunk.
    pub(super) slot: Slot,
    /// The number of the message's entry in its segment, or of its record in its chunk.
    pub(super) entry: u32,
}

/// A [`Location`] as one number. From the lowest bit up, it has the entry (21 bits), the slot (32),
/// whether it is durable, and whether it is buffered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PackedLocation(u64);

const SLOT_SHIFT: u32 = 21;
const DURABLE_SHIFT: u32 = SLOT_SHIFT + Slot::BITS;
const BUFFERED_SHIFT: u32 = DURABLE_SHIFT + 1;

/// Consecutive messages of one queue, in consecutive entries of one segment or chunk.
#[derive(Clone, Copy)]
pub(super) struct LocatedRun {
    pub(super) first: MessageId,
    pub(super) location: Location,
    pub(super) count: u32,
}

/// Where in a segment's file the body of an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StoredBody {
    pub(super) slot: Slot,
    pub(super) entry: u32,
    pub(super) offset: usize,
    pub(super) bytes: usize,
}

impl QueueIndex {
    /// Adds `count` messages from `first` on, or gives them new locations. The first is at
    /// `location`, and each of the others `stride` entries after the one before. Returns how many
    /// of them were there already.
    #[inline]
    pub(super) fn insert_run(
        &mut self,
        first: Seq,
        count: usize,
        location: Location,
        stride: usize,
    ) -> usize {
        let packed = location.pack();
        let earlier_count = self.locations.len();
        if count == 1 {
            self.locations.insert(first, packed);
        } else {
            let location_of =
                |seq: Seq| PackedLocation(packed.0 + (seq.0 - first.0) * stride as u64);
            self.locations
                .insert_range(first..Seq(first.0 + count as u64), location_of);
        }
        earlier_count + count - self.locations.len()
    }
}

impl Location {
    pub(super) fn pack(self) -> PackedLocation {
        debug_assert!(self.entry < 1 << SLOT_SHIFT);
        PackedLocation(
            (u64::from(self.is_buffered) << BUFFERED_SHIFT)
                | (u64::from(self.is_durable) << DURABLE_SHIFT)
                | (u64::from(self.slot) << SLOT_SHIFT)
                | u64::from(self.entry),
        )
    }
}

impl Columnar for PackedLocation {
    /// The entry, and all the rest.
    type Columns = [u64; 2];

    #[inline]
    fn to_columns(self) -> [u64; 2] {
        [self.0 & ((1 << SLOT_SHIFT) - 1), self.0 >> SLOT_SHIFT]
    }

    #[inline]
    fn from_columns([entry, rest]: [u64; 2]) -> Self {
        Self(entry | (rest << SLOT_SHIFT))
    }
}

impl PackedLocation {
    /// How the columns of locations differ that are `stride` entries apart.
    pub(super) fn step(stride: usize) -> [u64; 2] {
        [stride as u64, 0]
    }

    pub(super) fn unpack(self) -> Location {
        Location {
            is_buffered: self.0 & (1 << BUFFERED_SHIFT) != 0,
            is_durable: self.0 & (1 << DURABLE_SHIFT) != 0,
            slot: (self.0 >> SLOT_SHIFT) as Slot,
            entry: self.0 as u32 & ((1 << SLOT_SHIFT) - 1),
        }
    }
}

impl LocatedRun {
    pub(super) fn of_one(id: MessageId, location: Location) -> Self {
        Self {
            first: id,
            location,
            count: 1,
        }
    }

    /// Adds a message if it continues the run, and returns whether it does.
    #[inline]
    fn try_extend(&mut self, seq: Seq, location: Location) -> bool {
        let next = Location {
            entry: self.entries().end,
            ..self.location
        };
        let continues = location == next && seq.0 == self.first.seq.0 + u64::from(self.count);
        self.count += u32::from(continues);
        continues
    }

    pub(super) fn entries(self) -> Range<u32> {
        self.location.entry..self.location.entry + self.count
    }

    pub(super) fn ids(self) -> impl Iterator<Item = MessageId> {
        (0..u64::from(self.count)).map(move |index| MessageId {
            seq: Seq(self.first.seq.0 + index),
            ..self.first
        })
    }
}

impl StoredBody {
    /// Where the body and its checksum are in the file.
    pub(super) fn record(self) -> Range<usize> {
        self.offset..self.offset + self.bytes + CHECKSUM_BYTES
    }
}

/// Returns `None` if the message has been removed.
pub(super) fn locate(queues: &QueueIndexes, id: MessageId) -> Option<Location> {
    let packed = queues.get(&id.queue)?.locations.get(id.seq)?;
    Some(packed.unpack())
}

/// Removes the messages among `seqs` from a queue's `locations`, and returns where they were.
#[inline]
pub(super) fn take_runs(
    queue: QueueId,
    locations: &mut SeqMap<PackedLocation>,
    seqs: Range<Seq>,
) -> SmallVec<[LocatedRun; 4]> {
    let mut runs = SmallVec::new();
    let mut open: Option<LocatedRun> = None;
    locations.remove_range(seqs, |seq, packed| {
        let location = packed.unpack();
        if !open
            .as_mut()
            .is_some_and(|run| run.try_extend(seq, location))
        {
            runs.extend(open.replace(LocatedRun::of_one(MessageId { queue, seq }, location)));
        }
    });
    runs.extend(open);
    runs
}
