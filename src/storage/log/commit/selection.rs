//! The messages that have been chosen for a commit, until they are laid out in its frame.
//!
//! A commit is written whole or not at all, so the order within it is free. Its messages are sorted
//! by queue. That makes runs of them even if they arrived interleaved, and runs cost little to
//! index, to recover and to read back.

use std::ops::Range;

use super::CommitBuilder;
use crate::message::Meta;
use crate::storage::Target;
use crate::storage::format::frame::CHECKSUM_BYTES;
use crate::storage::format::index_records::{MAX_MESSAGES_PER_RECORD, Run, Values};
use crate::storage::log::location::{Location, MessageId};
use crate::storage::log::segments::EntryBits;
use crate::storage::log::state::State;

#[derive(Default)]
pub(super) struct Selection {
    messages: Vec<Selected>,
    /// The live targets of all the messages, followed by those of the candidate.
    targets: Vec<Target>,
    candidate_start: usize,
    moved_bodies: Vec<Vec<u8>>,
    /// With their checksums.
    bodies_bytes: usize,
}

struct Selected {
    source: Source,
    meta: Meta,
    targets: Range<usize>,
}

enum Source {
    Buffered(Location),
    /// An index into [`Selection::moved_bodies`].
    Moved(u32),
}

impl Selection {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(super) fn bodies_bytes(&self) -> usize {
        self.bodies_bytes
    }

    pub(super) fn entry_count(&self) -> u32 {
        self.candidate_start as u32
    }

    /// Starts on the next message, the *candidate*, which has these live targets.
    #[inline]
    pub(super) fn set_candidate(&mut self, targets: impl Iterator<Item = Target>) {
        self.targets.truncate(self.candidate_start);
        self.targets.extend(targets);
        // The format wants the durable ones first.
        self.targets[self.candidate_start..].sort_by_key(|target| !target.durable);
    }

    #[inline]
    pub(super) fn candidate(&self) -> &[Target] {
        &self.targets[self.candidate_start..]
    }

    /// Accepts the candidate, which is in the write buffer.
    #[inline]
    pub(super) fn add_buffered(&mut self, location: Location, body_bytes: usize, meta: Meta) {
        self.add(Source::Buffered(location), body_bytes, meta);
    }

    /// Accepts the candidate, which is being moved.
    pub(super) fn add_moved(&mut self, body: Vec<u8>, meta: Meta) {
        let source = Source::Moved(self.moved_bodies.len() as u32);
        self.add(source, body.len(), meta);
        self.moved_bodies.push(body);
    }

    #[inline]
    fn add(&mut self, source: Source, body_bytes: usize, meta: Meta) {
        self.messages.push(Selected {
            source,
            meta,
            targets: self.candidate_start..self.targets.len(),
        });
        self.candidate_start = self.targets.len();
        self.bodies_bytes += body_bytes + CHECKSUM_BYTES;
    }

    fn targets_of(&self, message: &Selected) -> &[Target] {
        &self.targets[message.targets.clone()]
    }

    /// The sort is stable, so each queue's messages stay in order.
    fn sort_by_queue(&mut self) {
        let targets = &self.targets;
        self.messages
            .sort_by_key(|message| targets[message.targets.start].queue);
    }

    fn runs(&self) -> impl Iterator<Item = &[Selected]> {
        let continues = |earlier: &Selected, later: &Selected| {
            let expected = self
                .targets_of(earlier)
                .iter()
                .map(|target| target.after(1));
            expected.eq(self.targets_of(later).iter().copied())
        };
        self.messages
            .chunk_by(continues)
            .flat_map(|run| run.chunks(MAX_MESSAGES_PER_RECORD))
    }

    /// Leaves only the candidate.
    fn clear(&mut self) {
        self.messages.clear();
        self.targets.drain(..self.candidate_start);
        self.candidate_start = 0;
        self.moved_bodies.clear();
        self.bodies_bytes = 0;
    }
}

impl CommitBuilder {
    /// Puts the selected messages into the frame, and points their queues' indexes at them.
    pub(super) fn lay_out_selection(&mut self, state: &mut State) {
        let mut selection = std::mem::take(&mut self.selection);
        selection.sort_by_queue();
        let mut metas = Vec::new();
        let mut body_sizes = Vec::new();
        for messages in selection.runs() {
            let offset = self.frame.body_offset() as usize;
            metas.clear();
            body_sizes.clear();
            for message in messages {
                metas.push(message.meta);
                self.key_record_count += usize::from(message.meta.is_key_record());
                body_sizes.push(self.push_body(&selection, message, state));
            }
            let run = Run {
                offset,
                first_entry: state.segments.head().entries.count(),
                count: messages.len(),
                targets: selection.targets_of(&messages[0]),
                metas: Values::Each(&metas),
                body_sizes: Values::Each(&body_sizes),
            };
            self.entries.push(&run);
            let run_bytes = self.frame.body_offset() as usize - offset;
            state.segments.add_run(&run, run_bytes);
            self.index_run(&run, state);
            if !state.buffered_delivery_states.is_empty() {
                self.add_delivery_states(&run, state);
            }
        }
        for (slot, key) in self.own_changes.drain(..) {
            let change = state.segments.change_for_commit(slot, key);
            change.write(&mut self.changes);
        }
        selection.clear();
        self.selection = selection;
        self.selected_records_bytes = 0;
    }

    /// Returns the body's size.
    #[inline]
    fn push_body(&mut self, selection: &Selection, message: &Selected, state: &mut State) -> usize {
        match message.source {
            Source::Buffered(location) => {
                let body = state.write_buffer.body(location);
                let body_bytes = body.len();
                self.frame.push_body(body);
                state
                    .write_buffer
                    .release(location.slot, message.targets.len());
                body_bytes
            }
            Source::Moved(index) => {
                let body = &selection.moved_bodies[index as usize];
                self.frame.push_body(body);
                body.len()
            }
        }
    }

    fn index_run(&self, run: &Run, state: &mut State) {
        for (entry, target) in (run.first_entry..).zip(run.targets) {
            let location = Location {
                is_buffered: false,
                is_durable: target.durable,
                slot: self.slot,
                entry,
            };
            let index = state.queues.get_mut(&target.queue);
            let index = index.expect("the target is live");
            let replaced_count =
                index.insert_run(target.seq, run.count, location, run.targets.len());
            debug_assert_eq!(replaced_count, run.count);
        }
    }

    fn add_delivery_states(&mut self, run: &Run, state: &mut State) {
        let targets = (0..run.count)
            .flat_map(|index| run.targets.iter().map(move |first| first.after(index)));
        for (entry, target) in (run.first_entry..).zip(targets) {
            let id = MessageId::from(target);
            if let Some(delivery_state) = state.buffered_delivery_states.remove(&id) {
                let entry = EntryBits::of_entry(entry);
                let key = state
                    .segments
                    .set_delivery_state(self.slot, entry, delivery_state);
                self.add_own_change(self.slot, key);
            }
        }
    }
}
