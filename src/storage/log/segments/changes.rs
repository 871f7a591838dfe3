//! The change records about a log's segments: those that wait for a commit, and where the others are.
//!
//! A change record is needed for as long as the segment that it describes exists. So before a
//! segment is retired, the change records that it holds for other segments are queued to be written
//! again. The queue keeps its order, which puts them on disk ahead of the retirement.

use std::mem;

use super::change_key::{ChangeKey, ChangeLocation};
use super::words::EntryBits;
use super::{Phase, Segment, Segments};
use crate::message::DeliveryState;
use crate::storage::format::index_records::Change;
use crate::storage::format::segment::Slot;
use crate::storage::log::Lsn;

/// About what one change record takes on disk: once in its commit, and again in the index.
const CHANGE_RECORD_BYTES: usize = 32;

/// Change records that wait for a commit. Their values are looked up only then, so that one record
/// serves many changes.
#[derive(Clone, Copy)]
pub(super) struct PendingChange {
    lsn: Lsn,
    /// The segment that the records are about.
    slot: Slot,
    kind: PendingKind,
}

#[derive(Clone, Copy)]
enum PendingKind {
    Tombstones {
        word: u32,
    },
    /// It stands for all the word's states, so that an entry whose state changes again keeps its
    /// place in the queue.
    DeliveryStates {
        word: u32,
    },
    Retirement,
}

impl Segments {
    /// Gives live entries a delivery state, and queues its record.
    pub(in crate::storage::log) fn save_delivery_state(
        &mut self,
        slot: Slot,
        entries: EntryBits,
        state: DeliveryState,
    ) {
        let key = self.set_delivery_state(slot, entries, state);
        self.queue_change(slot, key);
    }

    /// Gives live entries a delivery state. The caller must see to the record with the returned key.
    pub(in crate::storage::log) fn set_delivery_state(
        &mut self,
        slot: Slot,
        entries: EntryBits,
        state: DeliveryState,
    ) -> ChangeKey {
        self.remove_delivery_states(slot, entries);
        self.get_mut(slot).delivery_states.insert(entries, state);
        ChangeKey::DeliveryStates {
            word: entries.word,
            state,
        }
    }

    /// Applies a change record that recovery has found in the segment `stored_in`. It is about the
    /// segment in `slot`, whose entries have not been counted yet.
    pub(in crate::storage::log) fn replay(&mut self, stored_in: Slot, slot: Slot, change: Change) {
        match change {
            Change::Tombstones { word, bits, .. } => {
                self.mark_dead(slot, EntryBits { word, bits });
                self.add_change_record(stored_in, slot, ChangeKey::Tombstones { word });
            }
            Change::DeliveryStates {
                word, bits, state, ..
            } => {
                let bits = bits & !self.get(slot).tombstones.dead_bits(word);
                if bits == 0 {
                    return;
                }
                let key = self.set_delivery_state(slot, EntryBits { word, bits }, state);
                let group = self.get_mut(slot).delivery_states.group_mut(word, state);
                let group = group.expect("the key has a value");
                if group.bits == bits || group.location.segment() == Some(stored_in) {
                    self.add_change_record(stored_in, slot, key);
                } else {
                    // Format 1 has a record for each entry, so a group may be spread over segments.
                    // It gets one record before any of those can be retired.
                    self.queue_change(slot, key);
                }
            }
            Change::Retired { .. } => {}
        }
    }

    /// Returns the change record for `key`, and counts it as stored in the head segment. The caller
    /// must put it into the commit that is being built.
    pub(in crate::storage::log) fn change_for_commit(
        &mut self,
        slot: Slot,
        key: ChangeKey,
    ) -> Change {
        if self.get(slot).phase == Phase::Retiring {
            // A record about a retiring segment will never have to be written again.
            self.replace_location(slot, key, ChangeLocation::NOWHERE);
        } else {
            self.add_change_record(self.head, slot, key);
        }
        self.get(slot).current_change(key)
    }

    /// Takes the oldest pending change for the commit that is being built. Returns `None` if that
    /// change is no longer needed, though later ones may be.
    pub(in crate::storage::log) fn take_pending(&mut self) -> Option<Change> {
        let pending = self.pending.pop_front()?;
        let slot = pending.slot;
        // A record that is no longer pending has been written along with a moved message.
        match pending.kind {
            PendingKind::Retirement => Some(Change::Retired { slot }),
            PendingKind::Tombstones { word } => {
                let location = *self.get_mut(slot).tombstones.location_mut(word);
                let is_pending = location == ChangeLocation::PENDING;
                is_pending.then(|| self.change_for_commit(slot, ChangeKey::Tombstones { word }))
            }
            PendingKind::DeliveryStates { word } => {
                let key = self.get(slot).delivery_states.first_pending(word)?;
                let change = self.change_for_commit(slot, key);
                if self.get(slot).delivery_states.first_pending(word).is_some() {
                    self.pending.push_front(pending);
                }
                Some(change)
            }
        }
    }

    pub(in crate::storage::log) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub(in crate::storage::log) fn oldest_pending(&self) -> Option<Lsn> {
        self.pending.front().map(|change| change.lsn)
    }

    /// Queues all that must be written before a segment's file may be reused.
    pub(super) fn queue_retirement(&mut self, slot: Slot) {
        // The records about this segment are no longer needed, wherever they are.
        for key in self.get(slot).keys_stored_in(|_| true) {
            self.replace_location(slot, key, ChangeLocation::NOWHERE);
        }
        // The records that it holds about other segments must be written again.
        for other_slot in mem::take(&mut self.get_mut(slot).has_changes_for) {
            let Some(other) = &self.slots[other_slot as usize] else {
                continue;
            };
            for key in other.keys_stored_in(|stored_in| stored_in == slot) {
                self.queue_change(other_slot, key);
            }
        }
        self.push_pending(slot, PendingKind::Retirement);
    }

    /// Queues the change record for `key`, unless it is queued already.
    #[inline]
    pub(super) fn queue_change(&mut self, slot: Slot, key: ChangeKey) {
        let previous = self.replace_location(slot, key, ChangeLocation::PENDING);
        if previous != ChangeLocation::PENDING {
            let kind = match key {
                ChangeKey::Tombstones { word } => PendingKind::Tombstones { word },
                ChangeKey::DeliveryStates { word, .. } => PendingKind::DeliveryStates { word },
            };
            self.push_pending(slot, kind);
        }
    }

    #[inline]
    pub(super) fn remove_delivery_states(&mut self, slot: Slot, entries: EntryBits) {
        let states = &mut self.get_mut(slot).delivery_states;
        if !states.is_empty() {
            for location in states.remove(entries) {
                self.release_change_record(location);
            }
        }
    }

    /// Records that the latest change record for `key` of the segment in `slot` is in the open
    /// segment `stored_in`.
    fn add_change_record(&mut self, stored_in: Slot, slot: Slot, key: ChangeKey) {
        self.replace_location(slot, key, ChangeLocation::in_segment(stored_in));
        let segment = self.get_mut(stored_in);
        segment.usage.live_bytes += CHANGE_RECORD_BYTES;
        segment.has_changes_for.insert(slot);
    }

    fn push_pending(&mut self, slot: Slot, kind: PendingKind) {
        let lsn = self.new_lsn();
        self.pending.push_back(PendingChange { lsn, slot, kind });
    }

    /// Sets where the latest change record for `key` is, and returns where it was.
    #[inline]
    fn replace_location(
        &mut self,
        slot: Slot,
        key: ChangeKey,
        new: ChangeLocation,
    ) -> ChangeLocation {
        let segment = self.get_mut(slot);
        let location = match key {
            ChangeKey::Tombstones { word } => segment.tombstones.location_mut(word),
            ChangeKey::DeliveryStates { word, state } => {
                let group = segment.delivery_states.group_mut(word, state);
                &mut group.expect("the key has a value").location
            }
        };
        let previous = mem::replace(location, new);
        self.release_change_record(previous);
        previous
    }

    /// Stops counting a superseded change record as live.
    #[inline]
    fn release_change_record(&mut self, location: ChangeLocation) {
        if let Some(slot) = location.segment() {
            self.subtract_live_bytes(slot, CHANGE_RECORD_BYTES);
        }
    }
}

impl Segment {
    /// The record that gives the current value of `key`.
    fn current_change(&self, key: ChangeKey) -> Change {
        let segment = self.number;
        match key {
            ChangeKey::Tombstones { word } => Change::Tombstones {
                segment,
                word,
                bits: self.tombstones.dead_bits(word),
            },
            ChangeKey::DeliveryStates { word, state } => Change::DeliveryStates {
                segment,
                word,
                bits: self.delivery_states.bits_with(word, Some(state)),
                state,
            },
        }
    }

    /// The keys whose latest record is in a segment whose slot `is_wanted`.
    fn keys_stored_in(&self, is_wanted: impl Fn(Slot) -> bool) -> Vec<ChangeKey> {
        let records = self.tombstones.records();
        records
            .chain(self.delivery_states.records())
            .filter(|(_, location)| location.segment().is_some_and(&is_wanted))
            .map(|(key, _)| key)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(count: u32) -> DeliveryState {
        DeliveryState {
            count,
            ..DeliveryState::default()
        }
    }

    fn states_of_first_word(bits: u64, state: DeliveryState) -> Change {
        Change::DeliveryStates {
            segment: 0,
            word: 0,
            bits,
            state,
        }
    }

    /// Open segments whose numbers are their slots.
    fn segments(count: Slot) -> Segments {
        let mut segments = Segments::new(0);
        for slot in 0..count {
            segments.begin(slot, slot.into(), 0, 1 << 20);
        }
        segments
    }

    #[test]
    fn state_from_format_1_is_written_again_before_its_record_is_retired() {
        let mut segments = segments(4);
        segments.replay(1, 0, states_of_first_word(0b01, state(1)));
        segments.replay(2, 0, states_of_first_word(0b10, state(1)));
        segments.seal(1, 0);
        let both = states_of_first_word(0b11, state(1));
        assert_eq!(segments.take_pending(), Some(both));
        assert_eq!(segments.take_pending(), Some(Change::Retired { slot: 1 }));
    }

    #[test]
    fn state_that_changes_again_is_written_before_the_first_change_counts_as_synced() {
        let mut segments = segments(1);
        segments.save_delivery_state(0, EntryBits::of_entry(0), state(1));
        segments.save_delivery_state(0, EntryBits::of_entry(1), state(1));
        let first_lsn = segments.last_lsn();
        segments.save_delivery_state(0, EntryBits::of_entry(1), state(2));

        let mut written = Vec::new();
        while segments
            .oldest_pending()
            .is_some_and(|lsn| lsn <= first_lsn)
        {
            written.extend(segments.take_pending());
        }
        assert!(written.contains(&states_of_first_word(0b10, state(2))));
    }
}
