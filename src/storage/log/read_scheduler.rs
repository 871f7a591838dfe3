//! Reading messages back: the cache, the misses that wait for it, and the plan of what to read next.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::cache::{Address, Cache, Lookup};
use super::location::{Location, Queues, ReadAhead, locate};
use super::segments::Segments;
use crate::base::{QueueId, Seq};
use crate::storage::format::frame::{self, BLOCK_BYTES, CHECK_BYTES};
use crate::storage::format::segment::Slot;

/// Reading through a gap this small is cheaper than a second read.
pub(crate) const MAX_GAP_BYTES: usize = 64 << 10;
const MAX_EXTENT_BYTES: usize = 256 << 10;
const MAX_WINDOW_MESSAGES: usize = 4096;
/// One read in this many goes to the highest address, so that none waits forever.
const FAIR_TURN: u32 = 8;

pub(crate) type MessageId = (QueueId, Seq);

/// One read from a segment.
pub(crate) struct Load {
    pub(crate) slot: Slot,
    pub(crate) segment: u64,
    pub(crate) range: Range<usize>,
    /// Set if the read is for this message alone, and bypasses the cache.
    only: Option<(MessageId, Location)>,
}

#[derive(Default)]
pub(crate) struct ReadScheduler {
    pub(crate) cache: Cache,
    /// The messages that failed their checksums, until the state has taken note of them.
    pub(crate) bad_bodies: Vec<(MessageId, Location)>,
    cache_bytes: usize,
    /// Misses, and their bodies once they have come.
    missed: HashMap<MessageId, Option<Vec<u8>>>,
    waiting: HashMap<Address, Vec<MessageId>>,
    loaded: Vec<QueueId>,
    extent_loads: BTreeMap<Address, Load>,
    message_loads: VecDeque<Load>,
    loading_bytes: usize,
    turn: u32,
    readers: Readers,
}

/// The queues that have read ahead while the cache last turned over.
#[derive(Default)]
struct Readers {
    queues: HashSet<QueueId>,
    previous_count: usize,
    claimed_bytes: usize,
}

impl ReadScheduler {
    pub(crate) fn new(cache_bytes: usize) -> Self {
        Self {
            cache_bytes,
            ..Self::default()
        }
    }

    /// Shows a written message to `look`, or else sees that it gets loaded.
    pub(crate) fn read<R>(
        &mut self,
        id: MessageId,
        location: Location,
        segments: &Segments,
        look: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        if !self.missed.is_empty()
            && let Entry::Occupied(miss) = self.missed.entry(id)
        {
            return miss
                .get()
                .is_some()
                .then(|| miss.remove())
                .flatten()
                .map(|body| look(&body));
        }
        let segment = segments.get(location.slot);
        let Lookup::Found {
            bytes,
            is_from_disk,
        } = self.cache.lookup(segment.number, location.record())
        else {
            self.missed.insert(id, None);
            if location.body_bytes <= self.window_bytes() {
                self.request(location.slot, segment.number, blocks(location.record()));
            }
            self.serve(id, location, segments);
            return None;
        };
        if is_from_disk
            && frame::verify_body(segment.salt, location.offset as u64, &bytes).is_none()
        {
            self.bad_bodies.push((id, location));
            return None;
        }
        Some(look(&bytes[..location.body_bytes]))
    }

    /// Loads the first of a queue's `upcoming` messages, and says how to go on if they come in their stored order.
    pub(crate) fn read_ahead(
        &mut self,
        queue: QueueId,
        upcoming: impl Iterator<Item = (Seq, Location)>,
        segments: &Segments,
    ) -> Option<ReadAhead> {
        if self.loading_bytes > self.cache_bytes / 2 {
            return None;
        }
        // What is in memory already costs nothing, so queues that were written interleaved each get a whole window.
        let share_bytes =
            (self.cache_bytes / 4 / self.readers.join(queue, self.cache_bytes)).max(BLOCK_BYTES);
        let (mut seqs, mut is_ordered) = (None::<Range<Seq>>, true);
        let (mut run, mut spanned_bytes, mut claimed_bytes) = (None::<(Slot, Range<usize>)>, 0, 0);
        for (seq, location) in upcoming.take(MAX_WINDOW_MESSAGES) {
            if location.is_staged || location.body_bytes > self.window_bytes() {
                break;
            }
            is_ordered &= seqs.as_ref().is_none_or(|seqs| seqs.end <= seq);
            seqs = Some(seqs.map_or(seq, |seqs| seqs.start)..seq.next());
            let needed = blocks(location.record());
            let is_near = |(slot, run): &(Slot, Range<usize>)| {
                *slot == location.slot
                    && run.start <= needed.end
                    && needed.start <= run.end + MAX_GAP_BYTES
            };
            if let Some((slot, far)) = run.take_if(|run| !is_near(run)) {
                claimed_bytes += self.request(slot, segments.get(slot).number, far);
            }
            let (slot, run) = run.get_or_insert((location.slot, needed.start..needed.start));
            let grown = run.start.min(needed.start)..run.end.max(needed.end);
            spanned_bytes += grown.len() - run.len();
            *run = grown;
            if run.len() >= share_bytes.min(MAX_EXTENT_BYTES) {
                claimed_bytes += self.request(*slot, segments.get(*slot).number, run.clone());
                run.start = run.end;
            }
            if spanned_bytes >= self.window_bytes() || claimed_bytes >= share_bytes {
                break;
            }
        }
        if let Some((slot, run)) = run {
            self.request(slot, segments.get(slot).number, run);
        }
        seqs.filter(|_| is_ordered).map(|seqs| ReadAhead {
            trigger: seqs.start,
            resume: seqs.end,
        })
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.extent_loads.is_empty() || !self.message_loads.is_empty()
    }

    /// Low addresses go first. That lets queues that lag catch up with the rest, after which they share every read.
    pub(crate) fn next_load(&mut self) -> Option<Load> {
        self.message_loads.pop_front().or_else(|| {
            self.turn = (self.turn + u32::from(!self.extent_loads.is_empty())) % FAIR_TURN;
            let next = if self.turn == 0 {
                self.extent_loads.pop_last()
            } else {
                self.extent_loads.pop_first()
            };
            next.map(|(_, load)| load)
        })
    }

    /// Takes the outcome of a load, which is `None` if its segment is gone.
    pub(crate) fn finish(
        &mut self,
        load: Load,
        bytes: Option<Vec<u8>>,
        queues: &Queues,
        segments: &Segments,
    ) {
        let address = (load.segment, load.range.start);
        let waiting = match (load.only, bytes) {
            (Some((id, location)), Some(mut record)) => {
                record.truncate(location.record().end - load.range.start);
                record.drain(..location.offset - load.range.start);
                return self.hand_over(id, location, record, segments);
            }
            (Some((id, _)), None) => vec![id],
            (None, bytes) => {
                self.loading_bytes -= load.range.len();
                self.cache.fill(address, bytes.unwrap_or_default());
                self.waiting.remove(&address).unwrap_or_default()
            }
        };
        for id in waiting {
            match locate(queues, id.0, id.1) {
                Some(location) => self.serve(id, location, segments),
                None => self.loaded.push(id.0),
            }
        }
    }

    /// Whether any read for a queue is planned or under way.
    pub(crate) fn is_busy(&self) -> bool {
        self.loading_bytes > 0 || self.has_work()
    }

    /// Tells a queue that a read which failed is worth another try, or that it has damage.
    pub(crate) fn announce(&mut self, queue: QueueId) {
        self.loaded.push(queue);
    }

    pub(crate) fn has_loaded(&self) -> bool {
        !self.loaded.is_empty()
    }

    pub(crate) fn take_loaded(&mut self, queues: &mut Vec<QueueId>) {
        queues.append(&mut self.loaded);
    }

    pub(crate) fn forget_message(&mut self, id: MessageId) {
        if !self.missed.is_empty() {
            self.missed.remove(&id);
        }
    }

    /// Takes a miss one step on. What the cache has dropped again is read past it, so every miss ends.
    fn serve(&mut self, id: MessageId, location: Location, segments: &Segments) {
        let segment = segments.get(location.slot).number;
        match self.cache.lookup(segment, location.record()) {
            Lookup::Found { bytes, .. } => {
                self.hand_over(id, location, bytes.into_owned(), segments)
            }
            Lookup::Loading(address) => self.waiting.entry(address).or_default().push(id),
            Lookup::Absent => {
                let range = blocks(location.record());
                self.message_loads.push_back(Load {
                    slot: location.slot,
                    segment,
                    range,
                    only: Some((id, location)),
                });
            }
        }
    }

    fn hand_over(
        &mut self,
        id: MessageId,
        location: Location,
        mut record: Vec<u8>,
        segments: &Segments,
    ) {
        if frame::verify_body(
            segments.get(location.slot).salt,
            location.offset as u64,
            &record,
        )
        .is_none()
        {
            self.missed.remove(&id);
            self.bad_bodies.push((id, location));
            return;
        }
        record.truncate(record.len() - CHECK_BYTES);
        self.missed
            .entry(id)
            .and_modify(|body| *body = Some(record));
        self.loaded.push(id.0);
    }

    /// Plans reads for all of `range` that is not in the cache, and returns their size.
    fn request(&mut self, slot: Slot, segment: u64, mut rest: Range<usize>) -> usize {
        let mut claimed_bytes = 0;
        while let Some(range) = self.cache.claim(segment, rest.clone(), MAX_EXTENT_BYTES) {
            rest.start = range.end;
            claimed_bytes += range.len();
            self.extent_loads.insert(
                (segment, range.start),
                Load {
                    slot,
                    segment,
                    range,
                    only: None,
                },
            );
        }
        self.loading_bytes += claimed_bytes;
        self.readers.claimed_bytes += claimed_bytes;
        claimed_bytes
    }

    /// The most that one queue reads ahead at once, and the largest message that passes through the cache.
    fn window_bytes(&self) -> usize {
        self.cache_bytes / 16
    }
}

impl Readers {
    /// Returns how many there are.
    fn join(&mut self, queue: QueueId, cache_bytes: usize) -> usize {
        if self.claimed_bytes > cache_bytes {
            *self = Self {
                previous_count: self.queues.len(),
                ..Self::default()
            };
        }
        self.queues.insert(queue);
        self.queues.len().max(self.previous_count)
    }
}

/// The whole blocks that hold `range`.
pub(crate) fn blocks(range: Range<usize>) -> Range<usize> {
    range.start / BLOCK_BYTES * BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES)
}
