//! Builds a log's state in memory from the index records of its segments. It does no I/O.
//!
//! All changes are applied before any entry, so that a removed message costs next to nothing.

use std::collections::HashMap;

use super::StoredSegment;
use crate::base::QueueId;
use crate::storage::format::index_records::{Change, EntryReader, Malformed, MessageRecord};
use crate::storage::format::segment::Slot;
use crate::storage::log::Recovered;
use crate::storage::log::location::{Location, QueueIndex, QueueIndexes};
use crate::storage::log::segments::Segments;
use crate::storage::log::tombstones::ChangeKey;

pub(super) struct Replayed {
    pub(super) indexes: QueueIndexes,
    pub(super) segments: Segments,
    pub(super) queues: HashMap<QueueId, Recovered>,
}

/// A segment's index records pass their checksum and still make no sense.
pub(super) struct MalformedIndex {
    pub(super) slot: Slot,
}

#[derive(Default)]
struct Replay {
    segments: Segments,
    /// `None` for a queue that has been deleted.
    queues: foldhash::HashMap<QueueId, Option<ReplayedQueue>>,
}

#[derive(Default)]
struct ReplayedQueue {
    /// What the store keeps.
    index: QueueIndex,
    /// What the queue's owner is given.
    recovered: Recovered,
}

/// `stored` is in the order of the segments' numbers, so the head is last.
pub(super) fn replay(
    stored: Vec<StoredSegment>,
    is_live: impl Fn(QueueId) -> bool,
) -> Result<Replayed, MalformedIndex> {
    let mut replay = Replay::default();
    let mut slots_by_number = HashMap::new();
    for segment in &stored {
        slots_by_number.insert(segment.number, segment.slot);
        replay.segments.begin(
            segment.slot,
            segment.number,
            segment.salt,
            segment.file_bytes,
        );
    }
    for segment in &stored {
        replay
            .apply_changes(segment, &slots_by_number)
            .map_err(|Malformed| MalformedIndex { slot: segment.slot })?;
    }
    // Each index is freed as soon as it has been applied, which lowers the peak of memory.
    let mut to_seal = Vec::new();
    for segment in stored {
        replay
            .apply_entries(&segment, &is_live)
            .map_err(|Malformed| MalformedIndex { slot: segment.slot })?;
        to_seal.push((segment.slot, segment.index.entries.len()));
    }
    // The head stays open.
    to_seal.pop();
    for (slot, entries_bytes) in to_seal {
        replay.segments.seal(slot, entries_bytes);
    }
    Ok(replay.finish())
}

impl Replay {
    /// Applies the change records that `source` holds. Those about a retired segment are skipped.
    fn apply_changes(
        &mut self,
        source: &StoredSegment,
        slots_by_number: &HashMap<u64, Slot>,
    ) -> Result<(), Malformed> {
        let mut changes = &source.index.changes[..];
        while let Some(change) = Change::read(&mut changes)? {
            match change {
                Change::Tombstones {
                    segment,
                    word,
                    bits,
                } => {
                    if let Some(&slot) = slots_by_number.get(&segment) {
                        let tombstones = &mut self.segments.get_mut(slot).tombstones;
                        tombstones.merge_word(word, bits);
                        let key = ChangeKey::Word(word);
                        self.segments.add_change_record(source.slot, slot, key);
                    }
                }
                Change::DeliveryState {
                    segment,
                    entry,
                    state,
                } => {
                    if let Some(&slot) = slots_by_number.get(&segment) {
                        let tombstones = &mut self.segments.get_mut(slot).tombstones;
                        tombstones.set_delivery_state(entry, state);
                        let key = ChangeKey::DeliveryState(entry);
                        self.segments.add_change_record(source.slot, slot, key);
                    }
                }
                Change::Retired { .. } => {}
            }
        }
        Ok(())
    }

    fn apply_entries(
        &mut self,
        stored: &StoredSegment,
        is_live: impl Fn(QueueId) -> bool,
    ) -> Result<(), Malformed> {
        let mut reader = EntryReader::new(&stored.index.entries);
        while let Some(message) = reader.next_message()? {
            let tombstones = &mut self.segments.get_mut(stored.slot).tombstones;
            let first_entry = tombstones.add_entries(message.targets.len() as u32);
            if message.first_entry != first_entry || message.record().end > stored.file_bytes {
                return Err(Malformed);
            }
            self.apply_message(stored.slot, &message, &is_live)?;
        }
        Ok(())
    }

    /// Gives a message to each queue that still has it, and marks its other entries as dead.
    #[inline]
    fn apply_message(
        &mut self,
        slot: Slot,
        message: &MessageRecord,
        is_live: impl Fn(QueueId) -> bool,
    ) -> Result<(), Malformed> {
        let mut is_body_live = false;
        for (entry, target) in message.entries() {
            let segment = self.segments.get_mut(slot);
            let queue = if target.durable && !segment.tombstones.is_dead(entry) {
                let first_look = || is_live(target.queue).then(ReplayedQueue::default);
                self.queues
                    .entry(target.queue)
                    .or_insert_with(first_look)
                    .as_mut()
            } else {
                None
            };
            let Some(ReplayedQueue { index, recovered }) = queue else {
                self.segments.mark_dead(slot, entry);
                continue;
            };

            // Every sequence number must have a successor, and be used only once.
            if target.seq.0 == u64::MAX {
                return Err(Malformed);
            }
            let location = Location {
                is_buffered: false,
                is_durable: true,
                slot,
                entry,
                offset: message.offset,
                message_bytes: message.body_bytes,
            };
            let earlier = index.locations.insert(target.seq, location.pack());
            if earlier.is_some() {
                return Err(Malformed);
            }
            recovered.messages.insert(target.seq, message.meta);
            if let Some(state) = segment.tombstones.delivery_state(entry) {
                recovered.delivery_states.insert(target.seq, state);
            }
            segment.live_entries += 1;
            is_body_live = true;
        }
        if is_body_live {
            self.segments.get_mut(slot).usage.live_bytes += message.record().len();
        }
        Ok(())
    }

    fn finish(self) -> Replayed {
        let mut indexes = QueueIndexes::default();
        let mut queues = HashMap::new();
        for (id, queue) in self.queues {
            if let Some(ReplayedQueue { index, recovered }) = queue {
                indexes.insert(id, index);
                queues.insert(id, recovered);
            }
        }
        Replayed {
            indexes,
            segments: self.segments,
            queues,
        }
    }
}
