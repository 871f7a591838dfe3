//! Messages that are not in a commit yet. They are packed into chunks, so that none costs an allocation.

use std::collections::VecDeque;

use super::Lsn;
use super::location::Location;
use crate::message::Meta;
use crate::storage::Target;
use crate::storage::format::segment::Slot;

const MAX_CHUNK_BYTES: usize = 256 << 10;
const KEPT_CHUNKS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Messages with a durable target, which go into the next commit.
    #[default]
    Durable,
    /// Messages that are written only if memory runs short.
    Transient,
}

pub(crate) struct WriteBuffer {
    chunks: Vec<Chunk>,
    /// The chunks that are in no lane. Only the last few have kept their memory.
    free: Vec<Slot>,
    lanes: [LaneChunks; 2],
    chunk_bytes: usize,
}

#[derive(Default)]
struct LaneChunks {
    oldest_first: VecDeque<Slot>,
    bytes: usize,
}

#[derive(Default)]
struct Chunk {
    lane: Lane,
    bodies: Vec<u8>,
    records: Vec<Record>,
    targets: Vec<Target>,
    /// How many records have left for a commit.
    taken: usize,
    /// How many targets still point here. The chunk is freed with the last.
    live: usize,
}

#[derive(Clone, Copy)]
struct Record {
    lsn: Lsn,
    meta: Meta,
    bodies_end: u32,
    targets_end: u32,
}

/// The oldest message of a lane. Some or all of its targets may have been removed.
pub(crate) struct Staged<'a> {
    pub(crate) slot: Slot,
    pub(crate) lsn: Lsn,
    pub(crate) meta: Meta,
    pub(crate) body: &'a [u8],
    pub(crate) targets: &'a [Target],
}

impl WriteBuffer {
    pub(crate) fn new(cache_bytes: usize) -> Self {
        let chunk_bytes = MAX_CHUNK_BYTES.min(cache_bytes / 16);
        Self {
            chunks: Vec::new(),
            free: Vec::new(),
            lanes: Default::default(),
            chunk_bytes,
        }
    }

    pub(crate) fn bytes(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].bytes
    }

    /// About the size of the largest of the next few durable messages, by which a commit may overshoot.
    pub(crate) fn largest_bytes(&self) -> usize {
        let next = self.lanes[Lane::Durable as usize]
            .oldest_first
            .iter()
            .take(KEPT_CHUNKS);
        let chunks = next.map(|&slot| &self.chunks[slot as usize]);
        chunks
            .map(|chunk| chunk.bodies.len() / chunk.records.len())
            .max()
            .unwrap_or(0)
            .min(2 * self.chunk_bytes)
    }

    /// Returns a location that is right for every target but for its `is_durable`.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        lane: Lane,
        lsn: Lsn,
        parts: &[&[u8]],
        meta: Meta,
        targets: &[Target],
    ) -> Location {
        let body_bytes = parts.iter().map(|part| part.len()).sum();
        let bytes = body_bytes + size_of::<Record>() + size_of_val(targets);
        let slot = match self.lanes[lane as usize].oldest_first.back() {
            Some(&slot) if self.chunks[slot as usize].bytes() + bytes <= self.chunk_bytes => slot,
            _ => self.begin_chunk(lane, body_bytes),
        };
        self.lanes[lane as usize].bytes += bytes;
        let chunk = &mut self.chunks[slot as usize];
        let offset = chunk.bodies.len();
        chunk.targets.extend(targets.iter().copied());
        parts
            .iter()
            .for_each(|part| chunk.bodies.extend_from_slice(part));
        let (bodies_end, targets_end) = (chunk.bodies.len() as u32, chunk.targets.len() as u32);
        chunk.records.push(Record {
            lsn,
            meta,
            bodies_end,
            targets_end,
        });
        chunk.live += targets.len();
        Location {
            is_staged: true,
            is_durable: false,
            slot,
            entry: 0,
            offset,
            body_bytes,
        }
    }

    pub(crate) fn body(&self, location: Location) -> &[u8] {
        &self.chunks[location.slot as usize].bodies[location.offset..][..location.body_bytes]
    }

    pub(crate) fn oldest(&self, lane: Lane) -> Option<Staged<'_>> {
        self.lanes[lane as usize]
            .oldest_first
            .iter()
            .find_map(|&slot| {
                let chunk = &self.chunks[slot as usize];
                let record = chunk.records.get(chunk.taken)?;
                let before = chunk
                    .taken
                    .checked_sub(1)
                    .map(|before| chunk.records[before]);
                let (body_start, targets_start) =
                    before.map_or((0, 0), |it| (it.bodies_end, it.targets_end));
                Some(Staged {
                    slot,
                    lsn: record.lsn,
                    meta: record.meta,
                    body: &chunk.bodies[body_start as usize..record.bodies_end as usize],
                    targets: &chunk.targets[targets_start as usize..record.targets_end as usize],
                })
            })
    }

    /// Passes over the oldest message, whose `target_count` live targets now point into a segment.
    pub(crate) fn take(&mut self, slot: Slot, target_count: usize) {
        self.chunks[slot as usize].taken += 1;
        self.release(slot, target_count);
    }

    pub(crate) fn release(&mut self, slot: Slot, target_count: usize) {
        let chunk = &mut self.chunks[slot as usize];
        chunk.live -= target_count;
        if chunk.live > 0 {
            return;
        }
        let lane = &mut self.lanes[chunk.lane as usize];
        lane.bytes -= chunk.bytes();
        let position = lane.oldest_first.iter().position(|&other| other == slot);
        lane.oldest_first
            .remove(position.expect("a chunk with live targets is in its lane"));
        if chunk.bodies.capacity() > self.chunk_bytes {
            *chunk = Chunk::default();
        }
        self.free.push(slot);
        if let Some(unkept) = self.free.len().checked_sub(KEPT_CHUNKS + 1) {
            self.chunks[self.free[unkept] as usize] = Chunk::default();
        }
    }

    pub(crate) fn free_kept_chunks(&mut self) {
        self.free
            .iter()
            .for_each(|&slot| self.chunks[slot as usize] = Chunk::default());
    }

    fn begin_chunk(&mut self, lane: Lane, body_bytes: usize) -> Slot {
        let oldest_first = &mut self.lanes[lane as usize].oldest_first;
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
        (chunk.lane, chunk.taken) = (lane, 0);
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
