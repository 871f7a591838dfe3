//! Builds one commit from what waits: messages that compaction moves, messages in the write buffer,
//! and change records. It does no I/O.
//!
//! Building updates the state as if the commit were already written. Until it is, reads of its
//! bodies are served from a copy that is pinned in the cache.

mod selection;

use std::ops;

use self::selection::Selection;
use super::Lsn;
use super::cache::CachedCommit;
use super::compactor::Move;
use super::location::{Location, MessageId, QueueIndexes, locate};
use super::segments::{ChangeKey, EntryBits, Segments};
use super::state::State;
use super::write_buffer::{BufferedMessage, Durability};
use super::writer::HeadSegment;
use crate::runtime::AlignedBuf;
use crate::storage::Target;
use crate::storage::format::frame::{
    BLOCK_BYTES, CHECKSUM_BYTES, Frame, HEADER_BYTES, IndexRecords, Kind,
};
use crate::storage::format::index_records::{
    Change, EntryWriter, MAX_CHANGE_BYTES, MAX_ENTRIES, MAX_TARGETS,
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
    /// Where the frame is pinned in the cache.
    pub(super) cached: Option<CachedCommit>,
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
    /// The change records that must be in the same commit as the selected messages: their delivery
    /// states, and the tombstones for the originals of moved ones, so that a crash leaves one copy.
    own_changes: Vec<(Slot, ChangeKey)>,
    selection: Selection,
    /// An upper bound on the index records that the selection will add.
    selected_records_bytes: usize,
    /// How many targets have been looked at, live or not.
    item_count: usize,
    key_record_count: usize,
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
            own_changes: Vec::new(),
            selection: Selection::default(),
            selected_records_bytes: 0,
            item_count: 0,
            key_record_count: 0,
            commit: BuiltCommit::default(),
        }
    }

    /// Takes from `state` as much as fits, and adds the commit's index records to the head
    /// segment's `index`.
    pub(super) fn build(mut self, state: &mut State, index: &mut Index) -> BuiltCommit {
        let commit_bytes = state.options.commit_bytes;
        let first_entry = state.segments.head().entries.count();
        // Moves go first so that publishers cannot starve compaction. They get half of the commit
        // at most, so that compaction cannot starve publishers.
        if !state.is_closing {
            self.add_moves(state, commit_bytes / 2);
        }
        self.add_buffered(state, Durability::Durable, commit_bytes);
        if state.must_spill() && !state.is_closing {
            self.add_buffered(state, Durability::Transient, commit_bytes);
        }
        self.lay_out_selection(state);
        self.add_pending_changes(&mut state.segments);

        self.commit.lsn = state.lsn_taken_into_commits();
        let records = IndexRecords {
            entries: self.entries.bytes(),
            changes: &self.changes,
        };
        if !records.entries.is_empty() || !records.changes.is_empty() {
            index.extend(records);
            let frame = self.frame.finish(Kind::Commit, records);
            let cached = CachedCommit {
                segment: state.segments.id(self.slot),
                offset: self.offset,
                entries: first_entry..state.segments.head().entries.count(),
                key_record_count: self.key_record_count,
            };
            state.reads.cache.pin(&cached, frame.clone());
            self.commit.cached = Some(cached);
            self.commit.frame = Some(frame);
        }
        self.commit
    }

    /// Replacements for damaged bodies go first, because a consumer may be waiting for them.
    fn add_moves(&mut self, state: &mut State, max_bytes: usize) {
        while self.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS / 2 {
            if let Some(replacement) = state.damage.replacements.pop_front() {
                if let Err(replacement) = self.add_move(state, replacement) {
                    state.damage.replacements.push_front(replacement);
                    return;
                }
            } else if let Some(message) = state.moves.pop() {
                if let Err(message) = self.add_move(state, message) {
                    state.moves.put_back(message);
                    return;
                }
            } else {
                return;
            }
        }
    }

    /// Selects a copy of a message, and removes the original. Gives the message back if it has no
    /// room.
    fn add_move(&mut self, state: &mut State, message: Move) -> Result<(), Move> {
        self.item_count += message.targets.len();
        let targets = message.targets.iter().copied();
        self.selection
            .set_candidate(targets.filter(|&target| original_of(state, target).is_some()));
        if self.selection.candidate().is_empty() {
            return Ok(());
        }
        let body_bytes = message.body.len();
        if let Err(NoRoom) = self.reserve_room(WriteClass::Moves, body_bytes, state) {
            return Err(message);
        }
        for index in 0..self.selection.candidate().len() {
            self.remove_original(state, self.selection.candidate()[index]);
        }
        self.selection.add_moved(message.body, message.meta);
        state.options.metrics.compacted_bytes.add(body_bytes as u64);
        Ok(())
    }

    fn remove_original(&mut self, state: &mut State, target: Target) {
        let id = MessageId::from(target);
        let Location { slot, entry, .. } = original_of(state, target).expect("the target is live");
        if let Some(delivery_state) = state.segments.get(slot).delivery_states.get(entry) {
            state.buffered_delivery_states.insert(id, delivery_state);
        }
        state
            .segments
            .remove_without_tombstones(slot, entry..entry + 1);
        if target.durable {
            let EntryBits { word, .. } = EntryBits::of_entry(entry);
            self.add_own_change(slot, ChangeKey::Tombstones { word });
        }
        let was_damaged = state.damage.forget_message(id);
        if was_damaged {
            state.reads.wake_queue(id.queue);
        }
    }

    fn add_own_change(&mut self, slot: Slot, key: ChangeKey) {
        if self.own_changes.last() != Some(&(slot, key)) {
            self.own_changes.push((slot, key));
        }
    }

    fn add_buffered(&mut self, state: &mut State, durability: Durability, max_bytes: usize) {
        while self.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS {
            let Some(message) = state.write_buffer.oldest(durability) else {
                return;
            };
            let BufferedMessage {
                location,
                meta,
                body_bytes,
                ..
            } = message;
            self.item_count += message.targets.len();
            // The messages of a dropped queue count as removed before they are released.
            let are_all_live = !message.may_be_removed && state.dropped_queues.is_empty();
            let targets = message.targets.iter().copied();
            self.selection.set_candidate(
                targets
                    .filter(|&target| are_all_live || is_at(&mut state.queues, target, location)),
            );
            // A message that all its queues have already removed is never written.
            if !self.selection.candidate().is_empty() {
                if let Err(NoRoom) = self.reserve_room(WriteClass::Messages, body_bytes, state) {
                    return;
                }
                self.selection.add_buffered(location, body_bytes, meta);
                self.commit.has_messages = true;
            }
            state.write_buffer.mark_oldest_committed(location.slot);
        }
    }

    fn add_pending_changes(&mut self, segments: &mut Segments) {
        let item_bytes = INDEX_RECORD_COPIES * MAX_CHANGE_BYTES;
        for _ in 0..MAX_ITEMS {
            if segments.pending_count() == 0
                || self.check_room(WriteClass::Changes, item_bytes).is_err()
            {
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

    /// The size of the bodies that are in the frame or selected for it.
    fn bodies_bytes(&self) -> usize {
        self.frame.bodies_bytes() + self.selection.bodies_bytes()
    }

    /// Makes sure that the selection can take its candidate, in whatever order it is laid out.
    #[inline]
    fn reserve_room(
        &mut self,
        class: WriteClass,
        body_bytes: usize,
        state: &mut State,
    ) -> Result<(), NoRoom> {
        // Each target may need two changes: its delivery state, and a tombstone if it is moved.
        let change_count = match class {
            WriteClass::Moves => 2,
            _ => usize::from(!state.buffered_delivery_states.is_empty()),
        };
        let target_count = self.selection.candidate().len();
        let records_bytes =
            EntryWriter::max_bytes(target_count) + change_count * MAX_CHANGE_BYTES * target_count;
        let item_bytes = body_bytes + CHECKSUM_BYTES + INDEX_RECORD_COPIES * records_bytes;

        let offset = self.offset + HEADER_BYTES + self.bodies_bytes();
        let entry_count = state.segments.head().entries.count() + self.selection.entry_count();
        if !can_address_body(offset, entry_count, self.segment_bytes) {
            self.room_bytes[class] = 0;
        }
        // No body may be sorted behind one that ends past the segment's size. And what has been laid
        // out takes less room than was reserved for it.
        let must_be_last = offset + body_bytes + CHECKSUM_BYTES >= self.segment_bytes;
        if !self.selection.is_empty() && (must_be_last || !self.has_room(class, item_bytes)) {
            self.lay_out_selection(state);
        }
        self.check_room(class, item_bytes)?;
        self.selected_records_bytes += records_bytes;
        Ok(())
    }

    #[inline]
    fn check_room(&mut self, class: WriteClass, item_bytes: usize) -> Result<(), NoRoom> {
        if self.has_room(class, item_bytes) {
            return Ok(());
        }
        self.commit.shortages[class].get_or_insert(item_bytes);
        Err(NoRoom)
    }

    #[inline]
    fn has_room(&self, class: WriteClass, item_bytes: usize) -> bool {
        let records_bytes = self.entries.bytes().len()
            + self.selected_records_bytes
            + self.changes.len()
            + MAX_CHANGE_BYTES * self.own_changes.len();
        let used_bytes = self.bodies_bytes() + INDEX_RECORD_COPIES * records_bytes;
        used_bytes + item_bytes <= self.room_bytes[class]
    }
}

/// Where a message that is to be moved is now. `None` if it has been removed, or if another copy of
/// it has been selected already.
fn original_of(state: &State, target: Target) -> Option<Location> {
    locate(&state.queues, target.into()).filter(|location| {
        let is_dead = || {
            let segment = state.segments.get(location.slot);
            segment.tombstones.is_dead(location.entry)
        };
        // A conversion may have stored a transient message again, as a durable one.
        !location.is_buffered && location.is_durable == target.durable && !is_dead()
    })
}

/// Whether a target's queue still has the message at this place in the write buffer.
#[inline]
fn is_at(queues: &mut QueueIndexes, target: Target, location: Location) -> bool {
    let location = Location {
        is_durable: target.durable,
        ..location
    };
    let index = queues.get_mut(&target.queue);
    index.is_some_and(|index| index.locations.get(target.seq) == Some(location.pack()))
}

/// Whether a segment that has `entry_count` entries may take one more message, at `offset`. The
/// format limits the offset and the entry's number.
pub(super) fn can_address_body(offset: usize, entry_count: u32, segment_bytes: usize) -> bool {
    offset < segment_bytes && entry_count <= MAX_ENTRIES - MAX_TARGETS as u32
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
