//! Building one commit from what waits: messages that compaction moves, staged messages, and changes.
//!
//! The state is brought up to date as if the commit were written, and the cache serves its bodies until it is.

use super::Lsn;
use super::compactor::Move;
use super::location::{Location, Queues, locate};
use super::segments::Segments;
use super::state::State;
use super::tombstones::TombstoneKey;
use super::write_buffer::Lane;
use crate::message::{DeliveryState, Meta};
use crate::runtime::AlignedBuf;
use crate::storage::Target;
use crate::storage::format::frame::{BLOCK_BYTES, CHECK_BYTES, Frame, Kind, Notes};
use crate::storage::format::notes::{
    Change, EntryWriter, MAX_CHANGE_BYTES, MAX_ENTRIES, MAX_TARGETS, Message,
};
use crate::storage::format::segment::{Index, Slot};

/// Bounds the time that a commit takes to build, for messages and for changes.
pub(crate) const MAX_ITEMS: usize = 4096;

/// What a commit carries, in the order in which they lose their claim to a nearly full disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteClass {
    Messages,
    Moves,
    Changes,
}

pub(crate) const WRITE_CLASSES: [WriteClass; 3] =
    [WriteClass::Messages, WriteClass::Moves, WriteClass::Changes];

pub(crate) struct Commit {
    /// `None` if nothing that waited still needed writing, or had room.
    pub(crate) frame: Option<AlignedBuf>,
    pub(crate) lsn: Lsn,
    pub(crate) retired: Vec<Slot>,
    pub(crate) has_messages: bool,
    /// For each cargo, the size of its next item if there was no room for that.
    pub(crate) shortages: [Option<usize>; 3],
}

pub(crate) struct Builder {
    slot: Slot,
    offset: usize,
    /// For each cargo, how large the commit may get, with its notes counted twice for the index.
    room: [usize; 3],
    segment_bytes: usize,
    frame: Frame,
    entries: EntryWriter,
    changes: Vec<u8>,
    /// The words of entries that have moved. Their notes share the commit with the copies, so that a crash leaves one.
    vacated: Vec<(Slot, TombstoneKey)>,
    /// The live targets of the message at hand, and their returns.
    targets: Vec<Target>,
    returns: Vec<Option<DeliveryState>>,
    item_count: usize,
    commit: Commit,
}

impl Builder {
    pub(crate) fn new(state: &State, slot: Slot, offset: usize, room: [usize; 3]) -> Self {
        let mut frame = Frame::new(state.segments.head().salt, offset as u64);
        let spill_bytes = if state.must_spill() {
            state.write_buffer.bytes(Lane::Transient)
        } else {
            0
        };
        let waiting_bytes =
            state.write_buffer.bytes(Lane::Durable) + spill_bytes + state.moves.bytes();
        let most_bytes = state.options.commit_bytes
            + state
                .write_buffer
                .largest_bytes()
                .max(state.options.commit_bytes / 8);
        frame.reserve(waiting_bytes.min(most_bytes) + 2 * BLOCK_BYTES);
        Self {
            slot,
            offset,
            room,
            segment_bytes: state.options.segment_bytes,
            frame,
            entries: EntryWriter::default(),
            changes: Vec::new(),
            vacated: Vec::new(),
            targets: Vec::new(),
            returns: Vec::new(),
            item_count: 0,
            commit: Commit {
                frame: None,
                lsn: Lsn::default(),
                retired: Vec::new(),
                has_messages: false,
                shortages: [None; 3],
            },
        }
    }

    /// Also adds the commit's notes to `index`.
    pub(crate) fn build(mut self, state: &mut State, index: &mut Index) -> Commit {
        let commit_bytes = state.options.commit_bytes;
        if !state.is_closing {
            self.add_moves(state, commit_bytes / 2);
        }
        self.add_staged(state, Lane::Durable, commit_bytes);
        if state.must_spill() && !state.is_closing {
            self.add_staged(state, Lane::Transient, commit_bytes);
        }
        for (slot, topic) in self.vacated.drain(..) {
            state.segments.note(slot, topic).write(&mut self.changes);
        }
        self.add_changes(&mut state.segments);

        self.commit.lsn = state.committed();
        let notes = Notes {
            entries: self.entries.bytes(),
            changes: &self.changes,
        };
        if !notes.entries.is_empty() || !notes.changes.is_empty() {
            index.extend(notes);
            let frame = self.frame.finish(Kind::Commit, notes);
            state
                .reads
                .cache
                .pin((state.segments.head().number, self.offset), frame.clone());
            self.commit.frame = Some(frame);
        }
        self.commit
    }

    fn add_moves(&mut self, state: &mut State, max_bytes: usize) {
        while self.frame.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS / 2 {
            if let Some(replacement) = state.damage.replacements.pop_front() {
                if !self.add_move(state, &replacement) {
                    return state.damage.replacements.push_front(replacement);
                }
                continue;
            }
            let Some(next) = state.moves.pop() else {
                return;
            };
            if !self.add_move(state, &next) {
                return state.moves.put_back(next);
            }
        }
    }

    /// Writes a message again, and ends its earlier copy. Returns false if there is no room.
    fn add_move(&mut self, state: &mut State, next: &Move) -> bool {
        self.select(&state.queues, &next.targets);
        if self.targets.is_empty() {
            return true;
        }
        if !self.has_room_for_message(WriteClass::Moves, next.body.len(), &state.segments) {
            return false;
        }
        for &Target {
            queue,
            seq,
            durable,
        } in &self.targets
        {
            let old = locate(&state.queues, queue, seq).expect("the target was selected");
            self.returns
                .push(state.segments.get(old.slot).tombstones.returns(old.entry));
            state.segments.kill(old.slot, old.entry, old.body_bytes);
            let word = (old.slot, TombstoneKey::DeadWord(old.entry / 64));
            if durable && self.vacated.last() != Some(&word) {
                self.vacated.push(word);
            }
            if state.damage.forget_message((queue, seq)) {
                state.reads.announce(queue);
            }
        }
        self.add_message(
            &next.body,
            next.meta,
            &mut state.queues,
            &mut state.segments,
        );
        let metrics = &state.options.metrics;
        metrics.compacted_bytes.add(next.body.len() as u64);
        true
    }

    fn add_staged(&mut self, state: &mut State, lane: Lane, max_bytes: usize) {
        while self.frame.bodies_bytes() < max_bytes && self.item_count < MAX_ITEMS {
            let Some(next) = state.write_buffer.oldest(lane) else {
                return;
            };
            self.select(&state.queues, next.targets);
            if !self.targets.is_empty() {
                if !self.has_room_for_message(
                    WriteClass::Messages,
                    next.body.len(),
                    &state.segments,
                ) {
                    return;
                }
                if !state.staged_returns.is_empty() {
                    let returns =
                        |target: &Target| state.staged_returns.remove(&(target.queue, target.seq));
                    self.returns.extend(self.targets.iter().map(returns));
                }
                self.add_message(next.body, next.meta, &mut state.queues, &mut state.segments);
                self.commit.has_messages = true;
            }
            let slot = next.slot;
            state.write_buffer.take(slot, self.targets.len());
        }
    }

    fn add_changes(&mut self, segments: &mut Segments) {
        for _ in 0..MAX_ITEMS.min(segments.pending_count()) {
            if !self.has_room(WriteClass::Changes, 2 * MAX_CHANGE_BYTES) {
                return;
            }
            if let Some(change) = segments.take_pending() {
                change.write(&mut self.changes);
                if let Change::Retired { slot } = change {
                    self.commit.retired.push(slot);
                }
            }
        }
    }

    /// Keeps the targets that their queues still have, durable ones first.
    fn select(&mut self, queues: &Queues, targets: &[Target]) {
        self.item_count += targets.len();
        self.returns.clear();
        self.targets.clear();
        self.targets.extend(
            targets
                .iter()
                .filter(|target| locate(queues, target.queue, target.seq).is_some()),
        );
        self.targets.sort_by_key(|target| !target.durable);
    }

    fn add_message(
        &mut self,
        body: &[u8],
        meta: Meta,
        queues: &mut Queues,
        segments: &mut Segments,
    ) {
        let (slot, offset, body_bytes) = (self.slot, self.frame.body_offset() as usize, body.len());
        let first_entry = segments.add_message(slot, body_bytes, self.targets.len());
        self.entries.push(&Message {
            offset,
            body_bytes,
            meta,
            first_entry,
            targets: &self.targets,
        });
        self.frame.push_body(body);
        for (entry, target) in (first_entry..).zip(&self.targets) {
            let location = Location {
                is_staged: false,
                is_durable: target.durable,
                slot,
                entry,
                offset,
                body_bytes,
            };
            queues
                .get_mut(&target.queue)
                .expect("the target was selected")
                .places
                .insert(target.seq, location.pack());
        }
        for (entry, returns) in (first_entry..).zip(&self.returns) {
            if let Some(returns) = *returns {
                segments
                    .get_mut(slot)
                    .tombstones
                    .set_returns(entry, returns);
                segments
                    .note(slot, TombstoneKey::Returns(entry))
                    .write(&mut self.changes);
            }
        }
    }

    fn has_room_for_message(
        &mut self,
        class: WriteClass,
        body_bytes: usize,
        segments: &Segments,
    ) -> bool {
        let notes_bytes =
            EntryWriter::max_bytes(self.targets.len()) + 2 * MAX_CHANGE_BYTES * self.targets.len();
        if !takes_bodies(
            segments,
            self.frame.body_offset() as usize,
            self.segment_bytes,
        ) {
            self.room[class as usize] = 0;
        }
        self.has_room(class, body_bytes + CHECK_BYTES + 2 * notes_bytes)
    }

    fn has_room(&mut self, class: WriteClass, item_bytes: usize) -> bool {
        let notes_bytes =
            self.entries.bytes().len() + self.changes.len() + MAX_CHANGE_BYTES * self.vacated.len();
        let fits =
            self.frame.bodies_bytes() + 2 * notes_bytes + item_bytes <= self.room[class as usize];
        if !fits {
            self.commit.shortages[class as usize].get_or_insert(item_bytes);
        }
        fits
    }
}

/// Whether a location could name one more message, at `offset` of the head segment.
pub(crate) fn takes_bodies(segments: &Segments, offset: usize, segment_bytes: usize) -> bool {
    offset < segment_bytes
        && segments.head().tombstones.entry_count() <= MAX_ENTRIES - MAX_TARGETS as u32
}
