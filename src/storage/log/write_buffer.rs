//! The messages that are not in a commit yet. They are packed into chunks, so that none costs an
//! allocation.
//!
//! Durable and transient messages have separate lists of chunks. A removal only counts down its
//! chunk, which is freed as a whole. So a message that is consumed soon enough is never written.

use std::collections::VecDeque;

use super::Lsn;
use super::location::Location;
use crate::message::Meta;
use crate::storage::Target;
use crate::storage::format::segment::Slot;

const MAX_CHUNK_BYTES: usize = 256 << 10;
/// How many free chunks keep their memory for reuse.
const KEPT_CHUNKS: usize = 4;
/// The next commit is expected to take its messages from this many chunks.
const LOOKAHEAD_CHUNKS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Durability {
    /// Messages with a durable target, which go into the next commit.
    #[default]
    Durable,
    /// Messages that are written only if memory runs short.
    Transient,
}

pub(super) struct WriteBuffer {
    chunks: Vec<Chunk>,
    /// The chunks that are in neither list. Only the last [`KEPT_CHUNKS`] still have their memory.
    free: Vec<Slot>,
    /// Indexed by [`Durability`].
    lists: [ChunkList; 2],
    chunk_bytes: usize,
}

#[derive(Default)]
struct ChunkList {
    oldest_first: VecDeque<Slot>,
    bytes: usize,
}

#[derive(Default)]
struct Chunk {
    durability: Durability,
    bodies: Vec<u8>,
    records: Vec<Record>,
    targets: Vec<Target>,
    /// How many of `records`, from the first on, have been put into a commit or passed over.
    committed_count: usize,
    /// How many queue indexes still point here. The chunk is freed when none does.
    live_target_count: usize,
    /// Whether any of its messages has been removed from a queue.
    has_removals: bool,
}

/// One message of a chunk. Its body and its targets start where those of the record before end.
#[derive(Clone, Copy)]
struct Record {
    lsn: Lsn,
    meta: Meta,
    bodies_end: u32,
    targets_end: u32,
}

/// A message that waits for a commit.
pub(super) struct BufferedMessage<'a> {
    /// Its `is_durable` must be set for each target.
    pub(super) location: Location,
    /// Whether some or all of its targets may have been removed since it was appended.
    pub(super) may_be_removed: bool,
    pub(super) lsn: Lsn,
    pub(super) meta: Meta,
    pub(super) body_bytes: usize,
    pub(super) targets: &'a [Target],
}

impl WriteBuffer {
    pub(super) fn new(cache_bytes: usize) -> Self {
        let chunk_bytes = MAX_CHUNK_BYTES.min(cache_bytes / 16);
        Self {
            chunks: Vec::new(),
            free: Vec::new(),
            lists: Default::default(),
            chunk_bytes,
        }
    }

    pub(super) fn bytes(&self, durability: Durability) -> usize {
        self.lists[durability as usize].bytes
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.bytes(Durability::Durable) + self.bytes(Durability::Transient)
    }

    /// An estimate of the largest of the next few durable messages. A commit may pass its size
    /// limit by that much.
    pub(super) fn estimate_largest_bytes(&self) -> usize {
        let durable = &self.lists[Durability::Durable as usize];
        let mut largest_bytes = 0;
        for &slot in durable.oldest_first.iter().take(LOOKAHEAD_CHUNKS) {
            let chunk = &self.chunks[slot as usize];
            let mean_bytes = chunk.bodies.len() / chunk.records.len();
            largest_bytes = largest_bytes.max(mean_bytes);
        }
        largest_bytes.min(2 * self.chunk_bytes)
    }

    /// Adds the message that `parts` make up. The caller must set `is_durable` in the returned
    /// location for each target.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        durability: Durability,
        lsn: Lsn,
        parts: &[&[u8]],
        meta: Meta,
        targets: impl ExactSizeIterator<Item = Target>,
    ) -> Location {
        let target_count = targets.len();
        let body_bytes = parts.iter().map(|part| part.len()).sum();
        let bytes = body_bytes + size_of::<Record>() + target_count * size_of::<Target>();
        let slot = match self.lists[durability as usize].oldest_first.back() {
            Some(&slot) if self.chunks[slot as usize].bytes() + bytes <= self.chunk_bytes => slot,
            _ => self.begin_chunk(durability, body_bytes),
        };
        self.lists[durability as usize].bytes += bytes;
        let chunk = &mut self.chunks[slot as usize];
        chunk.targets.extend(targets);
        for part in parts {
            chunk.bodies.extend_from_slice(part);
        }
        chunk.records.push(Record {
            lsn,
            meta,
            bodies_end: chunk.bodies.len() as u32,
            targets_end: chunk.targets.len() as u32,
        });
        chunk.live_target_count += target_count;
        buffered_location(slot, chunk.records.len() - 1)
    }

    #[inline]
    pub(super) fn body(&self, location: Location) -> &[u8] {
        let chunk = &self.chunks[location.slot as usize];
        let (earlier, rest) = chunk.records.split_at(location.entry as usize);
        let start = earlier.last().map_or(0, |previous| previous.bodies_end);
        &chunk.bodies[start as usize..rest[0].bodies_end as usize]
    }

    /// The next message to be committed.
    #[inline]
    pub(super) fn oldest(&self, durability: Durability) -> Option<BufferedMessage<'_>> {
        let slots = &self.lists[durability as usize].oldest_first;
        slots.iter().find_map(|&slot| self.oldest_in_chunk(slot))
    }

    /// Moves past the [`oldest`](Self::oldest) message, which is in the chunk in `slot`. Its body
    /// stays until its live targets are [released](Self::release).
    pub(super) fn mark_oldest_committed(&mut self, slot: Slot) {
        self.chunks[slot as usize].committed_count += 1;
    }

    /// Releases targets that their queues have removed.
    #[inline]
    pub(super) fn remove(&mut self, slot: Slot, target_count: usize) {
        self.chunks[slot as usize].has_removals = true;
        self.release(slot, target_count);
    }

    /// Records that `target_count` fewer queue indexes point into a chunk.
    #[inline]
    pub(super) fn release(&mut self, slot: Slot, target_count: usize) {
        let chunk = &mut self.chunks[slot as usize];
        chunk.live_target_count -= target_count;
        if chunk.live_target_count == 0 {
            self.free_chunk(slot);
        }
    }

    /// Gives the memory of all free chunks back to the allocator.
    pub(super) fn free_kept_chunks(&mut self) {
        for &slot in &self.free {
            self.chunks[slot as usize] = Chunk::default();
        }
    }

    #[inline]
    fn oldest_in_chunk(&self, slot: Slot) -> Option<BufferedMessage<'_>> {
        let chunk = &self.chunks[slot as usize];
        let record = chunk.records.get(chunk.committed_count)?;
        let previous = chunk.records[..chunk.committed_count].last();
        let body_start = previous.map_or(0, |previous| previous.bodies_end);
        let targets_start = previous.map_or(0, |previous| previous.targets_end);
        Some(BufferedMessage {
            location: buffered_location(slot, chunk.committed_count),
            may_be_removed: chunk.has_removals,
            lsn: record.lsn,
            meta: record.meta,
            body_bytes: (record.bodies_end - body_start) as usize,
            targets: &chunk.targets[targets_start as usize..record.targets_end as usize],
        })
    }

    fn free_chunk(&mut self, slot: Slot) {
        let chunk = &mut self.chunks[slot as usize];
        let list = &mut self.lists[chunk.durability as usize];
        list.bytes -= chunk.bytes();
        let position = list.oldest_first.iter().position(|&other| other == slot);
        list.oldest_first
            .remove(position.expect("a chunk with live targets is in its list"));
        // A chunk that grew for one large message is not worth keeping.
        if chunk.bodies.capacity() > self.chunk_bytes {
            *chunk = Chunk::default();
        }
        self.free.push(slot);
        if let Some(&no_longer_kept) = self.free.iter().nth_back(KEPT_CHUNKS) {
            self.chunks[no_longer_kept as usize] = Chunk::default();
        }
    }

    fn begin_chunk(&mut self, durability: Durability, body_bytes: usize) -> Slot {
        let oldest_first = &mut self.lists[durability as usize].oldest_first;
        // Only used bytes count towards the memory limit, so a chunk that ends less than half full
        // gives back the rest.
        if let Some(last) = oldest_first
            .back()
            .map(|&last| &mut self.chunks[last as usize])
            && last.bytes() < self.chunk_bytes / 2
        {
            last.bodies.shrink_to_fit();
            last.records.shrink_to_fit();
            last.targets.shrink_to_fit();
        }
        let slot = self.free.pop().unwrap_or_else(|| {
            self.chunks.push(Chunk::default());
            self.chunks.len() as Slot - 1
        });
        oldest_first.push_back(slot);
        let chunk = &mut self.chunks[slot as usize];
        chunk.durability = durability;
        chunk.committed_count = 0;
        chunk.has_removals = false;
        chunk.bodies.clear();
        chunk.records.clear();
        chunk.targets.clear();
        chunk.bodies.reserve_exact(self.chunk_bytes.max(body_bytes));
        slot
    }
}

impl Chunk {
    fn bytes(&self) -> usize {
        self.bodies.len() + size_of_val(&self.records[..]) + size_of_val(&self.targets[..])
    }
}

fn buffered_location(slot: Slot, record: usize) -> Location {
    Location {
        is_buffered: true,
        is_durable: false,
        slot,
        entry: record as u32,
    }
}
