//! Builds a log's state in memory from the index records of its segments. It does no I/O.
//!
//! It works on whole runs where it can, so a deep backlog costs little for each message, and a
//! removed message next to nothing.

use std::collections::HashMap;
use std::ops::Range;

use super::StoredSegment;
use crate::base::{DuplicateSeq, LastKeyMap, QueueId, Seq, SeqMapBuilder};
use crate::message::{DeliveryState, Meta};
use crate::storage::format::index_records::{Change, Malformed, Run, RunReader, Values};
use crate::storage::format::segment::Slot;
use crate::storage::log::Recovered;
use crate::storage::log::location::{Location, PackedLocation, QueueIndex, QueueIndexes};
use crate::storage::log::segments::{EntryBits, Segment, Segments};

pub(super) struct Replayed {
    pub(super) indexes: QueueIndexes,
    pub(super) segments: Segments,
    pub(super) queues: HashMap<QueueId, Recovered>,
}

/// Call [`apply_changes`](Self::apply_changes) for every segment, then
/// [`apply_entries`](Self::apply_entries) for every segment, and then [`finish`](Self::finish). The
/// segments go in the order of their numbers, so the head is last.
pub(super) struct Replay<L> {
    segments: Segments,
    slots_by_number: foldhash::HashMap<u64, Slot>,
    is_live: L,
    /// `None` for a queue that has been deleted.
    queues: LastKeyMap<QueueId, Option<Box<ReplayedQueue>>>,
    /// Each segment but the head, with the size of its entries.
    to_seal: Vec<(Slot, usize)>,
}

#[derive(Default)]
struct ReplayedQueue {
    /// What the store keeps.
    locations: SeqMapBuilder<PackedLocation>,
    /// What the queue's owner is given.
    messages: SeqMapBuilder<Meta>,
    delivery_states: SeqMapBuilder<DeliveryState>,
    /// The last segment that has given it messages.
    last_slot: Slot,
}

/// A queue has two live messages with one sequence number. The slot is of its last segment.
pub(super) struct DuplicateMessage {
    pub(super) slot: Slot,
}

impl<L: Fn(QueueId) -> bool> Replay<L> {
    pub(super) fn new(stored: &[StoredSegment], sizes_bytes: usize, is_live: L) -> Self {
        let mut segments = Segments::new(sizes_bytes);
        let mut slots_by_number = foldhash::HashMap::default();
        for &StoredSegment { id, file_bytes } in stored {
            slots_by_number.insert(id.number, id.slot);
            segments.begin(id.slot, id.number, id.salt, file_bytes);
        }
        Self {
            segments,
            slots_by_number,
            is_live,
            queues: LastKeyMap::default(),
            to_seal: Vec::new(),
        }
    }

    /// Applies the change records that a segment holds. Those about a retired segment are skipped.
    pub(super) fn apply_changes(
        &mut self,
        slot: Slot,
        mut changes: &[u8],
    ) -> Result<(), Malformed> {
        while let Some(change) = Change::read(&mut changes)? {
            if let Change::Tombstones { segment, .. } | Change::DeliveryStates { segment, .. } =
                change
                && let Some(&changed_slot) = self.slots_by_number.get(&segment)
            {
                self.segments.replay(slot, changed_slot, change);
            }
        }
        Ok(())
    }

    pub(super) fn apply_entries(&mut self, slot: Slot, entries: &[u8]) -> Result<(), Malformed> {
        let file_bytes = self.segments.get(slot).usage.file_bytes;
        let mut reader = RunReader::new(entries);
        while let Some(run) = reader.next_run()? {
            let entries = &mut self.segments.get_mut(slot).entries;
            if run.first_entry != entries.count() {
                return Err(Malformed);
            }
            entries.add(&run);
            for position in 0..run.targets.len() {
                self.apply_target(slot, &run, position)?;
            }
            if reader.end_offset() > file_bytes {
                return Err(Malformed);
            }
        }
        self.segments.count_live(slot);
        if self.segments.get(slot).number != self.segments.head().number {
            self.segments.mark_sizes_evictable(slot);
            self.to_seal.push((slot, entries.len()));
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Replayed, DuplicateMessage> {
        for (slot, entries_bytes) in self.to_seal {
            self.segments.seal(slot, entries_bytes);
        }
        let mut indexes = QueueIndexes::default();
        let mut queues = HashMap::new();
        for (id, queue) in self.queues.drain(..) {
            let Some(queue) = queue else {
                continue;
            };
            let slot = queue.last_slot;
            let duplicate = |DuplicateSeq| DuplicateMessage { slot };
            let index = QueueIndex {
                locations: queue.locations.finish().map_err(duplicate)?,
                read_ahead: None,
            };
            let recovered = Recovered {
                messages: queue.messages.finish().map_err(duplicate)?,
                delivery_states: queue.delivery_states.finish().map_err(duplicate)?,
            };
            if !index.locations.is_empty() {
                indexes.insert(id, Box::new(index));
                queues.insert(id, recovered);
            }
        }
        Ok(Replayed {
            indexes,
            segments: self.segments,
            queues,
        })
    }

    /// Gives the queue of one of a run's targets the messages that it still has. If it is to have
    /// none, their entries are marked as dead.
    fn apply_target(&mut self, slot: Slot, run: &Run, position: usize) -> Result<(), Malformed> {
        let target = run.targets[position];
        let queue = if target.durable {
            let first_look = || (self.is_live)(target.queue).then(Box::default);
            let queue = self.queues.entry(target.queue).or_insert_with(first_look);
            queue.as_deref_mut()
        } else {
            None
        };
        let Some(queue) = queue else {
            for index in 0..run.count {
                let entry = EntryBits::of_entry(run.entry(index, position));
                self.segments.mark_dead(slot, entry);
            }
            return Ok(());
        };
        queue.add_live(slot, self.segments.get(slot), run, position)
    }
}

impl ReplayedQueue {
    fn add_live(
        &mut self,
        slot: Slot,
        segment: &Segment,
        run: &Run,
        position: usize,
    ) -> Result<(), Malformed> {
        let stride = run.targets.len();
        let mut index = 0;
        while index < run.count {
            let entry = run.entry(index, position);
            let alike = segment.alike_from(entry);
            let count = (alike.count as usize)
                .div_ceil(stride)
                .min(run.count - index);
            let messages = index..index + count;
            index += count;
            if !alike.is_live {
                continue;
            }
            let first = run.targets[position].after(messages.start).seq;
            // Every sequence number must have a successor.
            first.0.checked_add(count as u64).ok_or(Malformed)?;
            let location = Location {
                is_buffered: false,
                is_durable: true,
                slot,
                entry,
            };
            self.locations
                .push_run(first, count, location.pack(), PackedLocation::step(stride));
            self.add_metas(first, run.metas, messages);
            if let Some(state) = alike.delivery_state {
                self.delivery_states
                    .push_run(first, count, state, Default::default());
            }
            self.last_slot = slot;
        }
        Ok(())
    }

    fn add_metas(&mut self, first: Seq, metas: Values<Meta>, messages: Range<usize>) {
        match metas {
            Values::Same(meta) => {
                self.messages
                    .push_run(first, messages.len(), meta, Default::default());
            }
            Values::Each(metas) => self.messages.push_slice(first, &metas[messages]),
        }
    }
}
