//! What has happened to one segment's entries since they were written: which have been removed, and
//! which have a delivery state.
//!
//! A segment is never modified. These facts are stored as change records in whichever segment is
//! the head at the time, so this module also tracks where the latest record of each is.

use std::collections::BTreeMap;

use crate::message::DeliveryState;
use crate::storage::format::index_records::{Change, ENTRIES_PER_WORD};
use crate::storage::format::segment::Slot;

/// What one change record is about. Only the latest record with each key matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChangeKey {
    /// The word of the tombstone bitmap with this index.
    Word(u32),
    /// The delivery state of this entry.
    DeliveryState(u32),
}

impl ChangeKey {
    /// The word that has the tombstone of `entry`.
    pub(super) fn word_of(entry: u32) -> Self {
        Self::Word(entry / ENTRIES_PER_WORD)
    }
}

/// Where the latest change record with some key is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ChangeLocation {
    /// None has been written, or none is needed any more.
    #[default]
    Nowhere,
    /// It waits for a commit.
    Pending,
    Segment(Slot),
}

#[derive(Default)]
pub(super) struct Tombstones {
    words: Vec<Word>,
    /// By entry. Only live entries have one.
    delivery_states: BTreeMap<u32, StoredDeliveryState>,
    entry_count: u32,
}

/// Bitmaps for 64 consecutive entries, with the first in the lowest bit.
#[derive(Clone, Copy, Default)]
struct Word {
    dead: u64,
    /// The entries that have the same body as the entry before them.
    shares_body: u64,
    location: ChangeLocation,
}

#[derive(Default)]
struct StoredDeliveryState {
    state: DeliveryState,
    location: ChangeLocation,
}

impl Tombstones {
    pub(super) fn entry_count(&self) -> u32 {
        self.entry_count
    }

    /// Adds the entries of one body, and returns the number of the first.
    pub(super) fn add_entries(&mut self, count: u32) -> u32 {
        debug_assert!(count > 0);
        let first = self.entry_count;
        self.entry_count += count;
        self.grow_to_include(word_index(self.entry_count - 1));
        for entry in first + 1..self.entry_count {
            self.words[word_index(entry)].shares_body |= bit(entry);
        }
        first
    }

    pub(super) fn is_dead(&self, entry: u32) -> bool {
        self.word_of(entry).dead & bit(entry) != 0
    }

    /// Also drops the entry's delivery state, and returns where the record of that state is.
    pub(super) fn mark_dead(&mut self, entry: u32) -> ChangeLocation {
        self.words[word_index(entry)].dead |= bit(entry);
        match self.delivery_states.remove(&entry) {
            Some(stored) => stored.location,
            None => ChangeLocation::Nowhere,
        }
    }

    /// Merges in a word of tombstones that recovery has read.
    pub(super) fn merge_word(&mut self, word: u32, bits: u64) {
        self.grow_to_include(word as usize);
        self.words[word as usize].dead |= bits;
    }

    /// Whether a live entry shares the body of this dead one.
    ///
    /// A body's entries are consecutive. The search goes both ways to the nearest *stop*, which is
    /// an entry that is live or is the first of its body. It passes over a word at a time, since a
    /// fan-out can have thousands of entries.
    pub(super) fn has_live_sibling(&self, entry: u32) -> bool {
        debug_assert!(self.is_dead(entry));
        // A later stop belongs to this body only if it is not a first entry, and then it is live.
        let later = self.stop_at_or_after(entry + 1);
        if self.word_of(later).shares_body & bit(later) != 0 {
            return true;
        }
        // An earlier stop always belongs to this body.
        !self.is_dead(self.stop_at_or_before(entry))
    }

    pub(super) fn delivery_state(&self, entry: u32) -> Option<DeliveryState> {
        self.delivery_states.get(&entry).map(|stored| stored.state)
    }

    pub(super) fn set_delivery_state(&mut self, entry: u32, state: DeliveryState) {
        self.delivery_states.entry(entry).or_default().state = state;
    }

    /// Returns `None` for the delivery state of an entry that has been removed.
    pub(super) fn location_mut(&mut self, key: ChangeKey) -> Option<&mut ChangeLocation> {
        match key {
            ChangeKey::Word(word) => Some(&mut self.words.get_mut(word as usize)?.location),
            ChangeKey::DeliveryState(entry) => {
                Some(&mut self.delivery_states.get_mut(&entry)?.location)
            }
        }
    }

    /// The keys whose latest record is in a segment whose slot `is_wanted`.
    pub(super) fn keys_stored_in(&self, is_wanted: impl Fn(Slot) -> bool) -> Vec<ChangeKey> {
        let is_there = |location: ChangeLocation| match location {
            ChangeLocation::Segment(slot) => is_wanted(slot),
            _ => false,
        };
        let mut keys = Vec::new();
        for (index, word) in (0..).zip(&self.words) {
            if is_there(word.location) {
                keys.push(ChangeKey::Word(index));
            }
        }
        for (&entry, stored) in &self.delivery_states {
            if is_there(stored.location) {
                keys.push(ChangeKey::DeliveryState(entry));
            }
        }
        keys
    }

    /// The record that gives the current value of `key`. `segment` is this segment's number.
    pub(super) fn to_change(&self, segment: u64, key: ChangeKey) -> Change {
        match key {
            ChangeKey::Word(word) => Change::Tombstones {
                segment,
                word,
                bits: self.words[word as usize].dead,
            },
            ChangeKey::DeliveryState(entry) => Change::DeliveryState {
                segment,
                entry,
                state: self.delivery_states[&entry].state,
            },
        }
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.words.shrink_to_fit();
    }

    /// The search ends, because everything past the last entry counts as a stop.
    fn stop_at_or_after(&self, mut entry: u32) -> u32 {
        loop {
            let position = entry % ENTRIES_PER_WORD;
            let stops = self.word_of(entry).stops() >> position;
            if stops != 0 {
                return entry + stops.trailing_zeros();
            }
            entry += ENTRIES_PER_WORD - position;
        }
    }

    /// The search ends, because entry 0 is the first of its body.
    fn stop_at_or_before(&self, mut entry: u32) -> u32 {
        loop {
            let position = entry % ENTRIES_PER_WORD;
            let stops = self.word_of(entry).stops() << (ENTRIES_PER_WORD - 1 - position);
            if stops != 0 {
                return entry - stops.leading_zeros();
            }
            entry -= position + 1;
        }
    }

    fn word_of(&self, entry: u32) -> Word {
        self.words
            .get(word_index(entry))
            .copied()
            .unwrap_or_default()
    }

    fn grow_to_include(&mut self, index: usize) {
        if self.words.len() <= index {
            self.words.resize(index + 1, Word::default());
        }
    }
}

impl Word {
    /// The entries that are live, or are the first of their body.
    fn stops(self) -> u64 {
        !self.dead | !self.shares_body
    }
}

fn word_index(entry: u32) -> usize {
    (entry / ENTRIES_PER_WORD) as usize
}

fn bit(entry: u32) -> u64 {
    1 << (entry % ENTRIES_PER_WORD)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn body_dies_with_its_last_entry(
            counts in proptest::collection::vec(prop_oneof![1..4u32, 60..200u32], 1..6),
            seed: u64,
        ) {
            let mut tombstones = Tombstones::default();
            let mut entries = Vec::new();
            for (body, &count) in counts.iter().enumerate() {
                let first = tombstones.add_entries(count);
                entries.extend((first..first + count).map(|entry| (entry, body)));
            }
            fastrand::Rng::with_seed(seed).shuffle(&mut entries);

            let mut live_counts = counts;
            for (entry, body) in entries {
                tombstones.mark_dead(entry);
                live_counts[body] -= 1;
                prop_assert_eq!(tombstones.has_live_sibling(entry), live_counts[body] > 0);
            }
        }
    }
}
