//! Builds one commit from what waits: messages that compaction moves, messages in the write buffer,
//! and change records. It does no I/O.
//!
//! Building updates the state as if the commit were already written. Until it is, reads of its
//! bodies are served from a copy that is pinned in the cache.

use std::ops;

use super::Lsn;
use super::cache::ExtentKey;
use super::compactor::Move;
use super::location::{Location, MessageId, QueueIndexes, locate};
use super::segments::Segments;
use super::state::State;
use super::tombstones::ChangeKey;
use super::write_buffer::Durability;
use super::writer::HeadSegment;
use crate::message::{DeliveryState, Meta};
use crate::runtime::AlignedBuf;
use crate::storage::Target;
use crate::storage::format::frame::{BLOCK_BYTES, CHECKSUM_BYTES, Frame, IndexRecords, Kind};
use crate::storage::format::index_records::{
    Change, EntryWriter, MAX_CHANGE_BYTES, MAX_ENTRIES, MAX_TARGETS, MessageRecord,
};
use crate::storage::format::segment::{Index, Slot};

/// A commit takes about this many entries at most, and this many pending changes. That bounds the
/// time that building it keeps the shard busy.
pub(super) const MAX_ITEMS: usize = 4096;
/// An index record needs room in its commit, and again in the index that will seal the segment.
const INDEX_RECORD_COPIES: usize = 2;

/// The kinds of data in a commit. As the disk fills up they are refused in this order, so that the
/// writes which free space go on for longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteClass {
    /// Messages from the write buffer.
    Messages,
    /// Messages that are copied out of a sparse or damaged segment.
    Moves,
    /// Tombstones, delivery states and retirements.
    Changes,
}

impl WriteClass {
    pub(super) const ALL: [Self; 3] = [Self::Messages, Self::Moves, Self::Changes];
}

/// One value for each [`WriteClass`].
#[derive(Clone, Copy, Default)]
pub(super) struct PerClass<T>([T; 3]);

impl<T> PerClass<T> {
    pub(super) fn from_fn(value_of: impl FnMut(WriteClass) -> T) -> Self {
        Self(WriteClass::ALL.map(value_of))
    }
}

impl<T> ops::Index<WriteClass> for PerClass<T> {
    type Output = T;

    fn index(&self, class: WriteClass) -> &T {
        &self.0[class as usize]
    }
}

impl<T> ops::IndexMut<WriteClass> for PerClass<T> {
    fn index_mut(&mut self, class: WriteClass) -> &mut T {
        &mut self.0[class as usize]
    }
}

#[derive(Default)]
pub(super) struct BuiltCommit {
    /// `None` if nothing that waited still needed writing, or none of it had room.
    pub(super) frame: Option<AlignedBuf>,
    /// The LSN that is synced once the frame is.
    pub(super) lsn: Lsn,
    /// The segments whose files may be reused once the frame is synced.
    pub(super) retired: Vec<Slot>,
    /// Whether it has messages from the write buffer.
    pub(super) has_messages: bool,
    /// For each class that ran out of room, the bytes that its next item needs.
    pub(super) shortages: PerClass<Option<usize>>,
}

pub(super) struct CommitBuilder {
    /// The head segment, and where in it the commit will be written.
    slot: Slot,
    offset: usize,
    /// An item is added only if the whole commit then stays within the room of the item's class.
    room_bytes: PerClass<usize>,
    segment_bytes: usize,
    frame: Frame,
    entries: EntryWriter,
    changes: Vec<u8>,
    /// The tombstones for the originals of moved messages. They go into the same commit as the
    /// copies, so that a crash leaves exactly one of the two.
    tombstones_of_moves: Vec<(Slot, ChangeKey)>,
    /// The live targets of the message that is being added.
    targets: Vec<Target>,
    /// The delivery state of each of `targets`. It may be empty if none has one.
    delivery_states: Vec<Option<DeliveryState>>,
    /// How many targets have been looked at, live or not.
    item_count: usize,
    commit: BuiltCommit,
}

/// An item does not fit. The shortage has been recorded in the [`BuiltCommit`].
struct NoRoom;

impl CommitBuilder {
    pub(super) fn new(state: &State, head: &HeadSegment, room_bytes: PerClass<usize>) -> Self {
        let mut frame = Frame::new(state.segments.head().salt, head.end as u64);
        frame.reserve(estimate_frame_bytes(state));
        Self {
            slot: head.slot,
            offset: head.end,
            room_bytes,
            segment_bytes: state.options.segment_bytes,
            frame,
            entries: EntryWriter::default(),
            changes: Vec::new(),
            tombstones_of_moves: Vec::new(),
            targets: Vec::new(),
            delivery_states: Vec::new(),
            item_count: 0,
            commit: BuiltCommit::default(),
        }
    }

    /// Takes from `state` as much as fits, and adds the commit's index records to the head
    /// segment's `index`.
    pub(super) fn build(mut self, state: &mut State, index: &mut Index) -> BuiltCommit {
        let commit_bytes = state.options.commit_bytes;
        // Moves go first so that publishers cannot starve compaction. They get half of the commit
        // at most, so that compaction cannot starve publishers.
        if !state.is_closing {
            self.add_moves(state, commit_bytes / 2);
        }
        self.add_buffered(state, Durability::Durable, commit_bytes);
        if state.must_spill() && !state.is_closing {
            self.add_buffered(state, Durability::Transient, commit_bytes);
        }
        for (slot, key) in self.tombstones_of_moves.drain(..) {
            let change = state.segments.change_for_commit(slot, key);
            change.write(&mut self.changes);
        }
        self.add_pending_changes(&mut state.segments);

        self.commit.lsn = state.lsn_taken_into_commits();
        let records = IndexRecords {
            entries: self.entries.bytes(),
            changes: &self.changes,
        };
        if !records.entries.is_empty() || !records.changes.is_empty() {
            index.extend(records);
            let frame = self.frame.finish(Kind::Commit, records);
            let key = ExtentKey::new(state.segments.head().number, self.offset);
            state.reads.cache.pin(key, frame.clone());
            self.commit.frame = Some(frame);
        }
        self.commit
    }

    /// Replacements for damaged bodies go first, because a consumer may be waiting for them.
    fn add_moves(&mut self, state: &mut State, max_bytes: usize) {
        while self.frame.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS / 2 {
            if let Some(replacement) = state.damage.replacements.pop_front() {
                if self.add_move(state, &replacement).is_err() {
                    state.damage.replacements.push_front(replacement);
                    return;
                }
            } else if let Some(message) = state.moves.pop() {
                if self.add_move(state, &message).is_err() {
                    state.moves.put_back(message);
                    return;
                }
            } else {
                return;
            }
        }
    }

    /// Adds a copy of a message, and removes the original.
    fn add_move(&mut self, state: &mut State, message: &Move) -> Result<(), NoRoom> {
        self.select_live_targets(&state.queues, &message.targets);
        if self.targets.is_empty() {
            return Ok(());
        }
        self.check_room_for_message(WriteClass::Moves, message.body.len(), &state.segments)?;
        for &target in &self.targets {
            let id = MessageId::from(target);
            let original = locate(&state.queues, id).expect("the target is live");
            let tombstones = &state.segments.get(original.slot).tombstones;
            self.delivery_states
                .push(tombstones.delivery_state(original.entry));
            state.segments.remove_without_tombstone(original);

            let tombstone = (original.slot, ChangeKey::word_of(original.entry));
            if target.durable && self.tombstones_of_moves.last() != Some(&tombstone) {
                self.tombstones_of_moves.push(tombstone);
            }
            let was_damaged = state.damage.forget_message(id);
            if was_damaged {
                state.reads.wake_queue(id.queue);
            }
        }
        self.add_message(
            &message.body,
            message.meta,
            &mut state.queues,
            &mut state.segments,
        );
        let metrics = &state.options.metrics;
        metrics.compacted_bytes.add(message.body.len() as u64);
        Ok(())
    }

    fn add_buffered(&mut self, state: &mut State, durability: Durability, max_bytes: usize) {
        while self.frame.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS {
            let Some(message) = state.write_buffer.oldest(durability) else {
                return;
            };
            self.select_live_targets(&state.queues, message.targets);
            // A message that all its queues have already removed is never written.
            if !self.targets.is_empty() {
                let room = self.check_room_for_message(
                    WriteClass::Messages,
                    message.body.len(),
                    &state.segments,
                );
                if room.is_err() {
                    return;
                }
                if !state.buffered_delivery_states.is_empty() {
                    for &target in &self.targets {
                        let id = MessageId::from(target);
                        self.delivery_states
                            .push(state.buffered_delivery_states.remove(&id));
                    }
                }
                self.add_message(
                    message.body,
                    message.meta,
                    &mut state.queues,
                    &mut state.segments,
                );
                self.commit.has_messages = true;
            }
            let chunk = message.slot;
            state.write_buffer.pop_oldest(chunk, self.targets.len());
        }
    }

    fn add_pending_changes(&mut self, segments: &mut Segments) {
        let item_bytes = INDEX_RECORD_COPIES * MAX_CHANGE_BYTES;
        for _ in 0..MAX_ITEMS.min(segments.pending_count()) {
            if self.check_room(WriteClass::Changes, item_bytes).is_err() {
                return;
            }
            let Some(change) = segments.take_pending() else {
                continue;
            };
            change.write(&mut self.changes);
            if let Change::Retired { slot } = change {
                self.commit.retired.push(slot);
            }
        }
    }

    /// Starts a message: sets `self.targets` to those of `targets` that have not been removed. The
    /// format wants the durable ones first.
    fn select_live_targets(&mut self, queues: &QueueIndexes, targets: &[Target]) {
        self.item_count += targets.len();
        self.delivery_states.clear();
        self.targets.clear();
        for &target in targets {
            if locate(queues, target.into()).is_some() {
                self.targets.push(target);
            }
        }
        self.targets.sort_by_key(|target| !target.durable);
    }

    /// Adds a body for `self.targets`, and points their queues' indexes at it.
    fn add_message(
        &mut self,
        body: &[u8],
        meta: Meta,
        queues: &mut QueueIndexes,
        segments: &mut Segments,
    ) {
        let slot = self.slot;
        let offset = self.frame.body_offset() as usize;
        let body_bytes = body.len();
        let first_entry = segments.add_message(slot, body_bytes, self.targets.len());
        self.entries.push(&MessageRecord {
            offset,
            body_bytes,
            meta,
            first_entry,
            targets: &self.targets,
        });
        self.frame.push_body(body);

        for (entry, target) in (first_entry..).zip(&self.targets) {
            let location = Location {
                is_buffered: false,
                is_durable: target.durable,
                slot,
                entry,
                offset,
                message_bytes: body_bytes,
            };
            let index = queues.get_mut(&target.queue).expect("the target is live");
            index.locations.insert(target.seq, location.pack());
        }
        for (entry, delivery_state) in (first_entry..).zip(&self.delivery_states) {
            if let Some(delivery_state) = *delivery_state {
                let tombstones = &mut segments.get_mut(slot).tombstones;
                tombstones.set_delivery_state(entry, delivery_state);
                let change = segments.change_for_commit(slot, ChangeKey::DeliveryState(entry));
                change.write(&mut self.changes);
            }
        }
    }

    fn check_room_for_message(
        &mut self,
        class: WriteClass,
        body_bytes: usize,
        segments: &Segments,
    ) -> Result<(), NoRoom> {
        let offset = self.frame.body_offset() as usize;
        if !can_address_body(segments, offset, self.segment_bytes) {
            self.room_bytes[class] = 0;
        }
        // Each target may need two changes: its delivery state, and a tombstone if it is moved.
        let target_count = self.targets.len();
        let records_bytes =
            EntryWriter::max_bytes(target_count) + 2 * MAX_CHANGE_BYTES * target_count;
        self.check_room(
            class,
            body_bytes + CHECKSUM_BYTES + INDEX_RECORD_COPIES * records_bytes,
        )
    }

    fn check_room(&mut self, class: WriteClass, item_bytes: usize) -> Result<(), NoRoom> {
        let records_bytes = self.entries.bytes().len()
            + self.changes.len()
            + MAX_CHANGE_BYTES * self.tombstones_of_moves.len();
        let used_bytes = self.frame.bodies_bytes() + INDEX_RECORD_COPIES * records_bytes;
        if used_bytes + item_bytes <= self.room_bytes[class] {
            return Ok(());
        }
        self.commit.shortages[class].get_or_insert(item_bytes);
        Err(NoRoom)
    }
}

/// Whether the head segment may take one more message, at `offset`. A [`Location`] has only so many
/// bits for the offset and the entry's number.
pub(super) fn can_address_body(segments: &Segments, offset: usize, segment_bytes: usize) -> bool {
    offset < segment_bytes
        && segments.head().tombstones.entry_count() <= MAX_ENTRIES - MAX_TARGETS as u32
}

/// How large the next commit is likely to get, so that its buffer need not grow and be copied.
fn estimate_frame_bytes(state: &State) -> usize {
    let buffer = &state.write_buffer;
    let mut waiting_bytes = buffer.bytes(Durability::Durable) + state.moves.bytes();
    if state.must_spill() {
        waiting_bytes += buffer.bytes(Durability::Transient);
    }
    let commit_bytes = state.options.commit_bytes;
    let overshoot_bytes = buffer.estimate_largest_bytes().max(commit_bytes / 8);
    waiting_bytes.min(commit_bytes + overshoot_bytes) + 2 * BLOCK_BYTES
}
