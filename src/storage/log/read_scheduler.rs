//! Serves reads of messages that are in segments, and plans the disk reads for them. It does no
//! I/O.
//!
//! A read that the cache cannot serve is a *miss*. Once its body has been loaded, it is kept
//! outside the cache until the queue reads it again, so that eviction cannot make a queue wait for
//! ever. No body leaves here without passing its checksum, unless it has never been on disk.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::cache::{Cache, ExtentKey, Lookup};
use super::location::{Location, MessageId, QueueIndexes, ReadAhead, StoredBody, locate};
use super::segments::{SegmentId, Segments};
use super::size_loader::WantedSizes;
use crate::base::{QueueId, Seq};
use crate::storage::format::frame::{self, BLOCK_BYTES, CHECKSUM_BYTES, whole_blocks};
use crate::storage::format::segment::Slot;

/// Reading through a gap this small is cheaper than a second read.
pub(super) const MAX_GAP_BYTES: usize = 64 << 10;
const MAX_EXTENT_BYTES: usize = 256 << 10;
const MAX_READ_AHEAD_MESSAGES: usize = 4096;
/// The cache keeps this many read-ahead windows of loaded extents for each queue that reads.
const KEPT_WINDOWS: usize = 4;
/// One read in this many is of the highest planned extent, so that none waits for ever.
const FAIRNESS_INTERVAL: u32 = 8;

/// One read from a segment's file.
pub(super) struct PlannedRead {
    pub(super) slot: Slot,
    /// The segment's number.
    pub(super) segment: u64,
    pub(super) range: Range<usize>,
    purpose: Purpose,
}

enum Purpose {
    /// Fills an extent that has been claimed in the cache.
    Extent,
    /// Serves one miss, and bypasses the cache.
    Message(MessageId, StoredBody),
}

enum Miss {
    Loading,
    Loaded(Vec<u8>),
}

#[derive(Default)]
pub(super) struct ReadScheduler {
    pub(super) cache: Cache,
    /// The messages that have failed their checksums, until the state reports them as damage.
    pub(super) bad_bodies: Vec<(MessageId, StoredBody)>,
    pub(super) wanted_sizes: WantedSizes,
    cache_bytes: usize,
    misses: HashMap<MessageId, Miss>,
    /// The misses that wait for each extent that is being read.
    waiting: HashMap<ExtentKey, Vec<MessageId>>,
    /// The queues that should retry a read.
    loaded: Vec<QueueId>,
    extent_reads: BTreeMap<ExtentKey, PlannedRead>,
    message_reads: VecDeque<PlannedRead>,
    /// The size of the extents that are planned or being read.
    loading_bytes: usize,
    /// Counts extent reads, modulo [`FAIRNESS_INTERVAL`].
    turn: u32,
    active_queues: ActiveQueues,
}

/// The queues that have lately read ahead, and so share the cache. They are counted afresh each
/// time that a whole cache's worth has been loaded.
#[derive(Default)]
struct ActiveQueues {
    current: HashSet<QueueId>,
    previous_count: usize,
    /// How much has been loaded since the count began.
    claimed_bytes: usize,
}

/// Blocks of one segment that hold neighbouring messages, and are worth reading together.
struct Span {
    slot: Slot,
    range: Range<usize>,
}

impl ReadScheduler {
    pub(super) fn new(cache_bytes: usize) -> Self {
        Self {
            cache_bytes,
            ..Self::default()
        }
    }

    /// Calls `visit` with a message's body if that is in memory. Otherwise it sees that the body
    /// gets loaded, or adds it to `bad_bodies`.
    pub(super) fn read<R>(
        &mut self,
        id: MessageId,
        location: Location,
        segments: &Segments,
        visit: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        if !self.misses.is_empty()
            && let Entry::Occupied(miss) = self.misses.entry(id)
        {
            let Miss::Loaded(body) = miss.get() else {
                return None;
            };
            let result = visit(body);
            miss.remove();
            return Some(result);
        }
        self.cache.record_read();
        let Some(body) = segments.body(location) else {
            self.begin_miss(id, location, segments);
            return None;
        };
        let segment = segments.get(body.slot);
        let Lookup::Found {
            bytes,
            is_from_disk,
        } = self.cache.lookup(segment.number, body.record())
        else {
            if body.bytes <= self.window_bytes() {
                self.plan_extents(body.slot, whole_blocks(body.record()), segments);
            }
            self.begin_miss(id, location, segments);
            return None;
        };
        if is_from_disk && frame::verify_body(segment.salt, body.offset as u64, &bytes).is_none() {
            self.bad_bodies.push((id, body));
            return None;
        }
        Some(visit(&bytes[..body.bytes]))
    }

    /// Plans reads for the first of a queue's `upcoming` messages. If their sequence numbers rise,
    /// it returns how to continue without asking the queue again.
    pub(super) fn read_ahead(
        &mut self,
        queue: QueueId,
        upcoming: impl Iterator<Item = (Seq, Location)>,
        segments: &Segments,
    ) -> Option<ReadAhead> {
        if self.loading_bytes > self.cache_bytes / 2 {
            return None;
        }
        // A queue looks ahead by up to a window, and may newly load up to its share of the cache.
        // What is already cached does not count against the share, so queues whose messages are
        // interleaved on disk each get a whole window.
        self.active_queues.insert(queue, self.cache_bytes);
        let share_bytes = (self.cache_bytes / 4 / self.active_queues.count()).max(BLOCK_BYTES);
        let mut covered_bytes = 0;
        let mut claimed_bytes = 0;
        let mut continuation: Option<ReadAhead> = None;
        let mut is_ordered = true;
        let mut open_span: Option<Span> = None;

        for (seq, location) in upcoming.take(MAX_READ_AHEAD_MESSAGES) {
            if location.is_buffered {
                break;
            }
            let Some(body) = segments.body(location) else {
                self.wanted_sizes.add(segments.id(location.slot), None);
                break;
            };
            if body.bytes > self.window_bytes() {
                break;
            }
            let continuation = continuation.get_or_insert(ReadAhead {
                trigger: seq,
                resume: seq,
            });
            is_ordered &= continuation.resume <= seq;
            continuation.resume = seq.next();

            let needed = whole_blocks(body.record());
            if let Some(span) = open_span.take_if(|span| !span.is_near(location.slot, &needed)) {
                claimed_bytes += self.plan_extents(span.slot, span.range, segments);
            }
            let span = open_span.get_or_insert(Span {
                slot: location.slot,
                range: needed.start..needed.start,
            });
            covered_bytes += span.extend_to(&needed);
            if span.range.len() >= share_bytes.min(MAX_EXTENT_BYTES) {
                claimed_bytes += self.plan_extents(span.slot, span.range.clone(), segments);
                span.range.start = span.range.end;
            }
            if covered_bytes >= self.window_bytes() || claimed_bytes >= share_bytes {
                break;
            }
        }
        if let Some(span) = open_span {
            self.plan_extents(span.slot, span.range, segments);
        }
        if is_ordered { continuation } else { None }
    }

    pub(super) fn has_planned_reads(&self) -> bool {
        !self.extent_reads.is_empty()
            || !self.message_reads.is_empty()
            || self.wanted_sizes.first().is_some()
    }

    /// The read to start next. Among extents the lowest goes first. That lets queues that lag catch
    /// up with the rest, after which they share every read.
    pub(super) fn pop_planned_read(&mut self) -> Option<PlannedRead> {
        if let Some(read) = self.message_reads.pop_front() {
            return Some(read);
        }
        if self.extent_reads.is_empty() {
            return None;
        }
        self.turn = (self.turn + 1) % FAIRNESS_INTERVAL;
        let next = if self.turn == 0 {
            self.extent_reads.pop_last()
        } else {
            self.extent_reads.pop_first()
        };
        next.map(|(_, read)| read)
    }

    /// Takes the result of a planned read. `bytes` is `None` if its segment is gone.
    pub(super) fn finish(
        &mut self,
        read: PlannedRead,
        bytes: Option<Vec<u8>>,
        queues: &QueueIndexes,
        segments: &Segments,
    ) {
        let waiting = match (read.purpose, bytes) {
            (Purpose::Message(id, body), Some(mut record)) => {
                record.truncate(body.record().end - read.range.start);
                record.drain(..body.offset - read.range.start);
                self.complete_miss(id, body, record, segments);
                return;
            }
            (Purpose::Message(id, _), None) => vec![id],
            (Purpose::Extent, bytes) => {
                let key = ExtentKey::new(read.segment, read.range.start);
                self.loading_bytes -= read.range.len();
                self.cache.fill(key, bytes.unwrap_or_default());
                self.waiting.remove(&key).unwrap_or_default()
            }
        };
        self.advance_misses(waiting, queues, segments);
        // A queue seldom reads a message twice, so it needs little beyond its read-ahead.
        let windows = KEPT_WINDOWS * self.active_queues.count().max(1);
        self.cache.evict_loaded_to(windows * self.window_bytes());
    }

    /// Call it as soon as a segment's sizes have been loaded, or the segment is found to be gone.
    pub(super) fn finish_sizes(
        &mut self,
        segment: SegmentId,
        queues: &QueueIndexes,
        segments: &Segments,
    ) {
        let waiting = self.wanted_sizes.remove(segment);
        self.advance_misses(waiting, queues, segments);
    }

    /// Whether any read for a queue is planned or under way.
    pub(super) fn is_busy(&self) -> bool {
        self.loading_bytes > 0 || self.has_planned_reads()
    }

    /// Tells a queue that a read which failed is worth another try, or that it has damage.
    pub(super) fn wake_queue(&mut self, queue: QueueId) {
        self.loaded.push(queue);
    }

    pub(super) fn has_loaded(&self) -> bool {
        !self.loaded.is_empty()
    }

    pub(super) fn take_loaded(&mut self, queues: &mut Vec<QueueId>) {
        queues.append(&mut self.loaded);
    }

    #[inline]
    pub(super) fn forget_message(&mut self, id: MessageId) {
        if !self.misses.is_empty() {
            self.misses.remove(&id);
        }
    }

    fn begin_miss(&mut self, id: MessageId, location: Location, segments: &Segments) {
        self.misses.insert(id, Miss::Loading);
        self.advance_miss(id, location, segments);
    }

    /// Each message may have been moved or removed while it waited.
    fn advance_misses(&mut self, ids: Vec<MessageId>, queues: &QueueIndexes, segments: &Segments) {
        for id in ids {
            match locate(queues, id) {
                Some(location) if !location.is_buffered => {
                    self.advance_miss(id, location, segments)
                }
                _ => self.wake_queue(id.queue),
            }
        }
    }

    /// Completes a miss, or makes it wait for a read. If part of the body has been evicted again,
    /// the body gets a read of its own, so every miss ends.
    fn advance_miss(&mut self, id: MessageId, location: Location, segments: &Segments) {
        let Some(body) = segments.body(location) else {
            self.wanted_sizes.add(segments.id(location.slot), Some(id));
            return;
        };
        let segment = segments.get(body.slot).number;
        match self.cache.lookup(segment, body.record()) {
            Lookup::Found { bytes, .. } => {
                self.complete_miss(id, body, bytes.into_owned(), segments)
            }
            Lookup::Loading(key) => self.waiting.entry(key).or_default().push(id),
            Lookup::Absent => self.message_reads.push_back(PlannedRead {
                slot: body.slot,
                segment,
                range: whole_blocks(body.record()),
                purpose: Purpose::Message(id, body),
            }),
        }
    }

    /// `record` is the body followed by its checksum.
    fn complete_miss(
        &mut self,
        id: MessageId,
        body: StoredBody,
        mut record: Vec<u8>,
        segments: &Segments,
    ) {
        let salt = segments.get(body.slot).salt;
        if frame::verify_body(salt, body.offset as u64, &record).is_none() {
            self.misses.remove(&id);
            self.bad_bodies.push((id, body));
            return;
        }
        record.truncate(record.len() - CHECKSUM_BYTES);
        if let Some(miss) = self.misses.get_mut(&id) {
            *miss = Miss::Loaded(record);
        }
        self.wake_queue(id.queue);
    }

    /// Plans reads for all of `wanted` that is not in the cache, and returns their total size.
    fn plan_extents(&mut self, slot: Slot, mut wanted: Range<usize>, segments: &Segments) -> usize {
        let segment = segments.get(slot).number;
        let mut claimed_bytes = 0;
        while let Some(range) = self.cache.claim(segment, wanted.clone(), MAX_EXTENT_BYTES) {
            wanted.start = range.end;
            claimed_bytes += range.len();
            let key = ExtentKey::new(segment, range.start);
            let read = PlannedRead {
                slot,
                segment,
                range,
                purpose: Purpose::Extent,
            };
            self.extent_reads.insert(key, read);
        }
        self.loading_bytes += claimed_bytes;
        self.active_queues.claimed_bytes += claimed_bytes;
        claimed_bytes
    }

    /// The most that one queue reads ahead at once. A larger message bypasses the cache.
    fn window_bytes(&self) -> usize {
        self.cache_bytes / 16
    }
}

impl ActiveQueues {
    fn insert(&mut self, queue: QueueId, cache_bytes: usize) {
        if self.claimed_bytes > cache_bytes {
            *self = Self {
                previous_count: self.current.len(),
                ..Self::default()
            };
        }
        self.current.insert(queue);
    }

    fn count(&self) -> usize {
        self.current.len().max(self.previous_count)
    }
}

impl Span {
    fn is_near(&self, slot: Slot, blocks: &Range<usize>) -> bool {
        self.slot == slot
            && self.range.start <= blocks.end
            && blocks.start <= self.range.end + MAX_GAP_BYTES
    }

    /// Returns how many bytes the span has grown by.
    fn extend_to(&mut self, blocks: &Range<usize>) -> usize {
        let old_bytes = self.range.len();
        self.range = self.range.start.min(blocks.start)..self.range.end.max(blocks.end);
        self.range.len() - old_bytes
    }
}
