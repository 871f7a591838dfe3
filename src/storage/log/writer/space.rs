//! How the writer finds room for a commit: it grows the head segment's file, or *rolls* to a new
//! segment in a spare file.
//!
//! A full disk must never stop the writes that free space. So new messages leave two spares for
//! compaction and changes, and compaction leaves one for changes.

use std::mem;

use super::{HeadSegment, Writer};
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::frame::{BLOCK_BYTES, HEADER_BYTES};
use crate::storage::format::segment::{Index, Start};
use crate::storage::log::commit::{self, WriteClass};
use crate::storage::log::spare_segments::{self, Spare, WANTED_SPARES};
use crate::storage::log::state::State;

/// What the head must always have room for: the header and padding of one commit and of the index,
/// a commit marker and a seal.
const OVERHEAD_BYTES: usize = 4 * BLOCK_BYTES + 2 * HEADER_BYTES;

impl<D: Disk> Writer<'_, D> {
    /// How large a commit may get by items of `class`.
    pub(super) fn room_bytes(&self, state: &State, class: WriteClass) -> usize {
        let file_bytes = state.segments.head().usage.file_bytes;
        let free_bytes = file_bytes.saturating_sub(self.used_bytes() + OVERHEAD_BYTES);
        let spare_count = state.spares.count();
        if class == WriteClass::Messages && spare_count < reserved_spares(class) {
            return 0;
        }
        let frees_a_file = class == WriteClass::Changes && state.segments.retiring_bytes() > 0;
        if spare_count > 0 || frees_a_file {
            return free_bytes;
        }
        // With no spare left, the end of the head is kept for the commit that retires a segment. A
        // close may use half of that, so that it loses no acks.
        let is_last_flush = class == WriteClass::Changes && state.is_closing;
        let reserve_bytes = if is_last_flush {
            file_bytes / 8
        } else {
            file_bytes / 4
        };
        free_bytes.saturating_sub(reserve_bytes)
    }

    /// Tries to make room for an item that did not fit. Returns whether another commit is worth
    /// trying.
    pub(super) async fn try_make_room(
        &mut self,
        class: WriteClass,
        item_bytes: usize,
    ) -> Result<bool, Error> {
        let segment_bytes = self.log.options.segment_bytes;
        let room_bytes;
        let head_takes_item;
        {
            let state = self.log.state.borrow();
            if class == WriteClass::Messages && state.spares.count() < reserved_spares(class) {
                return Ok(false);
            }
            let body_offset = self.head.end + HEADER_BYTES;
            let entry_count = state.segments.head().entries.count();
            room_bytes = self.room_bytes(&state, class);
            head_takes_item = class == WriteClass::Changes
                || commit::can_address_body(body_offset, entry_count, segment_bytes);
        }
        if head_takes_item && room_bytes >= item_bytes {
            return Ok(true);
        }
        let is_nearly_full_size = self.used_bytes() + OVERHEAD_BYTES >= segment_bytes / 8 * 7;
        if !head_takes_item || is_nearly_full_size {
            return self.try_roll(class, 0).await;
        }
        if self.try_grow_head(item_bytes - room_bytes).await? {
            return Ok(true);
        }
        // The disk is full, so only a spare that is already large enough can help.
        let needed_file_bytes = BLOCK_BYTES + item_bytes + OVERHEAD_BYTES;
        if self.try_roll(class, needed_file_bytes).await? {
            return Ok(true);
        }
        if class == WriteClass::Messages {
            self.log.state.borrow_mut().lacks_space = true;
        }
        Ok(false)
    }

    /// Starts a new segment in a spare of at least `min_bytes`. Returns false if there is none that
    /// `class` may take.
    pub(super) async fn try_roll(
        &mut self,
        class: WriteClass,
        min_bytes: usize,
    ) -> Result<bool, Error> {
        let Some(spare) = take_spare(&mut self.log.state.borrow_mut(), class, min_bytes) else {
            return Ok(false);
        };
        self.roll_to(spare).await?;
        Ok(true)
    }

    /// Rolls from a large and nearly empty head to a small file, so that the large one can be
    /// compacted and shrunk.
    pub(super) async fn replace_oversized_head(&mut self) -> Result<(), Error> {
        if !should_replace_head(&self.log.state.borrow()) {
            return Ok(());
        }
        let Some(spare) = self.log.state.borrow_mut().spares.take_smallest() else {
            return Ok(());
        };
        let wanted_bytes = spare_segments::wanted_spare_bytes(&self.log.state.borrow());
        let file_bytes = spare.file_bytes.min(wanted_bytes);
        let spare = spare_segments::resize(&self.log.files, spare, file_bytes).await?;
        self.roll_to(spare).await
    }

    /// The head's commits, and the index that will seal it.
    fn used_bytes(&self) -> usize {
        self.head.end + self.head.index.bytes()
    }

    /// Doubles the head's file, or failing that grows it by what is missing. Returns false if the
    /// disk is full.
    async fn try_grow_head(&mut self, missing_bytes: usize) -> Result<bool, Error> {
        let options = &self.log.options;
        let file_bytes = self.log.state.borrow().segments.head().usage.file_bytes;
        let least_bytes = file_bytes + missing_bytes.next_multiple_of(options.min_file_bytes);
        let doubled_bytes = options.segment_bytes.min(2 * file_bytes);
        if doubled_bytes > least_bytes && self.try_resize_head(file_bytes, doubled_bytes).await? {
            return Ok(true);
        }
        self.try_resize_head(file_bytes, least_bytes).await
    }

    async fn try_resize_head(&self, from_bytes: usize, to_bytes: usize) -> Result<bool, Error> {
        let slot = self.head.slot;
        let is_resized = self
            .log
            .files
            .try_resize(slot, from_bytes, to_bytes)
            .await?;
        if is_resized {
            let mut state = self.log.state.borrow_mut();
            state.segments.get_mut(slot).usage.file_bytes = to_bytes;
        }
        Ok(is_resized)
    }

    /// The new segment's start is written before the old one's seal. So a sealed segment always has
    /// a successor, and recovery notices if the newest file is lost.
    async fn roll_to(&mut self, spare: Spare) -> Result<(), Error> {
        let (start, seal) = self.log.update(|state| {
            let old = state.segments.head();
            let slots_in_use = state.segments.iter().map(|(slot, _)| slot);
            let start = Start::new(old.number + 1, self.head.end, slots_in_use);
            let seal = self.head.index.to_frames(
                old.salt,
                old.number,
                self.head.end,
                old.usage.file_bytes,
            );
            (start, seal)
        });
        self.write(spare.slot, 0, &start.to_frame()).await?;
        self.write(self.head.slot, seal.offset, &seal.bytes).await?;

        let new_head = HeadSegment {
            slot: spare.slot,
            end: start.frame_bytes(),
            index: Index::default(),
        };
        let old_head = mem::replace(&mut self.head, new_head);
        self.needs_commit_marker = false;
        self.sealing_version = None;
        self.log.update(|state| {
            state.head_end = start.frame_bytes();
            let segments = &mut state.segments;
            segments.begin(spare.slot, start.number, start.salt, spare.file_bytes);
            segments.get_mut(spare.slot).prewritten_bytes = spare.prewritten_bytes;
            segments.mark_sizes_evictable(old_head.slot);
            segments.seal(old_head.slot, old_head.index.entries.len());
        });
        Ok(())
    }
}

/// How many spares `class` must leave for the classes that free space.
fn reserved_spares(class: WriteClass) -> usize {
    match class {
        WriteClass::Messages => WANTED_SPARES - 1,
        WriteClass::Moves => 1,
        WriteClass::Changes => 0,
    }
}

fn take_spare(state: &mut State, class: WriteClass, min_bytes: usize) -> Option<Spare> {
    // A head with nothing live becomes a spare itself as soon as it is sealed.
    let is_head_empty = state.segments.head().live_entries == 0;
    let spare_count = state.spares.count() + usize::from(is_head_empty);
    if spare_count <= reserved_spares(class) {
        return None;
    }
    state.spares.take_largest(min_bytes)
}

fn should_replace_head(state: &State) -> bool {
    let head = state.segments.head();
    let is_large = head.usage.file_bytes > spare_segments::max_idle_bytes(state);
    let is_nearly_empty = head.usage.live_bytes < head.usage.file_bytes / 8;
    let can_take_spare =
        head.live_entries == 0 || state.spares.count() >= reserved_spares(WriteClass::Messages);
    is_large && is_nearly_empty && can_take_spare
}
